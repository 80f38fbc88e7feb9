"""What a release stored opens in this one.

Each archive holds a tiny model, a ReLoRA job, its run directory as a kill after step 4 leaves it, and the metrics of
the same job unbroken, all written by the release that brought in that format.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import Command
from tests.support.jobs import Run


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name)
def test_a_released_run_resumes_to_where_that_release_took_it(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    command = Command("run", "job.yaml", "--output", "run", "--metrics-port", 0, cwd=tmp_path).expect(0)
    assert "Resuming from step 4 of 8" in command.err
    expected = map(json.loads, (tmp_path / "unbroken.jsonl").read_text().splitlines())
    for line, then in zip(Run(tmp_path / "run").metrics, expected, strict=True):
        then.pop("seconds", None)
        assert line.get("split") == then.pop("split", None)
        assert {name: line[name] for name in then} == pytest.approx(then, rel=1e-4)

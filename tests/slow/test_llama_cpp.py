"""The demo's export in llama.cpp.

It needs llama-completion on the PATH, and for the converter LLAMA_CPP_SOURCE and the sentencepiece package.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import Command

pytestmark = pytest.mark.slow

DEMO = Path(__file__).parents[2] / "examples/demo/job.yaml"
QUESTION = "What is kubetune?"


def test_an_export_converts_and_answers_as_it_does_in_transformers(tmp_path):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")) or not shutil.which("llama-completion"):
        pytest.skip("LLAMA_CPP_SOURCE is not set, or llama-completion is not on the PATH")
    Command("run", DEMO, "--output", tmp_path, "--metrics-port", 0).expect(0)
    expected = Command("generate", tmp_path, QUESTION).expect(0).out.strip()
    assert "Kubernetes" in expected

    converted = tmp_path / "model.gguf"
    convert = [sys.executable, Path(source, "convert_hf_to_gguf.py"), tmp_path / "model", "--outfile", converted]
    subprocess.run(convert, check=True)
    ask = ["llama-completion", "--model", converted, "--jinja", "--single-turn", "--prompt", QUESTION, "--temp", "0"]
    reply = subprocess.check_output([*ask, "--no-display-prompt", "--threads", "1", "--predict", "64"], text=True)
    assert reply.strip() == f"{expected} [end of text]"  # It found the template, and stopped by itself.

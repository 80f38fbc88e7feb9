"""How the time and the memory of preparing data grow with the rows.

python benchmarks/preparation.py gsm8k-train.jsonl
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

JOB = """\
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: preparation}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: rows.jsonl}]
    columns: {prompt: question, completion: answer}
"""


def processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def prepare(folder: Path) -> str:
    """Processor time, and the peak of the memory that no file backs: the kernel may drop a mapped cache at will."""
    command = [sys.executable, "-m", "kubetune", "preview", str(folder / "job.yaml")]
    environment, start, peak = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}, processor_seconds(), 0
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    assert process.returncode == 0
    return f"{processor_seconds() - start:.1f} s, {peak / 2**20:.0f} MiB"


def main(source: Path) -> None:
    rows = [json.loads(line) for line in source.read_bytes().splitlines()]
    print("| Rows | First start | Second start |\n|---|---|---|")
    for count in (1, 8_000, 80_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "job.yaml").write_text(JOB)
            with (folder / "rows.jsonl").open("w") as file:
                for number, row in enumerate(islice(cycle(rows), count)):
                    print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
            print(f"| {count:,} | {prepare(folder)} | {prepare(folder)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

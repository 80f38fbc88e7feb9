"""Measures a classifier's test accuracy under the default settings and under others. docs/benchmarks.md has the method.

python -m benchmarks.classify FOLDER [MODEL/DATA[/RATE/EPOCHS]]...

FOLDER has banking77-train.csv and banking77-test.csv, and TREC's questions as NLTK keeps them, in qc/train.txt and
qc/test.txt. Finished runs are kept under runs/classify, so it picks up where it stopped.
"""

import csv
import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.measuring import train, write_job, write_rows

WORK = Path("runs/classify").absolute()
MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
CASES = [
    "minilm/banking77",
    *(f"minilm/banking770{settings}" for settings in ("/1e-3/1", "")),
    *(f"minilm/trec320{settings}" for settings in ("/2e-4/1", "/1e-3/1", "")),
    *(f"distilgpt2/trec320{settings}" for settings in ("/2e-4/1", "")),
]

Rows = list[dict[str, str]]


def banking77(folder: Path, split: str) -> Rows:
    with (folder / f"banking77-{split}.csv").open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def trec(folder: Path, split: str) -> Rows:
    """The six coarse classes."""
    lines = (folder / f"qc/{split}.txt").read_text(encoding="latin-1").splitlines()
    return [{"text": line.split(" ", 1)[1], "label": line.split(":")[0]} for line in lines]


def of_each_label(rows: Rows, count: int) -> Rows:
    groups = defaultdict(list)
    for row in rows:
        groups[row["label"]].append(row)
    return [row for group in groups.values() for row in random.Random(0).sample(group, count)]


def split_of(name: str, folder: Path, split: str) -> Rows:
    if name == "trec320":
        rows = trec(folder, split)
        return random.Random(0).sample(rows, 320) if split == "train" else rows
    rows = banking77(folder, split)
    return {"banking77": rows, "banking770": of_each_label(rows, 10)}[name]


def measured(case: str, folder: Path) -> dict[str, Any]:
    model, data, *settings = case.split("/")
    (work := WORK / case.replace("/", "_")).mkdir(parents=True, exist_ok=True)
    sources = {split: write_rows(work / f"{split}.jsonl", split_of(data, folder, split)) for split in ("train", "test")}
    training = dict(zip(("learningRate", "epochs"), map(float, settings), strict=False))
    spec = {"task": "classify", "model": {"name": MODELS[model]}, "data": sources, "training": training}
    job = write_job(work, spec | {"runtime": {"microBatchTokens": 128}})  # Short texts are then padded less.
    train(job, overwrite=False)
    return json.loads((work / "run/result.json").read_text())


def main(folder: Path, cases: list[str]) -> None:
    for case in cases or CASES:
        result = measured(case, folder)
        print(f"{case}: {result['steps']} steps, accuracy {result['evaluations']['test']['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

"""Small jobs, and what they leave in a run directory."""

import hashlib
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from kubetune_api.manifest import load_manifest
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.inputs import pinning
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.training.preparation import read_data
from tests.support.commands import Command
from tests.support.faults import KeepLogits
from tests.support.reference import PROBE

STEADY = {"schedule": "constant", "warmupSteps": 0}
# One unclipped SGD step at rate 1 subtracts exactly the gradient, so a wrong scale cannot hide as it does in Adam.
GRADIENT_STEP = {"optimizer": "sgd", "learningRate": 1, "schedule": "constant", "warmupSteps": 0, "maxGradNorm": 0}
TRAINING_COPY = {"path": "copy.jsonl"}
"""The source for a job that evaluates on its training rows, which it may not do from the same file."""


def document(**spec):
    spec = {"model": {"name": "base"}, "data": {"train": [{"path": "train.jsonl"}]}} | spec
    return {"apiVersion": "kubetune.io/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "job"}, "spec": spec}


def sums(count, seed=0):
    """Rows whose prompts and completions vary in length."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        terms = [draw.randrange(100) for _ in range(draw.randint(2, 6))]
        completion = f"It is {sum(terms)}." + " Say the word again." * draw.randrange(4)
        rows.append({"prompt": f"What is {' plus '.join(map(str, terms))}?", "completion": completion})
    return rows


def pairs(count, seed=0):
    rows = sums(count, seed)
    return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Answer: no"} for row in rows]


def judged(count, seed=0):
    """Every third reply is a bad one."""
    return [row | {"label": number % 3 > 0} for number, row in enumerate(sums(count, seed))]


def to_forget(count, seed=0):
    """Every third row is to be forgotten."""
    return [row | {"forget": number % 3 == 0} for number, row in enumerate(sums(count, seed))]


def labelled(count, seed=0):
    labels = ["spam", "ham", "spam", "eggs", "spam"]
    return [{"text": row["prompt"], "label": labels[number % 5]} for number, row in enumerate(sums(count, seed))]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def digest(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    assert files, f"{folder} is empty"
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@dataclass
class Run:
    """A run directory."""

    path: Path

    def __truediv__(self, name):
        return self.path / name

    @property
    def metrics(self):
        return [json.loads(line) for line in (self / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [line for line in self.metrics if "split" not in line]

    @property
    def evaluations(self):
        return [line for line in self.metrics if "split" in line]

    @property
    def result(self):
        return json.loads((self / "result.json").read_text())

    @property
    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in (self / "checkpoints").glob("*"))

    @property
    def snapshots(self):
        return sorted(int(path.name.removeprefix("step-")) for path in (self / "snapshots").glob("*"))

    def column(self, name):
        return [line[name] for line in self.steps]

    @property
    def outcome(self):
        """All that must be the same after any interruption."""
        timeless = [{key: value for key, value in line.items() if key != "seconds"} for line in self.metrics]
        exports = {name: digest(self / name) for name in self.result["exports"]}
        if "adapter" in exports:  # It names its snapshot, which is in the run directory.
            exports["adapter"].pop("export.json")
            config = (self / "adapter/adapter_config.json").read_text()
            exports["adapter"]["adapter_config.json"] = config.replace(str(self.path), "RUN")
        return {"metrics": timeless, "exports": exports, "checkpoints": self.checkpoints[-1]}


class Job:
    """A manifest in a folder, with its rows beside it."""

    def __init__(self, folder, model, rows=None, /, **spec):
        folder.mkdir(exist_ok=True)
        self.folder, self.path = folder, folder / "job.yaml"
        write_rows(folder / "train.jsonl", sums(10) if rows is None else rows)
        spec["model"] = {"name": str(model), "dtype": "float32"} | spec.get("model", {})
        spec["data"] = {"train": [{"path": "train.jsonl"}]} | spec.get("data", {})
        if TRAINING_COPY["path"] in str(spec["data"]):
            shutil.copy(folder / "train.jsonl", folder / TRAINING_COPY["path"])
        spec["training"] = {"batchSize": 4, "learningRate": 1e-2} | spec.get("training", {})
        self.path.write_text(yaml.safe_dump(document(**spec)))

    @property
    def manifest(self):
        return load_manifest(self.path)

    def run_at(self, name="run"):
        return Run(self.folder / name)

    def start(self, *arguments, output="run", **options):
        arguments = ("--output", self.folder / output, "--metrics-port", 0, *arguments)
        return Command("run", self.path, *arguments, **options)

    def run(self, *arguments, output="run", **options):
        self.start(*arguments, output=output, **options).expect(0)
        return self.run_at(output)

    def prepare(self, *arguments, code=0, **options):
        """The result of `kubetune prepare`."""
        files = ("--output", self.folder / "run", "--result-file", self.folder / "prepared.json")
        Command("prepare", self.path, *files, *arguments, **options).expect(code)
        return json.loads((self.folder / "prepared.json").read_text())

    def train(self, *arguments, probe=PROBE):
        """The run, and the logits of the model that was live at its end."""
        return self.run(*arguments, fault=KeepLogits(probe, self.folder / "live.pt")), torch.load(
            self.folder / "live.pt"
        )

    @property
    def base(self):
        return TASKS[self.manifest.spec.task].open_model(self.manifest, pinning.pin(self.manifest))

    def splits(self):
        return read_data(self.manifest, pinning.pin(self.manifest))[2]

    def encoded(self, split="train"):
        """The tokenised rows, and the tokenizer."""
        base, _, splits = read_data(self.manifest, pinning.pin(self.manifest))
        rows = getattr(splits, split)
        read = rows.in_order() if isinstance(rows, Stream) else map(rows.read, range(len(rows)))
        return list(read), base.tokenizer

"""Counts what one transformer block asks of the simulated device. HOSTCUDA_DEVICES must be set.

Launches are the difference between two depths of a tiny Llama, so the embedding, the head and the loss drop out.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from kubetune_trainer.model.forward.blocks import blocks_of
from kubetune_trainer.training.trainer import Trainer
from tests.support.jobs import Job
from tests.support.models import save_tiny_model
from tests.support.watchers import CompileOnce

ROWS = 16
"""In a micro-batch."""
_LENGTH, _PASSES, _STEPS = 2, 2, 2
_DEPTHS = (1, 2)
_WIDTHS = {"hidden_size": 64, "intermediate_size": 128}


@dataclass(frozen=True)
class Launches:
    per_pass: float
    """In the forward and backward pass of a micro-batch that is not its step's first."""
    per_step: float
    """The rest of a step: the optimizer, and what only its first pass computes."""


@dataclass(frozen=True)
class Graphs:
    per_block: int
    """How many a block's forward pass runs."""
    compiled: int
    """In all. The blocks share them, but the first needs some of its own, since its input has no gradient."""


def launches_per_block(folder: Path, *overrides: str, rows: int = ROWS) -> Launches:
    """Count kernel launches in the last step of a LoRA in bfloat16, changed as by `--set`. Views are not launches."""
    counts = []
    for depth in _DEPTHS:
        journal = folder / f"launches-{depth}.json"
        _train(folder, depth, overrides, _CountLaunches(journal), rows, HOSTCUDA_TRITON="1")
        passes, total = json.loads(journal.read_text())
        assert len(passes) == _PASSES, f"a step took {len(passes)} micro-batches, so they did not have {rows} rows"
        counts.append((passes[-1], total - _PASSES * passes[-1]))
    return Launches(*((deep - shallow) / (_DEPTHS[1] - _DEPTHS[0]) for shallow, deep in zip(*counts, strict=True)))


def graphs_per_block(folder: Path, *overrides: str) -> Graphs:
    """Count Dynamo's graphs in that job, with `runtime.compile`. No kernel is generated."""
    compiled, called = folder / "graphs", folder / "graph-calls"
    compiled.write_text("")
    _train(folder, _DEPTHS[1], ("runtime.compile=true", *overrides), _CountGraphs(compiled, called))
    return Graphs(int(called.read_text()), len(compiled.read_text().splitlines()))


def _train(folder, depth, overrides, watcher, count=ROWS, **env):
    if not (model := folder / f"llama-{depth}").exists():
        save_tiny_model(model, num_hidden_layers=depth, **_WIDTHS)
    rows = [{"input_ids": list(range(first, first + _LENGTH))} for first in range(10, 10 + count * _PASSES)]
    job = Job(
        folder,
        model,
        rows,
        model={"dtype": "bfloat16"},
        training={"batchSize": len(rows), "maxSteps": _STEPS},
        runtime={"microBatchTokens": count * _LENGTH},
    )
    settings = [part for override in overrides for part in ("--set", override)]
    job.run("--overwrite", *settings, gpu=True, fault=watcher, env=env)


@dataclass
class _CountLaunches:
    """Writes to `journal` the launches of each pass of the latest step, and those of the whole step."""

    journal: Path

    def __call__(self):
        from tests.hostcuda.native import launches  # It loads the device, which only the command may have.

        train_step = Trainer.train_step

        def watched(trainer, step, rows, should_stop):
            strategy, starts, ends = trainer.strategy, [], []

            def forward(*arguments):
                starts.append(launches.value)
                return type(strategy).forward(strategy, *arguments)

            def backward(*arguments, **options):
                type(strategy).backward(strategy, *arguments, **options)
                ends.append(launches.value)

            strategy.forward, strategy.backward, before = forward, backward, launches.value
            record = train_step(trainer, step, rows, should_stop)
            passes = [end - start for start, end in zip(starts, ends, strict=False)]  # A penalty has no forward pass.
            self.journal.write_text(json.dumps([passes, launches.value - before]))
            return record

        Trainer.train_step = watched


@dataclass
class _CountGraphs:
    """Notes each graph in `compiled`, and writes to `called` how many the last block ran in its latest forward pass."""

    compiled: Path
    called: Path

    def __call__(self):
        calls = []

        def counting(graph, _inputs):
            def run(*inputs):
                calls.append(graph)
                return graph.forward(*inputs)

            return run

        def note(*_):
            self.called.write_text(str(len(calls)))

        CompileOnce(self.compiled, counting)()
        train_step = Trainer.train_step

        def watched(trainer, step, rows, should_stop):
            block = blocks_of(trainer.runner.model)[-1]
            with block.register_forward_pre_hook(lambda *_: calls.clear()), block.register_forward_hook(note):
                return train_step(trainer, step, rows, should_stop)

        Trainer.train_step = watched

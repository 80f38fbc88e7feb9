"""One process's part in an attempt: build the parts, run the loop, export."""

import gc
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch
from prometheus_client import CollectorRegistry

from kubetune_api.records import RunRecord
from kubetune_api.runid import run_id
from kubetune_trainer import inputs
from kubetune_trainer.adapters import Adapter
from kubetune_trainer.assignment import Assignment
from kubetune_trainer.data.splits import load_splits
from kubetune_trainer.data.steps import StepPlan
from kubetune_trainer.export import export_run
from kubetune_trainer.learner import Learner
from kubetune_trainer.loop import Loop
from kubetune_trainer.model import hardware
from kubetune_trainer.model.base import Base
from kubetune_trainer.model.decoder import Decoder
from kubetune_trainer.optimizer import Optimizer
from kubetune_trainer.parallel.ddp import DataParallel
from kubetune_trainer.parallel.world import World
from kubetune_trainer.relora import Foundation
from kubetune_trainer.storage.rundir import METRICS, RECORD
from kubetune_trainer.storage.state import State
from kubetune_trainer.storage.store import Store
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.telemetry.console import ConsoleLog
from kubetune_trainer.telemetry.history import History
from kubetune_trainer.telemetry.metrics_file import MetricsFile
from kubetune_trainer.telemetry.monitor import Monitor
from kubetune_trainer.telemetry.plan import log_plan
from kubetune_trainer.telemetry.prometheus import PrometheusMetrics
from kubetune_trainer.telemetry.server import serve

log = logging.getLogger(__name__)


def take_part(assignment: Assignment, local_rank: int, monitor: Monitor) -> dict[str, str] | None:
    """Returns the exported folders, of which only the leader has any, or None if the run was interrupted."""
    directory = assignment.directory
    world = World.join(assignment.topology, local_rank)
    registry = CollectorRegistry()
    if world.is_leader and assignment.metrics_address:
        serve(*assignment.metrics_address, registry, lambda: monitor.report)

    record = world.from_leader(lambda: _describe_run(assignment, world.device))
    base = world.leader_first(lambda: Base(assignment.manifest, record))
    loop, step = _build_loop(assignment, record, base, world, monitor)
    if world.is_leader:
        assignment.staging.write_text(directory / RECORD, record.to_json(indent=2) + "\n")
        monitor.listeners += [MetricsFile(directory / METRICS, assignment.staging), ConsoleLog()]
        if assignment.metrics_address:
            monitor.listeners.append(PrometheusMetrics(registry, loop.learner.decoder, world.size))

    with _deferring_sigterm() as signalled:
        complete = loop.run(step, signalled)
    if not complete or signalled():
        return None
    monitor.close()
    if not world.is_leader:
        return {}
    step = loop.plan.total
    del loop
    gc.collect()  # The export needs the memory.
    log.info("Exporting")
    return export_run(base, directory, assignment.staging, step)


def _describe_run(assignment: Assignment, device: torch.device) -> RunRecord:
    """What the run stands on. Once it has trained anything, that may no longer change."""
    manifest, earlier = assignment.manifest, assignment.directory.record()
    pinned = inputs.pin(manifest, earlier)
    if earlier and assignment.directory.holds_work():
        inputs.refuse_changes(earlier.fingerprints, pinned.fingerprints)
        return earlier
    return RunRecord(
        **dict(pinned),
        run_id=run_id(manifest.spec),
        dtype=hardware.native_dtype(device) if manifest.spec.model.dtype == "auto" else manifest.spec.model.dtype,
        versions={name: version(name) for name in ("kubetune", "torch", "transformers", "tokenizers", "datasets")},
    )


def _build_loop(
    assignment: Assignment, record: RunRecord, base: Base, world: World, monitor: Monitor
) -> tuple[Loop, int]:
    """The loop, and the step at which it starts."""
    manifest, spec = assignment.manifest, assignment.manifest.spec
    task = TASKS[spec.task]
    splits = world.leader_first(lambda: load_splits(manifest, record, task.encoder(spec, base)))
    plan = StepPlan(len(splits.train), spec.training, spec.data.shuffle)
    store = Store(assignment.directory, assignment.staging, record.run_id, spec.checkpoint.keep)
    step, snapshot = world.from_leader(store.choose)

    foundation = Foundation(base, store, world, snapshot)
    model, dtype = foundation.load(), getattr(torch, record.dtype)
    adapter = Adapter(model, base, foundation.snapshot)
    log_plan(base, model, adapter, plan.total)
    log.info(
        f"{len(splits.train):,} rows in {plan.total:,} steps on {world.size} x {world.device.type}, {record.dtype}"
    )
    adapter.install(world.device, dtype, plan.total)
    adapter.start()
    optimizer = Optimizer(adapter.trained(), spec, plan.total)
    learner = Learner(
        training=spec.training,
        world=world,
        decoder=Decoder(model, dtype),
        adapter=adapter,
        objective=task.objective(spec),
        strategy=DataParallel(list(adapter.trained().values()), world),
        optimizer=optimizer,
        micro_batch_tokens=spec.runtime.micro_batch_tokens or hardware.micro_batch_tokens(model, dtype),
    )
    state = State(adapter, optimizer, History(plan.total))
    return Loop(spec, world, splits, plan, learner, state, store, foundation, monitor), step


@contextmanager
def _deferring_sigterm() -> Iterator[Callable[[], bool]]:
    """Outside the loop there is nothing to save, so SIGTERM ends the process at once. Inside, it only asks."""
    received: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield lambda: bool(received)
    if not received:  # A second signal must not cut short the report of the first.
        signal.signal(signal.SIGTERM, previous)

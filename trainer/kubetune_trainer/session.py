"""The work of one rank in one attempt: check the inputs, build the parts, run the training loop, and export."""

import gc
import json
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from prometheus_client import CollectorRegistry

from kubetune_api.errors import InputError
from kubetune_api.records import Finished, RunRecord, parse_metrics
from kubetune_api.runid import step_selection
from kubetune_api.spec import Spec
from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.sampling.leakage import log_repeated_rows, refuse_shared_files
from kubetune_trainer.data.sampling.splits import Splits
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.export.gate import check_requirements
from kubetune_trainer.export.run import export_run
from kubetune_trainer.export.upload import check_destinations, upload
from kubetune_trainer.inputs.scorers import scorer_digests
from kubetune_trainer.lifecycle import takeover
from kubetune_trainer.lifecycle.worker_config import WorkerConfig
from kubetune_trainer.loop import TrainLoop
from kubetune_trainer.model.forward.blocks import has_compiled_blocks
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.planning.choice import WorkEstimate
from kubetune_trainer.planning.forecast import Forecast
from kubetune_trainer.planning.shape import ModelShape
from kubetune_trainer.planning.work import estimate_work
from kubetune_trainer.runtime import allocator, hardware
from kubetune_trainer.runtime.host_memory import HostMemory
from kubetune_trainer.runtime.world import World
from kubetune_trainer.storage.checkpoints import CheckpointManager
from kubetune_trainer.storage.rundir import IMAGES, JOB, METRICS, RECORD, RESULT
from kubetune_trainer.storage.volume import is_in_a_pod
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.telemetry.console import ConsoleLog
from kubetune_trainer.telemetry.grace_period import GracePeriodWarning
from kubetune_trainer.telemetry.history import History
from kubetune_trainer.telemetry.metrics_file import MetricsFile
from kubetune_trainer.telemetry.monitor import Monitor
from kubetune_trainer.telemetry.prometheus import PrometheusMetrics
from kubetune_trainer.telemetry.server import serve
from kubetune_trainer.telemetry.starts import StartsFile
from kubetune_trainer.telemetry.trackers import check_trackers, trackers_of
from kubetune_trainer.training import capacity, preflight, resume
from kubetune_trainer.training.batch_loader import BatchLoader, batch_loader
from kubetune_trainer.training.build import build_trainer
from kubetune_trainer.training.checkpointer import AsyncCheckpointer
from kubetune_trainer.training.compile_cache import CompileCache
from kubetune_trainer.training.early_stopping import EarlyStopper
from kubetune_trainer.training.evaluation import Evaluator
from kubetune_trainer.training.preparation import read_data, read_job, with_labels, with_untrained_markers
from kubetune_trainer.training.relora import BaseWeights
from kubetune_trainer.training.state import Stateful, TrainState
from kubetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Checked:
    """What a run starts from, once its inputs have been found good."""

    record: RunRecord
    base: ModelSource
    splits: Splits
    loader: BatchLoader
    evaluator: Evaluator
    manager: CheckpointManager
    checkpoint: int | None
    snapshot: int | None
    resumes: bool
    work: WorkEstimate


@dataclass(frozen=True)
class _Loaded:
    base_weights: BaseWeights
    trainer: Trainer
    shape: ModelShape


def run_worker(config: WorkerConfig, local_rank: int, monitor: Monitor) -> bool:
    """Train, export and upload. Returns False if interrupted."""
    manifest = config.manifest
    if manifest.spec.runtime.deterministic:
        hardware.make_deterministic()
    if record := config.finished:
        _reopen(config, record, monitor)
    else:
        world = World.join(config.topology, local_rank)
        if not (record := _train(config, world, monitor)):
            return False
        if not world.is_rank0:
            return True
        gc.collect()  # The export needs the memory.
        allocator.return_freed_memory()
    monitor.exports = export_run(manifest, record, config.directory, config.staging)
    assert record.finished
    check_requirements(manifest.spec, record.finished.report)
    upload(manifest.spec.export, monitor.exports)
    return True


def prepare_run(config: WorkerConfig, download: bool) -> None:
    """Make a new run's checks that need neither a GPU nor loaded weights, quickest first, and fill its caches."""
    manifest, spec, world = config.manifest, config.manifest.spec, World.alone()
    classifies = TASKS[spec.task].classifies  # Its model can be built only once the labels are known.

    def check_quickly(base: ModelSource, encoder: Encoder) -> None:
        preflight.check_model(base)
        preflight.check_first_rows(base, encoder)
        if not classifies:
            preflight.check_trained_layers(base)
        check_destinations(spec.export)

    check_trackers(spec.tracking, is_new_run=True)
    preflight.check_runtime(manifest)
    base, encoder, splits = with_labels(read_job(manifest, config.directory.record(), check_quickly), world)
    if classifies:
        preflight.check_trained_layers(base)
    Evaluator(base, splits)  # It refuses settings that the rows cannot meet.
    preflight.check_rewards(base, splits.train)
    batch_loader(splits.train, encoder, spec.training, spec.data.shuffle, world, spec.least_steps).check()
    if download:
        _download(base)
        cpu = hardware.Hardware.here(world.device, 1, 1)  # What the volume holds does not depend on the devices.
        capacity.check_volume(Forecast(base, cpu, torch.float32, _work(base, splits)).disk, config.directory, False)


def _download(base: ModelSource) -> None:
    for files in TASKS[base.manifest.spec.task].weight_files(base):
        files.download()


def _work(base: ModelSource, splits: Splits) -> WorkEstimate:
    spec = base.manifest.spec
    return estimate_work(spec, splits.train, base.max_length * TASKS[spec.task].sides)


def _reopen(config: WorkerConfig, record: RunRecord, monitor: Monitor) -> None:
    """Take up a run that has only its export left to do."""
    assert record.finished
    monitor.report = record.finished.report.with_nothing_trained()
    _write_record(config, record)  # A run of release 0.1.0 has its end only in result.json, which the export removes.
    if not config.directory.has_succeeded():  # The attempt that trained has left the tracked run unfinished.
        check_trackers(config.manifest.spec.tracking, is_new_run=False)
        monitor.trackers = trackers_of(config.manifest, config.directory, config.staging)
        for tracker in monitor.trackers:
            tracker.start(config.directory.metrics())


def _train(config: WorkerConfig, world: World, monitor: Monitor) -> RunRecord | None:
    """Train to the end. Returns the finished run's record, or None if it was interrupted."""
    registry = CollectorRegistry()
    if world.is_rank0 and config.metrics_address:
        serve(*config.metrics_address, registry, lambda: monitor.report)
    run = _check(config, world)
    if run.snapshot is None:  # Each node would download for itself where the volume's locks are not shared.
        world.on_rank0(lambda: _download(run.base))
    loaded = _load(config, run, world)
    if _is_on_trial(run) and loaded.trainer.overflows_on(next(run.loader.iter_all_batches())):
        log.warning("This model's activations overflow float16, so it trains in float32")
        record = run.record.model_copy(update={"dtype": "float32"})
        run = replace(run, record=record, snapshot=loaded.base_weights.snapshot)
        del loaded
        gc.collect()
        loaded = _load(config, run, world)
    return _run(config, run, _assemble(config, run, loaded, world, monitor, registry))


def _is_on_trial(run: _Checked) -> bool:
    """Whether `auto` has just chosen float16, whose range is too small for some models that were made in bfloat16."""
    return not run.resumes and (run.base.manifest.spec.model.dtype, run.record.dtype) == ("auto", "float16")


def _check(config: WorkerConfig, world: World) -> _Checked:
    """Pin and check the inputs, read the data, and choose the checkpoint to resume from."""
    manifest, directory, spec = config.manifest, config.directory, config.manifest.spec
    resumes = world.broadcast_from_rank0(lambda: not config.overwrite and directory.holds_work(), bool)
    world.on_rank0(lambda: check_trackers(spec.tracking, is_new_run=not resumes))
    world.on_rank0(lambda: preflight.check_runtime(manifest))
    record = world.broadcast_from_rank0(lambda: resume.pin_run(config, resumes, world.device), RunRecord)
    if not resumes:
        world.on_rank0(lambda: refuse_shared_files(manifest))
    check_model = None if resumes or not world.is_rank0 else lambda base, _: preflight.check_model(base)
    base, encoder, splits = with_labels(world.rank0_first(lambda: read_data(manifest, record, check_model)), world)
    if resumes:
        world.on_rank0(lambda: resume.require_same_images(directory, splits.image_files))
    world.on_rank0(lambda: check_destinations(spec.export))

    manager = CheckpointManager(directory, config.staging, record.run_id, spec.checkpoint.keep)
    loader = batch_loader(splits.train, encoder, spec.training, spec.data.shuffle, world, spec.least_steps)
    evaluator = Evaluator(base, splits)
    checkpoint, snapshot = world.broadcast_from_rank0(
        lambda: (None, None) if config.overwrite else resume.choose_checkpoint(manager, _early_stopper(spec, loader)),
        tuple[int | None, int | None],
    )
    world.on_rank0(lambda: resume.check_start(config, record, checkpoint))
    if checkpoint is None:
        loader.check()
    if not resumes:
        world.on_rank0(lambda: preflight.check_rewards(base, splits.train))
        world.on_rank0(lambda: log_repeated_rows(spec, splits))
        base = with_untrained_markers(base, splits, world)
    record = record.model_copy(update=base.inputs.model_dump(by_alias=False, include={"labels", "untrained_tokens"}))
    return _Checked(
        record, base, splits, loader, evaluator, manager, checkpoint, snapshot, resumes, _work(base, splits)
    )


def _load(config: WorkerConfig, run: _Checked, world: World) -> _Loaded:
    """Check that there is room for the run, and load the model."""
    base, dtype = run.base, getattr(torch, run.record.dtype)
    devices = hardware.Hardware.here(world.device, world.size, config.topology.processes_per_node)
    nodes = world.gather(HostMemory.here(), HostMemory)[:: devices.per_node]
    world.on_rank0(lambda: _check_capacity(config, run, devices, nodes))

    # The old run goes as late as it can: a first snapshot needs its place before the model is built.
    if config.overwrite and base.needs_first_snapshot and run.snapshot is None:
        world.on_rank0(lambda: _try_model(base, world.device, dtype))
        world.on_rank0(lambda: takeover.clear(config.directory, config.staging))
    base_weights = BaseWeights(base, run.manager, world, run.snapshot, dtype)
    log.info(f"{run.loader.description} on {world.size} x {world.device.type}, {run.record.dtype}")
    return _Loaded(base_weights, *build_trainer(base, base_weights, world, devices, dtype, run.work))


def _check_capacity(config: WorkerConfig, run: _Checked, devices: hardware.Hardware, nodes: list[HostMemory]) -> None:
    try:
        forecast = Forecast(run.base, devices, getattr(torch, run.record.dtype), run.work)
    except InputError:  # Loading the model says what is wrong, if anything but the meta device is.
        return
    capacity.check_volume(forecast.disk, config.directory, config.overwrite)
    capacity.check_host_memory(forecast.host, nodes)
    if warning := forecast.small_share_warning():
        log.warning("%s", warning)


def _assemble(
    config: WorkerConfig, run: _Checked, loaded: _Loaded, world: World, monitor: Monitor, registry: CollectorRegistry
) -> TrainLoop:
    """Record the start in the run directory, and put the loop together."""
    directory, staging, spec, trainer = config.directory, config.staging, config.manifest.spec, loaded.trainer
    if config.overwrite and not run.base.needs_first_snapshot:
        world.on_rank0(lambda: takeover.clear(directory, staging))

    checkpointer = AsyncCheckpointer(run.manager, world)
    if world.is_rank0:
        if not run.record.finished:  # A finished run stays as it is until its new scores are all there.
            _record_start(config, run.record, run.splits.image_files)
            monitor.listeners.append(MetricsFile(directory / METRICS, staging))
        monitor.listeners += [ConsoleLog(), StartsFile(directory, staging, world.size)]
        monitor.trackers = trackers_of(config.manifest, directory, staging)
        if config.metrics_address:
            monitor.listeners.append(PrometheusMetrics(registry, world, trainer.runner.dtype, loaded.shape.flops))
        if is_in_a_pod():
            monitor.listeners.append(GracePeriodWarning())
    if has_compiled_blocks(trainer.runner.model):
        (cache := CompileCache(spec, world.device)).load()
        if config.topology.node == 0 and (world.is_rank0 or world.device.type == "cuda"):
            monitor.listeners.append(cache)
    stateful: list[Stateful] = [run.loader, trainer.scale, *filter(None, [trainer.objective.reference])]
    return TrainLoop(
        world=world,
        loader=run.loader,
        trainer=trainer,
        evaluator=run.evaluator,
        scorers=scorer_digests(config.manifest),
        state=TrainState(trainer.strategy, History(run.loader.total), _early_stopper(spec, run.loader), stateful),
        base_weights=loaded.base_weights,
        directory=directory,
        checkpointer=checkpointer,
        checkpoint_spec=spec.checkpoint,
        monitor=monitor,
    )


def _run(config: WorkerConfig, run: _Checked, loop: TrainLoop) -> RunRecord | None:
    """Run the loop, and record the end of training. Returns that record, or None if a signal came."""
    world, monitor = loop.world, loop.monitor
    if world.device.type == "cpu":
        allocator.keep_freed_memory()
    with _deferring_sigterm() as signalled:
        step = loop.run(run.checkpoint, signalled)
        if isinstance(run.splits.train, Stream):
            run.splits.train.log_counts()
        if step is None:
            return None
        monitor.close()
        monitor.report = monitor.report.of_step(step, parse_metrics(loop.state.history.text()))
        report = monitor.report.model_copy(update={"resumed_step": None})
        finished = Finished(
            step=step, selection=step_selection(config.manifest.spec), scorers=loop.scorers, report=report
        )
        record = run.record.model_copy(update={"finished": finished})
        if run.record.finished:
            world.on_rank0(lambda: config.staging.write_text(config.directory / METRICS, loop.state.history.text()))
        # A node that has succeeded is not started again. So all wait for this, after which node 0 can export alone.
        world.on_rank0(lambda: _write_record(config, record))
    return None if signalled() else record


def _early_stopper(spec: Spec, loader: BatchLoader) -> EarlyStopper:
    return EarlyStopper(spec.evaluation.early_stopping, spec.evaluation.every or loader.per_epoch, loader.total)


def _try_model(base: ModelSource, device: torch.device, dtype: torch.dtype) -> None:
    """Raise what loading the model and choosing its trained layers would raise."""
    TrainableParams(base.load(), base, None, device, dtype)


def _record_start(config: WorkerConfig, record: RunRecord, images: dict[str, str]) -> None:
    """Make the first changes to the run directory, now that every input has been found good."""
    directory, staging = config.directory, config.staging
    staging.discard(directory / RESULT)
    if images:  # They are too many for run.json.
        staging.write_text(directory / IMAGES, json.dumps(images, indent=0) + "\n")
    else:
        staging.discard(directory / IMAGES)
    staging.write_text(directory / JOB, config.manifest.to_yaml())
    _write_record(config, record)


def _write_record(config: WorkerConfig, record: RunRecord) -> None:
    config.staging.write_text(config.directory / RECORD, record.to_json(indent=2) + "\n")


@contextmanager
def _deferring_sigterm() -> Iterator[Callable[[], bool]]:
    """Make SIGTERM set a flag, so that the loop can save first. Outside it there is nothing to save."""
    received: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield lambda: bool(received)
    if not received:  # A second signal must not cut short the report of the first.
        signal.signal(signal.SIGTERM, previous)

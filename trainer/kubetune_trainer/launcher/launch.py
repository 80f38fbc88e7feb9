"""Runs one attempt on one node. It is what `kubetune run` does, on a laptop and in a pod alike."""

import logging
import signal
from contextlib import suppress
from dataclasses import dataclass, field

from kubetune_api.errors import FencedError, KubetuneError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Report, Result
from kubetune_api.runid import run_id
from kubetune_trainer.inputs import upstream
from kubetune_trainer.launcher import outcomes
from kubetune_trainer.launcher.disk_full import explain_full_disk
from kubetune_trainer.launcher.workers import STOP_SIGNALS, collector_paused, is_told_to_stop, run_workers
from kubetune_trainer.lifecycle import takeover
from kubetune_trainer.lifecycle.completion import existing_result, finished_run
from kubetune_trainer.lifecycle.defaults import as_begun
from kubetune_trainer.lifecycle.worker_config import WorkerConfig
from kubetune_trainer.runtime.topology import Topology
from kubetune_trainer.storage.rundir import RESULT, RunDirectory
from kubetune_trainer.storage.staging import Attempt, Staging
from kubetune_trainer.telemetry.monitor import Monitor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    processes: int = 1
    overwrite: bool = False
    attempt: Attempt = field(default_factory=Attempt)
    metrics_address: tuple[str, int] | None = None


def launch(manifest: Manifest, directory: RunDirectory, options: Options) -> Result:
    """Run the attempt to its result. It leaves SIGTERM and SIGINT blocked, so that the caller can report that."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    topology = Topology.from_environment(options.processes)
    name = run_id(manifest.spec)
    try:
        if is_told_to_stop():
            return outcomes.interrupted(Report(run_id=name + takeover.expected_suffix(directory, manifest)))
        suffix = takeover.owners_suffix(directory, manifest, options.attempt)
        directory, name = directory.with_suffix(suffix), name + suffix
        manifest = manifest if options.overwrite else as_begun(manifest, directory)
        result = _attempt(manifest, directory, name, topology, options)
        return outcomes.for_the_scheduler(result.model_copy(update={"run_id": name}))
    except (KubetuneError, OSError) as error:
        return explain_full_disk(outcomes.failed(Report(run_id=name), error), directory, manifest)


def _attempt(manifest: Manifest, directory: RunDirectory, name: str, topology: Topology, options: Options) -> Result:
    writes, record = topology.node == 0, None if options.overwrite else finished_run(directory, manifest)
    if record and record.finished:
        if not writes:
            return outcomes.succeeded(record.finished.report.with_nothing_trained(), {})
        if result := existing_result(directory, manifest, record.finished):
            log.info("%s is already finished", directory.root)
            with suppress(OSError):
                upstream.mark_as_latest(directory, manifest.name)
            return result
        log.info("Training is already finished. Checking the export")
        topology = Topology()  # One process exports, and waits for no other node.

    if is_told_to_stop():  # A claim would fence an attempt that may still be saving, and this one will not train.
        return outcomes.interrupted(Report())
    if writes:
        staging = takeover.claim(directory, manifest, options.attempt, options.overwrite)
    else:
        staging = Staging.unclaimed(directory.root)
    log.info("Run directory: %s", directory.root)
    config = WorkerConfig(
        manifest, directory, staging, topology, options.metrics_address, name, options.overwrite, record
    )
    result = explain_full_disk(run_workers(config, _train), directory, manifest)
    if result.progress is None and (checkpoint := directory.newest_checkpoint()):
        result = result.model_copy(update={"checkpoint": checkpoint, "steps": checkpoint.step})
    if writes and not (directory / RESULT).exists():  # If the earlier one still stands, nothing was changed.
        try:
            staging.write_text(directory / RESULT, result.to_json(indent=2) + "\n")
        except (FencedError, OSError) as error:
            if result.outcome == "Succeeded":  # A failure's own cause says more than this one.
                failure = outcomes.failed(Report(checkpoint=result.checkpoint), error)
                return explain_full_disk(failure, directory, manifest)
    return result


def _train(config: WorkerConfig, local_rank: int, monitor: Monitor) -> Result:
    with collector_paused():
        from kubetune_trainer.session import run_worker

    if run_worker(config, local_rank, monitor):
        return outcomes.succeeded(monitor.report, monitor.exports)
    return outcomes.interrupted(monitor.report)

"""One attempt at a run, on one node. It is what `kubetune run` does, on a laptop and in a pod alike."""

import logging
import signal
from dataclasses import dataclass, field

from kubetune_api.errors import FencedError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Report, Result
from kubetune_trainer import outcomes
from kubetune_trainer.assignment import Assignment
from kubetune_trainer.parallel.topology import Topology
from kubetune_trainer.storage.rundir import RESULT, RunDirectory
from kubetune_trainer.storage.staging import Attempt, Staging
from kubetune_trainer.workers import STOP_SIGNALS, run_workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    processes: int = 1
    overwrite: bool = False
    attempt: Attempt = field(default_factory=Attempt)
    metrics_address: tuple[str, int] | None = None


def launch(manifest: Manifest, directory: RunDirectory, options: Options) -> Result:
    """It takes over the process's stop signals, and leaves them blocked so that the result can be reported."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    topology = Topology.from_environment(options.processes)
    if not options.overwrite and (result := directory.finished(manifest)):
        log.info("%s is already finished", directory.root)
        return result

    writes = topology.node == 0
    staging = (
        directory.claim(manifest, options.attempt, options.overwrite) if writes else Staging.unclaimed(directory.root)
    )
    log.info("Run directory: %s", directory.root)
    result = run_workers(Assignment(manifest, directory, staging, topology, options.metrics_address))
    if result.progress is None and (checkpoint := directory.newest_checkpoint()):
        result = result.model_copy(update={"checkpoint": checkpoint, "steps": checkpoint.step})
    if writes:
        try:
            staging.write_text(directory / RESULT, result.to_json(indent=2) + "\n")
        except (FencedError, OSError) as error:
            if result.outcome == "Succeeded":  # A failure's own cause says more than this one.
                return outcomes.failed(Report(run_id=result.run_id, checkpoint=result.checkpoint), error)
    return result

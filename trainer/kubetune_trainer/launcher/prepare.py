"""Runs `kubetune prepare` in a worker process, so that a signal, a hang or a crash ends it as it would a run."""

import signal
from functools import partial

from kubetune_api.errors import KubetuneError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Report, Result
from kubetune_api.runid import run_id
from kubetune_trainer.launcher import outcomes
from kubetune_trainer.launcher.disk_full import explain_full_disk
from kubetune_trainer.launcher.workers import STOP_SIGNALS, collector_paused, run_workers
from kubetune_trainer.lifecycle import takeover
from kubetune_trainer.lifecycle.defaults import as_begun
from kubetune_trainer.lifecycle.worker_config import WorkerConfig
from kubetune_trainer.runtime.topology import Topology
from kubetune_trainer.storage import volume
from kubetune_trainer.storage.rundir import RunDirectory
from kubetune_trainer.storage.staging import Staging
from kubetune_trainer.telemetry.monitor import Monitor


def launch_prepare(manifest: Manifest, directory: RunDirectory, download: bool) -> Result:
    """Check the job and fill its caches. The run directory is only read, so an attempt may be running in it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    suffix = takeover.expected_suffix(directory, manifest)
    directory, name = directory.with_suffix(suffix), run_id(manifest.spec) + suffix
    try:
        manifest = as_begun(manifest, directory)
        if (record := directory.record()) and record.run_id == run_id(manifest.spec) and directory.holds_work():
            return outcomes.prepared(Report(run_id=name), "the run has already begun")
        takeover.check_claim(directory, manifest, overwrite=False)
        volume.check_through_cache(directory.root)
        config = WorkerConfig(manifest, directory, Staging.unclaimed(directory.root), Topology(), None, name)
        result = run_workers(config, partial(_prepare, download=download))
    except (KubetuneError, OSError) as error:
        result = outcomes.failed(Report(run_id=name), error)
    return explain_full_disk(result, directory, manifest)


def _prepare(config: WorkerConfig, _local_rank: int, monitor: Monitor, download: bool) -> Result:
    with collector_paused():
        from kubetune_trainer.session import prepare_run

    prepare_run(config, download)
    return outcomes.prepared(monitor.report, "the model and the data are ready" if download else "the job can start")

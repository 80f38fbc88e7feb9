"""The operator's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kubetune_api.status import Phase, Status
from kubetune_api.upstream import SUSPENDED, WAITING

# Each is a series from the job's start, or increase() would miss the first restart for that reason.
_USUAL_REASONS = (
    *("PodDeleted", "ChildDeleted", "Interrupted", "EvictionByEvictionAPI", "PreemptionByScheduler", "NodeLost"),
    *("TerminationByKubelet", "DeletionByTaintManager", "PodRejected", "Unschedulable", "Evicted", "OOMKilled"),
    *("OutOfMemory", "DiskFull", "CudaError", "NcclError", "Stalled", "PeerLost", "Unreachable", "Crashed", "Error"),
)


class Metrics(Collector):
    """The series of a job come from its status, so they outlast the operator and go when the job goes."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[str, str], tuple[Phase | None, dict[str, int], bool, float | None]] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.recovery = Histogram(
            "kubetune_job_recovery_seconds",
            "Time from seeing an attempt lost until every pod of the next one runs.",
            buckets=(2, 5, 10, 20, 30, 60, 120, 300, 600, 1800),
            registry=self.registry,
        )
        self.duration = Histogram(
            "kubetune_reconcile_duration_seconds", "Time of one reconcile of one job.", registry=self.registry
        )
        self.errors = Counter(
            "kubetune_reconcile_errors_total", "Reconciles that failed and were tried again.", registry=self.registry
        )

    def remember(self, namespace: str, name: str, status: Status) -> None:
        zeros = dict.fromkeys(_USUAL_REASONS if status.phase in ("Pending", "Running", "Restarting") else (), 0)
        eval_loss = status.progress.eval_loss if status.progress else None
        awaits = any(condition.reason in (WAITING, SUSPENDED) for condition in status.conditions)
        self._jobs[namespace, name] = (status.phase, zeros | status.restarts_by_reason, awaits, eval_loss)

    def forget(self, namespace: str, name: str) -> None:
        self._jobs.pop((namespace, name), None)

    def collect(self) -> Iterator[Metric]:
        jobs = self._jobs.copy()  # a scrape has a thread of its own
        counts = Tally(phase for phase, *_ in jobs.values())
        phases = GaugeMetricFamily("kubetune_jobs", "FineTuneJobs in each phase.", labels=["phase"])
        for phase in get_args(Phase):
            phases.add_metric([phase], counts[phase])
        yield phases
        each = GaugeMetricFamily(
            "kubetune_job_phase", "1 for the phase that a job is in.", labels=["job_namespace", "job_name", "phase"]
        )
        for (namespace, name), (current, *_) in jobs.items():
            for phase in get_args(Phase):
                each.add_metric([namespace, name, phase], int(phase == current))
        yield each
        awaiting = GaugeMetricFamily(
            "kubetune_job_awaiting_upstream",
            "1 while a job waits for the one that its model.fromJob names to finish.",
            labels=["job_namespace", "job_name"],
        )
        for (namespace, name), (_, _, awaits, _) in jobs.items():
            if awaits:
                awaiting.add_metric([namespace, name], 1)
        yield awaiting
        restarts = CounterMetricFamily(
            "kubetune_job_restarts_total",
            "Attempts that were lost and tried again.",
            labels=["job_namespace", "job_name", "reason"],
        )
        for (namespace, name), (_, by_reason, *_) in jobs.items():
            for reason, count in by_reason.items():
                restarts.add_metric([namespace, name, reason], count)
        yield restarts
        losses = GaugeMetricFamily(
            "kubetune_job_eval_loss",
            "The last validation loss, or that of the exported step.",
            labels=["job_namespace", "job_name"],
        )
        for (namespace, name), (*_, loss) in jobs.items():
            if loss is not None:
                losses.add_metric([namespace, name], loss)
        yield losses

"""The operator's whole policy, as a pure function: what is observed -> the status, and what to do.

The status is written before anything is done, and every action follows from the written status. The operator may
therefore be killed between any two API calls. An attempt goes through these states:

    recorded -> created -> ending -> stopped

and the next one is recorded only when no pod of an earlier one may still write.
"""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Final

from kubetune_api.records import Saved
from kubetune_api.runid import run_id
from kubetune_api.spec import Spec
from kubetune_api.status import BackendName, Child, Ending, Failure, Model, Phase, Status
from kubetune_operator import endings, presentation, storage, untrusted
from kubetune_operator.backends import BACKENDS, Attempt
from kubetune_operator.identity import digest
from kubetune_operator.observation import Observation, Why
from kubetune_operator.resources import PODS, Action, Delete
from kubetune_operator.settings import Settings

PATIENCE: Final = timedelta(seconds=15)
"""How long a child's controller has to wind it up. Deleting the child is faster, but takes the logs with it."""
RESYNC_SECONDS: Final = 300
INVALID: Final = "InvalidSpec"
"""The reason of a refusal that only an edit can heal."""

_CHARGED = ("Fault", "Symptom")
"""The causes that count against cluster.maxRestarts."""
_MAX_REASONS = 32
_MAX_MERGE_EVENTS = 20
_SUSPENDED = Why("Suspended", "Set spec.suspend to false to go on from the last checkpoint.")


@dataclass(frozen=True)
class Event:
    why: Why
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    status: Status
    events: tuple[Event, ...]
    actions: tuple[Action, ...]
    recheck_seconds: float
    """When to look again if nothing happens."""


def decide(seen: Observation, settings: Settings, now: datetime) -> Decision:
    return _Pass(seen, settings, now).decision()


def backoff(failures: int) -> timedelta:
    """The first failure is tried again at once; later ones after 10 seconds, 20, and so on up to 5 minutes."""
    return timedelta(seconds=0 if failures < 2 else min(300, 10 * 2 ** min(failures - 2, 5)))


def spec_hash(spec: Spec) -> str:
    """Changes when the pods would have to change. Defaults are left out, so that an upgrade restarts nothing."""
    values = spec.model_dump(mode="json", exclude_defaults=True, exclude={"suspend"})
    cluster = values.setdefault("cluster", {})
    cluster.pop("maxRestarts", None)
    cluster.setdefault("storage", {}).pop("deleteWithJob", None)
    return digest(json.dumps(values, sort_keys=True))


def export_hash(spec: Spec) -> str:
    return digest(spec.export.model_dump_json(exclude_defaults=True))


def _gave_up(ending: Ending) -> Why:
    if ending.cause == "Fatal":
        return Why(ending.reason, ending.message)
    return Why("TooManyFailures", f"The restarts that cluster.maxRestarts allows are used up. {ending.message}")


class _Pass:
    """One decision in the making. `status` starts as the job's, and each step revises it."""

    def __init__(self, seen: Observation, settings: Settings, now: datetime) -> None:
        self.seen, self.settings, self.now = seen, settings, now
        self.job, self.spec, self.status = seen.job.identity, seen.job.spec, seen.job.status
        self.cluster = seen.job.cluster
        self.events: list[Event] = []
        self.actions: list[Action] = []
        self.recheck = settings.poll_seconds

        present = {pod.uid for pod in seen.pods}
        known = [*seen.pods, *(pod for pod in seen.departed if pod.uid not in present)]
        self.pods = [pod for pod in known if pod.attempt == self.status.attempt]
        self.present = {pod.uid for pod in self.pods} & present
        self.live = [pod for pod in seen.pods if endings.is_live(pod, now)]
        self.child = next((child for child in seen.children if child.attempt == self.status.attempt), None)
        self.run_dir = self.job.run_dir(self.status.run_id or "")

    def decision(self) -> Decision:
        self._note_reports()
        record = self.status.child
        outlook = self._follow(record) if record and not record.stopped else None
        phase, why = outlook or self._next()
        self._tidy()
        self._present(phase, self._clean(why))
        recheck = RESYNC_SECONDS if phase in ("Succeeded", "Failed", "Suspended") else self.recheck
        return Decision(self.status, tuple(self.events), tuple(self.actions), recheck)

    # The attempt under way

    def _note_reports(self) -> None:
        """Take in what the trainers say about this run. A new checkpoint forgives the failures before it."""
        last_words = [pod.exit.result for pod in sorted(self.pods, key=lambda pod: -pod.node) if pod.exit]
        for report in (self.seen.report, *last_words):
            if report is None or report.run_id != self.status.run_id:
                continue
            if report.progress and report.progress.step:
                self._set(progress=report.progress)
            if saved := self._newer(report.checkpoint, self.status.checkpoint):
                self._set(checkpoint=saved, failures=0)
            if saved := self._newer(report.snapshot, self.status.snapshot):
                self._announce_merges(saved.step)
                self._set(snapshot=saved)

    def _newer(self, saved: Saved | None, before: Saved | None) -> Saved | None:
        is_ours = saved and saved.path.startswith(f"{self.run_dir}/")
        return saved if saved and is_ours and (before is None or saved.step > before.step) else None

    def _announce_merges(self, newest: int) -> None:
        """Several may fall between two reports, but their steps follow from the spec."""
        if not isinstance(self.spec, Spec) or not self.spec.relora or run_id(self.spec) != self.status.run_id:
            return
        every, known = self.spec.relora.every, self.status.snapshot.step if self.status.snapshot else 0
        for step in range(known + every, newest + 1, every)[-_MAX_MERGE_EVENTS:]:
            self.events.append(Event(Why("Merged", f"Merge {step // every}: the base has the adapter of step {step}.")))

    def _follow(self, record: Child) -> tuple[Phase, Why] | None:
        """The phase while the attempt lasts, or None once it is over."""
        ending = endings.find_ending(record, self.child, self.pods, self.present, self.run_dir, self.now)
        ending = ending or self._called_off(record)
        if ending is None:
            return self._sustain(record)
        why = self._clean(Why(ending.reason, ending.message))
        ending = ending.model_copy(update={"reason": why.reason, "message": why.message})
        self._set(child=record.model_copy(update={"ending": ending}))
        for pod in self.pods:
            if path := endings.exported(pod, self.run_dir):
                self._set(model=Model(claim_name=record.claim_name, path=path))
        if self._wind_up(ending):
            self._conclude(record, ending)
            return None
        self.recheck = min(self.recheck, 1)
        if ending.cause in ("Finished", "Fatal") or ending.reason == "Suspending":
            return self.status.phase or "Pending", why
        return "Restarting", why

    def _called_off(self, record: Child) -> Ending | None:
        if isinstance(self.spec, Spec) and self.spec.suspend:
            return Ending(cause="Requested", reason="Suspending", message="Saving a checkpoint.", time=self.now)
        if self._is_outdated(record):
            message = "The spec was edited. Saving a checkpoint before starting again."
            return Ending(cause="Requested", reason="Edited", message=message, time=self.now)
        if (refusal := self.seen.refusal) and refusal.reason == INVALID and self.child is None:
            return Ending(cause="Fatal", reason=refusal.reason, message=refusal.message, time=self.now)
        return None

    def _sustain(self, record: Child) -> tuple[Phase, Why]:
        phase = self._starting_phase()
        if self.child is None:
            self._create(record)
            if self.seen.refusal:
                return phase, self._held_up(self.seen.refusal)
            # The last refusal stays on show, so that trying again does not make the status flicker.
            return phase, presentation.ready(self.status.conditions) or self._starting(record)
        self._set(child=record.model_copy(update={"uid": self.child.uid, "pod_uids": sorted(self.present)[:1000]}))
        if sum(bool(pod.address or pod.exit) for pod in self.pods) >= record.nodes:
            return "Running", Why("Running", f"Attempt {self.status.attempt} is running as {record.name}.")
        for pod in self.pods:
            if pod.obstacle:
                message = f"Pod {pod.name} cannot start: {pod.obstacle.message}"
                return phase, self._held_up(Why(pod.obstacle.reason, message))
        return phase, self._starting(record)

    def _wind_up(self, ending: Ending) -> bool:
        """Free the attempt's pods. True once none is left running, and none can be started."""
        running = [pod for pod in self.live if pod.uid in self.present]
        untold = [pod for pod in running if pod.deadline is None]
        if self.child and self.child.final and not untold:
            return not running
        has_logs = ending.cause not in ("Requested", "Disruption") and any(pod.exit for pod in self.pods)
        if self.child and has_logs and self.now < ending.time + PATIENCE:
            return False
        if self.child:
            self.actions.append(Delete(BACKENDS[self.child.backend].resource, self.child.name))
        self.actions += [Delete(PODS, pod.name) for pod in untold]
        return not self.child and not running

    def _conclude(self, record: Child, ending: Ending) -> None:
        """Count the attempt's ending. This happens once, in the write that marks it as stopped."""
        self._set(child=record.model_copy(update={"ending": ending, "stopped": True, "pod_uids": []}))
        if ending.cause == "Finished":
            self._set(completion_time=self.now)
        if ending.cause in ("Finished", "Requested"):
            return
        failure = Failure(reason=ending.reason, message=ending.message, attempt=self.status.attempt, time=ending.time)
        failures = self.status.failures + (ending.cause in _CHARGED)
        self._set(last_failure=failure, failures=failures)
        self.events.append(Event(Why(ending.reason, ending.message), warning=True))
        exhausted = ending.cause in _CHARGED and failures > self.cluster.max_restarts
        if self._is_outdated(record):
            self._set(failures=0)  # the edit may be the cure
        elif ending.cause == "Fatal" or exhausted:
            self._set(completion_time=self.now)
        else:
            by_reason = self.status.restarts_by_reason
            reason = ending.reason if ending.reason in by_reason or len(by_reason) < _MAX_REASONS else "Other"
            by_reason = by_reason | {reason: by_reason.get(reason, 0) + 1}
            self._set(restarts=self.status.restarts + 1, restarts_by_reason=by_reason)

    # Between attempts

    def _next(self) -> tuple[Phase, Why]:
        if not isinstance(self.spec, Spec):
            return "Failed", self.spec
        self._turn_to(self.spec)
        if model := self.status.model:
            return "Succeeded", Why("Succeeded", f"The model is in {model.path} on claim {model.claim_name}.")
        ending = self.status.child.ending if self.status.child else None
        if self.status.completion_time and ending:
            return "Failed", _gave_up(ending)
        if self.spec.suspend:
            return "Suspended", _SUSPENDED
        phase = self._starting_phase()
        if ending and ending.cause in _CHARGED and (due := ending.time + backoff(self.status.failures)) > self.now:
            self.recheck = (due - self.now).total_seconds()
            return phase, Why("BackOff", f"Trying again at {due:%H:%M:%S} UTC. {ending.message}")
        if self.live:
            return phase, Why("Stopping", f"Waiting for pod {self.live[0].name} of an earlier attempt to stop.")
        backend = self._backend()
        if isinstance(backend, Why):
            return "Pending", self._held_up(backend)
        if obstacle := self._obstacle():
            return "Pending", self._held_up(obstacle)
        return phase, self._start(self.spec, backend)

    def _turn_to(self, spec: Spec) -> None:
        """Forget what an edit has made untrue."""
        record = self.status.child
        moved = record and record.claim_name != storage.claim_name(self.job, self.cluster)
        if self.status.run_id != run_id(spec) or moved:
            self._set(run_id=run_id(spec), progress=None, checkpoint=None, snapshot=None, model=None)
            self._set(start_time=None, completion_time=None, failures=0)
        elif self.status.model:
            if record and record.export_hash != export_hash(spec):
                self._set(model=None, completion_time=None)
        elif self.status.phase == "Failed" and self.status.observed_generation != self.seen.job.generation:
            self._set(failures=0, completion_time=None)

    def _backend(self) -> BackendName | Why:
        for name in BACKENDS:
            if name in self.seen.backends and self.cluster.backend in ("auto", name):
                return name
        message = (
            "The cluster has no PyTorchJob CRD. Install Kubeflow's Training Operator, or set cluster.backend to job."
        )
        return Why("BackendMissing", message)

    def _obstacle(self) -> Why | None:
        account = self.cluster.service_account_name
        if account and account not in self.settings.service_accounts:
            message = f"cluster.serviceAccountName: an administrator must add {account} to the chart's"
            return Why("ServiceAccountNotPermitted", f"{message} trainer.serviceAccounts.")
        return storage.obstacle(self.job, self.cluster, self.seen.claim)

    def _start(self, spec: Spec, backend: BackendName) -> Why:
        attempt = self.status.attempt + 1
        record = Child(
            name=self.job.child_name(attempt),
            backend=backend,
            nodes=self.cluster.nodes,
            claim_name=storage.claim_name(self.job, self.cluster),
            spec_hash=spec_hash(spec),
            export_hash=export_hash(spec),
        )
        self._set(attempt=attempt, child=record, start_time=self.status.start_time or self.now)
        if self.seen.claim is None:  # what was saved has gone with the last claim
            self._set(progress=None, checkpoint=None, snapshot=None)
        self._create(record)
        self.events.append(Event(self._starting(record)))
        return self._starting(record)

    def _create(self, record: Child) -> None:
        assert isinstance(self.spec, Spec), "an attempt whose spec cannot be read is called off"
        image = self.cluster.image or self.settings.trainer_image
        attempt = Attempt(
            job=self.job, number=self.status.attempt, spec=self.spec, image=image, claim_name=record.claim_name
        )
        self.actions += storage.provide(self.job, self.cluster, self.seen.claim)
        self.actions += BACKENDS[record.backend].launch(attempt)

    # Every time

    def _tidy(self) -> None:
        """Remove the attempts that are over, but for the latest and the last one lost: their logs may be wanted."""
        record, failure, attempt = self.status.child, self.status.last_failure, self.status.attempt
        over = attempt if record and record.stopped else attempt - 1
        kept = [attempt, failure.attempt if failure else None]
        if storage.is_going(self.seen.claim) and not self.status.completion_time:
            kept = []  # even a pod that has ended holds its claim, and the next attempt waits for a new one
        stale = [
            Delete(BACKENDS[child.backend].resource, child.name)
            for child in self.seen.children
            if child.attempt <= over and not (child.final and child.attempt in kept)
        ]
        stale += [Delete(PODS, pod.name) for pod in self.live if pod.attempt <= over and pod.deadline is None]
        self.actions[:0] = stale
        if isinstance(self.spec, Spec):
            self.actions += storage.follow_delete_with_job(self.job, self.cluster, self.seen.claim)

    def _present(self, phase: Phase, why: Why) -> None:
        if phase != self.status.phase and phase in ("Running", "Suspended", "Succeeded", "Failed"):
            self.events.append(Event(Why(phase, why.message), warning=phase == "Failed"))
        generation = self.seen.job.generation
        self._set(
            phase=phase,
            observed_generation=generation,
            conditions=presentation.conditions(self.status.conditions, phase, why, generation, self.now),
            display=presentation.display(self.status.progress, phase),
        )

    def _held_up(self, why: Why) -> Why:
        """Warn of an obstacle when it first appears."""
        why, before = self._clean(why), presentation.ready(self.status.conditions)
        if before is None or before.reason != why.reason:
            self.events.append(Event(why, warning=True))
        return why

    def _starting_phase(self) -> Phase:
        return "Restarting" if self.status.phase in ("Running", "Restarting") else "Pending"

    def _starting(self, record: Child) -> Why:
        kind = BACKENDS[record.backend].resource.kind
        return Why("Starting", f"Starting attempt {self.status.attempt} as {kind} {record.name}.")

    def _is_outdated(self, record: Child) -> bool:
        return not isinstance(self.spec, Spec) or spec_hash(self.spec) != record.spec_hash

    def _clean(self, why: Why) -> Why:
        return Why(untrusted.reason(why.reason), untrusted.message(why.message, self.cluster))

    def _set(self, **fields: Any) -> None:
        self.status = self.status.model_copy(update=fields)

"""Accumulates one decision: the new status, the events and the actions. Each part of the policy revises it."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Final

from kubetune_api.claims import is_placed_by_first_pod
from kubetune_api.identity import digest, mounts_hash
from kubetune_api.inputs import metric_mounts
from kubetune_api.kueue import DEFAULT_QUEUE
from kubetune_api.objects import Reason
from kubetune_api.runid import step_selection
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import ClusterSpec
from kubetune_api.status import Cause, Child, Ending, Phase
from kubetune_api.upstream import at_revision
from kubetune_operator.decide import failure_policy, presentation, upstream
from kubetune_operator.objects import claims, network_policy
from kubetune_operator.objects.backends import BACKENDS, Attempt
from kubetune_operator.objects.resources import Action
from kubetune_operator.observe import untrusted
from kubetune_operator.observe.observation import ChildJob, Observation
from kubetune_operator.settings import Settings

RESYNC_SECONDS: Final = 300
WAITING_SECONDS: Final = 120
"""Between reconciles of a child whose pods have not started. A pod's change or a warning triggers one sooner."""
PATIENCE: Final = timedelta(seconds=15)
"""How long a child's controller has to terminate its pods. Deleting the child is faster, but takes the logs."""
SETTLING: Final = timedelta(seconds=30)
"""How long another controller may take to act on a new object before the status says that it has not."""

_BINDING = timedelta(seconds=2)  # A volume that exists already, and may hold the inputs, is bound within this.

PhaseAndReason = tuple[Phase, Reason]


@dataclass(frozen=True)
class Event:
    why: Reason
    warning: bool = False


class DecisionBuilder:
    def __init__(self, seen: Observation, settings: Settings, now: datetime) -> None:
        self.seen, self.settings, self.now = seen, settings, now
        self.job, self.spec, self.cluster = seen.job.identity, seen.job.spec, seen.job.cluster
        self.own = self.spec.cluster if isinstance(self.spec, Spec) else ClusterSpec()
        """The job's own cluster section, without the administrator's defaults."""
        self.status, self.image = seen.job.status, self.cluster.image or settings.trainer_image
        self.link = upstream.follow(seen)
        if self.link.export and isinstance(self.spec, Spec):
            self.spec = at_revision(self.spec, self.link.export.revision)
        self.refusal = seen.refusal if seen.refusal and seen.refusal.reason != claims.OWNER_REFUSED else None
        """Why the API server would not make what an attempt needs."""
        self.events: list[Event] = []
        self.actions: list[Action] = []
        self.requeue_seconds: float = RESYNC_SECONDS
        self.holds_child = False
        """Whether the last attempt's child is kept for the next."""

        record, present = self.status.child, {pod.uid for pod in seen.pods}
        name, chosen = (record.name, record.pod_uids) if record else (None, [])
        known = [*seen.pods, *(pod for pod in seen.departed if pod.uid not in present)]
        self.child = next((child for child in seen.children if child.name == name), None)
        self.pods = [pod for pod in known if (pod.uid in chosen if pod.gated else pod.attempt == self.status.attempt)]
        """The latest attempt's pods, including those that were just deleted."""
        self.present = {pod.uid for pod in self.pods} & present
        self.gated = [pod for pod in seen.pods if pod.gated and pod.child == name and not pod.deadline]
        """The pods that the child has ready for an attempt."""
        self.live = [pod for pod in seen.pods if failure_policy.is_live(pod, now)]
        """The pods of any attempt that may still write."""
        self.ended = [pod for pod in seen.pods if pod.exit and not pod.deadline]
        """The pods of any attempt that are there for their logs."""

    @property
    def queue(self) -> str | None:
        """The LocalQueue for a new child."""
        return self.cluster.queue or (DEFAULT_QUEUE if DEFAULT_QUEUE in (self.seen.queues or ()) else None)

    @property
    def unbound_claims(self) -> frozenset[str]:
        """The claims that a pod with no GPU could tie to a place where the job cannot run."""
        found = (*filter(None, [self.seen.claim]), *self.seen.other_claims)
        return frozenset(claim["metadata"]["name"] for claim in found if is_placed_by_first_pod(claim))

    @property
    def placement_hash(self) -> str:
        """Two hashes, with a dot between: of the cluster fields that the job sets, and of all that places its pods."""
        own, whole = (_for_pods(c.model_dump(mode="json", exclude_unset=True)) for c in (self.own, self.cluster))
        parts = (own, [whole, self.queue])
        return ".".join(digest(json.dumps(part, sort_keys=True)) for part in parts)

    @property
    def run_dir(self) -> str:
        return self.job.run_dir(self.status.run_id or "")

    @property
    def plain_run_id(self) -> str:
        """The status's run id, without the suffix that the trainer may have given its directory."""
        return (self.status.run_id or "").partition("-")[0]

    def set(self, **fields: Any) -> None:
        self.status = self.status.model_copy(update=fields)

    def set_child(self, **fields: Any) -> None:
        assert self.status.child
        self.set(child=self.status.child.model_copy(update=fields))

    def forget_progress(self) -> None:
        self.set(progress=None, evaluations=None, checkpoint=None, snapshot=None, model_digest=None)

    def requeue_after(self, seconds: float) -> None:
        self.requeue_seconds = min(self.requeue_seconds, seconds)

    def clean(self, why: Reason) -> Reason:
        return Reason(untrusted.reason(why.reason), untrusted.message(why.message, self.cluster))

    def blocked_by(self, why: Reason) -> Reason:
        """Emit a warning event when a blocker first appears, and return its reason."""
        inherited = self.settings.defaults.cluster.keys() - self.own.model_dump(exclude_unset=True).keys()
        if named := sorted(field for field in inherited if f".{field}" in why.message):
            why = Reason(why.reason, f"{why.message} The chart's trainer.defaults sets {', '.join(named)}.")
        why, before = self.clean(why), presentation.ready(self.status.conditions)
        if before is None or before.reason != why.reason:
            self.events.append(Event(why, warning=True))
        return why

    def ending(self, cause: Cause, why: Reason) -> Ending:
        return Ending(cause=cause, reason=why.reason, message=why.message, time=self.now)

    def create(self, record: Child) -> None:
        assert isinstance(self.spec, Spec), "an attempt whose spec cannot be read is called off"
        self.actions += claims.provide(self.job, self.cluster, self.own.storage, self.image, self.seen.claim)
        self.requeue_after(self.settings.poll_seconds if self.refusal else SETTLING.total_seconds() + 1)
        if record.prepares and self._is_claim_new():
            self.requeue_after(self.settings.poll_seconds if self.refusal else 1)
            return
        attempt = Attempt(
            job=self.job,
            number=self.status.attempt,
            spec=self.spec,
            cluster=self.cluster,
            image=self.image,
            claim_name=record.claim_name,
            upstream=self.link.export,
            queue=record.queue,
            prepares=bool(record.prepares),
            unmounted=self.unbound_claims if record.prepares else frozenset(),
        )
        self.actions += network_policy.provide(self.job, self.settings)
        self.actions += BACKENDS[record.backend].launch(attempt)

    def is_finished(self, child: ChildJob) -> bool:
        """Return whether a child will start no more pods, which its controller says only a second or two later."""
        ended = sum(pod.child == child.name for pod in self.ended)
        return child.final is not None or (ended >= child.nodes and not child.replaces_failed_pods)

    def is_outdated(self, record: Child) -> bool:
        return not isinstance(self.spec, Spec) or spec_hash(self.spec) != record.spec_hash or self.link.is_withdrawn

    @property
    def has_new_upstream_model(self) -> bool:
        """Whether the job that model.fromJob names has moved on from the export that the status records."""
        before, now = self.status.upstream, self.link.export
        return bool(before and before.name == self.seen.job.from_job and before.revision != (now and now.revision))

    @property
    def starting_phase(self) -> Phase:
        return "Restarting" if self.status.phase in ("Running", "Restarting") else "Pending"

    def starting(self, record: Child) -> Reason:
        if record.prepares:
            return Reason("Preparing", f"Checking the model and the data on a CPU, as Job {record.name}.")
        kind = BACKENDS[record.backend].resource.kind
        return Reason("Starting", f"Starting attempt {self.status.attempt} as {kind} {record.name}.")

    def _is_claim_new(self) -> bool:
        if (claim := self.seen.claim) is None:
            return True
        created = datetime.fromisoformat(claim["metadata"]["creationTimestamp"])
        return is_placed_by_first_pod(claim) and self.now < created + _BINDING


def spec_hash(spec: Spec) -> str:
    """Hash what the pods depend on. Defaults are left out, so that an upgrade restarts nothing."""
    values = spec.model_dump(mode="json", exclude_defaults=True, exclude={"suspend"})
    # The CRD of release 0.1.0 filled in these three, which were their defaults.
    if spec.training.epochs == 1:
        _drop(values, "training", "epochs")
    if spec.least_steps:  # Here, leaving the epochs out means another run than one epoch.
        values["leastSteps"] = spec.least_steps
    if spec.training.beta == spec.dependent_defaults()["training", "beta"]:
        _drop(values, "training", "beta")
    if spec.evaluation.max_new_tokens == 64 and not spec.scorers:
        _drop(values, "evaluation", "maxNewTokens")
    return digest(json.dumps(values | {"cluster": _for_pods(values.get("cluster", {}))}, sort_keys=True))


def export_hash(spec: Spec) -> str:
    judging = {"require", "metrics", "metric_rows", "max_new_tokens"} if spec.scorers else {"require"}
    selection = step_selection(spec) | spec.evaluation.model_dump(mode="json", include=judging, exclude_defaults=True)
    selection |= {"changedDefaults": spec.changed_defaults} if spec.changed_defaults else {}  # The run id hides them.
    if scripts := mounts_hash(metric_mounts(spec)):
        selection["volumes"] = scripts
    return digest(spec.export.model_dump_json(exclude_defaults=True) + (json.dumps(selection) if selection else ""))


def _drop(values: dict[str, Any], section: str, field: str) -> None:
    del values[section][field]
    if not values[section]:
        del values[section]


def _for_pods(cluster: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields of a cluster section that only the operator reads."""
    storage = {key: value for key, value in cluster.get("storage", {}).items() if key != "deleteWithJob"}
    left_out = ("maxRestarts", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
    return {key: value for key, value in cluster.items() if key not in left_out} | {"storage": storage}

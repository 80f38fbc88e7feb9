"""The status of a FineTuneJob. It is all that the operator remembers."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from kubetune_api.base import Record
from kubetune_api.defaults import Defaults
from kubetune_api.records import Progress, Saved

Phase = Literal["Pending", "Queued", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]
BackendName = Literal["pytorchjob", "job"]
Cause = Literal["Finished", "Requested", "Fatal", "Fault", "Disruption", "Symptom"]
"""The kinds of ending. Where the pods of an attempt disagree, the earliest in this list is the truth."""


class Condition(Record):
    type: Literal["Succeeded", "Failed", "Ready", "Reconciling", "Stalled"]
    """Succeeded and Failed are for kubectl wait; Ready, Reconciling and Stalled are for kstatus."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""
    observed_generation: int
    """The generation of the spec that the condition describes."""
    last_transition_time: AwareDatetime
    """When the condition's status last changed."""


class Model(Record):
    claim_name: str
    """The claim that holds it."""
    path: str
    """Its folder, with the claim mounted at /workspace. It is the adapter's if no merged model was exported."""


class Upstream(Record):
    name: str
    """The job that model.fromJob names."""
    revision: str
    """Its run id, and the digest of its model. As model.revision, it keeps this job on that model."""
    claim_name: str
    """The claim that holds that model."""


class Failure(Record):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in the trainer's or Kubernetes' words."""
    attempt: int
    """The attempt that it ended."""
    time: AwareDatetime
    """When the operator saw it."""


class Ending(Record):
    cause: Cause
    """Finished: the export is complete. Requested: the job was suspended, edited, prepared or preempted by Kueue, or
    is out of time, or its upstream job runs again. Fatal: trying again cannot help. Fault: it may. Disruption: a pod
    was taken away or turned away. Symptom: a pod hung or lost its peers, and none says why."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    time: AwareDatetime
    """When the operator saw the attempt begin to end."""


class Child(Record):
    name: str
    """Its name."""
    backend: BackendName
    """Its kind."""
    nodes: int
    """How many pods it has."""
    claim_name: str
    """The claim that they mount."""
    spec_hash: str
    """A hash of the settings that they were given."""
    export_hash: str
    """A hash of the export section, and of what selects and judges the exported step. A job that has succeeded runs
    again when that changes."""
    volumes_hash: str | None = None
    """A hash of the volumes from which they read their inputs, if any. Other volumes make another run."""
    placement_hash: str | None = None
    """Hashes of the cluster section, alone and over the administrator's defaults. A child that cannot start is replaced
    when those change."""
    prepares: bool | None = None
    """Whether its one pod only checks, downloads and tokenises the inputs, with no GPU."""
    queue: str | None = None
    """Its LocalQueue. Such a child serves one attempt after another, and so keeps its admission."""
    generation: int | None = None
    """Its generation when the attempt's pods started. Kueue raises that when it takes them away."""
    uid: str | None = None
    """Its uid, once it has been seen. From then on it is never created again."""
    pod_uids: Annotated[list[str], Field(max_length=1000)] = []
    """The pods seen so far. The attempt ends when one of them goes."""
    answered: bool = False
    """Whether the pod of node 0 has ever answered when polled for its progress."""
    silent_since: AwareDatetime | None = None
    """When that pod stopped answering."""
    ending: Ending | None = None
    """Why the attempt is ending, or has ended."""
    stopped: bool = False
    """Whether the attempt is over: no pod of it still runs, and its ending has been counted."""


class Display(Record):
    step: str | None = None
    """The step, of the total."""
    loss: str | None = None
    """The loss, rounded."""
    eta: str | None = None
    """The time left."""


class Status(Record):
    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    phase: Phase | None = None
    """Where the job stands. The Ready condition says why."""
    conditions: Annotated[
        list[Condition],
        Field(
            max_length=8, json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
        ),
    ] = []
    """The phase, in the form that tools wait for."""
    run_id: str | None = None
    """The run, whose folder is /workspace/JOB/RUN_ID. It has a suffix where the folder without one belongs to a job
    with other volumes, or of another namespace."""
    image: str | None = None
    """The image that the next attempt would run. kubetune submit and fetch move files with it."""
    defaults: Defaults | None = None
    """What lies under the job's cluster section, if anything. kubetune submit places the job's volume by it."""
    attempt: int = 0
    """The number of the latest attempt, from 1. Each start of the pods is one, and so is the pod that prepares."""
    prepared: str | None = None
    """The child.specHash whose model and data have been checked on a CPU."""
    restarts: int = 0
    """How many attempts were lost and tried again."""
    restarts_by_reason: Annotated[dict[str, int], Field(max_length=64)] = {}
    """The same, by reason."""
    failures: int = 0
    """Failures in a row with no new checkpoint. The job fails when they exceed cluster.maxRestarts."""
    progress: Progress | None = None
    """How far the run has come."""
    evaluations: dict[str, dict[str, float]] | None = None
    """By split, the loss and metrics of its last evaluation. Once training has ended, those of the exported step."""
    upstream: Upstream | None = None
    """The export that the run starts from, under model.fromJob."""
    checkpoint: Saved | None = None
    """The newest checkpoint."""
    snapshot: Saved | None = None
    """The newest snapshot of the base model. ReLoRA leaves one at each merge."""
    model: Model | None = None
    """The finished model."""
    model_digest: str | None = None
    """A hash of the files of the run's merged model, but for its card."""
    last_failure: Failure | None = None
    """What ended the last attempt that was lost."""
    start_time: AwareDatetime | None = None
    """When the run's first attempt was started."""
    completion_time: AwareDatetime | None = None
    """When the run succeeded or failed."""
    active_since: AwareDatetime | None = None
    """When the clock of cluster.activeDeadlineSeconds last started."""
    active_seconds: int | None = None
    """What that clock had counted before then."""
    child: Child | None = None
    """The PyTorchJob or Job of the latest attempt."""
    display: Display | None = None
    """The progress as kubectl get shows it."""

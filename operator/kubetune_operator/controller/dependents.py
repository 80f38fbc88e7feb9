"""An index from each job to those that name it in model.fromJob, kept from the watch on FineTuneJobs."""

from kubetune_api.identity import Object
from kubetune_operator.objects.resources import Key


class Dependents:
    def __init__(self) -> None:
        self._from_job: dict[Key, str] = {}
        self._states: dict[Key, tuple[object, ...]] = {}

    def on_event(self, job: Object, *, is_deleted: bool) -> list[Key]:
        """Note a version of a job. Returns the jobs to reconcile, of which its mere progress wakes none."""
        metadata, status = job["metadata"], job.get("status", {})
        namespace, name = key = metadata["namespace"], metadata["name"]
        reasons = [condition["reason"] for condition in status.get("conditions", ())[:1]]
        state = (metadata["generation"], status.get("observedGeneration"), status.get("runId"), *reasons)
        before, self._states[key] = self._states.get(key), state
        self._from_job.pop(key, None)
        if is_deleted:
            del self._states[key]
        elif from_job := job.get("spec", {}).get("model", {}).get("fromJob"):
            self._from_job[key] = from_job
        if state == before and not is_deleted:
            return []
        found, names = list[Key](), {name}
        while more := [k for k, v in self._from_job.items() if k[0] == namespace and v in names and k not in found]:
            found += more
            names = {dependent for _, dependent in more}
        return found

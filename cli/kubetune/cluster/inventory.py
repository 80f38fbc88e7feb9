"""The runs on a volume, as their records and the namespace's jobs describe them."""

import json
import math
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubetune.cluster.jobs import current_run_ids, is_active, status_of
from kubetune.cluster.runs_agent import RECORDS, RUN_PATH, SAVED_PATH
from kubetune.cluster.volume import Volume
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.identity import Object
from kubetune_api.records import Finished, Result
from kubetune_api.spec import Spec
from kubetune_trainer.lifecycle.completion import wanted_exports
from kubetune_trainer.storage.rundir import ADAPTER, EXPORTS, METRICS, SNAPSHOTS, RunDirectory

_SECONDS_UNTIL_IDLE = 300
_NOT_METRICS = ("step", "rows", "supervisedTokens")


@dataclass(frozen=True)
class Run:
    job_name: str
    run_id: str
    size: int
    spec: Spec | None
    finished: Finished | None
    result: Result | None
    evaluations: dict[str, dict[str, float]]
    """By split: those of the exported step, or else the latest."""
    exports: dict[str, dict[str, str]]
    """The exports that are whole and of the run's last step, each with its weights' checksums if it has a list."""
    saved: dict[str, int]
    """The size of each checkpoint and snapshot, by its path in the run."""
    adapter_needs: set[str]
    """The snapshots on which adapter/ stands, or may."""
    damage: str | None
    job: Object | None
    """The job whose current run this is."""
    in_progress: bool

    @property
    def path(self) -> str:
        return f"{self.job_name}/{self.run_id}"

    @property
    def export(self) -> str | None:
        """The folder that holds the run's model: the merged one, if it has both."""
        return next((name for name in EXPORTS if name in self.exports), None)

    @property
    def state(self) -> str:
        phase = status_of(self.job).phase if self.job else None
        if self.in_progress:
            return phase if phase and phase not in ("Succeeded", "Failed", "Suspended") else "Running"
        return "Damaged" if self.damage else phase or (self.result.outcome if self.result else "Interrupted")


@dataclass(frozen=True)
class Inventory:
    runs: list[Run]
    usage: dict[str, int]
    """The bytes of the caches and the uploads, and the volume's free and total bytes."""


def take_inventory(volume: Volume, jobs: Sequence[Object]) -> Inventory:
    """`jobs` are those of the namespace that use this volume."""
    survey, by_name = volume.ask_about_runs("survey"), {job["metadata"]["name"]: job for job in jobs}
    for path in survey["runs"]:
        if not RUN_PATH.fullmatch(path):
            raise KubetuneError(f"the pod lists a folder that is no run: {path!r}")
    runs = [_run(path, found, by_name.get(path.partition("/")[0])) for path, found in survey["runs"].items()]
    return Inventory(runs, survey["usage"])


def _run(path: str, found: dict[str, Any], namesake: Object | None) -> Run:
    job_name, run_id = path.split("/")
    spec, finished, result, damage = _read_records(found)
    exports = {
        name: export["weights"]
        for name, export in found["exports"].items()
        if not export["damage"]
        and (export["step"] in (None, finished.step) if finished else export["isNewerThanCheckpoints"])
    }
    damage = damage or next((export["damage"] for export in found["exports"].values() if export["damage"]), None)
    if spec and result and result.outcome == "Succeeded":
        damage = damage or next((f"{name}/ is missing" for name in wanted_exports(spec) if name not in exports), None)
    saved = {name: size for name, size in found["saved"].items() if SAVED_PATH.fullmatch(name)}
    snapshots = {name for name in saved if name.startswith(SNAPSHOTS) and ADAPTER in found["exports"]}
    if isinstance(step := found["adapterSnapshot"], int | None):
        snapshots = {name for name in snapshots if int(name.partition("-")[2]) == step}
    job = namesake if namesake and run_id in current_run_ids(namesake) else None
    # Another namespace or cluster may share the folder. Of its jobs, only their writes can be seen.
    is_written = not namesake and not result and found["idleSeconds"] < _SECONDS_UNTIL_IDLE
    return Run(
        job_name=job_name,
        run_id=run_id,
        size=found["bytes"],
        spec=spec,
        finished=finished,
        result=result,
        evaluations=(finished and finished.report.evaluations) or _latest(found["evaluations"]),
        exports=exports,
        saved=saved,
        adapter_needs=snapshots,
        damage=damage,
        job=job,
        in_progress=is_active(job) if job else is_written,
    )


def _read_records(found: dict[str, Any]) -> tuple[Spec | None, Finished | None, Result | None, str | None]:
    """Read a copy of the records as the trainer does, which knows every release's. The last value is what is wrong."""
    with tempfile.TemporaryDirectory(prefix="kubetune-") as scratch:
        copy = RunDirectory(Path(scratch))
        for name in found["records"].keys() & RECORDS:
            (copy / name).write_text(found["records"][name], encoding="utf-8")
        (copy / METRICS).write_text("".join(json.dumps(line) + "\n" for line in found["evaluations"]))
        try:
            record = copy.record()
        except InputError:
            return None, None, copy.result(), "run.json is damaged, or of a newer kubetune"
        if record is None:
            return None, None, copy.result(), "run.json is missing" if found["saved"] or found["exports"] else None
        with suppress(InputError):
            return copy.manifest().spec, record.finished, copy.result(), None
        return None, record.finished, copy.result(), "job.yaml is missing, damaged or edited"


def _latest(lines: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    return {
        str(line.get("split")): {
            name: value
            for name, value in (line | line["metrics"] if isinstance(line.get("metrics"), dict) else line).items()
            if name not in _NOT_METRICS and type(value) in (int, float) and math.isfinite(value)
        }
        for line in lines
    }

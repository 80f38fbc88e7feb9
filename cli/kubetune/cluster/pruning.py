"""`kubetune runs --prune`. It says what it will remove, asks, and then judges each run again before it acts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import click
from rich.filesize import decimal

from kubetune.cluster.inventory import Inventory, Run, take_inventory
from kubetune.cluster.jobs import is_active, spec_of, status_of
from kubetune.cluster.kubectl import JOBS, Kubectl
from kubetune.cluster.screen import say
from kubetune.cluster.volume import Volume
from kubetune.cluster.workspaces import Workspace, find_workspaces, require_all_read, survey
from kubetune_api.errors import InputError, KubetuneError
from kubetune_api.identity import UID_LABEL, Object
from kubetune_api.inputs import data_paths, in_the_pod, metric_paths, model_names
from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import WORKSPACE
from kubetune_api.upstream import run_of
from kubetune_trainer.lifecycle.completion import wanted_exports

Found = Sequence[tuple[Workspace, Inventory]]

_MOST_NAMED = 6


def prune_runs(
    kubectl: Kubectl, name: str | None, claim: str | None, run_id: str | None, image: str | None, *, ask: bool
) -> None:
    def confirm() -> None:
        if ask and not sys.stdin.isatty():
            raise InputError("there is no terminal on which to ask, so nothing was removed. --yes removes it unasked")
        if ask:
            click.confirm("Remove?", abort=True, err=True)

    workspaces = find_workspaces(kubectl, name, claim, image)
    found = survey(workspaces)
    if run_id:
        require_all_read(workspaces, found)
        _remove_run(found, name, run_id, confirm)
    else:
        _free_checkpoints(found, name, confirm)
        require_all_read(workspaces, found)


def spare_checkpoints(run: Run, runs: Sequence[Run], jobs: Sequence[Object]) -> dict[str, int]:
    """Return the size of each checkpoint and snapshot that the run can do without, by its path in the run."""
    if run.in_progress or run.damage or not (run.spec and run.finished and run.result):
        return {}
    if run.job and status_of(run.job).phase != "Succeeded":
        return {}  # An edit of its export may be waiting, which only a checkpoint can serve.
    if not run.exports.keys() >= {*wanted_exports(run.spec)}:
        return {}
    if any(_continues(spec_of(job), run.path) and not status_of(job).model for job in jobs):
        return {}
    specs = [*(other.spec for other in runs), *map(spec_of, jobs)]
    return {
        name: size
        for name, size in run.saved.items()
        if name not in run.adapter_needs and not any(_reads(spec, f"{run.path}/{name}") for spec in specs)
    }


def free_checkpoints(volume: Volume, jobs: Sequence[Object], agreed: dict[str, dict[str, int]]) -> int:
    """Remove what was agreed and is still spare, where the export matches its checksums. Returns the bytes freed."""
    runs, freed = take_inventory(volume, jobs).runs, 0
    for run in (run for run in runs if run.path in agreed):
        spare = {name: size for name, size in spare_checkpoints(run, runs, jobs).items() if name in agreed[run.path]}
        if why := volume.ask_about_runs("verify", run=run.path)["damage"] if spare else "it has changed meanwhile":
            say(f"{run.path} keeps its checkpoints: {why}")
        else:
            volume.ask_about_runs("free", run=run.path, names=list(spare))
            freed += sum(spare.values())
    return freed


def check_removable(run: Run, jobs: Sequence[Object], pods: Sequence[Object], others: Sequence[Object] = ()) -> None:
    """Raise if a job needs the run. `pods` are the namespace's trainers, and `others` its jobs on any claim."""
    if run.job and run.in_progress:
        raise InputError(f"{run.path} is the current run of a job that has not ended. Suspend or delete the job first")
    if run.job and status_of(run.job).model:
        raise InputError(
            f"{run.path} is the model that the status of job {run.job_name} names. Delete the job first; "
            "its claim stays, unless cluster.storage.deleteWithJob is true"
        )
    if run.in_progress:
        raise InputError(
            f"{run.path} was written to in the last five minutes, maybe by a job of another namespace. Try again later"
        )
    for pod in pods:
        arguments = [word for container in pod["spec"]["containers"] for word in container.get("command", ())]
        if pod["status"]["phase"] in ("Pending", "Running") and f"{WORKSPACE}/{run.path}" in arguments:
            raise InputError(f"pod {pod['metadata']['name']} still runs {run.path}. Try again when it has ended")
    for job in (*jobs, *others):
        spec, export = spec_of(job), status_of(job).upstream
        starts_from_it = export and f"{export.name}/{run_of(export.revision)}" == run.path
        needs_it = starts_from_it or (job in jobs and (_reads(spec, run.path) or _continues(spec, run.path)))
        if needs_it and (is_active(job) or status_of(job).phase != "Succeeded"):
            raise InputError(f"job {job['metadata']['name']} reads from {run.path}. Let it finish, or delete it first")


def _free_checkpoints(found: Found, name: str | None, confirm: Callable[[], None]) -> None:
    plans = []
    for workspace, inventory in found:
        runs = [run for run in inventory.runs if name in (None, run.job_name)]
        plan = {run.path: spare for run in runs if (spare := spare_checkpoints(run, inventory.runs, workspace.jobs))}
        for run in runs:
            if sizes := plan.get(run.path):
                size = decimal(sum(sizes.values()))
                say(f"To remove from {run.path} on claim {workspace.name} ({size}): {_some(list(sizes))}")
            elif run.state == "Damaged" and run.saved:
                say(f"{run.path} keeps its checkpoints: {run.damage}")
        plans += [(workspace, plan)] if plan else []
    if not plans:
        return say("No finished run has a checkpoint to spare. --run RUN_ID removes a whole run")
    say("The models stay. These runs can then not be exported or scored again, continued, or stopped at another step")
    confirm()
    freed = 0
    for workspace, plan in plans:
        with workspace.mounted(writable=True) as volume:
            freed += free_checkpoints(volume, _jobs_now(workspace), plan)
    return print(f"Freed {decimal(freed)}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _remove_run(found: Found, name: str | None, run_id: str, confirm: Callable[[], None]) -> None:
    matches = [
        (workspace, inventory, run)
        for workspace, inventory in found
        for run in inventory.runs
        if run.run_id == run_id and name in (None, run.job_name)
    ]
    if not matches:
        raise InputError(f"there is no run {run_id}{f' of {name}' if name else ''}. Without --prune, this lists them")
    if len(matches) > 1:
        choices = ", ".join(f"{run.job_name} --claim {workspace.name}" for workspace, _, run in matches)
        raise InputError(f"several jobs have a run {run_id}. Name one: {choices}")
    ((workspace, inventory, run),) = matches
    check_removable(run, workspace.jobs, _trainers(workspace), workspace.all_jobs)
    say(f"To remove from claim {workspace.name} ({decimal(run.size)}): {run.path}, which is {run.state}")
    for line in _consequences(run, inventory.runs):
        say(line)
    confirm()
    with workspace.mounted(writable=True) as volume:
        jobs = _jobs_now(workspace)
        if not (now := next((one for one in take_inventory(volume, jobs).runs if one.path == run.path), None)):
            raise KubetuneError(f"{run.path} has been removed meanwhile")
        check_removable(now, jobs, _trainers(workspace), workspace.kubectl.items(JOBS))
        left = volume.ask_about_runs("remove", run=run.path)["left"]
    print(f"Removed {run.path}")
    if left:
        say(f"These files may be yours, and stay in {WORKSPACE}/{run.path}: {', '.join(left[:20])}")


def _consequences(run: Run, runs: Sequence[Run]) -> Iterator[str]:
    if run.export:
        yield "Its model goes too. Files that you added or edited stay"
    if run.job:
        yield f"If job {run.job_name} runs again, it starts from the first step"
    for other in runs:
        if _reads(other.spec, run.path):
            yield f"{other.path} was trained from its files. That run's adapter and checkpoints may need them"


def _reads(spec: Spec | None, folder: str) -> bool:
    """Return whether one of the spec's inputs lies in this folder of the volume."""
    if spec is None:
        return False
    paths = model_names(spec) | data_paths(spec) | metric_paths(spec)
    if spec.model.from_job:
        paths["model.fromJob"] = f"{spec.model.from_job}/{run_of(spec.model.revision)}"
    return any(in_the_pod(path).is_relative_to(in_the_pod(folder)) for path in paths.values())


def _continues(spec: Spec | None, run: str) -> bool:
    return bool(spec and spec.training.continue_from and in_the_pod(spec.training.continue_from) == in_the_pod(run))


def _jobs_now(workspace: Workspace) -> list[Object]:
    return replace(workspace, all_jobs=workspace.kubectl.items(JOBS)).jobs


def _trainers(workspace: Workspace) -> list[Object]:
    return [
        pod
        for pod in workspace.kubectl.items("pods", f"--selector={UID_LABEL}")
        if any(
            one.get("persistentVolumeClaim", {}).get("claimName") == workspace.name for one in pod["spec"]["volumes"]
        )
    ]

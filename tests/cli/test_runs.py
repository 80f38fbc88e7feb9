"""Listing, fetching and pruning the runs on a volume. The runs are real: of this release, and of 0.1.0."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from kubetune.cluster import runs_agent
from kubetune.cluster.kubectl import JOBS, Kubectl
from kubetune.cluster.pruning import prune_runs
from kubetune_api.claims import ACCESS_ANNOTATION
from kubetune_api.identity import MANAGED, UID_LABEL
from kubetune_api.runid import run_id
from tests.operator.manifests import manifest
from tests.support.commands import Command
from tests.support.jobs import Job, digest, sums
from tests.support.models import save_tiny_model

RELEASED, STOPPED = "e6cee74afa", "0123456789"
ARCHIVES = Path(__file__).parents[1] / "trainer/released"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished ReLoRA job, whose adapter stands on one of its snapshots."""
    folder = tmp_path_factory.mktemp("trained")
    spec = {"relora": {"every": 2}, "checkpoint": {"every": 1, "keep": 3}, "data": {"validationFraction": 0.2}}
    job = Job(folder, save_tiny_model(tmp_path_factory.mktemp("tiny")), sums(20), training={"maxSteps": 5}, **spec)
    job.run()
    return job


@pytest.fixture
def run(cluster, trained):
    """That run on the claim of its deleted job, with a finished and an unfinished run of release 0.1.0."""
    metadata = {"labels": MANAGED, "annotations": {ACCESS_ANNOTATION: '{"image": "annotated"}'}}
    cluster.add_claim("job-workspace", metadata, volumeName="disk")
    volume = cluster.folder / "job-workspace"
    for archive, name in (("format-1-finished", RELEASED), ("format-1", STOPPED)):
        shutil.unpack_archive(ARCHIVES / f"{archive}.tar.gz", volume / archive, filter="data")
        shutil.move(volume / archive / "run", volume / "old" / name)
    return Path(shutil.copytree(trained.folder / "run", volume / "job" / run_id(trained.manifest.spec)))


def add_job(cluster, run, phase, **status):
    if phase == "Succeeded":
        status["model"] = {"claimName": "job-workspace", "path": f"/workspace/job/{run.name}/model"}
    return cluster.add_job(manifest("job"), **{"phase": phase, "runId": run.name} | status)


def listed(tune, *arguments):
    return {one["runId"]: one for one in json.loads(tune(0, "runs", "--json", *arguments))["runs"]}


def steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("*"))


def test_one_table_has_every_run_with_what_sets_it_apart(cluster, tune, run):
    (run.parents[1] / ".uploads/a").mkdir(parents=True)
    (run.parents[1] / ".uploads/a/rows").write_text("x" * 2000)
    (run.parents[1] / ".uploads/a/same").hardlink_to(run.parents[1] / ".uploads/a/rows")
    cluster.add_claim("unbound-workspace", {"labels": MANAGED})
    cluster.add_claim("database", volumeName="other")
    runs = listed(tune)
    assert {name: one["state"] for name, one in runs.items()} == {
        run.name: "Succeeded",
        RELEASED: "Succeeded",
        STOPPED: "Interrupted",
    }
    assert runs[RELEASED]["evaluations"]["validation"]["loss"] == pytest.approx(6.1097, abs=1e-3)  # its best step's
    assert (runs[run.name]["differences"]["training.maxSteps"], "task" in runs[run.name]["differences"]) == (5, False)
    assert listed(tune, "job").keys() == {run.name}
    table = tune(0, "runs")
    assert all(words in table for words in ("RUN ID", "loss 6.1097", "training.maxSteps=5", "uploads 2.0 kB")), table
    assert {pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] for pod in cluster.pods} == {
        "job-workspace"
    }


@pytest.mark.parametrize(
    "file", ["run.json", "job.yaml", "model/model.safetensors", "adapter/adapter_model.safetensors"]
)
def test_a_damaged_run_is_listed_beside_the_others_and_keeps_its_checkpoints(tune, run, file):
    (run / file).write_bytes((run / file).read_bytes()[:50] + b"\xff[")
    before, runs = digest(run), listed(tune)
    assert (runs[run.name]["state"], runs[RELEASED]["state"]) == ("Damaged", "Succeeded")
    assert file in runs[run.name]["damage"]
    assert "keeps its checkpoints" in tune(0, "runs", "--prune", "--yes")
    assert digest(run) == before
    tune(0, "runs", "--prune", "--run", run.name, "--yes")
    assert run.name not in listed(tune)


def test_a_pruned_run_is_still_finished_and_its_adapter_still_loads(tune, run, trained, tmp_path):
    old, before = run.parents[1] / "old", digest(run.parents[1])
    assert steps(run / "snapshots") == [2, 4]
    told = tune(2, "runs", "--prune")
    assert all(words in told for words in ("checkpoints/step-00000005", "--yes")), told
    assert digest(run.parents[1]) == before

    assert "Freed" in tune(0, "runs", "--prune", "--yes")
    assert [steps(run / "checkpoints"), steps(run / "snapshots"), steps(old / RELEASED / "checkpoints")] == [
        [],
        [4],
        [],
    ]
    assert steps(old / STOPPED / "checkpoints")
    assert "to spare" in tune(0, "runs", "--prune")
    assert "is already finished" in trained.start(output=run).expect(0).err
    Command("generate", run / "adapter", "What is 1 plus 2?", "--max-new-tokens", 2).expect(0)
    tune(0, "fetch", "job")


def test_a_run_that_starts_while_the_user_is_asked_is_left_alone(cluster, run, monkeypatch):
    def resume_while_asked(*_, **__):
        add_job(cluster, run, "Running")

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("click.confirm", resume_while_asked)
    prune_runs(Kubectl(), "job", None, None, None, ask=True)
    assert steps(run / "checkpoints") == [3, 4, 5]


def test_checkpoints_stay_if_the_model_has_rotted_or_a_job_needs_them(cluster, tune, run):
    weights = (run / "model/model.safetensors").read_bytes()
    (run / "model/model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    assert "does not match its checksum" in tune(0, "runs", "job", "--prune", "--yes")
    assert "is damaged" in tune(1, "fetch", "job")
    (run / "model/model.safetensors").write_bytes(weights)
    add_job(cluster, run, "Running")
    tune(0, "runs", "job", "--prune", "--yes")
    assert steps(run / "checkpoints") == [3, 4, 5]

    add_job(cluster, run, "Succeeded")
    spec = {"model": {"name": f"job/{run.name}/snapshots/step-00000002"}}
    cluster.add_job(manifest("next", cluster={"storage": {"claimName": "job-workspace"}}, **spec), phase="Queued")
    tune(0, "runs", "job", "--prune", "--yes")
    assert (steps(run / "checkpoints"), steps(run / "snapshots")) == ([], [2, 4])
    del cluster.objects[JOBS, "job"]
    assert "job next reads from" in tune(2, "runs", "--prune", "--run", run.name, "--yes")


def test_a_run_stays_for_a_job_that_continues_it_or_starts_from_its_model(cluster, tune, run):
    remove, shared = ("runs", "--prune", "--run", run.name, "--yes"), {"storage": {"claimName": "job-workspace"}}
    cluster.add_job(manifest("next", cluster=shared, training={"continueFrom": f"job/{run.name}"}), phase="Queued")
    tune(0, "runs", "--prune", "--yes")
    assert steps(run / "checkpoints") == [3, 4, 5]
    assert "job next reads from" in tune(2, *remove)
    export = {"name": "job", "revision": f"{run.name}.0123456789", "claimName": "job-workspace"}
    cluster.add_job(manifest("next", model={"name": None, "fromJob": "job"}), phase="Running", upstream=export)
    assert "job next reads from" in tune(2, *remove)


def test_a_run_that_is_in_use_is_not_removed(cluster, tune, run):
    remove, before = ("runs", "job", "--prune", "--run", run.name, "--yes"), digest(run)
    for phase, words in (("Running", "has not ended"), ("Succeeded", "the status of job job names")):
        add_job(cluster, run, phase)
        assert words in tune(2, *remove)
    del cluster.objects[JOBS, "job"]
    spec = {"containers": [{"command": [f"/workspace/job/{run.name}"]}]}
    spec["volumes"] = [{"persistentVolumeClaim": {"claimName": "job-workspace"}}]
    cluster.add(
        "pods", "saving", {"metadata": {"labels": {UID_LABEL: ""}}, "spec": spec, "status": {"phase": "Running"}}
    )
    assert "pod saving still runs" in tune(2, *remove)
    assert digest(run) == before
    (run / "result.json").unlink()
    (run / "metrics.jsonl").touch()
    assert "another namespace" in tune(2, *remove)


def test_removing_a_run_leaves_the_users_files_and_lets_it_start_again(tune, run, trained, tmp_path):
    old = run.parents[1] / "old" / RELEASED
    for folder in (run, old):
        (folder / "model/demo.gguf").write_text("GGUF")
        (folder / "model/README.md").write_text("# Mine")
        (folder / "notes.txt").write_text("Mine")
        shutil.move(folder / "checkpoints", outside := tmp_path / folder.name)
        (folder / "checkpoints").symlink_to(outside)
        assert "model/README.md, model/demo.gguf" in tune(0, "runs", "--prune", "--run", folder.name, "--yes")
        assert digest(folder).keys() == {"model/demo.gguf", "model/README.md", "model/export.json", "notes.txt"}
        assert steps(outside)
        (folder / "checkpoints").unlink()
    assert listed(tune).keys() == {STOPPED}
    assert (trained.run(output=run) / "model/demo.gguf").exists()


def test_the_agent_needs_no_room(run, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    for name in ("write_text", "write_bytes", "mkdir", "rename", "replace", "touch"):
        monkeypatch.setattr(Path, name, full)
    for verb in ("survey", "verify", "free", "remove"):
        runs_agent.serve({"verb": verb, "root": str(run.parents[1]), "run": f"job/{run.name}", "names": ["../.."]})
    assert [path.name for path in run.parents[1].glob("[jo]*")] == ["old"]


def test_a_name_is_never_a_path(tune, run):
    (run.parents[1] / "link").symlink_to(run.parent)
    for name in (f"../job-workspace/job/{run.name}", "job/..", f"link/{run.name}"):
        with pytest.raises(ValueError, match="no run directory"):
            runs_agent.serve({"verb": "remove", "root": str(run.parents[1]), "run": name})
    assert "there is no run .." in tune(2, "runs", "--prune", "--run", "..", "--yes")
    assert "has no run ../old" in tune(2, "fetch", "job", "--run", "../old")
    assert "it is empty" in tune(2, "runs", "", "--prune", "--yes")


@pytest.mark.parametrize("options", [["--yes"], ["--run", "a"], ["--prune", "--json"]])
def test_no_option_is_ignored(tune, options):
    assert "--prune" in tune(2, "runs", *options)


def test_fetch_outlives_the_job(cluster, tune, run, tmp_path):
    tune(0, "fetch", "job")
    assert digest(tmp_path / f"runs/job/fetched-{run.name}/model") == digest(run / "model")
    (pod,), owner = cluster.pods, cluster.created[0]
    assert (pod["spec"]["containers"][0]["image"], pod["metadata"]["ownerReferences"][0]["kind"]) == (
        "annotated",
        "Job",
    )
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"]
    assert (owner["spec"]["parallelism"], owner["spec"]["ttlSecondsAfterFinished"]) == (0, 0)
    assert cluster.names("pods") == cluster.names("Job") == []

    assert f"kubetune fetch old --claim=job-workspace --run={RELEASED}" in tune(2, "fetch", "--claim", "job-workspace")
    assert f"runs/old/fetched-{RELEASED}/model" in tune(0, "fetch", "--run", RELEASED)
    assert "no whole model: it is Interrupted" in tune(1, "fetch", "job", "--run", STOPPED)
    assert "no FineTuneJob old and no claim old-workspace" in tune(2, "fetch", "old")

    del cluster.objects["pvc", "job-workspace"]["metadata"]["annotations"]
    assert "--image" in tune(2, "fetch", "job")
    cluster.add_job(manifest("other"))
    tune(0, "fetch", "job")
    assert cluster.pods[-1]["spec"]["containers"][0]["image"] == "trainer"


def test_fetch_names_an_earlier_model_and_never_takes_it_unasked(cluster, tune, run):
    add_job(cluster, run, "Running", runId="9876543210")
    told = tune(1, "fetch", "job")
    assert all(words in told for words in ("has no model yet", f"--run={run.name}")), told
    add_job(cluster, run, "Succeeded")["metadata"]["generation"] = 2
    assert "has no model yet" in tune(1, "fetch", "job")


@pytest.mark.parametrize("is_released", [False, True])
def test_a_whole_export_is_fetched_though_its_upload_failed(cluster, tune, run, is_released):
    if is_released:
        run = (run.parents[1] / "old" / RELEASED).rename(run.with_name(RELEASED))
    (run / "result.json").write_text('{"outcome": "Failed", "reason": "Unreachable", "message": "", "exitCode": 1}')
    add_job(cluster, run, "Failed")
    assert "is Failed, but its model/ is whole" in tune(0, "fetch", "job")

"""From a laptop to the cluster and back."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.e2e.cluster import FineTuneJob, eventually
from tests.e2e.installation import ROOT, TINY_JOB, place_of
from tests.operator.manifests import manifest, merged
from tests.support.jobs import digest, sums, write_rows

pytestmark = pytest.mark.e2e


@pytest.fixture
def tune(namespace, tmp_path, monkeypatch):
    """Runs `kubectl tune`, with the plugin that the package installs."""
    plugin = tmp_path / "bin/kubectl-tune"
    plugin.parent.mkdir()
    plugin.write_text(f"#!{sys.executable}\nfrom kubetune.main import kubectl_plugin\nkubectl_plugin()")
    plugin.chmod(0o755)
    monkeypatch.setenv("PATH", str(plugin.parent), prepend=":")

    def run(code, *arguments, stdout_only=False):
        command = ["kubectl", "tune", *map(str, arguments), "-n", namespace.name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == code, done.stderr
        return done.stdout if stdout_only else done.stdout + done.stderr

    yield run
    jobs = ("round-trip", "wrong-column", "mended", "other", "refused", "placed-admin", "placed-own-role")
    namespace.kubectl("delete", "ftj", *jobs, "--ignore-not-found")
    namespace.kubectl("delete", "pvc", *(f"{job}-workspace" for job in jobs), "--ignore-not-found", "--wait=false")


@pytest.fixture
def tune_with_own_role(tune, namespace, tmp_path, monkeypatch):
    """As `tune`, for a user who has only the rights that docs/remote.md lists."""
    rules = yaml.safe_load(re.search(r"### Rights.*?```yaml(.*?)```", (ROOT / "docs/remote.md").read_text(), re.S)[1])
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "tuner"}}
    namespace.apply(rbac | {"kind": "Role", "rules": rules})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "tuner"}
    namespace.apply(rbac | {"kind": "RoleBinding", "roleRef": role, "subjects": [role | {"kind": "User"}]})
    config = json.loads(namespace.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"]["as"] = "tuner"
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    def run(code, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
            return tune(code, *arguments)

    return run


@pytest.fixture
def limits(namespace):
    """A LimitRange on CPU, and a quota under which every pod must state its memory."""
    rule = {"type": "Container", "min": {"cpu": "100m"}, "max": {"cpu": 2}, "maxLimitRequestRatio": {"cpu": 4}}
    named = {"apiVersion": "v1", "metadata": {"name": "limits"}}
    namespace.apply(named | {"kind": "LimitRange", "spec": {"limits": [rule]}})
    namespace.apply(named | {"kind": "ResourceQuota", "spec": {"hard": {"limits.memory": "100Gi"}}})
    eventually(lambda: namespace.get("resourcequota", "limits").get("status", {}).get("used"))
    yield
    namespace.kubectl("delete", "limitrange,resourcequota", "limits")


@pytest.mark.usefixtures("limits")
@pytest.mark.long
def test_submit_watch_and_fetch(tune_with_own_role, namespace, tiny_model, tmp_path):
    tune = tune_with_own_role
    shutil.copytree(tiny_model, tmp_path / "base")
    spec = {
        "relora": {"every": 2},
        "data": {"train": [{"path": "my rows.jsonl"}]},
        "training": {"batchSize": 4, "maxSteps": 5},
        "cluster": {"gpusPerNode": 0, "backend": "job", "storage": {"size": "1Gi"}},
    }
    spec["cluster"]["resources"] = {
        "requests": {"cpu": "250m", "memory": "256Mi"},
        "limits": {"cpu": 1, "memory": "2Gi"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest("round-trip", **spec)))
    assert "data.train[0].path: there is no file my rows.jsonl" in tune(2, "submit", "job.yaml")
    assert "no FineTuneJob round-trip" in tune(2, "watch", "round-trip")

    write_rows(tmp_path / "my rows.jsonl", sums(8))
    wrong = manifest("wrong-column", **merged(spec, {"data": {"columns": {"prompt": "absent"}}}))
    wrong["spec"]["cluster"] = spec["cluster"] | {"storage": {"claimName": "round-trip-workspace"}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump_all([manifest("round-trip", **spec), wrong]))
    told = tune(2, "submit", "job.yaml", "--watch")
    assert all(words in told for words in ("step 2: merged", "step 4: merged", "step 5/5", "Succeeded")), told
    assert re.search(r"^wrong-column .* Failed \(InvalidInput\) .*data.columns.prompt=absent", told, re.M), told
    assert told.count("Uploading") == 2  # the model and the rows

    namespace.kubectl("delete", "ftj", "round-trip", "wrong-column")
    tune(0, "fetch", "round-trip")
    (fetched,) = tmp_path.glob("runs/round-trip/fetched-*")
    assert json.loads((fetched / "result.json").read_text())["steps"] == 5
    assert digest(fetched / "model").keys() >= {"config.json", "model.safetensors", "README.md"}
    assert f"Run id: {fetched.name.removeprefix('fetched-')}" in told
    pods = [pod["metadata"] for pod in namespace.find("pods")]
    assert all("deletionTimestamp" in pod for pod in pods if pod["name"].startswith("kubetune-files-"))
    assert not any(job["metadata"]["name"].startswith("kubetune-files-") for job in namespace.find("jobs"))


def write_job(folder, name, rows, **changes):
    """A job on the shared claim, with its own train.jsonl. Returns its file."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    write_rows(folder / "data/train.jsonl", rows)
    spec = merged(TINY_JOB, {"data": {"train": [{"path": "data/*.jsonl"}]}, "training": {"maxSteps": 2}})
    (folder / "job.yaml").write_text(yaml.safe_dump(manifest(name, **merged(spec, changes))))
    return folder / "job.yaml"


def hashes(folder):
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in (folder / "data").iterdir())


def trained_on(volume, status):
    """The hashes of the data files behind a job's model."""
    record = json.loads(volume.read(f"{status['model']['path']}/../run.json"))
    return sorted(value for name, value in record["fingerprints"].items() if name.endswith(".jsonl"))


@pytest.mark.long
def test_each_submit_trains_on_its_own_files(tune, namespace, volume, tmp_path):
    """One job waits while another uploads a file of the same name. That one is mended while it runs, and after."""
    mended, other = FineTuneJob(namespace, "mended"), FineTuneJob(namespace, "other")
    tune(0, "submit", write_job(tmp_path / "other", "other", sums(8, seed=9), suspend=True))
    tune(0, "submit", write_job(tmp_path, "mended", sums(8)))
    first = mended.until_phase("Running")["runId"]
    tune(0, "submit", write_job(tmp_path, "mended", sums(8, seed=1)))
    other.edit(suspend=False)
    second = mended.until_phase("Succeeded")
    assert trained_on(volume, second) == hashes(tmp_path)

    write_rows(tmp_path / "data/more.jsonl", sums(4, seed=2))
    tune(0, "submit", "job.yaml", "--watch")
    assert trained_on(volume, mended.status) == hashes(tmp_path)
    assert len({first, second["runId"], mended.status["runId"]}) == 3
    assert trained_on(volume, other.until_phase("Succeeded")) == hashes(tmp_path / "other")

    assert f"fetched-{second['runId']}" in tune(0, "fetch", "mended", "--run", second["runId"])
    assert "Freed" in tune(0, "runs", "mended", "--prune", "--yes")
    tune(0, "runs", "mended", "--prune", "--run", second["runId"], "--yes")
    runs = {run["runId"]: run for run in json.loads(tune(0, "runs", "mended", "--json", stdout_only=True))["runs"]}
    assert second["runId"] not in runs
    assert (runs[mended.status["runId"]]["state"], runs[mended.status["runId"]]["checkpointBytes"]) == ("Succeeded", 0)

    before = namespace.get("ftj", "mended")
    job = write_job(tmp_path, "mended", sums(8, seed=3))
    assert "which moves the files, cannot run" in tune(1, "submit", job, "--image", "No/Image")
    assert namespace.get("ftj", "mended") == before


def test_a_refused_submit_leaves_nothing(tune, namespace, tmp_path):
    job = write_job(tmp_path, "refused", sums(8), cluster={"storage": {"claimName": None, "size": "1Gi"}})
    job.write_text(job.read_text() + "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: refused}}")
    told = tune(1, "submit", job, "--set", "cluster.storage.storageClassName=misspelt")
    assert all(words in told for words in ("cannot get a volume", "cluster.storage.storageClassName")), told
    left = (("ftj", "refused"), ("configmap", "refused"), ("pvc", "refused-workspace"))
    eventually(lambda: not any(namespace.get(*what) for what in left))


@pytest.mark.parametrize("user", ["admin", "own-role"])
def test_a_new_volume_goes_where_the_job_can_run(user, tune, tune_with_own_role, kueue, namespace, tmp_path):
    """The job is at first stuck on a claim that cannot bind. It stays suspended afterwards, so nothing trains."""
    name, tune = f"placed-{user}", tune if user == "admin" else tune_with_own_role
    storage = {"claimName": None, "size": "1Gi"}
    stuck = write_job(tmp_path, name, sums(8), cluster={"storage": storage | {"storageClassName": "misspelt"}})
    namespace.kubectl("apply", "--filename", stuck)
    eventually(lambda: namespace.get("pvc", f"{name}-workspace"))

    node = "node-1" if user == "admin" else "node-2"
    kueue.queue("gpus", flavors={"only": {"nodeLabels": {"kubernetes.io/hostname": node}}})
    kueue.queue("default", quota={"nvidia.com/gpu": 0})  # It admits only a pod that asks for nothing.
    cluster = {"storage": storage, "gpusPerNode": 1, "queue": "gpus"}
    told = tune(0, "submit", write_job(tmp_path, name, sums(8), cluster=cluster, suspend=True))
    assert "Replacing claim" in told
    assert ("Waiting for a node with 1 x nvidia.com/gpu" in told) == (user == "own-role")
    assert place_of(namespace, f"{name}-workspace").node == node

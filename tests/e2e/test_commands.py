"""From a laptop to the cluster and back."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.e2e.cluster import FineTuneJob
from tests.operator.manifests import manifest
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

    def run(code, *arguments):
        command = ["kubectl", "tune", *map(str, arguments), "-n", namespace.name]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    yield run
    FineTuneJob(namespace, "round-trip").delete()


def test_submit_watch_and_fetch(tune, namespace, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "base")
    spec = {
        "relora": {"every": 2},
        "data": {"train": [{"path": "my rows.jsonl"}]},
        "training": {"batchSize": 4, "maxSteps": 5},
        "cluster": {"gpusPerNode": 0, "backend": "job", "storage": {"size": "1Gi", "deleteWithJob": True}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest("round-trip", **spec)))
    assert "data.train[0].path: there is no file my rows.jsonl" in tune(2, "submit", "job.yaml")
    assert "no FineTuneJob round-trip" in tune(2, "watch", "round-trip")

    write_rows(tmp_path / "my rows.jsonl", sums(8))
    told = tune(0, "submit", "job.yaml", "--watch")
    assert all(words in told for words in ("step 2: merged", "step 4: merged", "step 5/5", "Succeeded")), told

    tune(0, "fetch", "round-trip")
    (fetched,) = tmp_path.glob("runs/round-trip/fetched-*")
    assert json.loads((fetched / "result.json").read_text())["steps"] == 5
    assert digest(fetched / "model").keys() >= {"config.json", "model.safetensors", "README.md"}
    validate = subprocess.check_output([sys.executable, "-m", "kubetune", "validate", tmp_path / "job.yaml"], text=True)
    assert validate.split()[-1] == fetched.name.removeprefix("fetched-")
    pods = [pod["metadata"] for pod in namespace.find("pods")]
    assert all("deletionTimestamp" in pod for pod in pods if pod["name"].startswith("kubetune-files-"))

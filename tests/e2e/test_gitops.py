import json

import pytest

from tests.e2e.cluster import CommandError, FineTuneJob, run
from tests.e2e.installation import BROKEN, TINY_JOB
from tests.operator.manifests import manifest, merged

pytestmark = pytest.mark.e2e


def test_kstatus_waits_for_success_and_sees_failure(namespace, volume, tmp_path):
    """Helm 4 waits with kstatus, the library that Flux uses."""
    if run("helm", "version", "--short").startswith(b"v3"):
        pytest.skip("Helm 3 does not use kstatus")
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: jobs, version: 1.0.0}")
    job, helm = FineTuneJob(namespace, "charted"), ("helm", "--namespace", namespace.name)

    def release(cluster):
        spec = merged(TINY_JOB, {"training": {"maxSteps": 2}, "cluster": {"backend": "job"} | cluster})
        (tmp_path / "templates/job.yaml").write_text(json.dumps(manifest(job.name, **spec), indent=1))
        run(*helm, "upgrade", "--install", "jobs", tmp_path, "--wait", "--timeout=5m")

    try:
        with pytest.raises(CommandError, match="Failed"):
            release({"maxRestarts": 0} | BROKEN)
        assert job.status["phase"] == "Failed"
        release({})
        stored = namespace.get("ftj", job.name)
        assert (stored["status"]["phase"], stored["metadata"]["generation"]) == ("Succeeded", 2)
        assert "finalizers" not in stored["metadata"]
    finally:
        run(*helm, "uninstall", "jobs")

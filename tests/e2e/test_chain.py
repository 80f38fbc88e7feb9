"""SFT and then DPO from one apply, each on a ReadWriteOnce claim of its own, and each with a gate."""

import json
import subprocess
import sys

import pytest

from tests.e2e.cluster import FineTuneJob, eventually, ready
from tests.e2e.installation import TINY_JOB
from tests.operator.manifests import manifest, merged
from tests.support.jobs import pairs, write_rows

pytestmark = pytest.mark.e2e

DPO_STEPS = 150
CLUSTER = {
    "backend": "job",
    "storage": {"claimName": None, "size": "1Gi", "deleteWithJob": True},
    "volumes": [{"name": "inputs", "persistentVolumeClaim": {"claimName": "workspace"}}],
    "volumeMounts": [{"name": "inputs", "mountPath": "/inputs"}],
}
SFT = {
    "model": {"name": "/inputs/tiny"},
    "data": {"train": [{"path": "/inputs/sums.jsonl"}], "validationFraction": 0.02},
    "training": {"maxSteps": 4},
    "evaluation": {
        "metrics": [{"type": "exactMatch"}],
        "maxNewTokens": 4,
        "require": [{"metric": "exactMatch", "atLeast": 0.9}],
    },
}
DPO = {
    "task": "dpo",
    "model": {"name": None, "fromJob": "first"},
    "adapter": {"dropout": 0},
    "data": {"train": [{"path": "/inputs/pairs.jsonl"}], "validationFraction": 0.25},
    "training": {"maxSteps": DPO_STEPS},
    "evaluation": {"every": DPO_STEPS, "require": [{"metric": "rewardAccuracy", "atLeast": 0.75}]},
}


@pytest.fixture
def chain(namespace, volume, tmp_path):
    volume.upload(write_rows(tmp_path / "pairs", pairs(16)), "pairs.jsonl")
    specs = {"second": DPO, "first": SFT}
    jobs = [manifest(name, **merged(TINY_JOB, spec | {"cluster": CLUSTER})) for name, spec in specs.items()]
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": jobs}, show=True)
    yield FineTuneJob(namespace, "first"), FineTuneJob(namespace, "second")
    namespace.kubectl("get", "ftj", "--output=wide", show=True)
    namespace.kubectl("delete", "ftj", *specs)


def watch(job):
    command = [sys.executable, "-m", "kubetune", "watch", job.name, "-n", job.namespace.name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    print(done.stderr)
    return done.returncode, done.stderr


@pytest.mark.long
def test_a_chain_stops_at_a_missed_gate_goes_on_and_survives_a_lost_pod(chain):
    sft, dpo = chain
    assert dpo.until_reason("WaitingForUpstream") == "Waiting for the model of job first."
    code, told = watch(sft)
    assert code == 4, told
    assert "exactMatch 0.0000" in told
    missed = sft.status
    assert (ready(missed)["reason"], missed["attempt"], "model" in missed) == ("BelowRequirement", 1, False)
    assert missed["evaluations"]["validation"]["exactMatch"] == 0
    assert "exactMatch is 0, below 0.9" in dpo.until_reason("UpstreamFailed")
    assert (watch(dpo)[0], dpo.status["attempt"], dpo.pod_names()) == (1, 0, [])

    metrics = [{"type": "regex", "name": "spoke", "pattern": "."}]
    sft.edit(evaluation={"metrics": metrics, "require": [{"metric": "spoke", "atLeast": 0.5}]})
    passed = sft.until_phase("Succeeded")
    assert (passed["runId"], "spoke" in passed["evaluations"]["validation"]) == (missed["runId"], True)
    assert "step 1/4" not in sft.namespace.kubectl("logs", *sft.pod_names(attempt=2), show=True)

    dpo.until_past(0)
    dpo.namespace.kubectl("delete", "pod", *dpo.pod_names(), show=True)
    status = dpo.until_phase("Succeeded")
    print(json.dumps(status["evaluations"]))
    assert (status["restartsByReason"], status["progress"]["step"]) == ({"PodDeleted": 1}, DPO_STEPS)
    assert "Resuming from step" in dpo.namespace.kubectl("logs", *dpo.pod_names(attempt=2))
    assert status["upstream"]["revision"] == f"{passed['runId']}.{passed['modelDigest']}"
    assert status["evaluations"]["validation"]["rewardAccuracy"] >= 0.75

    sft.edit(training={"seed": 1}, suspend=True)
    eventually(lambda: ready(dpo.status)["reason"] == "UpstreamSuspended")
    assert not dpo.status.keys() & {"model", "runId", "evaluations"}

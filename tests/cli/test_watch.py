import contextlib
import json

import pytest

from kubetune.cluster.kubectl import Kubectl
from kubetune.cluster.watching import exit_code_of, news, watch_jobs
from kubetune_api.status import Status
from tests.operator.manifests import manifest

TIME = "2026-01-01T00:00:00Z"


def status(phase, reason="", **fields):
    ready = {"type": "Ready", "status": "False", "reason": reason, "message": f"It is {reason}."}
    conditions = [ready | {"observedGeneration": 1, "lastTransitionTime": TIME}]
    return Status.model_validate({"phase": phase, "runId": "a", "conditions": conditions} | fields)


@pytest.mark.parametrize(
    ("phase", "reason", "code"),
    [
        ("Succeeded", "Succeeded", 0),
        ("Failed", "TooManyFailures", 1),
        ("Failed", "InvalidSpec", 2),
        ("Failed", "InvalidInput", 2),
        ("Failed", "Diverged", 3),
        ("Failed", "BelowRequirement", 4),
        ("Pending", "UpstreamFailed", 1),
        ("Pending", "WaitingForUpstream", None),
        ("Suspended", "Suspended", 75),
        ("Restarting", "BackOff", None),
    ],
)
def test_the_exit_status_is_that_of_a_local_run(phase, reason, code):
    assert exit_code_of(status(phase, reason)) == code


def test_each_merge_and_restart_is_told_once():
    before = status("Running", "Running", snapshot={"step": 10, "path": ""})
    failure = {"reason": "PodDeleted", "message": "Pod a was deleted.", "attempt": 1, "time": TIME}
    now = status("Restarting", "Starting", snapshot={"step": 30, "path": ""}, restarts=1, lastFailure=failure)
    assert list(news(before, now, 10)) == [
        "step 20: merged the adapter",
        "step 30: merged the adapter",
        "Restart 1, after PodDeleted: Pod a was deleted.",
        "Restarting: It is Starting.",
    ]
    assert list(news(now, now, 10)) == []


def test_metrics_are_told_when_they_change():
    before = status("Running", "Running", evaluations={"validation": {"loss": 2, "perplexity": 7.4}})
    assert list(news(status("Running", "Running"), before, None)) == []
    now = status("Running", "Running", evaluations={"validation": {"loss": 1, "chrf": 0.5}, "test": {"loss": 1.25}})
    assert list(news(before, now, None)) == ["validation: loss 1.0000, chrf 0.5000", "test: loss 1.2500"]
    assert list(news(now, now, None)) == []


def test_an_old_failure_is_not_told_again():
    failure = {"reason": "DiskFull", "message": "", "attempt": 3, "time": TIME}
    now = status("Running", "Running", restarts=3, lastFailure=failure)
    assert list(news(Status(), now, None)) == ["Running: It is Running."]
    of_another_run = status("Running", "Running", restarts=2, runId="b")
    assert list(news(of_another_run, now, None)) == ["The job is now run a", "Running: It is Running."]


def test_several_jobs_end_in_one_table(cluster, monkeypatch, capsys):
    def event(name, kind, *phase, **fields):
        now = status(*phase, observedGeneration=1, **fields).to_dict()
        return json.dumps({"type": kind, "object": jobs[name] | {"status": now}})

    rates = {"good": 0.001, "bad": 10, "paused": 0.001, "gone": 0.001, "unrelated": 1}
    jobs = {name: cluster.add_job(manifest(name, training={"learningRate": rate})) for name, rate in rates.items()}
    lines = [
        event("paused", "ADDED", "Suspended"),
        event("unrelated", "ADDED", "Failed"),
        event("bad", "MODIFIED", "Failed", "Diverged"),
        event("gone", "DELETED", "Running"),
        event("good", "MODIFIED", "Succeeded", progress={"step": 2, "totalSteps": 2, "evalLoss": 1.5}),
    ]
    monkeypatch.setattr(Kubectl, "streams", lambda *_: contextlib.nullcontext((None, lines)))
    assert watch_jobs(Kubectl(), ["good", "paused", "bad", "gone"]) == 3
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "JOB RUN ID STATE VALIDATION LOSS DIFFERENCES",
        "good a Succeeded 1.5000 training.learningRate=0.001",
        "paused a Suspended training.learningRate=0.001",
        "bad a Failed (Diverged) training.learningRate=10",
        "gone Deleted",
    ]

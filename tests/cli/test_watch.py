import pytest

from kubetune.cluster.watching import exit_code_of, news
from kubetune_api.status import Status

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

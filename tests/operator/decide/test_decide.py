from datetime import timedelta

import pytest

from kubetune_api.objects import Reason
from kubetune_api.records import Report
from kubetune_api.status import Ending, Status
from kubetune_operator.decide.builder import PATIENCE
from kubetune_operator.decide.failure_policy import ABANDON_AFTER
from kubetune_operator.decide.next_attempt import backoff
from kubetune_operator.objects.resources import CLAIMS, JOBS, PYTORCHJOBS, SERVICES
from tests.operator.world import GRACE, World


def true_conditions(world):
    return {condition.type for condition in world.status.conditions if condition.status == "True"}


def crash(world, step=None):
    world.exit(world.pod(1), 1, "Error", step=step)
    world.settle()


# Starting


@pytest.mark.parametrize(
    ("backends", "cluster", "created"),
    [
        (["pytorchjob", "job"], {}, [CLAIMS, PYTORCHJOBS]),
        (["job"], {}, [CLAIMS, SERVICES, JOBS]),
        (["pytorchjob", "job"], {"backend": "job", "nodes": 1}, [CLAIMS, JOBS]),
    ],
)
def test_a_new_job_gets_a_claim_and_a_child(backends, cluster, created):
    world = World(backends=backends, cluster=cluster)
    assert [action.resource for action in world.reconcile().actions] == created
    assert world.current == ("Pending", "Starting")
    assert (world.status.attempt, world.status.start_time) == (1, world.now)
    assert true_conditions(world) == {"Reconciling"}


def test_a_running_job_with_no_news_causes_no_write(world):
    before = world.status
    world.wait(3600)
    decision = world.reconcile()
    assert world.current == ("Running", "Running")
    assert (decision.status, decision.actions, decision.events) == (before, (), ())


@pytest.mark.parametrize(
    ("cluster", "reason", "named"),
    [
        ({"backend": "pytorchjob"}, "BackendMissing", "cluster.backend"),
        ({"serviceAccountName": "admin"}, "ServiceAccountNotPermitted", "cluster.serviceAccountName"),
        ({"storage": {"claimName": "absent"}}, "ClaimNotFound", "cluster.storage.claimName"),
    ],
)
def test_an_obstacle_is_explained_once_and_costs_no_attempt(cluster, reason, named):
    world = World(backends=["job"], cluster=cluster).settle()
    assert world.current == ("Pending", reason)
    assert named in world.ready.message
    assert [event.why.reason for event in world.events] == [reason]
    assert (world.status.attempt, world.children) == (0, {})


def test_a_permitted_service_account_runs():
    assert World(cluster={"serviceAccountName": "permitted"}).settle().status.phase == "Running"


def test_a_pod_that_cannot_start_says_why():
    world = World()
    world.reconcile()
    world.start_pods({"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}})
    world.reconcile()
    assert world.current == ("Pending", "ImagePullBackOff")
    assert "no such image" in world.ready.message


def test_a_refusal_that_may_heal_is_shown_steadily_and_tried_again():
    world, quota = World(), Reason("Forbidden", "exceeded quota")
    world.reconcile(refusal=quota)
    shown = world.status
    assert world.current == ("Pending", "Forbidden")
    assert world.reconcile(refusal=quota).status == shown
    assert (world.settle().status.phase, world.status.attempt) == ("Running", 1)


def test_a_child_that_the_api_server_finds_invalid_fails_the_job():
    world = World()
    world.reconcile(refusal=Reason("InvalidSpec", "unknown field"))
    assert world.settle().current == ("Failed", "InvalidSpec")
    assert world.children == {}


def test_a_spec_that_cannot_be_read_stops_the_job_until_it_is_put_right(world):
    world.edit(training={"fromALaterRelease": 1})
    assert world.settle().current == ("Failed", "InvalidSpec")
    assert "spec.training.fromALaterRelease" in world.ready.message
    assert world.running() == []
    del world.job["spec"]["training"]
    world.edit()
    assert world.settle().status.phase == "Running"


# Progress


def test_progress_is_copied_and_shown(world):
    progress = {"step": 7, "totalSteps": 40, "loss": 1.23456, "etaSeconds": 3725}
    world.reconcile(report=Report.model_validate({"runId": world.status.run_id, "progress": progress}))
    assert world.status.progress.to_dict() == progress
    assert world.status.display.to_dict() == {"step": "7/40", "loss": "1.235", "eta": "1h02m"}


def test_each_merge_is_reported_once_even_between_two_reports(world):
    world.edit(relora={"every": 10})
    world.settle()

    def report(step):
        snapshot = {"step": step, "path": f"{world.run_dir}/snapshots/step-{step:08}"}
        decision = world.reconcile(report=Report.model_validate({"runId": world.status.run_id, "snapshot": snapshot}))
        return [event.why.message.split(":")[0] for event in decision.events if event.why.reason == "Merged"]

    assert [report(step) for step in (0, 10, 10, 30, 20)] == [[], ["Merge 1"], [], ["Merge 2", "Merge 3"], []]
    assert world.status.snapshot.step == 30
    assert len(report(10**15)) == 20
    world.edit(relora={"every": 5})
    world.settle()
    assert world.status.snapshot is None


def test_a_revert_announces_the_other_run_and_none_of_its_old_merges(world):
    world.edit(relora={"every": 10})
    assert [event.why.reason for event in world.settle().events].count("NewRun") == 1
    snapshot = {"step": 40, "path": f"{world.run_dir}/snapshots/step-00000040"}
    report = Report.model_validate({"runId": world.status.run_id, "snapshot": snapshot, "resumedStep": 33})
    assert [event.why.message[:7] for event in world.reconcile(report=report).events] == ["Merge 4"]


def test_a_report_on_another_run_or_place_is_ignored(world):
    world.reconcile(report=Report.model_validate({"runId": "another", "progress": {"step": 7}}))
    elsewhere = {"runId": world.status.run_id, "checkpoint": {"step": 7, "path": "/etc"}}
    world.reconcile(report=Report.model_validate(elsewhere))
    assert (world.status.progress, world.status.checkpoint) == (None, None)


# Success


def test_success(world):
    world.finish()
    world.settle()
    assert true_conditions(world) == {"Succeeded", "Ready"}
    assert world.status.model.to_dict() == {"claimName": "demo-workspace", "path": f"{world.run_dir}/model"}
    assert (world.status.completion_time, world.status.display.step) == (world.now, "100/100")
    assert [event.why.reason for event in world.events] == ["Starting", "Running", "Succeeded"]
    assert len(world.pods) == 2, "the logs are kept"


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_finished_job_loses_its_pods_after_its_ttl_and_nothing_else(world, phase):
    world.edit(cluster={"ttlSecondsAfterFinished": 60})
    assert world.settle().status.attempt == 1
    crash(world)
    world.finish() if phase == "Succeeded" else world.exit(world.pod(0), 2, "InvalidInput")
    world.settle().wait(59)
    assert (world.reconcile().requeue_seconds, len(world.children)) == (1, 1 + (phase == "Succeeded"))
    before = world.status
    world.wait(1)
    assert (world.settle().children, world.pods, world.status, world.status.phase) == ({}, {}, before, phase)
    assert world.claim


def test_the_job_runs_on_while_the_first_node_exports(world):
    world.exit(world.pod(1), 0, "Completed", exports={"model": f"{world.run_dir}/model"})
    assert world.settle().status.phase == "Running"


@pytest.mark.parametrize("result", [{}, {"reason": "Completed"}, {"reason": "Completed", "exports": {"model": "/etc"}}])
def test_exit_0_is_not_enough(world, result):
    world.exit(world.pod(0), 0, **result)
    world.exit(world.pod(1), 0)
    assert (world.settle().status.last_failure.reason, world.status.model) == ("NoResult", None)


def test_a_finished_export_outweighs_a_peer_that_failed(world):
    world.exit(world.pod(1), 1, "Error")
    world.reconcile()
    world.exit(world.pod(0), 0, "Completed", exports={"adapter": f"{world.run_dir}/adapter"})
    assert (world.settle().status.phase, world.status.model.path) == ("Succeeded", f"{world.run_dir}/adapter")


def test_success_is_remembered_when_the_pods_go_at_once(world):
    world.finish()
    world.reconcile()
    world.children, world.pods = {}, {}
    assert (world.settle().status.phase, world.status.attempt) == ("Succeeded", 1)


@pytest.mark.parametrize("edit", [{}, {"suspend": True}, {"cluster": {"nodes": 4}}, {"adapter": {"rank": 16}}])
def test_applying_a_finished_job_again_trains_nothing(world, edit):
    world.finish()
    world.settle().edit(**edit)
    assert (world.settle().status.phase, world.status.attempt, world.status.observed_generation) == ("Succeeded", 1, 2)


def test_a_finished_job_exports_again_when_asked_for_another_export(world):
    world.finish()
    world.settle().edit(export={"dtype": "float16"})
    assert (world.settle().status.phase, world.status.model, world.status.checkpoint.step) == ("Running", None, 100)


@pytest.mark.parametrize("has_finished", [False, True])
@pytest.mark.parametrize("training", [{"epochs": 1}, {"learningRate": 2e-4}])
def test_a_classifiers_released_default_goes_to_the_trainer_though_the_run_id_stays(training, has_finished):
    world = World(task="classify").settle()
    if has_finished:
        world.finish()
    before = world.settle().status
    world.edit(training=training)
    assert (world.settle().status.attempt, world.status.run_id) == (before.attempt + 1, before.run_id)


# Losing an attempt


def rejected(reason, message=""):
    return lambda world: world.pod(1).update(status={"phase": "Failed", "reason": reason, "message": message})


LOSSES = {
    "deleted": (lambda w: w.delete(w.pod(1)), "PodDeleted", 0),
    "evicted": (lambda w: w.delete(w.pod(1), "EvictionByEvictionAPI"), "EvictionByEvictionAPI", 0),
    "child deleted": (lambda w: w.delete_child(w.status.child.name), "ChildDeleted", 0),
    "child orphaned": (lambda w: w.children.clear(), "ChildDeleted", 0),
    "signalled": (lambda w: w.exit(w.pod(1), 75, "Interrupted"), "Interrupted", 0),
    "node restarted": (lambda w: w.exit(w.pod(1), 255, kubelet="Unknown"), "NodeLost", 0),
    "failed": (lambda w: w.exit(w.pod(1), 1, "Error"), "Error", 1),
    "no result": (lambda w: w.exit(w.pod(1), 139), "Crashed", 1),
    "out of memory": (lambda w: w.exit(w.pod(1), 137, kubelet="OOMKilled"), "OOMKilled", 1),
    "no room after all": (rejected("OutOfcpu"), "PodRejected", 0),
    "GPU plugin restarting": (rejected("UnexpectedAdmissionError"), "PodRejected", 0),
    "node under pressure": (rejected("Evicted", "Pod was rejected: The node had condition"), "PodRejected", 0),
    "over its disk limit": (lambda w: w.exit(w.pod(1), 75, "Interrupted", kubelet="Evicted"), "Evicted", 1),
    "hung": (lambda w: w.exit(w.pod(1), 1, "Stalled"), "Stalled", 1),
    "disk full": (lambda w: w.exit(w.pod(1), 1, "DiskFull"), "DiskFull", 1),
    "CUDA failed": (lambda w: w.exit(w.pod(1), 1, "CudaError"), "CudaError", 1),
    "NCCL failed": (lambda w: w.exit(w.pod(1), 1, "NcclError"), "NcclError", 1),
    "peers lost": (lambda w: w.exit(w.pod(1), 1, "PeerLost"), "PeerLost", 1),
}


@pytest.mark.parametrize("peer_notices", [False, True])
@pytest.mark.parametrize(("lose", "reason", "charge"), LOSSES.values(), ids=LOSSES)
def test_a_lost_attempt_is_restarted_and_blamed_on_its_cause(world, lose, reason, charge, peer_notices):
    peer = world.pod(0)
    lose(world)
    if peer_notices:
        world.exit(peer, 1, "PeerLost", after=1)
    status = world.settle().status
    assert (status.phase, status.attempt, status.restarts_by_reason) == ("Running", 2, {reason: 1})
    assert (status.last_failure.reason, status.failures) == (reason, charge)
    assert world.running() == [world.pod(0), world.pod(1)]


@pytest.mark.parametrize(("peer_notices", "reason"), [(False, "PodDeleted"), (True, "PeerLost")])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_pod_that_vanishes_unseen_is_not_charged(world, is_replaced, peer_notices, reason):
    peer, gone = world.pod(0), world.pod(1)["metadata"]
    gone.update(uid="another") if is_replaced else world.pods.pop(gone["name"])
    if peer_notices:
        world.exit(peer, 1, "PeerLost")
    status = world.settle().status
    assert (status.phase, status.restarts_by_reason, status.failures) == ("Running", {reason: 1}, 0)


@pytest.mark.parametrize("lag", [0, 1, 20])
@pytest.mark.parametrize("last_words", [None, (75, "Interrupted"), (1, "PeerLost")])
def test_a_deletion_that_follows_a_peers_death_is_not_its_cause(world, last_words, lag):
    """The operator sees both at once, as after an outage."""
    follower = world.pod(1)
    world.exit(world.pod(0), 1, "PeerLost")
    world.wait(lag)
    world.delete(follower)
    if last_words:
        world.exit(follower, *last_words, after=1)
    assert world.settle().status.restarts_by_reason == {"PeerLost": 1}


def test_a_deleted_pod_that_dies_within_the_second_is_still_the_cause(world):
    deleted = world.pod(1)
    world.delete(deleted)
    world.exit(world.pod(0), 1, "PeerLost")
    world.reconcile()
    world.exit(deleted, 143)
    assert (world.settle().status.restarts_by_reason, world.status.failures) == ({"PodDeleted": 1}, 0)


@pytest.mark.parametrize("node", [0, 1])
def test_the_pod_that_was_deleted_first_is_named(world, node):
    first, second = world.pod(node), world.pod(1 - node)
    world.delete(first)
    world.wait(1)
    world.delete(second)
    assert first["metadata"]["name"] in world.settle().status.last_failure.message


def test_kubeflow_is_left_no_log_to_delete_and_a_survivor_does_not_keep_its_gpus():
    world = World(cluster={"backend": "pytorchjob"}).settle()
    assert world.child["spec"]["runPolicy"]["cleanPodPolicy"] == "None"
    failed, survivor = world.pod(1), world.pod(0)
    world.exit(failed, 1, "Error")
    world.run_controller()
    assert world.reconcile().actions == ()
    world.wait(3)
    assert [action.name for action in world.reconcile().actions] == [survivor["metadata"]["name"]]
    assert failed in world.settle().pods.values()


def test_a_node_that_keeps_rejecting_pods_costs_time_and_no_restart(world):
    world.edit(cluster={"maxRestarts": 0})
    for seconds in (0, 10, 20, 40, 40):
        rejected("UnexpectedAdmissionError")(world)
        assert (world.settle().ready.reason == "BackOff") == bool(seconds)
        world.wait(seconds)
        assert world.settle().status.phase == "Running"


def test_an_eviction_explains_an_error_of_nccl_on_another_node(world):
    world.delete(world.pod(1), "EvictionByEvictionAPI")
    world.exit(world.pod(0), 1, "NcclError")
    status = world.settle().status
    assert (status.last_failure.reason, status.failures) == ("EvictionByEvictionAPI", 0)


def test_the_cause_may_be_seen_after_its_symptom(world):
    culprit = world.pod(1)
    world.exit(world.pod(0), 1, "PeerLost")
    world.reconcile()
    world.run_controller()
    world.exit(culprit, 137, kubelet="OOMKilled")
    assert world.settle().status.last_failure.reason == "OOMKilled"


def test_the_next_attempt_waits_for_the_last_pod_but_not_for_ever(world):
    survivor = world.pod(0)
    world.delete(world.pod(1))
    world.reconcile()
    world.exit(survivor, 75, "Interrupted")
    world.wait((GRACE + ABANDON_AFTER).total_seconds() - 1)
    world.reconcile()
    assert (world.status.phase, world.status.attempt) == ("Restarting", 1)
    world.wait(1)
    world.reconcile()
    assert (world.status.phase, world.status.attempt) == ("Restarting", 2)


def test_a_child_whose_controller_does_nothing_is_deleted(world):
    world.exit(world.pod(1), 1, "Error")
    assert world.reconcile().actions == ()
    world.wait(PATIENCE.total_seconds())
    world.reconcile()
    assert world.children == {}


@pytest.mark.parametrize(("code", "reason"), [(2, "InvalidInput"), (3, "Diverged")])
def test_what_cannot_heal_fails_at_once_in_the_trainers_words(world, code, reason):
    world.exit(world.pod(1), code, reason, message="row 3 has no answer")
    world.exit(world.pod(0), 1, "PeerLost")
    assert world.settle().current == ("Failed", reason)
    assert world.ready.message == "row 3 has no answer"
    assert true_conditions(world) == {"Failed", "Stalled"}
    assert (world.status.attempt, world.status.restarts) == (1, 0)


def test_gpus_that_cannot_be_used_fail_the_job_at_once_and_name_the_node(world):
    world.pod(1)["spec"] = {"nodeName": "gpu-7"}
    pod = world.pod(1)["metadata"]["name"]
    world.exit(world.pod(1), 2, "GpuUnavailable", message="the driver is too old")
    assert world.settle().current == ("Failed", "GpuUnavailable")
    assert world.ready.message == f"Pod {pod} on node gpu-7: the driver is too old"
    assert (world.status.attempt, world.status.restarts, world.running()) == (1, 0, [])


def test_failures_back_off_and_then_fail_the_job(world):
    crash(world)
    for seconds in (10, 20):
        crash(world)
        assert world.current == ("Restarting", "BackOff")
        assert world.reconcile().requeue_seconds == seconds
        world.wait(seconds)
        world.settle()
    crash(world)
    assert world.current == ("Failed", "TooManyFailures")
    assert (world.status.attempt, world.status.restarts, world.running()) == (4, 3, [])


def test_the_back_off_has_a_ceiling(world):
    crash(world)
    ending = Ending(cause="Fault", reason="Error", message="", time=world.now)
    assert backoff(ending, Status(failures=2**31)).total_seconds() == 300


def test_the_default_restarts_outlast_a_rate_limit_of_five_minutes(world):
    lifted = world.now + timedelta(minutes=5)
    while world.now <= lifted:
        world.exit(world.pod(0), 1, "Unreachable")
        assert world.settle().current == ("Restarting", "BackOff")
        world.wait(world.reconcile().requeue_seconds)
        assert world.settle().status.phase == "Running"


def test_only_a_new_checkpoint_forgives_failures(world):
    world.edit(cluster={"maxRestarts": 1})
    for step in (10, 20, 30):
        crash(world, step)
        assert (world.status.phase, world.status.checkpoint.step) == ("Running", step)
    crash(world, 30)
    assert world.status.phase == "Failed"


def test_disruptions_are_free(world):
    world.edit(cluster={"maxRestarts": 0})
    for _ in range(5):
        world.delete(world.pod(0), "PreemptionByScheduler")
        world.settle()
    assert (world.status.phase, world.status.restarts) == ("Running", 5)


def test_an_eviction_does_not_cost_the_logs_of_the_failure_before_it(world):
    crash(world)
    for pod in world.running():
        world.delete(pod, "EvictionByEvictionAPI")
    assert (world.settle().settle().status.attempt, list(world.children)) == (3, world.created[::2])


def test_only_the_last_failure_is_kept_for_its_logs(world):
    for step in (1, 2, 3):
        crash(world, step)
    assert list(world.children) == world.created[2:]


@pytest.mark.parametrize("edit", [{"cluster": {"maxRestarts": 9}}, {"model": {"name": "another"}}])
def test_a_failed_job_runs_again_when_it_is_edited(world, edit):
    world.exit(world.pod(0), 2, "InvalidInput")
    world.settle().edit(**edit)
    assert (world.settle().status.phase, world.status.completion_time) == ("Running", None)


def test_an_edit_that_overtakes_a_failure_is_tried(world):
    world.exit(world.pod(0), 2, "InvalidInput")
    world.edit(runtime={"microBatchTokens": 64})
    assert (world.settle().status.phase, world.status.attempt) == ("Running", 2)


def test_a_pods_words_are_made_fit_for_a_status():
    world = World(cluster={"env": [{"name": "TOKEN", "value": "hunter2-hunter2"}]}).settle()
    world.exit(world.pod(0), 2, "no word", message=f"\x1b[2Jbad token hunter2-hunter2 {'x' * 3000}")
    assert world.settle().current == ("Failed", "Error")
    assert world.ready.message.startswith(" [2Jbad token $TOKEN xxx")
    assert len(world.ready.message) == 1024
    assert "hunter2" not in f"{world.job['status']} {world.events}"


def test_a_folder_in_the_environment_is_no_secret():
    world = World(cluster={"env": [{"name": "TMPDIR", "value": "/workspace"}]}).settle()
    world.finish()
    assert f"{world.run_dir}/model" in world.settle().ready.message


# Suspending and editing


def test_suspend_saves_then_frees_the_pods(world):
    world.edit(suspend=True)
    world.reconcile()
    assert world.current == ("Running", "Suspending")
    assert world.settle(step=12).status.phase == "Suspended"
    assert (world.status.checkpoint.step, world.pods, world.children) == (12, {}, {})
    world.edit(suspend=False)
    status = world.settle().status
    assert (status.phase, status.attempt, status.restarts, status.last_failure) == ("Running", 2, 0, None)


def test_a_job_that_starts_suspended_gets_nothing():
    world = World(suspend=True).settle()
    assert (world.status.phase, world.claim, world.children) == ("Suspended", None, {})


def test_editing_a_defining_field_starts_a_new_run_and_reverting_returns(world):
    first = world.status.run_id
    world.edit(training={"seed": 1})
    status = world.settle(step=12).status
    assert (status.phase, status.attempt, status.progress, status.checkpoint) == ("Running", 2, None, None)
    assert status.run_id != first
    world.edit(training={"seed": 42})
    assert (world.settle().status.run_id, world.status.restarts) == (first, 0)


def test_editing_a_finished_jobs_definition_trains_the_new_run(world):
    world.finish()
    world.settle().edit(training={"seed": 1})
    assert (world.settle().status.phase, world.status.model, world.status.completion_time) == ("Running", None, None)


def test_more_nodes_go_on_with_the_same_run(world):
    first = world.status.run_id
    world.edit(cluster={"nodes": 3})
    assert (world.settle(step=12).status.run_id, world.status.checkpoint.step, len(world.running())) == (first, 12, 3)


@pytest.mark.parametrize(
    "edit", [{"cluster": {"maxRestarts": 9, "storage": {"deleteWithJob": True}}}, {"checkpoint": {"keep": 2}}]
)
def test_an_edit_that_the_pods_would_not_notice_leaves_them_running(world, edit):
    world.edit(**edit)
    assert (world.settle().status.attempt, world.status.observed_generation) == (1, 2)

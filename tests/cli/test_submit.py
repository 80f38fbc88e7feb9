"""What submit creates, where it lets a volume bind, and what a failure leaves."""

import copy
import json

import pytest
import yaml

from kubetune.cluster.kubectl import JOBS
from kubetune.cluster.nodes import REQUIRED, could_run
from kubetune.cluster.pod_resources import least_resources
from kubetune_api.claims import ACCESS_ANNOTATION
from kubetune_api.errors import KubetuneError
from kubetune_api.identity import MANAGED
from kubetune_api.kueue import QUEUE_LABEL
from kubetune_api.objects import GPU_TOLERATION, NO_SIDECAR
from kubetune_api.spec.cluster import GPU_RESOURCE, ClusterSpec
from tests.operator.manifests import manifest, merged

SPOT = {"key": "spot", "effect": "NoSchedule"}
TOLERATE_SPOT = {"key": "spot", "operator": "Exists"}


def job(name="demo", training=None, **cluster):
    spec = {"data": {"train": [{"path": "train.jsonl"}]}, "cluster": {"gpusPerNode": 0} | cluster}
    return manifest(name, **spec, training=training or {})


@pytest.fixture
def submit(tune, tmp_path):
    (tmp_path / "train.jsonl").write_text("{}")

    def run(code, *documents, options=()):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump_all(documents))
        return tune(code, "submit", "job.yaml", *options)

    return run


def node(gpus=1, labels=None, **spec):
    allocatable = {"cpu": "4", "memory": "16Gi", GPU_RESOURCE: str(gpus)}
    return {"metadata": {"labels": labels or {}}, "spec": spec, "status": {"allocatable": allocatable}}


def add_event(cluster, reason, message=""):
    cluster.add("events", reason, {"reason": reason, "message": message})


def refuse(kind, name=None, message="it is forbidden"):
    def admit(body):
        if body["kind"] == kind and name in (None, body["metadata"].get("name")) and not body["spec"].get("suspend"):
            raise KubetuneError(message)

    return admit


def test_the_claim_and_the_pod_follow_the_administrators_defaults(cluster, submit):
    defaults = {"storage": {"storageClassName": "fast"}, "securityContext": {"platformIds": True}}
    cluster.status["defaults"] = {"cluster": defaults | {"nodeSelector": {"pool": "a"}}}
    submit(0, merged(job(), {"metadata": {"labels": {"team": "x", "app.kubernetes.io/instance": "argo"}}}))
    claim, (pod,) = cluster.objects["pvc", "demo-workspace"], cluster.pods
    assert claim["spec"]["storageClassName"] == "fast"
    assert json.loads(claim["metadata"]["annotations"][ACCESS_ANNOTATION])["image"] == "trainer"
    assert pod["metadata"]["labels"] == {"team": "x"} | NO_SIDECAR
    assert (pod["spec"]["nodeSelector"], pod["spec"]["tolerations"]) == ({"pool": "a"}, [])
    assert not pod["spec"]["securityContext"].keys() & {"runAsUser", "fsGroup"}
    assert pod["spec"]["containers"][0]["resources"] == {"requests": {}, "limits": {}}
    assert cluster.names("pods") == []


def test_a_users_claim_gets_no_fs_group(cluster, submit):
    cluster.add_claim("mine", volumeName="disk")
    submit(0, job(storage={"claimName": "mine"}))
    assert "fsGroup" not in cluster.pods[0]["spec"]["securityContext"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_claim_that_never_bound_is_replaced_while_its_job_is_suspended(cluster, submit, fails):
    before = copy.deepcopy(cluster.add_job(job(), phase="Pending")["spec"])
    cluster.add_claim("demo-workspace", {"labels": MANAGED})
    cluster.admit = refuse("Pod" if fails else None)
    submit(int(fails), job(storage={"size": "5Gi"}))
    assert [entry[:2] for entry in cluster.log[:3]] == [("patch", JOBS), ("delete", "pvc"), ("create", "pvc")]
    spec = cluster.objects[JOBS, "demo"]["spec"]
    assert spec.pop("suspend") is False
    assert (spec == before, cluster.names("pvc")) == ((True, []) if fails else (False, ["demo-workspace"]))


def test_a_refused_submit_does_not_suspend_a_failed_job(cluster, submit):
    before = copy.deepcopy(cluster.add_job(job(), phase="Failed"))
    cluster.admit = refuse("Pod")
    submit(1, job())
    assert cluster.objects == {(JOBS, "demo"): before}


@pytest.mark.parametrize(
    ("event", "scheduler", "words"),
    [
        (("FailedBinding",), "", "has no default one. Change cluster.storage.storageClassName"),
        (("WaitForFirstConsumer",), "2 node(s) didn't find available persistent volumes to bind", "volume of 100Gi"),
        (("ProvisioningFailed", 'class "fats" not found'), "", 'class "fats" not found. Change cluster.storage'),
    ],
)
def test_a_claim_that_cannot_bind_says_why_at_once(cluster, submit, event, scheduler, words):
    status = {"phase": "Pending", "conditions": [{"status": "False", "message": scheduler}]}
    cluster.binds, cluster.admit = False, lambda body: body["kind"] == "Pod" and body.update(status=status)
    add_event(cluster, *event)
    told = submit(1, job(storage={"storageClassName": "fats"} if event[1:] else {}))
    assert words in told
    assert "--image" not in told
    assert {kind for kind, _ in cluster.objects} == {"events"}


def test_the_upload_goes_only_to_nodes_of_the_queues_flavors_that_have_the_gpus(cluster, submit):
    cluster.forbidden = set()
    add_event(cluster, "WaitForFirstConsumer")
    pool = {"pool": "spot"}
    for name, one in {"cpu": node(0, pool), "other": node(2), "fits": node(2, pool, taints=[SPOT])}.items():
        cluster.add("nodes", name, one)
    flavor = {"name": "spot", "resources": [{"name": GPU_RESOURCE, "nominalQuota": 2}]}
    group = {"coveredResources": [GPU_RESOURCE], "flavors": [flavor]}
    cluster.add("localqueues.kueue.x-k8s.io", "default", {"spec": {"clusterQueue": "all"}})
    cluster.add("clusterqueues.kueue.x-k8s.io", "all", {"spec": {"resourceGroups": [group]}})
    cluster.add(
        "resourceflavors.kueue.x-k8s.io", "spot", {"spec": {"nodeLabels": pool, "tolerations": [TOLERATE_SPOT]}}
    )
    submit(0, job(gpusPerNode=2))
    (pod,) = cluster.pods
    (term,) = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert term["matchFields"][0]["values"] == ["fits"]
    assert pod["spec"]["tolerations"] == [GPU_TOLERATION, TOLERATE_SPOT]
    assert not pod["spec"]["containers"][0]["resources"]["limits"]


@pytest.mark.parametrize("forbidden", [{"nodes"}, set()], ids=["edit-role", "scaled-to-zero"])
def test_otherwise_a_pod_like_the_trainer_is_the_first_consumer(cluster, submit, forbidden):
    cluster.forbidden = forbidden
    cluster.add("nodes", "cpu", node(0))
    add_event(cluster, "WaitForFirstConsumer")
    told = submit(0, job(gpusPerNode=2, queue="a", runtimeClassName="nvidia"))
    assert "Waiting for a node with 2 x nvidia.com/gpu and a turn in the queue a" in told
    first, second = cluster.pods
    assert first["spec"]["containers"][0]["resources"]["limits"] == {GPU_RESOURCE: 2}
    assert (first["metadata"]["labels"][QUEUE_LABEL], first["spec"]["runtimeClassName"]) == ("a", "nvidia")
    assert QUEUE_LABEL not in second["metadata"]["labels"]
    assert all(first["spec"][key] == second["spec"][key] for key in ("volumes", "securityContext"))
    assert [verb for verb, kind, _ in cluster.log if kind == "pods"] == ["create", "delete"] * 2


def test_a_class_that_binds_at_once_needs_no_such_pod(cluster, submit):
    add_event(cluster, "ExternalProvisioning")
    submit(0, job(gpusPerNode=1))
    assert len(cluster.pods) == 1


def requiring(operator, *values):
    term = {"matchExpressions": [{"key": "memory", "operator": operator, "values": list(values)}]}
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}}


@pytest.mark.parametrize(
    ("section", "spec", "fits"),
    [
        ({}, {"taints": [{"key": GPU_RESOURCE, "value": "present", "effect": "NoSchedule"}]}, True),
        ({}, {"taints": [SPOT]}, False),
        ({"tolerations": [TOLERATE_SPOT]}, {"taints": [SPOT]}, True),
        ({}, {"unschedulable": True}, False),
        ({"resources": {"limits": {"memory": "17Gi"}}}, {}, False),
        ({"nodeSelector": {"memory": "40"}}, {}, False),
        (requiring("In", "80"), {}, True),
        (requiring("NotIn", "80"), {}, False),
        (requiring("DoesNotExist"), {}, False),
        (requiring("Gt", "40"), {}, True),
        (requiring("Lt", "40"), {}, False),
    ],
)
def test_a_node_fits_by_the_schedulers_rules(section, spec, fits):
    one = merged(node(1, {"memory": "80"}, **spec), {"metadata": {"name": "a"}})
    assert could_run(one, ClusterSpec.model_validate(section), []) == fits


@pytest.mark.parametrize(
    ("rule", "request_and_limit"),
    [
        ({"min": {"cpu": "100m"}}, ("100m", "500m")),
        ({"min": {"cpu": "2"}, "type": "Pod"}, ("2000m", "2000m")),
        ({"max": {"cpu": "20m"}}, ("20m", "20m")),
        ({"maxLimitRequestRatio": {"cpu": "3"}}, ("167m", "500m")),
        ({"default": {"cpu": "8"}}, ("50m", "500m")),
        ({"max": {GPU_RESOURCE: "4"}}, ("0", "0")),
    ],
)
def test_the_pod_asks_for_what_a_limit_range_demands_and_no_more(rule, request_and_limit):
    storage = {"type": "PersistentVolumeClaim", "max": {"storage": "1Gi"}}
    resources = least_resources([{"spec": {"limits": [{"type": "Container"} | rule, storage]}}])
    assert (*resources["requests"].values(), *resources["limits"].values()) == request_and_limit


def test_the_pod_states_what_a_quota_demands(cluster, submit):
    def admit(body):
        if body["kind"] == "Pod" and "memory" not in body["spec"]["containers"][0]["resources"]["limits"]:
            raise KubetuneError("failed quota: cpu: must specify limits.memory for: files; requests.memory for: files")

    cluster.admit = admit
    submit(0, job())
    assert cluster.pods[0]["spec"]["containers"][0]["resources"]["requests"].keys() == {"memory"}


def test_a_gated_pod_names_kueue_and_its_reason(cluster, submit, monkeypatch):
    def admit(body):
        if body["kind"] == "Pod":
            body["metadata"]["uid"], body["spec"]["schedulingGates"] = "it", [{"name": "kueue.x-k8s.io/admission"}]

    condition = {"type": "QuotaReserved", "status": "False", "message": "resource memory unavailable"}
    workload = {"metadata": {"ownerReferences": [{"uid": "it"}]}, "status": {"conditions": [condition]}}
    cluster.add("workloads.kueue.x-k8s.io", "pod", workload)
    cluster.binds, cluster.admit = False, admit
    monkeypatch.setattr("kubetune.cluster.transfer_pod._SECONDS_TO_START", 0)
    assert "Kueue holds it in the queue default: resource memory unavailable\n" in submit(1, job())


def test_a_file_of_several_jobs_uploads_once_for_each_claim(cluster, submit):
    jobs = job("b", storage={"claimName": "a-workspace"}), job("a"), job("c")
    told = submit(0, *jobs, options=["--set", "training.maxSteps=7"])
    assert (told.count("Uploading"), len(cluster.pods)) == (2, 2)
    assert cluster.names("pvc") == ["a-workspace", "c-workspace"]
    specs = [cluster.objects[JOBS, name]["spec"] for name in "abc"]
    assert [(spec["training"]["maxSteps"], spec.get("suspend")) for spec in specs] == [(7, None)] * 3


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (job("a"), "2 FineTuneJobs are named a"),
        (job("b", {"maxSteps": -1}), "job 2 of 2: job.yaml: spec.training.maxSteps"),
        (merged(job("b"), {"metadata": {"namespace": "other"}}), "of one namespace"),
    ],
)
def test_all_jobs_are_checked_before_anything_is_created(cluster, submit, second, words):
    assert words in submit(2, job("a"), second)
    assert cluster.log == []


def test_a_failure_at_the_last_job_undoes_them_all(cluster, submit):
    before = copy.deepcopy(cluster.add_job(job("old"), phase="Running")["spec"])
    cluster.add_claim("old-workspace", {"labels": MANAGED}, volumeName="disk")
    cluster.admit = refuse("FineTuneJob", "last")
    submit(1, job("old"), job("new", storage={"deleteWithJob": True}), job("last"))
    assert (cluster.names(JOBS), cluster.names("pvc")) == (["old"], ["old-workspace"])
    assert cluster.objects[JOBS, "old"]["spec"] == before


def following(name, upstream):
    return merged(job(name), {"spec": {"model": {"name": None, "fromJob": upstream}}})


def test_the_claims_of_a_chain_are_bound_together_and_the_upstream_is_applied_first(cluster, submit):
    on_the_hub = merged(job("sft"), {"spec": {"data": {"train": [{"dataset": "team/rows"}]}}})
    assert "dpo is applied. It starts from the model of sft" in submit(0, following("dpo", "sft"), on_the_hub)
    (pod,) = cluster.pods
    claims = [volume["persistentVolumeClaim"]["claimName"] for volume in pod["spec"]["volumes"]]
    assert claims == ["dpo-workspace", "sft-workspace"]
    assert sorted(cluster.names("pvc")) == claims
    assert [name for verb, kind, name in cluster.log if (verb, kind) == ("apply", JOBS)][-2:] == ["sft", "dpo"]


def test_a_cycle_is_refused_before_anything_is_created(cluster, submit):
    assert "cycle: a -> b -> a" in submit(2, following("a", "b"), following("b", "a"))
    assert cluster.log == []


def test_other_commands_need_one_job(submit, tune):
    submit(0, job("a"), job("b"))
    assert "expected one FineTuneJob, found 2" in tune(2, "validate", "job.yaml")

"""What can be done to a running two-node job on hack/testcluster, for the fault tests and the benchmarks alike.

Each disturbance is a context manager that strikes on entry and heals on exit.
"""

import re
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.e2e.cluster import FineTuneJob, Volume, eventually, run
from tests.e2e.installation import OPERATOR_IMAGE, RESTRICTED_CONTAINER, RESTRICTED_POD, TESTCLUSTER, Operator, shared

SPEC = {
    "checkpoint": {"every": 50},
    "runtime": {"stallTimeoutSeconds": 15},
    "cluster": {"nodes": 2, "terminationGracePeriodSeconds": 45},
}
"""What a job needs in order to be disturbed in good time."""
# The launcher and then its training process, within the pod's own process namespace.
_PROCESSES = "$(grep -lx kubetune /proc/[0-9]*/comm | cut -d/ -f3 | sort -n)"


@dataclass(frozen=True)
class Scene:
    job: FineTuneJob
    volume: Volume
    operator: Operator

    def kubectl(self, *arguments, **options):
        return self.job.namespace.kubectl(*arguments, **options)

    def pods(self):
        """The machine of each pod of the latest attempt, by the pod's name and in its order."""
        pods = self.job.find("pods", self.job.status["attempt"])
        return dict(sorted((pod["metadata"]["name"], pod["spec"].get("nodeName")) for pod in pods))

    def pod(self, index):
        return list(self.pods())[index]

    def shell(self, pod, script):
        """`$1` is the pod's launcher and `$2` its training process."""
        return self.kubectl("exec", pod, "--", "sh", "-c", f"set -- {_PROCESSES}; {script}")

    def evict(self, index):
        self.job.namespace.evict(self.pod(index))

    def until_training(self, after_attempt=0):
        """The status once a later attempt has saved a checkpoint of its own."""
        status = self.job.until(lambda status: status["phase"] == "Running" and status["attempt"] > after_attempt)
        saved = status.get("checkpoint", {}).get("step", 0)
        return self.job.until(lambda status: status.get("checkpoint", {}).get("step", 0) > saved)

    def place(self, on_node_2):
        """Restart the job until that many of its pods are on the node that faults strike."""
        for _ in range(5):
            if list(self.pods().values()).count("node-2") == on_node_2:
                return
            attempt = self.job.status["attempt"]
            self.kubectl("cordon" if on_node_2 == 2 else "uncordon", "node-1")
            try:
                self.evict(0)
                self.until_training(attempt)
            finally:
                self.kubectl("uncordon", "node-1")
        raise AssertionError(f"the pods keep landing elsewhere: {self.pods()}")


@dataclass(frozen=True)
class Disturbance:
    strike: Callable
    reasons: tuple[str, ...]
    """What status.lastFailure may call it. None, if the user asked for it."""
    charged: bool
    """Whether it may count against cluster.maxRestarts."""
    saves: bool
    """Whether the pods have the chance to save, so that no step is lost."""
    on_node_2: int | None

    def undergo(self, scene):
        """Check the way back to training, and return the status there."""
        job = scene.job
        job.edit(cluster={"maxRestarts": 9 if self.charged else 0})
        if self.on_node_2:
            scene.place(self.on_node_2)
        before = job.status
        with self.strike(scene):
            restarted = job.until(lambda status: status["attempt"] > before["attempt"])
            earlier = [pod for pod in job.find("pods") if _attempt(pod) <= before["attempt"]]
            assert not any(map(_may_write, earlier)), "two attempts are live"
            after = scene.until_training(restarted["attempt"] - 1)
        if self.reasons:
            assert after["lastFailure"]["attempt"] >= before["attempt"]
            assert after["lastFailure"]["reason"] in self.reasons, after["lastFailure"]
        else:
            assert after["restarts"] == before["restarts"], after["lastFailure"]
        resumed = int(re.search(r"Resuming from step (\d+) of", scene.kubectl("logs", scene.pod(0)))[1])
        assert resumed >= (restarted["progress"] if self.saves else before["checkpoint"])["step"]
        return after


DISTURBANCES: dict[str, Disturbance] = {}


def _disturbance(*reasons, charged=False, saves=False, on_node_2=None):
    def register(strike):
        DISTURBANCES[strike.__name__] = Disturbance(contextmanager(strike), reasons, charged, saves, on_node_2)

    return register


def _attempt(pod):
    return int(pod["metadata"]["labels"]["kubetune.io/attempt"])


def _may_write(pod):
    """A pod on a node that is lost shows as not ready, or outlasts its grace period. The fence stops that one."""
    if (deadline := pod["metadata"].get("deletionTimestamp")) and datetime.fromisoformat(deadline) < datetime.now(UTC):
        return False
    return any((c["type"], c["status"]) == ("Ready", "True") for c in pod["status"].get("conditions", ()))


def _until_node_2_is_back(scene):
    eventually(lambda: not scene.job.namespace.get("node", "node-2")["spec"].get("taints"))


# With notice


@_disturbance("EvictionByEvictionAPI", saves=True)
def eviction(scene):
    scene.evict(1)
    yield


@_disturbance("EvictionByEvictionAPI", saves=True, on_node_2=1)
def drain(scene):
    try:
        scene.kubectl("drain", "node-2", "--pod-selector=kubetune.io/job", "--delete-emptydir-data")
    finally:
        scene.kubectl("uncordon", "node-2")
    yield


@_disturbance("PreemptionByScheduler", saves=True, on_node_2=1)
def preemption(scene):
    namespace = scene.job.namespace
    urgent = {"metadata": {"name": f"{namespace.name}-urgent"}}
    namespace.apply(urgent | {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000})
    whole_node = {"requests": {"cpu": namespace.get("node", "node-2")["status"]["allocatable"]["cpu"]}}
    container = {"name": "urgent", "image": OPERATOR_IMAGE, "command": ["true"], "resources": whole_node}
    spec = {"containers": [container | RESTRICTED_CONTAINER], "priorityClassName": urgent["metadata"]["name"]}
    spec |= {"nodeSelector": {"kubernetes.io/hostname": "node-2"}, "restartPolicy": "Never"}
    namespace.apply(urgent | {"apiVersion": "v1", "kind": "Pod", "spec": spec | RESTRICTED_POD})
    try:
        yield
    finally:
        scene.kubectl("delete", "pod,priorityclass", urgent["metadata"]["name"])


@_disturbance("ChildDeleted", "PodDeleted", saves=True)
def child_deleted(scene):
    child = scene.job.status["child"]
    scene.kubectl("delete", child["backend"], child["name"], "--wait=false")
    yield


@_disturbance(saves=True)
def suspension(scene):
    scene.job.edit(suspend=True)
    scene.job.until_phase("Suspended")
    scene.job.edit(suspend=False)
    yield


# With none


@_disturbance("Crashed", charged=True)
def crash(scene):
    scene.shell(scene.pod(1), "kill -KILL $2")
    yield


@_disturbance("Stalled", charged=True)
def stopped_process(scene):
    attempt = scene.job.status["attempt"]
    scene.shell(scene.pod(1), "kill -STOP $2")
    yield
    assert scene.job.pod_names(attempt), "no log of the hang is left"


@_disturbance("Stalled", charged=True)
def frozen_pod(scene):
    scene.shell(scene.pod(0), "kill -STOP $1 $2")
    yield


@_disturbance("OOMKilled", charged=True)
def out_of_memory(scene):
    attempt = scene.job.status["attempt"]
    scene.job.edit(cluster={"resources": {"limits": {"memory": "100Mi"}}})
    failure = scene.job.until(lambda status: status.get("lastFailure", {}).get("attempt", 0) > attempt)["lastFailure"]
    assert "Raise cluster.resources.limits.memory" in failure["message"]
    scene.job.edit(cluster={"resources": {"limits": {"memory": None}}})
    scene.job.until(lambda status: "ending" not in status["child"])
    yield


@_disturbance("DiskFull", charged=True)
def full_disk(scene):
    attempt = scene.job.status["attempt"]
    scene.kubectl("exec", scene.volume.pod, "--", "sh", "-c", "head -c 64M /dev/zero >/workspace/filler || true")
    try:
        status = scene.job.until(lambda status: status.get("lastFailure", {}).get("attempt", 0) >= attempt)
        assert "the disk is full" in status["lastFailure"]["message"]
    finally:
        scene.kubectl("exec", scene.volume.pod, "--", "rm", "/workspace/filler")
    yield


@_disturbance("NodeLost", on_node_2=1)
def power_cut(scene):
    run(TESTCLUSTER, "kill-node", 2)
    try:
        yield
    finally:
        run(TESTCLUSTER, "start-node", 2)
        _until_node_2_is_back(scene)


@_disturbance("NodeLost", on_node_2=2)
def partition(scene):
    """The whole attempt trains on, and writes to the volume, on a node that the cluster takes for dead."""
    logs = f"run/node-2/var/log/pods/{scene.job.namespace.name}_{scene.pod(0)}_*/*/0.log"
    run(TESTCLUSTER, "unplug-node", 2)
    try:
        yield
        eventually(lambda: "a newer attempt has taken over" in next(shared().parent.glob(logs)).read_text(), 30)
    finally:
        run(TESTCLUSTER, "plug-node", 2)
        _until_node_2_is_back(scene)


# While the operator is in trouble too


@_disturbance("EvictionByEvictionAPI", "PodDeleted", saves=True)
def operator_killed(scene):
    scene.evict(0)
    scene.operator.namespace.kubectl("delete", "pods", "--all", "--force")
    yield


@_disturbance("EvictionByEvictionAPI", saves=True)
def two_operators(scene):
    scene.operator.scale(2)
    try:
        scene.evict(1)
        yield
    finally:
        scene.operator.scale(1)


@_disturbance("Crashed", "PeerLost", "PodDeleted", charged=True)
def api_outage(scene):
    """The child's controller may hear of one pod first, and delete the other before it has told its story."""
    scene.shell(scene.pod(1), "(sleep 2; kill -KILL $2) >/dev/null 2>&1 &")
    run(TESTCLUSTER, "stop-api")
    time.sleep(15)
    run(TESTCLUSTER, "start-api")
    yield

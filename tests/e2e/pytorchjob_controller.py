"""A stand-in for Kubeflow's Training Operator v1.9, for clusters that do not have it.

It keeps the real one's contract for a PyTorchJob of workers that never restart, awkward parts included:

- A pod and a headless Service, which does not publish unready addresses, are both named JOB-worker-INDEX.
- PET_NNODES and PET_NPROC_PER_NODE come after the job's own variables. With no Master, nothing names the first node.
- One failed pod fails the job for good, and so does a running pod that is being deleted.
- A pod that vanishes outright is created again, alone, under the same name.
- runPolicy.suspend deletes the pods and Services, and clearing it makes them again under the same names.
- A pod that the API server refuses shows only as a FailedCreatePod event, and is tried again.
- At the end the other pods run on, unless cleanPodPolicy says otherwise.

What the real webhook would refuse, or what this does not model, is put in `objections` and never run.
"""

import copy
import json
import re
import threading
from collections import Counter
from datetime import UTC, datetime

from kubernetes import client, config
from urllib3.exceptions import HTTPError

PREFIX = "training.kubeflow.org"
PORT = {"name": "pytorchjob-port", "containerPort": 23456}


def webhook_objections(job):
    objections = []
    if not re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", job["metadata"]["name"]):
        objections.append("the name is not a DNS-1035 label")
    for role, replicas in job["spec"]["pytorchReplicaSpecs"].items():
        containers = replicas["template"]["spec"]["containers"]
        checks = {
            "is not a role": role in ("Master", "Worker"),
            "has a container with no image": all(container.get("image") for container in containers),
            "has no container named pytorch": any(container["name"] == "pytorch" for container in containers),
            "has a wrong count": replicas.get("replicas") == 1 if role == "Master" else replicas.get("replicas", 1) > 0,
        }
        objections += [f"{role} {objection}" for objection, passed in checks.items() if not passed]
    return objections


def _not_modelled(job):
    spec, roles = job["spec"], job["spec"]["pytorchReplicaSpecs"]
    used = spec.keys() - {"nprocPerNode", "runPolicy", "pytorchReplicaSpecs"} | roles.keys() - {"Worker"}
    used |= {name for name, value in spec.get("runPolicy", {}).items() if value} - {"cleanPodPolicy", "suspend"}
    used |= {replicas.get("restartPolicy", "OnFailure") for replicas in roles.values()} - {"Never"}
    return [f"{name} is not modelled" for name in sorted(used)]


class PyTorchJobController:
    """Serves one namespace, from a thread, while it is entered."""

    def __init__(self, namespace):
        self.objections = set()
        self._warned = set()
        self._api = config.new_client_from_config()
        self._core = f"/api/v1/namespaces/{namespace}"
        self._jobs = f"/apis/kubeflow.org/v1/namespaces/{namespace}/pytorchjobs"
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _serve(self):
        while not self._stop.wait(0.25):
            try:
                for job in self._call("GET", self._jobs)["items"]:
                    objections = webhook_objections(job) + _not_modelled(job)
                    self.objections.update(objections)
                    if not objections and "deletionTimestamp" not in job["metadata"]:
                        self._reconcile(job)
            except client.ApiException as error:
                # A race, whose end the next round sees, or an API server that is starting.
                if error.status not in (0, 404, 409, 429, 503):
                    self.objections.add(error.reason)
            except HTTPError:
                pass  # the API server is down

    def _reconcile(self, job):
        name, replicas = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]["Worker"].get("replicas", 1)
        listed = self._call("GET", f"{self._core}/pods", labelSelector=f"{PREFIX}/job-name={name}")["items"]
        pods = {pod["metadata"]["name"]: pod for pod in listed}
        if any(_holds(job, final) for final in ("Succeeded", "Failed")):
            self._clean_up(listed, job["spec"].get("runPolicy", {}).get("cleanPodPolicy", "None"))
            return
        if job["spec"].get("runPolicy", {}).get("suspend"):
            self._clean_up(listed, "All")
            return
        for index in range(replicas):
            if f"{name}-worker-{index}" not in pods:
                self._create_replica(job, index, replicas)
        phases = Counter(_phase(pod) for pod in listed)
        counts = {"active": phases["Running"], "succeeded": phases["Succeeded"], "failed": phases["Failed"]}
        state = "Running" if counts["active"] else "Created"
        state = "Failed" if counts["failed"] else "Succeeded" if counts["succeeded"] == replicas else state
        status = _status(job, state, counts)
        if status != job.get("status"):
            self._call("PUT", f"{self._jobs}/{name}/status", job | {"status": status})

    def _create_replica(self, job, index, replicas):
        name = job["metadata"]["name"]
        labels = {"job-name": name, "operator-name": "pytorchjob-controller"}
        labels |= {"replica-type": "worker", "replica-index": str(index)}
        selector = {f"{PREFIX}/{key}": value for key, value in labels.items()}
        owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": name, "uid": job["metadata"]["uid"]}
        owner |= {"controller": True, "blockOwnerDeletion": True}
        metadata = {"name": f"{name}-worker-{index}", "ownerReferences": [owner]}

        pod = copy.deepcopy(job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"])
        own = pod.get("metadata", {}).get("labels", {}) | ({f"{PREFIX}/job-role": "master"} if index == 0 else {})
        pod["metadata"] = pod.get("metadata", {}) | metadata | {"labels": own | selector}
        pod["spec"]["restartPolicy"] = "Never"
        env = {"PYTHONUNBUFFERED": "1", "PET_NPROC_PER_NODE": job["spec"].get("nprocPerNode", "auto")}
        env["PET_NNODES"] = str(replicas)
        for container in pod["spec"]["containers"]:
            container.setdefault("env", []).extend({"name": key, "value": value} for key, value in env.items())
        ports = next(c for c in pod["spec"]["containers"] if c["name"] == "pytorch").setdefault("ports", [])
        ports += [] if any(port.get("name") == PORT["name"] for port in ports) else [PORT]
        try:
            self._call("POST", f"{self._core}/pods", pod)
        except client.ApiException as error:
            if error.status not in (403, 422):
                raise
            self._warn(job, "FailedCreatePod", f"Error creating: {error.reason}")
            return

        service_ports = [{"name": port["name"], "port": port["containerPort"]} for port in ports]
        spec = {"clusterIP": "None", "selector": selector, "ports": service_ports}
        self._call("POST", f"{self._core}/services", {"metadata": metadata | {"labels": selector}, "spec": spec})

    def _warn(self, job, reason, message):
        metadata = job["metadata"]
        if (metadata["uid"], message) not in self._warned:
            self._warned.add((metadata["uid"], message))
            subject = {"kind": "PyTorchJob"} | {key: metadata[key] for key in ("namespace", "name", "uid")}
            event = {"metadata": {"generateName": metadata["name"]}, "involvedObject": subject, "type": "Warning"}
            self._call("POST", f"{self._core}/events", event | {"reason": reason, "message": message})

    def _clean_up(self, pods, policy):
        for pod in pods:
            doomed = policy == "All" or (policy == "Running" and pod["status"]["phase"] in ("Running", "Pending"))
            if doomed and "deletionTimestamp" not in pod["metadata"]:
                self._call("DELETE", f"{self._core}/pods/{pod['metadata']['name']}")
                self._call("DELETE", f"{self._core}/services/{pod['metadata']['name']}")

    def _call(self, method, path, body=None, **query):
        request = self._api.param_serialize(
            method, path, query_params=list(query.items()), body=body, auth_settings=["BearerToken"]
        )
        response = self._api.call_api(*request, _request_timeout=30)
        answer = json.loads(response.read())
        if response.status >= 400:
            raise client.ApiException(response.status, answer["message"])
        return answer


def _phase(pod):
    phase = pod["status"]["phase"]
    return "Failed" if phase == "Running" and "deletionTimestamp" in pod["metadata"] else phase


def _holds(job, kind):
    return any((c["type"], c["status"]) == (kind, "True") for c in job.get("status", {}).get("conditions", ()))


def _status(job, state, counts):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    status = {"startTime": now, "conditions": []} | copy.deepcopy(job.get("status", {}))
    status["replicaStatuses"] = {"Worker": {name: count for name, count in counts.items() if count}}
    for kind in dict.fromkeys(["Created", state]):
        if not _holds(job, kind):
            condition = {"type": kind, "status": "True", "reason": f"PyTorchJob{kind}", "lastTransitionTime": now}
            status["conditions"].append(condition | {"message": f"PyTorchJob {job['metadata']['name']}: {kind}."})
    if state in ("Succeeded", "Failed"):
        status["completionTime"] = now
        for condition in status["conditions"]:
            condition["status"] = "False" if condition["type"] == "Running" else condition["status"]
    return status

"""Installs the chart in the cluster in KUBECONFIG, and removes it afterwards. hack/e2e-images builds the images."""

import contextlib
import json
import os
import secrets
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.cluster import CommandError, FineTuneJob, Namespace, Volume, run
from tests.e2e.pytorchjob_controller import PyTorchJobController
from tests.operator.manifests import manifest, merged
from tests.support.jobs import sums, write_rows

CHART = Path(__file__).parents[2] / "charts/kubetune"
OPERATOR_IMAGE = os.environ.get("KUBETUNE_E2E_OPERATOR_IMAGE", "kubetune-operator:e2e")
TRAINER_IMAGE = os.environ.get("KUBETUNE_E2E_TRAINER_IMAGE", "kubetune-trainer:e2e")
PYTORCHJOB_CRD = "pytorchjobs.kubeflow.org"
INSTALLED_BY_TESTS = "kubetune.io/installed-by-tests"

_APART = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"trainer": "e2e"}}}
TINY_JOB = {
    "model": {"name": "tiny", "dtype": "float32"},
    "adapter": {"dropout": 0.1},
    "data": {"train": [{"path": "sums.jsonl"}]},
    "training": {"batchSize": 4, "learningRate": 3e-3, "maxSteps": 1_000_000},
    "cluster": {
        "gpusPerNode": 0,
        "storage": {"claimName": "workspace"},
        "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": 1}},
        "podLabels": {"trainer": "e2e"},
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": _APART}]
            }
        },
    },
}


@contextlib.contextmanager
def restricted_namespace(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    Namespace(name).apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    try:
        yield Namespace(name)
    finally:
        run("kubectl", "delete", "namespace", name, "--wait=false")


class Operator:
    release = "kubetune"
    name = "kubetune-operator"

    def __init__(self, namespace):
        self.namespace = namespace

    def helm(self, verb, *arguments, **options):
        return run("helm", verb, self.release, *arguments, "--namespace", self.namespace.name, "--wait", **options)

    def scale(self, replicas):
        self.namespace.kubectl("scale", "deployment", self.name, f"--replicas={replicas}")
        self.namespace.kubectl("rollout", "status", "deployment", self.name, "--timeout=120s")
        if replicas == 0:
            self.namespace.kubectl("wait", "pods", "--all", "--for=delete", "--timeout=120s")

    def metric(self, name, **labels):
        path = f"/api/v1/namespaces/{self.namespace.name}/services/{self.name}:metrics/proxy/metrics"
        families = text_string_to_metric_families(self.namespace.kubectl("get", "--raw", path))
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)

    def log(self):
        return self.namespace.kubectl("logs", f"deployment/{self.name}")


@pytest.fixture(scope="session")
def operator():
    """Helm refuses to install beside another kubetune, so the CRD that is deleted here is never somebody else's."""
    with restricted_namespace(f"kubetune-system-{secrets.token_hex(3)}") as namespace:
        operator = Operator(namespace)
        values = f"operator.image={OPERATOR_IMAGE},trainer.image={TRAINER_IMAGE},trainer.serviceAccounts={{default}}"
        try:
            operator.helm("install", CHART, "--set", values, "--set-json", "operator.pollSeconds=0.5", show=True)
            yield operator
        finally:
            if json.loads(run("helm", "list", "--namespace", namespace.name, "--output=json")):
                operator.helm("uninstall")
                run("kubectl", "delete", "crd", "finetunejobs.kubetune.io")


@pytest.fixture(scope="session")
def namespace(operator):
    with restricted_namespace(f"kubetune-e2e-{secrets.token_hex(3)}") as namespace:
        yield namespace


@pytest.fixture(scope="session")
def kubeflow(namespace):
    """Whether PyTorchJobs run: under the cluster's own controller, or else under the stand-in, with the real CRD."""
    crd = namespace.get("crd", PYTORCHJOB_CRD)
    file = Path(os.environ.get("KUBETUNE_TEST_DATA", ""), "pytorchjob-crd.yaml")
    if crd and INSTALLED_BY_TESTS not in crd["metadata"].get("labels", {}):
        print("PyTorchJobs run under the cluster's own controller.")
        yield True
    elif file.is_file():
        print("PyTorchJobs run under the stand-in controller.")
        run("kubectl", "apply", "--server-side", "--filename", file)
        try:
            run("kubectl", "label", "--overwrite", "crd", PYTORCHJOB_CRD, f"{INSTALLED_BY_TESTS}=true")
            run("kubectl", "wait", "crd", PYTORCHJOB_CRD, "--for=condition=Established")
            with PyTorchJobController(namespace.name) as controller:
                yield True
            assert controller.objections == set()
        finally:
            run("kubectl", "delete", "crd", PYTORCHJOB_CRD)
    else:
        yield False


@pytest.fixture(params=["pytorchjob", "job"])
def backend(request, kubeflow):
    if request.param == "pytorchjob" and not kubeflow:
        pytest.skip("the cluster has no Training Operator, and KUBETUNE_TEST_DATA has no pytorchjob-crd.yaml")
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def volume(namespace, tiny_model, tmp_path_factory):
    """The claim that the jobs share, with the tiny model and its rows on it."""
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "5Gi"}}}
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "workspace"}, "spec": spec}
    )
    container = {
        "name": "files",
        "image": OPERATOR_IMAGE,
        "command": ["sleep", "infinity"],
        "volumeMounts": [{"name": "workspace", "mountPath": "/workspace"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "workspace", "persistentVolumeClaim": {"claimName": "workspace"}}],
        "securityContext": {"runAsNonRoot": True, "fsGroup": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 0,
    }
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "files"}, "spec": spec})
    namespace.kubectl("wait", "pod", "files", "--for=condition=Ready", "--timeout=300s")
    volume = Volume(namespace, claim="workspace", pod="files")
    volume.upload(tiny_model, "tiny")
    volume.upload(write_rows(tmp_path_factory.mktemp("rows") / "sums.jsonl", sums(200)), "sums.jsonl")
    return volume


@pytest.fixture(scope="session")
def apply_job(namespace, volume, kubeflow):
    """Applies a job that trains the tiny model for as long as it is left to, with changes."""

    def apply(name, *, show=False, **changes):
        namespace.apply(manifest(name, **merged(TINY_JOB, changes)), show=show)
        return FineTuneJob(namespace, name)

    return apply


@pytest.fixture
def submit(request, apply_job, namespace, operator):
    """As `apply_job`, and the jobs are deleted after the test. If it failed, they are described first."""
    jobs, failures = [], request.session.testsfailed

    def submit(name, **changes):
        jobs.append(apply_job(name, **changes))
        return jobs[-1]

    yield submit
    for job in jobs:
        if request.session.testsfailed > failures:
            with contextlib.suppress(CommandError):
                namespace.kubectl("describe", "ftj", job.name, show=True)
                print(operator.log()[-4000:])
                for pod in job.pod_names():
                    namespace.kubectl("logs", pod, "--tail=40", show=True)
        job.delete()

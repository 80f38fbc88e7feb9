"""The cluster in KUBECONFIG, used as a user would use it: through kubectl and helm."""

import io
import json
import shlex
import subprocess
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 300


class CommandError(AssertionError):
    pass


def run(*command, stdin=None, show=False):
    """With `show`, the command and its answer go into the test's output."""
    command = [str(word) for word in command]
    if show:
        print(f"$ {shlex.join(command)}", flush=True)
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=3600)
    if done.returncode:
        raise CommandError(done.stderr.decode())
    if show:
        print(done.stdout.decode(), end="", flush=True)
    return done.stdout


def eventually(check, timeout=TIMEOUT_SECONDS):
    """The first true value of `check()`."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"still not so after {timeout} seconds"
        time.sleep(0.5)
    return value


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options).decode()

    def apply(self, body, *arguments, **options):
        return self.kubectl("apply", "--filename", "-", *arguments, stdin=json.dumps(body).encode(), **options)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json", "--ignore-not-found") or "null")

    def find(self, kind, *filters):
        return json.loads(self.kubectl("get", kind, "--output=json", *filters))["items"]

    def evict(self, pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(body).encode())


@dataclass(frozen=True)
class Volume:
    """A claim, reached through a pod that mounts it at /workspace."""

    namespace: Namespace
    claim: str
    pod: str

    def upload(self, source: Path, name: str):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            tar.add(source, name)
        self._exec("tar", "-x", "-C", "/workspace", stdin=archive.getvalue())

    def download(self, path: str, target: Path):
        with tarfile.open(fileobj=io.BytesIO(self._exec("tar", "-c", "-C", path, "."))) as tar:
            tar.extractall(target, filter="data")
        return target

    def read(self, path: str):
        return self._exec("cat", path).decode()

    def _exec(self, *command, stdin=b""):
        return run("kubectl", "-n", self.namespace.name, "exec", "--stdin", self.pod, "--", *command, stdin=stdin)


@dataclass(frozen=True)
class FineTuneJob:
    namespace: Namespace
    name: str

    @property
    def status(self):
        return self.namespace.get("ftj", self.name)["status"]

    def until(self, check, timeout=TIMEOUT_SECONDS):
        """The first status that describes the present spec and passes the check."""
        # Given a name instead of a selector, kubectl misses a change that falls between its read and its watch.
        command = ["kubectl", "--namespace", self.namespace.name, "get", "ftj", "--watch"]
        command += [f"--field-selector=metadata.name={self.name}", f"--request-timeout={timeout}s"]
        command += ['--output=jsonpath={@}{"\\n"}']
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
            try:
                for job in map(json.loads, watch.stdout):
                    status = job["status"]
                    if status["observedGeneration"] != job["metadata"]["generation"]:
                        continue
                    if check(status):
                        return status
                    assert status["phase"] not in ("Failed", "Succeeded"), ready(status)
            finally:
                watch.kill()
        raise AssertionError(f"still not so after {timeout} seconds: {self.status}")

    def until_phase(self, phase, timeout=TIMEOUT_SECONDS):
        return self.until(lambda status: status["phase"] == phase, timeout)

    def until_past(self, step, timeout=TIMEOUT_SECONDS):
        return self.until(lambda status: status.get("progress", {}).get("step", 0) > step, timeout)

    def until_reason(self, reason):
        """What the Ready condition says, once it gives this reason."""
        return ready(self.until(lambda status: ready(status)["reason"] == reason))["message"]

    def edit(self, **spec):
        self.namespace.kubectl("patch", "ftj", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def find(self, kind, attempt=None):
        selector = f"kubetune.io/job={self.name[:63]}" + (f",kubetune.io/attempt={attempt}" if attempt else "")
        return self.namespace.find(kind, "--selector", selector)

    def pod_names(self, attempt=None):
        """In the order of their nodes."""
        return sorted(pod["metadata"]["name"] for pod in self.find("pods", attempt))

    def events(self):
        events = self.namespace.find("events", f"--field-selector=involvedObject.name={self.name}")
        return {(event["type"], event["reason"]) for event in events}

    def delete(self):
        self.namespace.kubectl("delete", "ftj", self.name, "--ignore-not-found")


def ready(status):
    return next(condition for condition in status["conditions"] if condition["type"] == "Ready")

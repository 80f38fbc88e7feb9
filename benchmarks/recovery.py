"""Times a two-node job's way back from the death of a pod. docs/benchmarks.md has the method.

python -m benchmarks.recovery
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from contextlib import suppress

from benchmarks.stage import BACKENDS, stage
from tests.e2e.cluster import CommandError, eventually
from tests.e2e.disturbances import Scene

STAGES = ("death in the API", "last pod stopped", "new pods created", "first new step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with stage() as start:
        for backend in BACKENDS:
            scene = start(f"mortal-{backend}", cluster={"backend": backend})
            runs = [recover(scene, victim=number % 2) for number in range(arguments.repeats)]
            scene.job.delete()
            for name, seconds in zip(STAGES, zip(*runs, strict=True), strict=True):
                spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
                print(f"{backend:10} {name:16} median {statistics.median(seconds):4.1f} s ({spread})", flush=True)
    print(f"Load: {os.getloadavg()[1]:.1f}")


def recover(scene: Scene, victim: int) -> list[float]:
    """The seconds from a SIGKILL of every process of one pod to each of `STAGES`."""
    attempt, names = scene.until_training()["attempt"], list(scene.pods())
    command = ["kubectl", "--namespace", scene.job.namespace.name, "get", "pods", "--watch"]
    command += [f"--selector=kubetune.io/job={scene.job.name}", '--output=jsonpath={@}{"\\n"}']
    ended, created = {}, {}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        assert watch.stdout
        # The pod shares this machine's clock. The delay lets the command return before its container ends.
        death = float(scene.shell(names[victim], "date +%s.%N; (sleep 1; kill -KILL $1 $2) >/dev/null 2>&1 &")) + 1
        for pod in map(json.loads, watch.stdout):
            name = pod["metadata"]["name"]
            if name in names and "terminated" in pod["status"]["containerStatuses"][0]["state"]:
                ended.setdefault(name, time.time())
            elif pod["metadata"]["labels"]["kubetune.io/attempt"] == str(attempt + 1):
                created.setdefault(name, time.time())
            if len(created) == len(names):
                break
        watch.kill()
    moments = ended[names[victim]], max(ended.values()), max(created.values()), first_step(scene, min(created))
    return [moment - death for moment in moments]


def first_step(scene: Scene, pod: str) -> float:
    """When the pod began to report a loss, which it does with the first step of its own."""
    path = f"/api/v1/namespaces/{scene.job.namespace.name}/pods/{pod}:9400/proxy/metrics"

    def has_stepped() -> bool:
        with suppress(CommandError):
            return "kubetune_train_loss" in scene.kubectl("get", "--raw", path)
        return False

    eventually(has_stepped)
    return time.time()


if __name__ == "__main__":
    main()

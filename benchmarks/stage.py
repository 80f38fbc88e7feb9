"""What the chaos and recovery benchmarks share: kubetune on hack/testcluster, with the tiny model on a volume."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.cluster import FineTuneJob
from tests.e2e.disturbances import SPEC, Scene
from tests.e2e.installation import (
    TINY_JOB,
    installed,
    is_testcluster,
    make_volume,
    restricted_namespace,
    running_pytorchjobs,
)
from tests.operator.manifests import manifest, merged
from tests.support.models import save_tiny_model

BACKENDS = ("pytorchjob", "job")


@contextmanager
def stage() -> Iterator[Callable[..., Scene]]:
    """Yields a function that applies a two-node job, given its name and changes to its spec."""
    if not is_testcluster():
        raise SystemExit("This breaks the cluster, so it runs only on hack/testcluster.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        installed(poll_seconds=0.5) as operator,
        restricted_namespace(f"kubetune-benchmark-{secrets.token_hex(3)}") as namespace,
        running_pytorchjobs(namespace) as kubeflow,
    ):
        if not kubeflow:
            raise SystemExit("Set KUBETUNE_TEST_DATA to a folder with pytorchjob-crd.yaml.")
        volume = make_volume(namespace, save_tiny_model(Path(scratch, "tiny")), Path(scratch), small=True)

        def start(name: str, **changes: object) -> Scene:
            namespace.apply(manifest(name, **merged(merged(TINY_JOB, SPEC), changes)))
            return Scene(FineTuneJob(namespace, name), volume, operator)

        yield start

"""The FineTuneJob object."""

from typing import Final, Literal

from pydantic import ConfigDict

from kubetune_api.base import ObjectName, Record, Section
from kubetune_api.spec import Spec
from kubetune_api.status import Status

GROUP: Final = "kubetune.io"
VERSION: Final = "v1alpha1"
API_VERSION: Final = "kubetune.io/v1alpha1"
KIND: Final = "FineTuneJob"
PLURAL: Final = "finetunejobs"

BASE_DIR_ANNOTATION: Final = "kubetune.io/base-dir"
"""Where `kubetune run` starts relative paths, if not beside the manifest."""


class Metadata(Record):
    """The part of Kubernetes' metadata that kubetune reads."""

    model_config = ConfigDict(strict=True)

    name: ObjectName
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None
    annotations: dict[str, str] | None = None


class FineTuneJob(Section):
    """Fine-tunes a language model and leaves it on a volume, the same model whatever interrupts the job."""

    api_version: Literal["kubetune.io/v1alpha1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: Spec
    """What to train, and how to run it."""
    status: Status | None = None
    """What the operator last observed."""

"""Where the pods run. `kubetune run` does not read this section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kubetune_api.base import Count, Section


class ClusterSpec(Section):
    nodes: Count = 1
    """The number of pods."""
    gpus_per_node: Annotated[int, Field(ge=0, le=64)] = 1
    """GPUs for each pod. 0 trains on the CPU."""
    processes_per_node: Count | None = None
    """Training processes in each pod. Default: one per GPU, or 1."""
    backend: Literal["auto", "pytorchjob", "job"] = "auto"
    """What runs the pods. auto is a PyTorchJob where its CRD is installed, else an Indexed Job."""
    env: list[dict[str, Any]] = []
    """Environment variables, as in a container."""

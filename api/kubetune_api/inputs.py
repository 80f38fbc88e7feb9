"""The inputs that a spec names, and the volumes from which a pod reads them."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from kubetune_api.spec import Spec
from kubetune_api.spec.cluster import WORKSPACE, Volume, VolumeMount
from kubetune_api.spec.data import SPLITS, Source


def all_sources(spec: Spec) -> Iterator[tuple[str, Source]]:
    """Yield each source of each split, with the name of its field."""
    for split in SPLITS:
        for index, source in enumerate(getattr(spec.data, split)):
            yield f"data.{split}[{index}]", source


def data_paths(spec: Spec) -> dict[str, str]:
    """Return the paths, globs and URLs of the data, and of the templates and code that define the run, by field."""
    keys = ("path", "source", "target")
    paths = {f"{field}.{key}": getattr(source, key) for field, source in all_sources(spec) for key in keys}
    paths["data.instructionFile"] = spec.data.instruction_file
    paths["data.chatTemplate"] = spec.data.chat_template
    functions = {f"rewards[{index}].function": reward.function for index, reward in enumerate(spec.rewards)}
    paths |= _files_of({"data.transform": spec.data.transform} | functions)
    return {field: path for field, path in paths.items() if path}


def metric_paths(spec: Spec) -> dict[str, str]:
    """Return the Python files of evaluation.metrics, by field. They do not define the run."""
    metrics = enumerate(spec.evaluation.metrics)
    return _files_of({f"evaluation.metrics[{index}].function": metric.function for index, metric in metrics})


def model_names(spec: Spec) -> dict[str, str]:
    """Return the paths or Hub ids of the model, its parts and its teacher, by field."""
    names = {
        "model.fromJob" if spec.model.from_job else "model.name": spec.model.name,
        "model.tokenizer": spec.model.tokenizer,
        "model.visionEncoder": spec.model.vision_encoder,
        "model.weights": spec.model.weights,
        "adapter.from": spec.adapter.from_,
        "teacher.name": spec.teacher.name if spec.teacher else None,
    }
    return {field: name for field, name in names.items() if name}


def defining_mounts(spec: Spec) -> list[tuple[VolumeMount, Volume]]:
    """List the mounts whose content defines the run."""
    return _mounts_of(spec, _defining_paths(spec))


def metric_mounts(spec: Spec) -> list[tuple[VolumeMount, Volume]]:
    return _mounts_of(spec, metric_paths(spec).values())


def input_mounts(spec: Spec) -> list[tuple[VolumeMount, Volume]]:
    """List the mounts from which any input is read."""
    return _mounts_of(spec, [*_defining_paths(spec), *metric_paths(spec).values()])


def reads_workspace(spec: Spec) -> bool:
    """Return whether an input lies on the job's own volume. A model named OWNER/NAME is taken for the Hub's."""
    on_the_hub = {name for name in model_names(spec).values() if re.fullmatch(r"\w[^/]*/[^/]+", name)}
    paths = {*_defining_paths(spec), *metric_paths(spec).values()} - on_the_hub
    return any(in_the_pod(path).is_relative_to(WORKSPACE) for path in paths if "://" not in path)


def in_the_pod(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(posixpath.join(WORKSPACE, path)))


def _files_of(functions: dict[str, str | None]) -> dict[str, str]:
    return {field: function.rpartition(":")[0] for field, function in functions.items() if function}


def _defining_paths(spec: Spec) -> list[str]:
    models = [name for name in model_names(spec).values() if not (spec.model.from_job and name == spec.model.name)]
    return [*models, *data_paths(spec).values(), *filter(None, [spec.training.continue_from])]


def _mounts_of(spec: Spec, paths: Iterable[str]) -> list[tuple[VolumeMount, Volume]]:
    """List the mounts that hold one of the paths, or that lie within a folder or a glob among them."""
    roots = [in_the_pod(re.sub(r"[^/]*[*?[].*", "", path)) for path in paths if "://" not in path]
    volumes = {volume.name: volume for volume in spec.cluster.volumes}
    mounts = {in_the_pod(mount.mount_path): mount for mount in spec.cluster.volume_mounts}
    return [
        (mount, volumes[mount.name])
        for place, mount in sorted(mounts.items())
        if any(root.is_relative_to(place) or place.is_relative_to(root) for root in roots)
    ]

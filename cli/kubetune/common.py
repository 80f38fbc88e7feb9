"""What several commands have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from kubetune_api.manifest import Manifest

_RUNS = Path("runs")

JOB = click.argument("job", type=click.Path(path_type=Path))


def set_option(example: str) -> Callable[[Any], Any]:
    words = f"Change a field, such as {example}."
    return click.option("--set", "overrides", multiple=True, metavar="FIELD=VALUE", help=words)


SET = set_option("training.maxSteps=5")


def load_job(path: Path, overrides: tuple[str, ...] = ()) -> "Manifest":
    """Load a manifest, and look up the run that its model.fromJob stands for."""
    from kubetune_api.manifest import load_manifest
    from kubetune_trainer.inputs.upstream import resolve

    return resolve(load_manifest(path, overrides), _RUNS)


def usual_directory(manifest: "Manifest") -> Path:
    from kubetune_api.runid import run_id

    return _RUNS / manifest.name / run_id(manifest.spec)


def find_run(path: Path) -> Path:
    """Resolve a run directory. A manifest stands for its run, and runs/NAME for the only run in it."""
    from kubetune_api.errors import InputError
    from kubetune_trainer.lifecycle.defaults import as_begun
    from kubetune_trainer.storage.rundir import RECORD, RunDirectory

    if path.is_file():
        if path.with_name(RECORD).exists():
            return path.parent
        directory = usual_directory(manifest := load_job(path))
        if not (directory / RECORD).exists():
            others = sorted(str(found.parent) for found in directory.parent.glob(f"*/{RECORD}"))
            hint = f". If it was run with --set, name one of its runs: {', '.join(others[:5])}" if others else ""
            raise InputError(f"{path} has not been run as it stands: there is no run in {directory}{hint}")
        as_begun(manifest, RunDirectory(directory))  # It refuses a run that has this manifest's id, and other settings.
        return directory
    inside = list(path.glob(f"*/{RECORD}"))
    return inside[0].parent if len(inside) == 1 and not any(path.glob("*.json")) else path


def load_trainer() -> None:
    from kubetune_api.errors import KubetuneError
    from kubetune_api.extras import require_extra

    require_extra("trainer", "this command", KubetuneError)
    from kubetune_trainer.runtime.hub_kernels import disable_hub_kernels
    from kubetune_trainer.runtime.logs import configure_logging

    configure_logging()
    disable_hub_kernels()

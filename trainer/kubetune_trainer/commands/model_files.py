"""Finds the files that a command's MODEL stands for: a run's export, a folder, or a repository on the Hub."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import RunRecord
from kubetune_trainer.adapters.loader import job_that_exported
from kubetune_trainer.adapters.stored import CONFIG as ADAPTER_CONFIG
from kubetune_trainer.adapters.stored import WEIGHTS as ADAPTER_WEIGHTS
from kubetune_trainer.export.run import export_checkpoint
from kubetune_trainer.inputs.hub import go_offline_if_unreachable, load, resolve_commit
from kubetune_trainer.lifecycle.completion import current_export
from kubetune_trainer.storage.rundir import RunDirectory

log = logging.getLogger(__name__)

CARD = "README.md"

_HUB_ID = re.compile(r"(?!runs/)\w[-.\w]*(/\w[-.\w]*)?(?<!\.yaml)(?<!\.yml)")
_WITH_AN_ADAPTER = [ADAPTER_WEIGHTS, "*.json", "*.jinja", "*.txt", "*.model"]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """As the user gave it."""
    folder: Path
    """Of a model on the Hub, it need hold only the config and the card."""
    commit: str | None = None
    """On the Hub."""
    job: Manifest | None = None
    """The job that exported it, which is known while it lies in its run directory."""
    record: RunRecord | None = None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).exists() and not (self.folder / CONFIG_NAME).exists()


@contextmanager
def find_model(name: str, revision: str = "main") -> Iterator[ModelFiles]:
    """Find a model. An unfinished run's is exported into a temporary folder, which lasts as long as the context."""
    path = Path(name)
    if not path.exists() and _HUB_ID.fullmatch(name):
        yield on_the_hub(name, revision)
        return
    if revision != "main":
        raise InputError(f"model.revision applies only to a Hub id, which {name} is not")
    if (path / CONFIG_NAME).exists() or (path / ADAPTER_CONFIG).exists():
        job = job_that_exported(path)
        yield ModelFiles(
            name, path.absolute(), None, job, RunDirectory(path.absolute().parent).record() if job else None
        )
        return
    run = RunDirectory(path)
    job, record = run.manifest(), run.record()
    if export := current_export(run):
        yield ModelFiles(name, (run / export).absolute(), None, job, record)
        return
    if not run.checkpoint_steps():
        raise InputError(f"{path} has no model and no checkpoint yet")
    with tempfile.TemporaryDirectory(prefix="kubetune-") as scratch:
        log.info("The run has no finished export. This is its step %d", export_checkpoint(run, None, Path(scratch)))
        yield ModelFiles(name, Path(scratch), None, job, record)


def on_the_hub(name: str, revision: str, field: str = "MODEL") -> ModelFiles:
    go_offline_if_unreachable()
    commit = resolve_commit(field, name, revision)

    def download(patterns: list[str]) -> ModelFiles:
        what = f"{field}: {name} cannot be downloaded"
        folder = load(what, lambda: snapshot_download(name, revision=commit, allow_patterns=patterns))
        return ModelFiles(name, Path(folder), commit)

    files = download([CONFIG_NAME, ADAPTER_CONFIG, CARD])
    return download(_WITH_AN_ADAPTER) if files.is_adapter else files

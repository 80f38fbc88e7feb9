"""Checks, replaces and removes model/ and adapter/. Only a file that export.json vouches for is ever deleted."""

import json
import logging
import re
from collections.abc import Collection
from itertools import count
from pathlib import Path

from kubetune_api.identity import digest
from kubetune_api.records import ExportRecord
from kubetune_trainer.storage.atomic import sync, sync_tree
from kubetune_trainer.storage.checksums import checksum, checksums_in
from kubetune_trainer.storage.rundir import EXPORT_RECORD, REPLACED, read_export_record
from kubetune_trainer.storage.staging import Staging

log = logging.getLogger(__name__)

CARD, GENERATION_CONFIG = "README.md", "generation_config.json"
CONFIGS = ("config.json", "adapter_config.json")
# What transformers may read from a folder. Where there is no export.json, any such file may be ours.
LOADED = re.compile(r".*\.(safetensors|json|jinja|py|model|tiktoken)|(merges|vocab)\.txt")
_WEIGHTS = re.compile(r"model\.safetensors(\.index\.json)?")


def list_files(
    tmp_path: Path, run_id: str, step: int, dtype: str | None, scorers: dict[str, str] | None = None
) -> None:
    """Write export.json into a finished export that is not yet installed."""
    record = ExportRecord(run_id=run_id, step=step, dtype=dtype, scorers=scorers, files=checksums_in(tmp_path))
    (tmp_path / EXPORT_RECORD).write_text(record.to_json(indent=2) + "\n")


def model_digest(folder: Path) -> str | None:
    """Hash the files that transformers may load from an export, by their checksums in export.json."""
    if (record := read_export_record(folder)) is None:
        return None
    return digest(json.dumps(sorted(item for item in record.files.items() if LOADED.fullmatch(item[0]))))


def find_corruption(folder: Path) -> str | None:
    """Verify an export, and return what is wrong, if anything. The card and generation config may be edited."""
    if (record := read_export_record(folder)) is None:
        return _unlisted_corruption(folder)
    for name, expected in record.files.items():
        if name == CARD:
            continue
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != expected and not (name == GENERATION_CONFIG and _is_json(folder / name)):
            return f"{name} does not match its checksum"
    return None if record.files else "its files are missing"


def install(tmp_path: Path, folder: Path, staging: Staging) -> None:
    """Put a new export in the place of the old one. The user's files never move, so no crash can lose one."""
    old, new = read_export_record(folder), read_export_record(tmp_path)
    assert new
    edits = {CARD}
    is_unchanged = old and old.files.get(GENERATION_CONFIG) == new.files.get(GENERATION_CONFIG)
    if is_unchanged and _is_json(folder / GENERATION_CONFIG):
        edits.add(GENERATION_CONFIG)
    sync_tree(tmp_path)
    withdraw(folder, staging, keep=edits)
    if not folder.exists():
        return staging.move(tmp_path, folder)
    for name in files_in(folder):
        if name not in (*edits, EXPORT_RECORD) and (name in new.files or _WEIGHTS.fullmatch(name)):
            _set_aside(folder, name, staging)
    log.info("%s keeps your files: %s", folder, ", ".join(sorted({*files_in(folder)} - {EXPORT_RECORD})) or "none")
    if (folder / CARD).exists():
        log.warning("%s is your edited card, and may describe an earlier model", folder / CARD)
    # The list comes first, to vouch for what follows. The config comes last, so that no part of a model loads.
    for name in [EXPORT_RECORD, *sorted(new.files, key=lambda name: name in CONFIGS)]:
        if name not in edits or not (folder / name).exists():
            staging.move(tmp_path / name, folder / name)
    return staging.discard(tmp_path)


def withdraw(folder: Path, staging: Staging, keep: Collection[str] | None = None) -> None:
    """Remove an export. Files that the user added stay. Of those that were edited, all but `keep` are set aside."""
    if not folder.exists():
        return
    record, names = read_export_record(folder), [name for name in files_in(folder) if name != EXPORT_RECORD]
    listed = record.files if record else {}
    keep = ({CARD} if record else ()) if keep is None else keep
    ours = {name for name in names if name in listed and checksum(folder / name) == listed[name]}
    if ours == {*names}:
        staging.discard(folder)
        return
    for name in sorted(names, key=lambda name: name not in CONFIGS):
        if name in ours:
            staging.discard(folder / name)
        elif name not in keep and (name in listed if record else name == CARD or LOADED.fullmatch(name)):
            _set_aside(folder, name, staging)
    staging.write_text(folder / EXPORT_RECORD, ExportRecord().to_json(indent=2) + "\n")


def _set_aside(folder: Path, name: str, staging: Staging) -> None:
    """Move a file that is in the way, and may be the user's, to the first free place under replaced/."""
    places = (folder.parent / REPLACED / str(number) / folder.name / name for number in count(1))
    place = next(place for place in places if not place.exists())
    staging.check()
    place.parent.mkdir(parents=True, exist_ok=True)
    (folder / name).rename(place)  # Not through the attempt's folder, which the next attempt would clear.
    sync(place.parent)
    log.warning("%s was edited or added, and is no part of the new export. It is now %s", folder / name, place)


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def _unlisted_corruption(folder: Path) -> str | None:
    """Verify what can be told of an export with no export.json, as those of release 0.1.0 are."""
    from safetensors import SafetensorError, safe_open

    if not any(_is_json(folder / name) for name in CONFIGS):
        return "its config is missing or unreadable"
    names = {path.name for path in folder.glob("*.safetensors")}
    if _is_json(index := folder / "model.safetensors.index.json"):
        names |= set(json.loads(index.read_bytes())["weight_map"].values())
    for name in sorted(names):
        try:
            safe_open(folder / name, "numpy")
        except (SafetensorError, FileNotFoundError):
            return f"{name} is missing or cut short"
    return None if names else "its weights are missing"


def _is_json(path: Path) -> bool:
    try:
        return isinstance(json.loads(path.read_bytes()), dict)
    except (FileNotFoundError, ValueError):
        return False

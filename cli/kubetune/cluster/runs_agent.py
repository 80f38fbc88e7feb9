"""Describes and removes the runs on a volume. It runs in a pod, as source that is sent there.

So it uses only the standard library, and the pod's image may be of any release. It follows no link out of a run, and
writes nothing until it has removed something, so it works on a full volume.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

RUN_PATH = re.compile(r"[a-z0-9][-a-z0-9.]*/[0-9a-f]{10}(-[0-9a-f]{10})?")
SAVED_PATH = re.compile(r"(checkpoints|snapshots)/step-\d{8,}")
RECORDS = ("job.yaml", "run.json", "result.json")

_EXPORTS = ("model", "adapter")
_LIST, _CARD, _GENERATION_CONFIG = "export.json", "README.md", "generation_config.json"
# In the order of removal. What a kill leaves is still listed as a run, and can be removed again.
_REST = ("metrics.jsonl", "starts.jsonl", "tracking", ".limits", "image-hashes.json", ".owner", "job.yaml", "run.json")
# What release 0.1.0 wrote into an export, which has no export.json to say so.
_USUAL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja|(merges|vocab)\.txt"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|(tokenizer|spiece)\.model"
    r"|(kubetune|tokenizer|vocab|added_tokens|special_tokens_map)\.json|README\.md"
)
_SECONDS_AFTER_THE_WEIGHTS = 60  # In such an export, a later file was edited.
_MOST_RECORD_BYTES = 2**24


def survey(root: Path) -> dict[str, Any]:
    runs = [run for job in _folders(root) for run in _folders(job) if _is_a_run(root, run)]
    disk = shutil.disk_usage(root)
    return {
        "runs": {run.relative_to(root).as_posix(): _describe(run) for run in runs},
        "usage": {
            "cacheBytes": _size(root / ".cache"),
            "uploadBytes": _size(root / ".uploads"),
            "freeBytes": disk.free,
            "capacityBytes": disk.total,
        },
    }


def verify(run: Path) -> str | None:
    """Read the exports through, and return what is wrong, if anything. The card and generation config may be edited."""
    for folder in (run / name for name in _EXPORTS):
        for name, expected in (_listed(folder) or {}).items():
            may_differ = name == _CARD or (name == _GENERATION_CONFIG and _json(folder / name))
            if not may_differ and _checksum(folder / name) != expected:
                return f"{folder.name}/{name} does not match its checksum"
    return None


def remove_saved(run: Path, names: list[str]) -> None:
    """Remove checkpoints and snapshots. Without its list of files, which goes first, none is ever loaded."""
    for name in _saved(run):
        if name in names:
            _remove(run / name / f"{name.partition('/')[0][:-1]}.json")
            _remove(run / name)


def remove_run(run: Path) -> list[str]:
    """Remove what kubetune wrote. Returns the files that stay, which the user added or edited."""
    _remove(run / "result.json")
    remove_saved(run, _saved(run))
    exports = [folder for folder in _folders(run) if folder.name in _EXPORTS]
    for folder in exports:
        for name in sorted(_untouched_files(folder), key=lambda name: name.endswith(".safetensors")):
            (folder / name).unlink()
        _remove(folder / _LIST)
    for name in (*_REST, ".attempts"):
        _remove(run / name)
    for inner, _, _ in os.walk(run, topdown=False):
        with suppress(OSError):
            Path(inner).rmdir()
    with suppress(OSError):
        run.parent.rmdir()
    left = sorted(file.relative_to(run).as_posix() for file in _files(run))
    for folder in exports:
        with suppress(OSError):  # An empty list lets the same run start here again, beside the user's files.
            (folder / _LIST).write_text('{"formatVersion": 1, "files": {}}\n')
    return left


def _untouched_files(export: Path) -> list[str]:
    """List the files of an export that are still as kubetune wrote them."""
    files = {file.relative_to(export).as_posix(): file for file in _files(export)}
    if (listed := _listed(export)) is not None:
        return [name for name, file in files.items() if name in listed and _checksum(file) == listed[name]]
    times = {name: file.lstat().st_mtime for name, file in files.items() if _USUAL_FILE.fullmatch(name)}
    written = max((when for name, when in times.items() if name.endswith(".safetensors")), default=0)
    return [name for name, when in times.items() if when <= written + _SECONDS_AFTER_THE_WEIGHTS]


def _is_a_run(root: Path, path: Path) -> bool:
    is_named_so = RUN_PATH.fullmatch(path.relative_to(root).as_posix())
    is_marked = any(os.path.lexists(path / name) for name in ("run.json", ".attempts", ".owner"))
    return bool(is_named_so and is_marked and not path.is_symlink() and not path.parent.is_symlink())


def _describe(run: Path) -> dict[str, Any]:
    adapter = _json(run / "adapter/kubetune.json")
    return {
        "bytes": _size(run),
        "idleSeconds": time.time() - _last_write(run),
        "records": {name: text for name in RECORDS if (text := _text(run / name)) is not None},
        "evaluations": list(_evaluations(run / "metrics.jsonl")),
        "saved": {name: _size(run / name) for name in _saved(run)},
        "exports": {name: export for name in _EXPORTS if (export := _export(run / name))},
        "adapterSnapshot": adapter.get("snapshot") if adapter else "unknown",
    }


def _export(folder: Path) -> dict[str, Any] | None:
    """Describe an export by what can be seen without reading its weights. The user's files alone are none."""
    listed, names = _listed(folder), {file.relative_to(folder).as_posix() for file in _files(folder)}
    weights = {name for name in names if name.endswith(".safetensors") and _USUAL_FILE.fullmatch(name)}
    if listed == {} or not (listed or weights):
        return None
    shards = _json(folder / "model.safetensors.index.json").get("weight_map")
    config = "config.json" if folder.name == "model" else "adapter_config.json"
    needed = (
        {*listed} - {_CARD}
        if listed
        else {config, *weights, *map(str, shards.values() if isinstance(shards, dict) else ())}
    )
    faults = [f"{name} is missing" for name in sorted(needed - names)]
    faults += [f"{name} is cut short" for name in sorted(needed & weights) if not _is_whole(folder / name)]
    return {
        "damage": f"{folder.name}/{faults[0]}" if faults else None,
        "step": _json(folder / _LIST).get("step") if listed else None,
        "weights": {name: digest for name, digest in (listed or {}).items() if name.endswith(".safetensors")},
        "isNewerThanCheckpoints": _last_write(folder) >= _last_write(folder.parent / "checkpoints"),
    }


def _is_whole(weights: Path) -> bool:
    """Return whether a safetensors file is as long as its header says."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, 100_000_000)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        return bool(weights.stat().st_size == 8 + length + max(ends, default=0))
    return False


def _evaluations(metrics: Path) -> Iterator[dict[str, Any]]:
    """Yield each evaluation, less its samples and tables."""
    with suppress(OSError), metrics.open("rb") as lines:
        for line in (line for line in lines if b'"split"' in line):
            with suppress(ValueError, AttributeError):
                values = json.loads(line).items()
                yield {name: one for name, one in values if name == "metrics" or not isinstance(one, (list, dict))}


def _saved(run: Path) -> list[str]:
    names = (f"{kind.name}/{step.name}" for kind in _folders(run) for step in _folders(kind))
    return [name for name in names if SAVED_PATH.fullmatch(name)]


def _listed(folder: Path) -> dict[str, str] | None:
    files = _json(folder / _LIST).get("files")
    return files if isinstance(files, dict) else None


def _folders(parent: Path) -> list[Path]:
    with suppress(OSError), os.scandir(parent) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False))
    return []


def _files(top: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, _, names in os.walk(top) for name in names)


def _stats(top: Path) -> Iterator[os.stat_result]:
    for file in _files(top):
        with suppress(OSError):  # A trainer may have just removed it.
            yield file.lstat()


def _size(top: Path) -> int:
    """Add up the files, counting hard links once."""
    linked: dict[object, int] = {}
    for number, stat in enumerate(_stats(top)):
        linked[(stat.st_dev, stat.st_ino) if stat.st_nlink > 1 else number] = stat.st_size
    return sum(linked.values())


def _last_write(top: Path) -> float:
    return max((stat.st_mtime for stat in _stats(top)), default=0)


def _text(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_MOST_RECORD_BYTES).decode(errors="replace")
    return None


def _json(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(values := json.loads(_text(path) or ""), dict):
            return values
    return {}


def _checksum(path: Path) -> str | None:
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
        return digest.hexdigest()
    return None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def serve(request: dict[str, Any]) -> dict[str, Any]:
    root = Path(request["root"])
    if request["verb"] == "survey":
        return survey(root)
    if not _is_a_run(root, run := root / request["run"]):
        raise ValueError(f"{run} is no run directory")
    if request["verb"] == "verify":
        return {"damage": verify(run)}
    if request["verb"] == "remove":
        return {"left": remove_run(run)}
    remove_saved(run, request["names"])
    return {}


if __name__ == "__main__":
    json.dump(serve(json.loads(sys.stdin.buffer.readline())), sys.stdout)

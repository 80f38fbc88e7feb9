"""The output of `predict`, with a hidden file beside it that says how much of it is whole, and what made it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from kubetune_api.base import Record
from kubetune_api.errors import InputError, disk_error
from kubetune_api.records import HashedFile
from kubetune_trainer.storage.atomic import atomic_write

START_AGAIN = "Choose another --output, or replace it with --overwrite"


class Written(Record):
    settings: dict[str, Any] = {}
    """What decides a prediction, other than its row, by the name that an error gives it."""
    model_files: dict[str, HashedFile] = {}
    """So that a model is not hashed again."""
    rows: int = 0
    inputs: str = ""
    """A hash of those rows and their prompts."""
    size: int = 0
    sha256: str = hashlib.sha256().hexdigest()
    """Of the first `size` bytes."""
    is_writing: bool = False
    """Whether bytes after those may be a batch that was cut short."""


class PredictionsFile:
    def __init__(self, path: Path, file: BinaryIO, overwrite: bool) -> None:
        """Check what is there. Nothing is changed before the first `append`."""
        self.path, self._file, self._state = path, file, path.with_name(f".{path.name}.kubetune")
        self._digest, size = hashlib.sha256(), os.fstat(file.fileno()).st_size
        self.written = Written()
        if overwrite or not size:
            return
        try:
            self.written = Written.model_validate_json(self._state.read_bytes())
        except (FileNotFoundError, ValidationError):
            raise InputError(f"{path} already exists. {START_AGAIN}") from None
        file.seek(0)
        while chunk := file.read(min(2**20, self.written.size - file.tell())):
            self._digest.update(chunk)
        if self._digest.hexdigest() != self.written.sha256 or (
            size > self.written.size and not self.written.is_writing
        ):
            raise InputError(f"{path} has been changed since predict wrote it. {START_AGAIN}")

    def require(self, settings: dict[str, Any], model_files: dict[str, HashedFile]) -> None:
        """Refuse to add to rows that were predicted under other settings."""
        differing = [name for name in settings if settings[name] != self.written.settings.get(name)]
        if self.written.rows and differing:
            raise InputError(f"{self.path} was begun with another {' and '.join(differing)}. {START_AGAIN}")
        self.written = self.written.model_copy(update={"settings": settings, "model_files": model_files})

    def append(self, lines: list[bytes], inputs: str) -> None:
        """Add rows for good. `inputs` is the hash of all the input so far."""
        self._note(is_writing=True)
        self._file.truncate(self.written.size)
        self._file.write(content := b"".join(lines))
        self._file.flush()
        os.fsync(self._file.fileno())
        self._digest.update(content)
        size, rows = self.written.size + len(content), self.written.rows + len(lines)
        self._note(rows=rows, inputs=inputs, size=size, sha256=self._digest.hexdigest(), is_writing=False)

    def _note(self, **fields: Any) -> None:
        written = self.written.model_copy(update=fields)
        with atomic_write(self._state.with_suffix(".partial"), self._state) as tmp_path:
            tmp_path.write_text(written.to_json())
        self.written = written


@contextmanager
def open_predictions(path: Path, overwrite: bool) -> Iterator[PredictionsFile]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise InputError(f"--output: predict writes JSON Lines. Name it {path.with_suffix('.jsonl')}")
    is_new = not path.exists()
    if not (is_new or path.is_file()):
        raise InputError(f"--output: {path} is no regular file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise disk_error(error) or InputError(f"--output: {path} cannot be written: {error.strerror}") from None
    with file:
        with suppress(OSError):  # Some volumes have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another predict is writing {path}") from None
        try:
            yield PredictionsFile(path, file, overwrite)
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)

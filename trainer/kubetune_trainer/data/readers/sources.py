"""Reads the raw rows of a source, whatever its format."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import Columns, Source
from kubetune_trainer.data.readers import arrow_tables, text_files
from kubetune_trainer.data.readers.header_row import HeaderCheck
from kubetune_trainer.data.readers.text_files import FilePosition, PositionedRow
from kubetune_trainer.inputs.hub import hub_errors, load
from kubetune_trainer.inputs.locations import SHARDS, Location, matches
from kubetune_trainer.inputs.pinning import dataset_key
from kubetune_trainer.inputs.user_code import UserFunction, load_function

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_BINARY_SUFFIXES = (".xlsx", ".parquet", ".arrow")
_PACKED_SUFFIXES = (".gz", ".parquet", ".xlsx")
_USUAL_COMPRESSION = 3


class Cursor(NamedTuple):
    """Where a row stands in its source. Reading can start from there."""

    row: int = 0
    part: int = 0
    place: FilePosition = FilePosition()


@dataclass(frozen=True)
class RawRow:
    cursor: Cursor
    where: str
    """Such as `train.jsonl, line 3`."""
    folder: str
    """Where the paths that it holds start from."""
    value: Any


@dataclass(frozen=True)
class _Part:
    """A file, or a shard of a Hub dataset."""

    name: str
    unit: str
    read: Callable[[FilePosition], Iterator[PositionedRow]]


@dataclass(frozen=True)
class PinnedSource:
    source: Source
    manifest: Manifest
    inputs: Inputs
    streamed: bool = False
    only: frozenset[int] | None = None
    """The numbers of the rows to read, if not all."""

    @property
    def name(self) -> str:
        return self.source.dataset or " and ".join(self.source.paths)

    @property
    def columns(self) -> Columns:
        """The column names to read. Parallel files need none."""
        return self.source.columns or (Columns() if self.source.source else self.manifest.spec.data.columns)

    @cached_property
    def transform(self) -> UserFunction | None:
        function = self.manifest.spec.data.transform
        return load_function(self.manifest, "data.transform", function) if function else None

    @property
    def identity(self) -> list[object]:
        """Everything that decides which rows it gives."""
        settings = self.source.model_dump(exclude={"ratio", "columns"}) | self.columns.to_dict()
        settings["transform"] = self.transform and (self.transform.name, self.transform.digest)
        settings["only"] = self.only and sorted(self.only)
        if self.source.dataset:
            return [settings, self.inputs.dataset_commits[dataset_key(self.source)]]
        return [settings, *((file.name, self.inputs.fingerprints[file.name]) for file in self._files)]

    @property
    def size(self) -> int | None:
        """Its approximate bytes of text, if that can be told without reading it."""
        if self.source.dataset:
            split = (self._dataset.info.splits or {}).get(self.source.split)
            return split and split.num_bytes
        parts = [part for file in self._files for part in (file.inside(SHARDS) if file.is_folder else [file])]
        return sum(part.size * (_USUAL_COMPRESSION if part.name.endswith(_PACKED_SUFFIXES) else 1) for part in parts)

    def no_rows(self) -> InputError:
        return InputError(f"{self.name} has no rows{' that data.transform keeps' if self.transform else ''}")

    def records(self, check_header: HeaderCheck, start: Cursor) -> Iterator[RawRow]:
        """Yield the rows as they are stored. Which columns a transform needs is unknown, so it takes any header."""
        rows, check_header = count(start.row), None if self.transform else check_header
        parts = self._parts()
        for index in range(start.part, len(parts)):
            with hub_errors(f"{self.name} cannot be read"):
                part = parts[index](check_header)
            folder = "" if self.source.dataset else posixpath.dirname(part.name)
            with hub_errors(f"{part.name} cannot be read"):
                for place, value in part.read(start.place if index == start.part else FilePosition()):
                    cursor = Cursor(next(rows), index, place)
                    if self.only is None or cursor.row in self.only:
                        yield RawRow(cursor, f"{part.name}, {part.unit} {place.number}", folder, value)
                    if cursor.row + 1 == self.source.max_rows:
                        return

    @cached_property
    def _files(self) -> list[Location]:
        return [file for path in self.source.paths for file in matches(self.manifest, path)]

    @cached_property
    def _dataset(self) -> Any:
        import datasets  # It is slow to import, and files need none of it.

        source, commit = self.source, self.inputs.dataset_commits[dataset_key(self.source)]
        options = {"split": source.split, "revision": commit, "streaming": self.streamed}
        what = f"{self.name}: this dataset cannot be loaded"
        return load(what, lambda: datasets.load_dataset(source.dataset, source.subset, **options))

    def _parts(self) -> list[Callable[[HeaderCheck], _Part]]:
        """List the source's files or shards, each as a function that opens it."""
        if self.source.dataset:
            return [
                partial(self._hub_shard, index) for index in range(self._dataset.num_shards if self.streamed else 1)
            ]
        if self.source.source:
            if len(self._files) != 2:
                raise InputError(f"{self.name}: source and target are one file each")
            source, target = self._files
            read = partial(text_files.read_parallel, source, target, encoding=self.source.encoding)
            return [lambda _: _Part(source.name, "line", read)]
        shards = [shard for file in self._files for shard in (_shards(file) if file.is_folder else [file])]
        return [partial(self._file, shard) for shard in shards]

    def _hub_shard(self, index: int, _: HeaderCheck) -> _Part:
        if not self.streamed:
            return _Part(self.name, "row", partial(arrow_tables.read_dataset, self._dataset))
        shard = self._dataset.shard(self._dataset.num_shards, index)
        return _Part(f"{self.name}, shard {index + 1}", "row", partial(arrow_tables.read_dataset, shard))

    def _file(self, file: Location, check_header: HeaderCheck) -> _Part:
        self._refuse_idle_settings(file)
        source, encoding = self.source, self.source.encoding
        match _suffix(file):
            case suffix if suffix in _TEXT_SUFFIXES:
                self._refuse_a_table(file, check_header)
                read = partial(text_files.read_text, file, encoding=encoding, documents=source.documents)
                return _Part(file.name, "line", read)
            case ".jsonl" | ".ndjson" | ".json" if not text_files.is_json_array(file, encoding):
                return _Part(file.name, "line", partial(text_files.read_json_lines, file, encoding=encoding))
            case ".jsonl" | ".ndjson" | ".json" if not self.streamed:
                return _Part(file.name, "row", lambda _: text_files.read_json_array(file, encoding))
            case ".jsonl" | ".ndjson" | ".json":
                raise InputError(f"{file.name} is one JSON array, which cannot be streamed. Save a row on each line")
            case ".csv" | ".tsv":
                read = partial(text_files.read_table, file, encoding=encoding, check_header=check_header)
                return _Part(file.name, "line", read)
            case ".xlsx":
                from kubetune_trainer.data.readers.workbooks import read_sheet  # openpyxl is slow to import

                return _Part(file.name, "row", partial(read_sheet, file, sheet=source.sheet, check_header=check_header))
            case ".parquet":
                return _Part(file.name, "row", partial(arrow_tables.read_parquet, file))
            case ".arrow":
                return _Part(file.name, "row", partial(arrow_tables.read_arrow, file))
        raise InputError(f"{file.name}: expected a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file")

    def _refuse_idle_settings(self, file: Location) -> None:
        source, suffix = self.source, _suffix(file)
        if source.documents != "paragraphs" and suffix not in _TEXT_SUFFIXES:
            raise InputError(f"{file.name}: documents applies only to text files ({', '.join(_TEXT_SUFFIXES)})")
        if source.encoding != "utf-8" and suffix in _BINARY_SUFFIXES:
            raise InputError(f"{file.name}: encoding does not apply to {suffix} files, which are not text")
        if source.sheet and suffix != ".xlsx":
            raise InputError(f"{file.name}: sheet applies only to .xlsx files")

    def _refuse_a_table(self, file: Location, check_header: HeaderCheck) -> None:
        """Refuse a .txt file that holds a table, which would be trained as one document."""
        if not check_header:
            return
        advice = "If it is a table, rename it to .tsv or .csv. If it is documents, give this source columns: {}"
        if self.columns not in (Columns(), Columns(text="text")):
            field = "this source's columns" if self.source.columns else "data.columns"
            raise InputError(f"{file.name} is a text file, which has none of {field}. {advice}")
        _, first = next(text_files.read_lines(file, FilePosition(), self.source.encoding), (None, ""))
        if self.source.columns or "\t" not in first.strip():
            return
        try:
            check_header(tuple(first.split("\t")))
        except InputError:
            return
        raise InputError(f"{file.name} is a text file, but begins with a header. {advice}")


def _shards(folder: Location) -> list[Location]:
    if folder.inside("dataset_dict.json"):
        raise InputError(f"{folder.name} holds several splits. Name the folder of one, such as {folder.name}/train")
    if not folder.inside("state.json"):
        raise InputError(
            f"{folder.name} is not a save_to_disk folder. For the files in it, use a glob: {folder.name}/*.jsonl"
        )
    return folder.inside(SHARDS)


def _suffix(file: Location) -> str:
    return PurePosixPath(file.name.lower().removesuffix(".gz")).suffix

"""The raw rows of a source, whatever its kind."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import datasets
import pyarrow.parquet

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs
from kubetune_api.spec.data import Source
from kubetune_trainer.data.files import Located, read_json, read_table
from kubetune_trainer.hub import loading
from kubetune_trainer.inputs import dataset_key, source_files

HeaderCheck = Callable[[tuple[str, ...]], object]


@dataclass(frozen=True)
class PinnedSource:
    source: Source
    manifest: Manifest
    inputs: Inputs

    @property
    def name(self) -> str:
        return str(self.source.path or self.source.dataset)

    @property
    def identity(self) -> list[object]:
        """Everything that decides which rows `rows` gives."""
        if self.source.path:
            files = source_files(self.manifest, self.source.path)
            return [self.source.max_rows, *((_suffix(files[name]), self.inputs.fingerprints[name]) for name in files)]
        return [self.source.to_dict(), self.inputs.dataset_commits[dataset_key(self.source)]]

    def rows(self, check_header: HeaderCheck) -> Iterator[Located]:
        return islice(self._all_rows(check_header), self.source.max_rows)

    def _all_rows(self, check_header: HeaderCheck) -> Iterator[Located]:
        source = self.source
        if source.path:
            for name, path in source_files(self.manifest, source.path).items():
                with loading(f"{name} cannot be read"):
                    yield from _read(path, name, check_header)
        else:
            commit = self.inputs.dataset_commits[dataset_key(source)]
            with loading(f"{self.name}: this dataset cannot be loaded"):
                dataset = datasets.load_dataset(source.dataset, source.subset, split=source.split, revision=commit)
            yield from _numbered(dataset, self.name)


def _read(path: Path, name: str, check_header: HeaderCheck) -> Iterator[Located]:
    if path.is_dir():
        if (path / "dataset_dict.json").exists():
            raise InputError(f"{name} holds several splits. Name the folder of one, such as {name}/train")
        if not (path / "state.json").exists():
            raise InputError(f"{name} is not a save_to_disk folder. For the files in it, use a glob: {name}/*.jsonl")
        return _numbered(datasets.load_from_disk(str(path)), name)
    match _suffix(path):
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path, name)
        case ".csv" | ".tsv":
            return read_table(path, name, check_header)
        case ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
            return _numbered((row for batch in batches for row in batch.to_pylist()), name)
    raise InputError(f"{name}: expected a .jsonl, .json, .csv, .tsv or .parquet file")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _numbered(rows: Iterator[dict[str, object]], name: str) -> Iterator[Located]:
    return ((f"{name}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1))


def _without_nulls(value: object, depth: int = 0) -> object:
    """Arrow gives each nested object every key that any other has, as null."""
    if isinstance(value, list):
        return [_without_nulls(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None or not depth}
    return value

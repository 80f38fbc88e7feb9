"""Reads the base model's own files: its tensors, and what an export must keep and transformers does not load."""

import json
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from kubetune_trainer.inputs.hub import hub_errors, load
from kubetune_trainer.model.weights.multimodal import unwrapped
from kubetune_trainer.model.weights.prequantized import Prequantized

_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
VOCABULARY = "tokenizer.model"  # llama.cpp and the slow tokenizers read it.
PROCESSOR_TEMPLATE = "chat_template.json"  # Where older releases keep the template of their processor.
TEKKEN = "tekken.json"  # Mistral's own library reads it, in place of the tokenizer and its template.


class StoredFiles:
    def __init__(self, location: str, revision: str | None, prequantized: Prequantized | None = None) -> None:
        self._location, self._revision, self._prequantized = location, revision, prequantized

    def tensor(self, name: str) -> Tensor | None:
        """Return a tensor as it is stored, memory-mapped."""
        return self.tensors.get(self._names.get(unwrapped(name), name))

    def left_over(self, model: Any, written: Collection[str], is_reconfigured: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the stored tensors that the model does not load, such as a multi-token prediction head.

        Where the model was written under other names than these files use, a tensor that seems left over may be the
        old value of one that trained. Then only those count that the architecture declares it passes over.
        """
        own = model.state_dict().keys()
        is_alike = not is_reconfigured and all(name in self.tensors for name in written)
        passed_over = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
        for name in sorted(self.tensors.keys() - own - set(written)):
            if is_alike or any(pattern.match(name) for pattern in passed_over):
                yield name, self.tensors[name]

    def copy_processors(self, folder: Path) -> None:
        """Copy the processors' configs, and any code of their own that those name."""
        for name in _PROCESSORS:
            if self._copy(name, folder):
                classes = json.loads((folder / name).read_bytes()).get("auto_map", {}).values()
                self._copy_code([f"{own.partition('.')[0]}.py" for own in classes if "--" not in own], folder)

    def copy_companions(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            self._copy(name, folder)

    def processor_template(self) -> str | None:
        path = self._file(PROCESSOR_TEMPLATE)
        with hub_errors(f"model.name: {PROCESSOR_TEMPLATE} of {self._location} cannot be read"):
            return str(json.loads(path.read_bytes())["chat_template"]) if path else None

    def _copy_code(self, names: list[str], folder: Path) -> None:
        for name in names:
            if re.fullmatch(r"\w+\.py", name) and self._copy(name, folder):
                imported = re.findall(r"^\s*from \.(\w+) import", (folder / name).read_text("utf-8"), re.MULTILINE)
                self._copy_code([f"{module}.py" for module in imported], folder)

    def _copy(self, name: str, folder: Path) -> bool:
        """Copy a file, unless the export has written its own. Returns whether it did."""
        path = None if (folder / name).exists() else self._file(name)
        return bool(path and shutil.copyfile(path, folder / name))

    @cached_property
    def _names(self) -> dict[str, str]:
        return {unwrapped(name): name for name in self.tensors}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor of the safetensors files, memory-mapped. One that is stored quantised unpacks when used."""
        paths = [self._file(SAFE_WEIGHTS_NAME)]
        if not paths[0] and (index := self._file(SAFE_WEIGHTS_INDEX_NAME)):
            paths = [self._file(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        files = [safe_open(path, "pt") for path in paths if path]
        stored = {name: file.get_tensor(name) for file in files for name in file.keys()}  # noqa: SIM118 (no mapping)
        return self._prequantized.unpacked(stored) if self._prequantized else stored

    def _file(self, name: str) -> Path | None:
        options = {"revision": self._revision, "_raise_exceptions_for_missing_entries": False}
        what = f"model.name: {name} of {self._location} cannot be read"
        found = load(what, lambda: cached_file(self._location, name, **options))
        return Path(found) if found else None

"""Publishes an export to a repository on the Hub, in one commit."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from kubetune_api.errors import InputError
from kubetune_trainer.inputs.hub import hub_errors
from kubetune_trainer.storage.exports import files_in
from kubetune_trainer.storage.rundir import MODEL

# Left over from an earlier model, these would be loaded with this one or in its place. The history keeps them.
_LOADED = re.compile(
    r"(adapter/)?((adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|export\.json|merges\.txt|vocab\.(json|txt)"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|tokenizer\.(json|model)"
    r"|(added_tokens|special_tokens_map)\.json|chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja"
    r"|Modelfile)"
)


class HubRepo:
    def __init__(self, repo: str, public: bool) -> None:
        self._repo, self._public, self._api = repo, public, HfApi()
        self.url = f"hf://{repo}"

    def check(self) -> None:
        with self._writing():
            self._api.create_repo(self._repo, private=not self._public, exist_ok=True)
            self._api.auth_check(self._repo, write=True)
            is_private = self._api.repo_info(self._repo).private
        if not (is_private or self._public):
            raise InputError(
                f"export.hubRepo: {self._repo} is public, so anyone could read the model and its card. "
                "Make it private, name another, or set export.hubPublic: true"
            )

    def put(self, exports: dict[str, Path]) -> None:
        """Commit the export, with whatever `from_pretrained` should find at the top. Unchanged files are not sent."""
        files: dict[str, Path] = {}
        for name, folder in exports.items():
            prefix = "" if name == MODEL or len(exports) == 1 else f"{name}/"
            files |= {prefix + file: folder / file for file in files_in(folder) if (folder / file).is_file()}
        self.check()
        with self._writing():
            stale = filter(_LOADED.fullmatch, set(self._api.list_repo_files(self._repo)) - files.keys())
            operations: list[Any] = [
                *map(CommitOperationDelete, stale),
                *map(CommitOperationAdd, files, files.values()),
            ]
            self._api.create_commit(self._repo, operations, commit_message="Upload a model trained with kubetune")

    def _writing(self) -> AbstractContextManager[None]:
        return hub_errors(
            f"export.hubRepo: {self._repo} cannot be written. Check the name, and that HF_TOKEN may write"
        )

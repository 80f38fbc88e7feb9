"""The model that a student learns from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from kubetune_api.errors import InputError
from kubetune_api.records import Inputs
from kubetune_api.spec import Spec
from kubetune_api.spec.model import ModelSpec
from kubetune_trainer.data.templates import Template
from kubetune_trainer.inputs.hub import go_offline_if_unreachable
from kubetune_trainer.inputs.pinning import on_disk
from kubetune_trainer.model.forward.runner import ModelRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.weights.config import can_load, read_config
from kubetune_trainer.model.weights.weight_files import WeightFiles


def _renamed(message: str) -> str:
    return re.sub(r"^model\.(name|tokenizer)\b", "teacher.name", message)


@contextmanager
def _blaming_the_teacher() -> Iterator[None]:
    """A teacher is loaded as the model of a job of its own, so errors would name the student's fields."""
    try:
        yield
    except InputError as error:
        raise InputError(_renamed(str(error))) from error.__cause__


class TeacherSource(ModelSource):
    """It reads the student's tokens, so only its vocabulary matters of its tokenizer."""

    replaces_base = False

    def __init__(self, student: ModelSource) -> None:
        job, commit = student.manifest.spec, student.inputs.teacher_commit
        assert job.teacher
        model, self._student = ModelSpec.model_validate(job.teacher.to_dict()), student
        own = Spec.model_construct(model=model, data=job.data, runtime=job.runtime)
        manifest = replace(student.manifest, spec=own)
        if commit:
            go_offline_if_unreachable()
        location = str(on_disk(manifest, model.name) or model.name)
        config = read_config(model, location, revision=commit, trust_remote_code=model.trust_remote_code)
        if not can_load(self.auto_class, config):
            raise InputError(f"teacher.name: {model.name} is a {config.model_type} model, not a causal language model")
        super().__init__(manifest, Inputs(model_commit=commit, tokenizer_commit=commit), config)
        self._require_same_vocabulary()
        if self.longest_input < student.max_length:
            raise InputError(
                f"teacher.name: {model.name} takes at most {self.longest_input} tokens. Set data.maxLength to that"
            )

    @_blaming_the_teacher()
    def load(self, snapshot: Path | None = None) -> Any:
        return super().load(snapshot)

    def weight_files(self) -> list[WeightFiles]:
        return [replace(files, what=_renamed(files.what)) for files in super().weight_files()]

    @_blaming_the_teacher()
    def runner(self, model: Any, dtype: torch.dtype) -> ModelRunner:
        return super().runner(model, dtype)

    def _add_tokens(self) -> range:
        return range(0)

    def _choose_template(self) -> Template:
        return self._student.template

    def _require_same_vocabulary(self) -> None:
        """Every token must have the same id in both. Their tables may be padded to different sizes."""
        ours, theirs = self._student.tokenizer.get_vocab(), self.tokenizer.get_vocab()
        theirs = {token: id_ for token, id_ in theirs.items() if id_ < self.vocabulary_size}
        ours = {token: id_ for token, id_ in ours.items() if id_ < self._student.vocabulary_size}
        if not (differing := ours.items() ^ theirs.items()):
            return
        token, _ = min(differing, key=lambda entry: (entry[1], entry[0]))
        in_ours, in_theirs = (f"token {ids[token]:,}" if token in ids else "no token" for ids in (ours, theirs))
        advice = "Choose a teacher of the student's family"
        if theirs.items() <= ours.items() and self._student.new_ids:
            advice = "The job may add no token that the teacher lacks"
        elif ours.items() <= theirs.items():
            advice = "Add the teacher's further tokens in model.extraTokens, in the order of their ids"
        raise InputError(
            f"teacher.name: {self._spec.name} has another vocabulary than the student: "
            f"{token!r} is {in_theirs} of the teacher, and {in_ours} of the student. {advice}"
        )


@lru_cache(1)
def open_teacher(student: ModelSource) -> ModelSource:
    """Read the teacher's config and tokenizer, and refuse one that cannot teach this student. No weight is loaded."""
    with _blaming_the_teacher():
        return TeacherSource(student)

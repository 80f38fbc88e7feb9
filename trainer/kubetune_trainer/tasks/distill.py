"""Distillation: the mean, over the trained tokens, of the KL divergence between a frozen teacher and the student."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.encoding.preprocessor import Preprocessor
from kubetune_trainer.data.encoding.prompts import PromptEncoder
from kubetune_trainer.data.examples import Example
from kubetune_trainer.data.formats.columns import ColumnFinder, find_sft_columns
from kubetune_trainer.data.formats.prompts import find_prompt
from kubetune_trainer.data.rows import Row, Rows
from kubetune_trainer.data.sampling.steps import permutation
from kubetune_trainer.data.templates.base import stop_ids
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.frozen import FrozenModel
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.model.variants.teacher import open_teacher
from kubetune_trainer.runtime.seeding import derive_seed
from kubetune_trainer.tasks.likelihood import predictions
from kubetune_trainer.tasks.objective import Floats, Objective, Policy, TrainBatch
from kubetune_trainer.tasks.task import Task


class StudentEncoder(Encoder):
    """Encodes as for sft. If the student is to write some of the replies, every row must have a prompt."""

    def __init__(
        self, preprocessor: Preprocessor, manifest: Manifest, find: ColumnFinder, forgets: bool = False
    ) -> None:
        super().__init__(preprocessor, manifest, find, forgets)
        self._needs_prompts = bool(manifest.spec.training.on_policy_ratio)
        self.identity.append(self._needs_prompts)

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        rows = super().encode(examples)
        for example, row in zip(examples, rows, strict=True):
            if self._needs_prompts and row and not row.prompt_length:
                raise InputError(f"{example.where}: the row has no prompt, which training.onPolicyRatio needs")
        return rows


class Distillation(Objective[DecoderRunner]):
    frozen: FrozenModel

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self._sampling, self._max_length = base.manifest.spec.sampling, base.max_length
        self._stop_ids = stop_ids(base.tokenizer, base.template)
        self._last_shared_id = open_teacher(base).vocabulary_size - 1

    def batch(self, policy: Policy, step: int, rows: Rows) -> TrainBatch:
        per_step = self.training.on_policy_ratio * len(rows)
        count = int(per_step * step) - int(per_step * (step - 1))  # Fractions of a row add up over the steps.
        chosen = permutation(len(rows), self.training.seed, "on-policy", step)[:count]
        return self._with_own_replies(policy, step, rows, sorted(chosen.tolist()))

    def held_out_batch(self, policy: Policy, rows: Rows) -> TrainBatch:
        """The loss is on the data's replies. If those are not read, every evaluation samples with the same seeds."""
        return self._with_own_replies(policy, 0, rows, range(len(rows) if self.training.on_policy_ratio == 1 else 0))

    def _with_own_replies(self, policy: Policy, step: int, rows: Rows, chosen: Sequence[int]) -> TrainBatch:
        """Sample the last reply of the chosen rows anew. Their earlier replies become a part of the prompt."""
        if not chosen:
            return TrainBatch(rows, self.weights(rows))
        read = [rows.read(index, derive_seed(self.training.seed, "sample", step, index)) for index in range(len(rows))]
        prompts, sampling = [read[index].prompt for index in chosen], self._sampling
        most = min(sampling.max_new_tokens, self._max_length - min(prompt.length for prompt in prompts))
        replies = policy.sample(prompts, Decoding(most, self._stop_ids, sampling.temperature, sampling.top_p))
        replies = [reply[: self._max_length - prompt.length] for prompt, reply in zip(prompts, replies, strict=True)]
        for index, prompt, reply in zip(chosen, prompts, replies, strict=True):
            read[index] = Row(np.append(prompt.input_ids, reply), np.append(prompt.labels, reply))
        metrics = {
            "completion_tokens": np.mean(list(map(len, replies))),
            "truncated_ratio": np.mean([reply[-1] not in self._stop_ids for reply in replies]),
        }
        return TrainBatch(trained := Rows.of(read), self.weights(trained), metrics)

    def weights(self, rows: Rows) -> Floats:
        return np.full(len(rows), 1 / rows.supervised.sum())

    def loss(self, runner: DecoderRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        hidden, _ = predictions(runner, rows)
        # A student may sample a row that only pads its table, and that the teacher's table lacks.
        readable = [replace(row, input_ids=np.minimum(row.input_ids, self._last_shared_id)) for row in rows]

        def divergence(teacher: DecoderRunner) -> Tensor:
            theirs, _ = predictions(teacher, readable)
            reverse = self.training.divergence == "reverse"
            return runner.head.divergence(hidden, teacher.head, theirs, self.training.temperature, reverse)

        # Every row has the same weight, 1 / the supervised tokens of the global batch. There is no per-row score.
        return self.frozen.forward(divergence) * weights[0], torch.zeros_like(weights)


class _DistillTask(Task):
    def encoder(self, base: ModelSource) -> Encoder:
        """A student that writes every reply needs only prompts."""
        if base.manifest.spec.training.on_policy_ratio == 1:
            return PromptEncoder(base, base.manifest, find_prompt)
        return super().encoder(base)


TASK = _DistillTask(
    find_columns=find_sft_columns, objective=Distillation, encoder_class=StudentEncoder, frozen=open_teacher
)

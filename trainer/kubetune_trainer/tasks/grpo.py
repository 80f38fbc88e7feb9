"""Group relative policy optimisation: one on-policy update on a group of replies to each prompt."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kubetune_trainer.data.encoding.prompts import PromptEncoder
from kubetune_trainer.data.formats.prompts import find_prompt
from kubetune_trainer.data.rows import Integers, Row, Rows
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.runtime.seeding import derive_seed
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.scorers import Scorers, scorers_by_field
from kubetune_trainer.tasks.likelihood import predictions
from kubetune_trainer.tasks.objective import Floats, Objective, Policy, TrainBatch
from kubetune_trainer.tasks.task import Task

log = logging.getLogger(__name__)

_EPSILON = 1e-4  # TRL adds it to the standard deviation.
_STEPS_BEFORE_WARNING = 3


class GroupRelativePolicy(Objective[DecoderRunner]):
    """A row's weights are 1 / the sampled tokens of the step, and its advantage. Its score is its summed KL."""

    has_dropout = False  # The gradient must be that of the model which drew the replies.

    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        spec, reader = base.manifest.spec, ReplyReader(base.tokenizer, base.template)
        self._rewards = Scorers(base.manifest, scorers_by_field(spec, with_metrics=False), reader)
        self._reward_weights = np.array([reward.weight for reward in spec.rewards])
        sampling, self._generations = spec.sampling, spec.sampling.generations
        self._decoding = Decoding(sampling.max_new_tokens, reader.stop_ids, sampling.temperature, sampling.top_p)
        self._steps_seen, self._has_varied = 0, np.zeros(len(spec.rewards), dtype=bool)

    def batch(self, policy: Policy, step: int, rows: Rows) -> TrainBatch:
        prompts = [
            rows.read(index, derive_seed(self.training.seed, "sample", step, index, draw)).prompt
            for index in range(len(rows))
            for draw in range(self._generations)
        ]
        replies = policy.sample(prompts, self._decoding)
        scores = self._rewards.score_all(prompts, replies, policy.world, policy.stop_if_signalled)
        self._point_out_constant_rewards(scores.reshape(len(rows), self._generations, -1))

        rewards = (scores @ self._reward_weights).reshape(len(rows), self._generations)
        deviations, differs = rewards.std(1, ddof=1, keepdims=True), np.ptp(rewards, axis=1) > 0
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (deviations + _EPSILON) * differs[:, None]
        trained = Rows.of(list(map(_with_reply, prompts, replies)))
        shown = dict.fromkeys([int(rewards[differs.argmax()].argmax()), int(rewards[differs.argmax()].argmin())])
        first = int(differs.argmax()) * self._generations
        metrics = {
            "reward": rewards.mean(),
            "reward_std": deviations.mean(),
            "completion_tokens": trained.supervised.mean(),
            "truncated_ratio": np.mean(list(map(self._rewards.reader.is_cut, replies))),
            "metrics": self._rewards.means(scores),
            "samples": [
                self._rewards.sample(prompts[first + at], replies[first + at], scores[first + at]) for at in shown
            ],
        }
        groups = np.arange(len(prompts)).reshape(rewards.shape)[differs | bool(self.beta)]
        return TrainBatch(trained, np.c_[self.weights(trained), advantages.ravel()], metrics, groups.tolist())

    def weights(self, rows: Rows) -> Floats:
        return np.full(len(rows), 1 / rows.supervised.sum())

    def loss(self, runner: DecoderRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        counts = [row.supervised for row in rows]
        token_weights, advantages = weights[runner.tensor(np.repeat(np.arange(len(rows)), counts))].unbind(1)
        own = self._log_probabilities(runner, rows)
        ratios = (own - own.detach()).exp()  # 1, with the gradient of the log-probability
        if not self.frozen:
            return -(ratios * advantages) @ token_weights, torch.zeros_like(weights[:, 0])
        gaps = self.frozen.forward(self._log_probabilities, rows) - own
        divergences = (gaps.expm1() - gaps) * ratios
        by_row = torch.stack([part.sum() for part in divergences.detach().split(counts)])
        return (self.beta * divergences - ratios * advantages) @ token_weights, by_row

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        return {"kl": scores.sum() / rows.supervised.sum()} if self.beta else {}

    def _log_probabilities(self, runner: DecoderRunner, rows: Sequence[Row]) -> Tensor:
        return -runner.head.token_losses(*predictions(runner, rows), self._decoding.temperature).double()

    def _point_out_constant_rewards(self, scores: Floats) -> None:
        """`scores` is [prompts, generations, rewards]."""
        self._steps_seen += 1
        self._has_varied |= np.ptp(scores, axis=1).any(0)
        for name, has_varied, mean in zip(self._rewards.names, self._has_varied, scores.mean((0, 1)), strict=True):
            if self._steps_seen == _STEPS_BEFORE_WARNING and not has_varied:
                log.warning(
                    f"The reward {name} has been the same for all replies to each prompt in {self._steps_seen} steps "
                    f"(now {mean:.3g} on average), so it teaches nothing. Check it on the samples in metrics.jsonl"
                )


def _with_reply(prompt: Row, reply: Integers) -> Row:
    return replace(prompt, input_ids=np.append(prompt.input_ids, reply), labels=np.append(prompt.labels, reply))


TASK = Task(
    find_columns=find_prompt,
    objective=GroupRelativePolicy,
    encoder_class=PromptEncoder,
    frozen=lambda base: base if base.manifest.spec.value("training", "beta") else None,
)

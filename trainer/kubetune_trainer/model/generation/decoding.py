"""Chooses each next token. A row's draws follow from its own seed, whatever else is in its batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import TopPLogitsWarper

from kubetune_api.spec import Spec
from kubetune_trainer.data.rows import Row
from kubetune_trainer.runtime.device import to_device

_LEAST_LIMIT = 64


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1

    def choose(self, logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
        """Choose a token for each row of [rows, vocabulary] logits."""
        if not self.temperature:
            return logits.argmax(1)
        scores = logits if self.temperature == 1 else logits / self.temperature
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        return _draw(scores.softmax(1), generators)


def samples_every_reply(spec: Spec) -> bool:
    """Whether the job's rows are prompts alone."""
    return bool(spec.rewards) or spec.training.on_policy_ratio == 1


def reply_limit(spec: Spec, scored: Sequence[Row]) -> int:
    """Return the most tokens of an evaluation's replies. By default it cuts off none that may be right."""
    if spec.evaluation.max_new_tokens:
        return spec.evaluation.max_new_tokens
    if samples_every_reply(spec):
        return spec.sampling.max_new_tokens
    return max([_LEAST_LIMIT, *(2 * (len(row.input_ids) - row.prompt_length) for row in scored)])


def _draw(probabilities: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draw a block of the vocabulary and then a token in it, each by the exponential form of the Gumbel-max trick.

    Rounding tips that far less often than a search of the cumulative sum, and two levels need few random numbers.
    """
    rows, size = probabilities.shape
    side = math.isqrt(size - 1) + 1
    blocks = pad(probabilities, (0, side * side - size)).view(rows, side, side)
    draws = np.stack([generator.standard_exponential((2, side)) for generator in generators]).clip(1e-30)
    noise = to_device(torch.from_numpy(draws).float(), probabilities.device)
    block = (blocks.sum(2) / noise[:, 0]).argmax(1)
    within = blocks[torch.arange(rows, device=block.device), block]
    return block * side + (within / noise[:, 1]).argmax(1)

"""Computes the log-likelihood of the supervised tokens of rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kubetune_trainer.data.rows import IGNORE_INDEX, Row, sequences_of
from kubetune_trainer.model.forward.decoder import DecoderRunner


def predictions(decoder: DecoderRunner, sides: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """Return the hidden state at each position whose next token is supervised, and that token."""
    sequences = sequences_of(sides)
    targets = np.concatenate([np.append(sequence.labels[1:], IGNORE_INDEX) for sequence in sequences])
    supervised = np.flatnonzero(targets != IGNORE_INDEX)
    return decoder.hidden_states(sequences)[decoder.tensor(supervised)], decoder.tensor(targets[supervised])


def log_probabilities(decoder: DecoderRunner, sides: Sequence[Row]) -> Tensor:
    """Sum each side's token log-probabilities, in float64: what counts is a small difference of large sums."""
    losses = decoder.head.token_losses(*predictions(decoder, sides)).double()
    return -torch.stack([part.sum() for part in losses.split(token_counts(sides))])


def token_counts(sides: Sequence[Row]) -> list[int]:
    """Count each side's supervised tokens."""
    return [sum(int(np.count_nonzero(row.labels[1:] != IGNORE_INDEX)) for row in side.sequences) for side in sides]

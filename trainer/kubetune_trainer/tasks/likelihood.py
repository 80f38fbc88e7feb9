"""How likely a language model finds the trained tokens of rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kubetune_trainer.data.rows import UNTRAINED, Row
from kubetune_trainer.model.decoder import Decoder


def predictions(decoder: Decoder, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The head's input at each position whose next token is trained, and that token."""
    targets = np.concatenate([np.append(row.labels[1:], UNTRAINED) for row in rows])
    supervised = np.flatnonzero(targets != UNTRAINED)
    return decoder.hidden_states(rows)[decoder.tensor(supervised)], decoder.tensor(targets[supervised])


def log_probabilities(decoder: Decoder, sides: Sequence[Row]) -> Tensor:
    """Of each side's trained tokens together. In float64: what counts is a small difference between large sums."""
    losses = decoder.head.token_losses(*predictions(decoder, sides)).double()
    counts = [int(np.count_nonzero(side.labels[1:] != UNTRAINED)) for side in sides]
    return -torch.stack([part.sum() for part in losses.split(counts)])

"""Estimates how many steps and tokens a run has."""

from kubetune_api.spec import Spec
from kubetune_trainer.data.rows import Rows
from kubetune_trainer.data.sampling.steps import StepPlan
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.planning.choice import WorkEstimate


def estimate_work(spec: Spec, train: Rows | Stream, longest_row: int) -> WorkEstimate:
    """Count the steps and their tokens. Streamed rows and sampled replies are taken to be as long as they may be."""
    training, sampling = spec.training, spec.sampling
    if isinstance(train, Stream):
        steps, rows, longest, mean = training.max_steps or 0, training.batch_size, longest_row, float(longest_row)
    else:
        steps = StepPlan(len(train), training, shuffle=False, least_steps=spec.least_steps).total
        rows = min(training.batch_size, len(train))
        longest, mean = int(train.lengths.max()), float(train.lengths.mean())
    sampled_share, copies = (1, sampling.generations) if spec.rewards else (training.on_policy_ratio, 1)
    longest += sampling.max_new_tokens if sampled_share else 0
    return WorkEstimate(steps, longest, int((mean + sampled_share * sampling.max_new_tokens) * rows * copies))

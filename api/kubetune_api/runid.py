"""The run id: a short hash of the defining values that differ from their defaults.

Spelling out a default, reordering keys or adding a field to the schema therefore never changes it.
"""

import hashlib
import json
from typing import Any

from kubetune_api.base import leaves
from kubetune_api.spec import DEFINING_SECTIONS, Spec


def definition(spec: Spec) -> dict[str, Any]:
    """Return the values that define the run, by dotted name."""
    values = spec.model_dump(mode="json", include=set(DEFINING_SECTIONS), exclude_defaults=True)
    for (section, field), default in spec.dependent_defaults().items():
        if values.get(section, {}).get(field) == default:
            del values[section][field]
    for reward in values.get("rewards", ()):
        reward.pop("timeoutSeconds", None)  # It changes no result, and a run that it has stopped must be able to go on.
    return dict(leaves(values))


def run_id(spec: Spec) -> str:
    return hashlib.sha256(json.dumps(definition(spec), sort_keys=True).encode()).hexdigest()[:10]


def step_selection(spec: Spec) -> dict[str, Any]:
    """Return the values outside the run id that choose which step is exported, by dotted name."""
    evaluation = spec.evaluation
    if not (stopping := evaluation.early_stopping):
        return {}
    values = evaluation.model_dump(include={"early_stopping", "every"}, exclude_none=True)
    if stopping.metric == "loss":
        del values["earlyStopping"]["metric"]
    return dict(leaves(values, "evaluation")) | followed_scoring(spec)


def followed_scoring(spec: Spec) -> dict[str, Any]:
    """Return the settings behind the figure that early stopping follows, if that comes from generated replies."""
    if not (stopping := spec.evaluation.early_stopping):
        return {}
    scorers = [scorer for scorer in spec.evaluation.metrics if scorer.metric == stopping.metric]
    if not (scorers or spec.rewards):
        return {}
    values = spec.evaluation.model_dump(include={"metric_rows", "max_new_tokens"}, exclude_none=True)
    values["metrics"] = [scorer.model_dump(exclude={"timeout_seconds"}, exclude_none=True) for scorer in scorers]
    return dict(leaves(values, "evaluation"))


def differences(one: Spec, other: Spec) -> list[str]:
    """List the defining fields in which two specs differ."""
    left, right = definition(one), definition(other)
    return sorted(name for name in left | right if left.get(name, ...) != right.get(name, ...))

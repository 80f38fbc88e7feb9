"""Tells whether figures that an evaluation logged are those that the manifest's scorers would give now."""

import json

from kubetune_api.identity import digest
from kubetune_api.manifest import Manifest
from kubetune_api.spec.scorers import Scorer
from kubetune_trainer.inputs.locations import matches


def scorer_digests(manifest: Manifest) -> dict[str, str]:
    """Hash each scorer's settings and, after a dot, its file if that exists. Where the file lies does not count."""
    return {scorer.metric: _digest(manifest, scorer) for scorer in manifest.spec.scorers}


def followed_digests(manifest: Manifest) -> dict[str, str]:
    """Return the digests of the scorers behind the figure that early stopping follows."""
    if not (stopping := manifest.spec.evaluation.early_stopping):
        return {}
    names = [reward.metric for reward in manifest.spec.rewards] if stopping.metric == "reward" else [stopping.metric]
    return {name: value for name, value in scorer_digests(manifest).items() if name in names}


def are_among(wanted: dict[str, str], logged: dict[str, str] | None) -> bool:
    """Return whether each of these scorers was used. A file that is gone is taken for unchanged."""
    return all((logged or {}).get(name, "").startswith(value) for name, value in wanted.items())


def _digest(manifest: Manifest, scorer: Scorer) -> str:
    evaluation, (file, _, function) = manifest.spec.evaluation, (scorer.function or "").rpartition(":")
    settings = [scorer.type, scorer.pattern, function, evaluation.metric_rows, evaluation.max_new_tokens]
    contents = [found.fingerprint() for found in matches(manifest, file)] if file else []
    return ".".join(digest(text) for text in (json.dumps(settings), *contents))

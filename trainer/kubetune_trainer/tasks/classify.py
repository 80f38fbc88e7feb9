"""Classification: the cross-entropy of each row's label, as a mean that is weighted by class."""

import logging
from collections import Counter
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import Inputs, LabelMetrics
from kubetune_api.spec import CLASSIFIER_STEPS
from kubetune_api.spec.training import TrainingSpec
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.examples import Example, Tokens
from kubetune_trainer.data.formats.cells import with_location
from kubetune_trainer.data.formats.columns import find_labelled
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.rows import IGNORE_INDEX, Row, Rows
from kubetune_trainer.data.sampling.splits import Splits, sources_of
from kubetune_trainer.data.sampling.steps import StepPlan
from kubetune_trainer.model.forward.classifier import ClassifierRunner
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.tasks.objective import Floats, Objective
from kubetune_trainer.tasks.task import Task

log = logging.getLogger(__name__)

MAX_LABELS = 100_000
_WEIGHTS = "training.classWeights"


class TextEncoder(Encoder):
    """Tokenises a text as a served classifier does: with the tokenizer's special tokens, and no template."""

    def encode(self, examples: Sequence[Example]) -> list[Row | None]:
        contents = [example.contents[0] for example in examples]
        texts = [content.prompt if isinstance(content, Conversation) else "" for content in contents]
        kept = list(map(self.shortened, texts)) if self.preprocessor.tokenizer.truncation_side == "right" else texts
        tokens = self.preprocessor.tokenizer(kept, truncation=True, max_length=self.max_length)
        rows: list[Row | None] = []
        for example, content, text, encoding in zip(examples, contents, texts, tokens.encodings, strict=True):
            given = content.input_ids if isinstance(content, Tokens) else []
            with with_location(example.where):
                if not (given or text.strip()):
                    raise InputError("the text is empty")
                ids = self.checked(given[: self.max_length] or encoding.ids)
            cut = len(given) > self.max_length or bool(encoding.overflowing)
            rows.append(Row(ids, np.full_like(ids, IGNORE_INDEX), group=example.group, cut=cut))
        return rows


def count_labels(manifest: Manifest, inputs: Inputs, encoder: Encoder, splits: Splits) -> dict[str, int]:
    """Count the training rows of each label, in sorted order, and refuse any other label in the held-out rows."""
    labels = inputs.labels or dict(sorted(splits.count_groups().items()))
    if inputs.origin and (known := inputs.origin.labels):
        if added := sorted(labels.keys() - {*known}):
            raise InputError(f"training.continueFrom: that run's classifier has no label {added[0]!r}")
        labels = {label: labels.get(label, 0) for label in known}
    if not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(f"data.train has {len(labels):,} distinct labels; a classifier needs 2 to {MAX_LABELS:,}")
    for split, rows in {"validation": splits.validation, "test": splits.test}.items():
        if rows and not set(rows.groups) <= labels.keys():
            sources = [*sources_of(manifest, inputs, "validation"), *sources_of(manifest, inputs, split)]
            examples = (example for source in sources for _, example in encoder.reader.examples(source))
            unknown = next(example for example in examples if example.group not in labels)
            raise InputError(f"{unknown.where}: no training row has the label {unknown.group!r}")
    _class_weights(manifest.spec.training, labels)
    if not inputs.labels:
        _point_out_a_short_run(manifest.spec.training, splits)
    return labels


def _point_out_a_short_run(training: TrainingSpec, splits: Splits) -> None:
    """Small data is repeated only under the default rate, so a job that gives its own may get less than it expects."""
    if training.learning_rate and not (training.epochs or training.max_steps) and isinstance(splits.train, Sized):
        steps = StepPlan(len(splits.train), training, shuffle=False).total
        if steps < CLASSIFIER_STEPS // 2:
            log.warning(
                "One epoch is %d steps, and a new head needs about %d. Set training.epochs", steps, CLASSIFIER_STEPS
            )


def _class_weights(training: TrainingSpec, counts: dict[str, int]) -> dict[str, float]:
    given = training.class_weights or dict.fromkeys(counts, 1.0)
    if given == "balanced":
        if absent := [label for label, count in counts.items() if not count]:
            raise InputError(f"{_WEIGHTS}: no row with the label {absent[0]!r} is left in training to balance")
        total = sum(1 / count for count in counts.values())
        return {label: 1 / count / total for label, count in counts.items()}
    if unknown := sorted(given.keys() - counts.keys()):
        raise InputError(f"{_WEIGHTS}: no training row has the label {unknown[0]!r}")
    if missing := sorted(counts.keys() - given.keys()):
        raise InputError(f"{_WEIGHTS}: the label {missing[0]!r} has no weight")
    return given


class ClassLoss(Objective[ClassifierRunner]):
    def __init__(self, base: ModelSource) -> None:
        super().__init__(base)
        self._labels = list(base.inputs.labels or ())
        self._ids = {label: index for index, label in enumerate(self._labels)}
        self.class_weights = _class_weights(self.training, base.inputs.labels or {})

    def weights(self, rows: Rows) -> Floats:
        weights = np.array([self.class_weights[label] for label in rows.groups], dtype=np.float64)
        return weights / float(weights.sum())

    def loss(self, runner: ClassifierRunner, rows: Sequence[Row], weights: Tensor) -> tuple[Tensor, Tensor]:
        logits, smoothing = runner.logits(rows), self.training.label_smoothing if runner.model.training else 0.0
        targets = runner.tensor(np.array([self._ids[row.group] for row in rows]))
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return losses.double() @ weights, logits.argmax(1)

    def step_metrics(self, rows: Rows, scores: Floats) -> dict[str, Any]:
        return {"accuracy": np.mean(self._predicted(scores) == rows.groups)}

    def eval_metrics(self, rows: Rows, scores: Floats, loss: float) -> dict[str, Any]:
        """Compute accuracy, macro F1, per-label metrics and the confusion matrix. None is weighted by class."""
        predicted = self._predicted(scores)
        pairs, truths, guesses = (
            Counter(zip(rows.groups, predicted, strict=True)),
            Counter(rows.groups),
            Counter(predicted),
        )
        labels = {
            label: LabelMetrics(
                precision=pairs[label, label] / max(1, guesses[label]),
                recall=pairs[label, label] / max(1, truths[label]),
                f1=2 * pairs[label, label] / (guesses[label] + truths[label]),
                rows=truths[label],
            )
            for label in sorted(truths | guesses)
        }
        confusion: dict[str, dict[str, int]] = {}
        for (truth, guess), count in sorted(pairs.items()):
            confusion.setdefault(truth, {})[guess] = count
        f1 = np.mean([label.f1 for label in labels.values()])
        return self.step_metrics(rows, scores) | {"f1": f1, "labels": labels, "confusion": confusion}

    def _predicted(self, scores: Floats) -> Any:
        return np.array(self._labels, dtype=object)[scores.astype(np.int64)]


TASK = Task(find_columns=find_labelled, objective=ClassLoss, encoder_class=TextEncoder, count_labels=count_labels)

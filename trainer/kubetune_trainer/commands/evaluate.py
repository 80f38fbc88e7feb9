"""`kubetune evaluate`: the loss and the metrics of an exported model, and how far they lie from its base's."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pydantic.alias_generators import to_camel
from torch import Tensor

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.records import BUILT_IN_METRICS
from kubetune_api.spec.scorers import Scorer, repeated_name
from kubetune_api.spec.tasks import TaskName
from kubetune_trainer.commands.held_out import given_rows, own_rows
from kubetune_trainer.commands.intervals import Difference, from_jackknife, of_means
from kubetune_trainer.commands.model_files import find_model
from kubetune_trainer.commands.models import PASS_TOKENS, LoadedModel, Model, open_base, open_model
from kubetune_trainer.commands.progress import progress
from kubetune_trainer.commands.prompts import likely_columns
from kubetune_trainer.commands.settings import ROW_FIELDS, Overrides, from_here, read_source, validated, with_fields
from kubetune_trainer.data.formats.columns import UNDESIRABLE
from kubetune_trainer.data.rows import Integers, Row, Rows
from kubetune_trainer.data.sampling.batching import micro_batches
from kubetune_trainer.model.generation.decoding import Decoding, reply_limit, samples_every_reply
from kubetune_trainer.runtime.world import World
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.scorers import Scorers, scorers_by_field
from kubetune_trainer.tasks import TASKS
from kubetune_trainer.tasks.objective import Floats

log = logging.getLogger(__name__)

_FIELDS = (*ROW_FIELDS, "data.trainOnPrompt", "evaluation.metrics", "evaluation.metricRows")
_MOST_GROUPS = 256
_TOKENS_WITH_NO_REPLY = 256
_RIGHT_OR_WRONG = ("accuracy", "reward_accuracy")


@dataclass(frozen=True)
class Request:
    source: str | None = None
    split: str | None = None
    metrics: Sequence[str] = ()
    with_base: bool = False
    max_new_tokens: int | None = None
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class Results:
    model: dict[str, float]
    base: dict[str, float] | None = None
    differences: dict[str, Difference] | None = None

    def to_json(self) -> str:
        if self.differences is None:
            return json.dumps({"model": self.model})
        differences = {name: difference._asdict() for name, difference in self.differences.items()}
        return json.dumps({"model": self.model, "base": self.base, "difference": differences})

    def table(self) -> str:
        lines = [["", "model"], *([name, f"{value:.4g}"] for name, value in self.model.items())]
        if self.base and self.differences:
            lines = [["", "base", "model", "difference", "95% interval"]]
            for name, (value, low, high) in self.differences.items():
                interval = "" if low is None else f"{low:+.4g} to {high:+.4g}"
                lines.append([name, f"{self.base[name]:.4g}", f"{self.model[name]:.4g}", f"{value:+.4g}", interval])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclass
class _Figures:
    """One model's figures, with what an interval needs of each."""

    values: dict[str, float] = field(default_factory=dict)
    by_row: dict[str, Floats] = field(default_factory=dict)
    """Of those that are plain means."""
    without_each: dict[str, Floats] = field(default_factory=dict)
    """Of the others: their values with each group of rows left out."""

    def add_mean(self, name: str, by_row: Floats) -> None:
        self.values[name], self.by_row[name] = float(by_row.mean()), by_row

    def less(self, base: "_Figures") -> dict[str, Difference]:
        return {
            name: of_means(self.by_row[name], base.by_row[name])
            if name in self.by_row
            else from_jackknife(value - base.values[name], self.without_each[name] - base.without_each[name])
            for name, value in self.values.items()
        }


def evaluate(name: str, request: Request) -> Results:
    overrides = Overrides(request.overrides, _FIELDS)
    if request.source and request.split:
        raise InputError("give either --data, or a --split of the job's own")
    if request.metrics and "evaluation.metrics" in overrides.fields:
        raise InputError("give either --metric or --set evaluation.metrics")
    with find_model(name, overrides.revision) as files, ExitStack() as stack:
        settings = overrides.applied_to(files.job)
        if request.source:
            source = read_source(settings, request.source, "--data")
            model = open_model(files, with_fields(settings, "data", test=[source]))
            columns = likely_columns(settings, "data.columns" in overrides.fields)
            task, rows = given_rows(model, source, columns, bool(request.metrics or settings.spec.scorers))
        else:
            model, is_changed = open_model(files, settings), any(name.startswith("data.") for name in overrides.fields)
            task, rows = own_rows(files, model, request.split, is_changed)

        is_limited = not request.source or "evaluation.metricRows" in overrides.fields
        replies = _Replies(model, rows, request, settings.spec.evaluation.metric_rows if is_limited else len(rows))
        loss = _Loss(model, task, rows, request.with_base) if rows.supervised.any() or model.labels else None
        if not (loss or replies.rows):
            raise InputError("the rows have no replies, and so no loss. Name their column, or give a --metric")

        def measure(loaded: LoadedModel, title: str) -> _Figures:
            figures = loss.measure(loaded, title) if loss else _Figures()
            replies.measure(loaded, title, figures)
            return figures

        before, dtype = None, settings.spec.model.dtype
        if loss and loss.objective.reference:
            start = stack.enter_context(open_base(files, model, f"the loss of {task}", is_reference=True))
            with start.loaded(dtype) as loaded:
                loss.take_as_reference(loaded)
        if request.with_base:
            with stack.enter_context(open_base(files, model, "--base")).loaded(dtype) as loaded:
                before = measure(loaded, "Base")
        with model.loaded(dtype) as loaded:
            after = measure(loaded, "Model")
    return Results(after.values, before.values, after.less(before)) if before else Results(after.values)


@dataclass(frozen=True)
class _Policy:
    """A loaded model, as an objective may use it."""

    loaded: LoadedModel
    world: World = field(default_factory=World.alone)

    def sample(self, prompts: Sequence[Row], decoding: Decoding) -> list[Integers]:
        return self.loaded.sample(prompts, decoding)

    def measure(self, function: Callable[[Any, Sequence[Row]], Tensor], rows: Rows, width: int) -> Floats:
        results = np.empty((len(rows), width))
        for batch in self.micro_batches(rows, np.arange(len(rows))):
            results[batch] = function(self.loaded.runner, list(map(rows.read, batch))).double().cpu().numpy()
        return results

    def stop_if_signalled(self) -> None:
        pass

    def micro_batches(self, rows: Rows, indices: Integers) -> list[list[int]]:
        ordered = indices[np.argsort(-rows.lengths[indices])]
        lengths: Any = rows.lengths
        parts = np.split(ordered, range(_MOST_GROUPS, len(ordered), _MOST_GROUPS))
        padded = self.loaded.runner.padded
        return [batch for part in parts for batch in micro_batches(part.tolist(), lengths, PASS_TOKENS, padded)]


class _Loss:
    """The task's loss and its own metrics. An objective gives only a sum, so rows are run in the jackknife's groups."""

    def __init__(self, model: Model, task: TaskName, rows: Rows, has_intervals: bool) -> None:
        self.objective, self._rows = TASKS[task].objective(model.source), rows
        self._groups = np.array_split(np.arange(len(rows)), min(len(rows), _MOST_GROUPS))
        self._has_intervals = has_intervals and len(rows) > 1

    def take_as_reference(self, loaded: LoadedModel) -> None:
        if not (reference := self.objective.reference):
            return
        for rows in reference.needed_for(self._rows):
            with progress("Reference", len(rows)) as advance:
                for group in self._groups:
                    values = _Policy(loaded).measure(reference.measure, rows.select(group), len(rows.read(0).sides))
                    for index, own in zip(group.tolist(), values.tolist(), strict=True):
                        reference.note(rows.read(index), own)
                    advance(len(group))

    def measure(self, loaded: LoadedModel, title: str) -> _Figures:
        policy, objective = _Policy(loaded), self.objective
        held_out = objective.held_out_batch(policy, self._rows)
        rows, weights = held_out.rows, held_out.weights
        parts, scores = np.zeros(len(self._groups)), np.empty(len(rows))
        with progress(f"{title}, loss", len(rows)) as advance:
            for at, group in enumerate(self._groups):
                for batch in policy.micro_batches(rows, group):
                    own_weights = torch.from_numpy(weights[batch]).to(loaded.runner.device)
                    part, own_scores = objective.loss(loaded.runner, list(map(rows.read, batch)), own_weights)
                    parts[at] += part.item()
                    scores[batch] = own_scores.double().cpu().numpy()
                advance(len(group))
        if not math.isfinite(loss := parts.sum()):
            raise InputError(f"the {title.lower()}'s loss is {loss}. Try --set model.dtype=float32")

        figures = _Figures(
            self._numbers(rows, scores, loss) | {to_camel(k): float(v) for k, v in held_out.metrics.items()}
        )
        if self._has_intervals:
            shares = self._shares(weights.reshape(len(rows), -1)[:, 0])
            others = [
                self._numbers(rows.select(kept), scores[kept], (loss - part) / (1 - shares[group].sum()))
                for group, part in zip(self._groups, parts, strict=True)
                for kept in [np.delete(np.arange(len(rows)), group)]
            ]
            for name in _RIGHT_OR_WRONG:
                if to_camel(name) in figures.values:
                    each = (objective.step_metrics(rows.select(at), scores[at]) for at in np.arange(len(rows))[:, None])
                    figures.by_row[to_camel(name)] = np.array([metrics[name] for metrics in each], dtype=np.float64)
        else:
            others = []
        figures.without_each = {name: np.array([o.get(name, np.nan) for o in others]) for name in figures.values}
        figures.without_each["perplexity"] = np.empty(0)  # Too skewed for a symmetric interval; the loss has one.
        return figures

    def _numbers(self, rows: Rows, scores: Floats, loss: float) -> dict[str, float]:
        metrics = {"loss": loss} | self.objective.eval_metrics(rows, scores, loss)
        return {to_camel(name): float(value) for name, value in metrics.items() if to_camel(name) in BUILT_IN_METRICS}

    def _shares(self, weights: Floats) -> Floats:
        """Return each row's part of what the loss is a mean over, which is tokens or rows."""
        by_token = weights * self._rows.supervised
        return by_token if math.isclose(by_token.sum(), 1) else weights / weights.sum()


class _Replies:
    """The scorers' figures on greedy replies."""

    def __init__(self, model: Model, rows: Rows, request: Request, most_rows: int) -> None:
        """Check that the rows can be scored. This needs no weights."""
        source, settings = model.source, model.source.manifest
        chosen = _given_scorers(settings, request.metrics) if request.metrics else scorers_by_field(settings.spec)
        if name := repeated_name(list(chosen.values())):
            raise InputError(f"two metrics have the name {name}")
        self.rows: list[Row] = []
        if not chosen:
            if request.max_new_tokens:
                raise InputError("--max-new-tokens applies only to metrics. Give a --metric")
            return
        if model.labels:
            raise InputError("a classifier writes no reply for a --metric to score. It has accuracy and f1")
        self._scorers = Scorers(settings, chosen, ReplyReader(source.tokenizer, source.template))
        self._weights = [] if request.metrics else [reward.weight for reward in settings.spec.rewards]
        self.rows = list(map(rows.read, np.flatnonzero(rows.groups != UNDESIRABLE)[:most_rows].tolist()))
        if not (self.rows and self.rows[0].serialized_origin):
            raise InputError("metrics need rows with a prompt and a desirable reply, and these have none")
        for row in self.rows:
            if not row.prompt_length:
                raise InputError(f"{row.origin.where}: metrics need a prompt, and this row has none")
        self._scorers.check(row.origin for row in self.rows)
        is_told = rows.supervised.any() or samples_every_reply(settings.spec) or settings.spec.evaluation.max_new_tokens
        usual = reply_limit(settings.spec, self.rows) if is_told else _TOKENS_WITH_NO_REPLY
        self._most = request.max_new_tokens or usual

    def measure(self, loaded: LoadedModel, title: str, figures: _Figures) -> None:
        if not self.rows:
            return
        loaded.stop_as_served(reader := self._scorers.reader)
        scores, cut = [], 0
        with progress(f"{title}, replies", len(self.rows)) as advance:
            for start in range(0, len(self.rows), loaded.batch_rows):
                rows = self.rows[start : start + loaded.batch_rows]
                replies = loaded.sample([row.prompt for row in rows], Decoding(self._most, reader.stop_ids))
                scores += [self._scorers.score(row.origin, reply) for row, reply in zip(rows, replies, strict=True)]
                cut += sum(map(reader.is_cut, replies))
                advance(len(rows))
        if cut:
            log.warning("%s: %d of %d replies were cut at --max-new-tokens (%d)", title, cut, len(scores), self._most)
        if self._weights:
            rewards = np.array(scores)[:, : len(self._weights)] @ self._weights
            if "loss" not in figures.values:  # Prompts alone have no loss of their own, so a run reports this.
                figures.add_mean("loss", 0 - rewards)
            figures.add_mean("reward", rewards)
        for name, by_row in zip(self._scorers.names, np.array(scores).T, strict=True):
            figures.add_mean(name, by_row)


def _given_scorers(settings: Manifest, metrics: Sequence[str]) -> dict[str, Scorer]:
    """Read each TYPE, regex=PATTERN, or python=FILE.py:FUNCTION, which is reported under the function's name."""
    scorers = {}
    for metric in metrics:
        kind, _, argument = metric.partition("=")
        values = {"type": kind}
        if kind == "python" and argument:
            file, _, function = argument.rpartition(":")
            name = function.strip("_") if function.strip("_") not in BUILT_IN_METRICS else None
            values |= {"function": f"{from_here(settings, file)}:{function}"} | ({"name": name} if name else {})
        elif argument:
            values["pattern"] = argument
        scorers[f"--metric {metric}"] = validated(Scorer, values, f"--metric {metric}: ")
    return scorers

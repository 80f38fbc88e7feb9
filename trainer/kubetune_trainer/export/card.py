"""Writes the model card. It holds no time and no run path, so model/ is the same wherever it is made."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from kubetune_api.inputs import model_names
from kubetune_api.kubectl_yaml import Dumper
from kubetune_api.records import EvaluationRecord, Measurement, StepRecord
from kubetune_api.runid import definition, run_id
from kubetune_trainer.model.source import ModelSource
from kubetune_trainer.storage.exports import CARD

_MOST_FILES = 20


def write_card(folder: Path, base: ModelSource, step: int, history: Sequence[StepRecord | EvaluationRecord]) -> None:
    """Write README.md. Whatever a user wrote goes in a YAML block, where it is not read as Markdown."""
    own_code = " with `trust_remote_code=True`" if any(folder.glob("*.py")) else ""
    prompts = "" if base.inputs.labels else ", and\n`apply_chat_template` gives prompts as they were in training"
    sections = {
        "Base": _base(base),
        "Data": _data(base),
        "Method": _method(base),
        "Figures": _metrics(step, history),
    }
    blocks = [
        f"---\n{_yaml(_header(base))}---\n",
        "# A fine-tuned model\n",
        f"Trained with kubetune. `{base.auto_class.__name__}` loads this folder{own_code}{prompts}.\n",
        *(f"## {title}\n\n{textwrap.indent(_yaml(facts), '    ')}" for title, facts in sections.items()),
        "Settings that are not shown have kubetune's defaults.\n",
    ]
    (folder / CARD).write_text("\n".join(blocks), encoding="utf-8")


def _header(base: ModelSource) -> dict[str, Any]:
    """Build the front matter that the Hub reads."""
    spec = base.manifest.spec
    header = {"library_name": "transformers", "pipeline_tag": base.pipeline, "tags": ["kubetune", spec.task]}
    if base.inputs.model_commit and not spec.model.from_scratch:
        header["base_model"] = spec.model.name
    if datasets := [source.dataset for source in spec.data.train if source.dataset]:
        header["datasets"] = list(dict.fromkeys(datasets))
    return header


def _base(base: ModelSource) -> dict[str, Any]:
    commits = {"baseCommit": base.inputs.model_commit, "teacherCommit": base.inputs.teacher_commit}
    return _settings(base, "model.", "teacher.") | {name: commit for name, commit in commits.items() if commit}


def _data(base: ModelSource) -> dict[str, Any]:
    models = model_names(base.manifest.spec).values()
    files = [(name, digest[:16]) for name, digest in base.inputs.fingerprints.items() if name not in models]
    pinned = {"datasetCommits": base.inputs.dataset_commits, "fingerprints": dict(files[:_MOST_FILES])}
    return _settings(base, "data.") | {"template": base.template.name} | {k: v for k, v in pinned.items() if v}


def _method(base: ModelSource) -> dict[str, Any]:
    spec = base.manifest.spec
    facts: dict[str, Any] = {"runId": run_id(spec), "task": spec.task, "adapter.type": spec.adapter_type}
    if spec.adapter_type != "none" and not spec.adapter.from_:
        facts["adapter.rank"] = spec.adapter.rank
    facts["training.batchSize"] = spec.training.batch_size
    facts["training.learningRate"] = spec.value("training", "learningRate")
    return facts | _settings(base, "adapter.", "relora.", "training.", "rewards", "sampling.")


def _metrics(step: int, history: Sequence[StepRecord | EvaluationRecord]) -> dict[str, Any]:
    steps = [record for record in history if isinstance(record, StepRecord) and record.step <= step]
    facts: dict[str, Any] = {"steps": step}
    if len(steps) == step:
        facts["tokens"] = sum(record.tokens for record in steps)
    for record in (record for record in history if record.step == step):
        if isinstance(record, EvaluationRecord):
            facts[record.split] = {"rows": record.rows} | _figures(record)
        else:
            facts["lastStep"] = _figures(record)
    # What `evaluation.beforeTraining` measured, to compare with.
    for record in (record for record in history if record.step == 0 and isinstance(record, EvaluationRecord)):
        facts.setdefault("beforeTraining", {})[record.split] = _figures(record)
    return facts


def _figures(record: Measurement) -> dict[str, Any]:
    """Round a line's figures. The scorers' stay apart, as in metrics.jsonl, and its rows' texts are never published."""
    figures: dict[str, Any] = {name: float(f"{value:.4g}") for name, value in record.metric_values.items()}
    scorers = {name: figures.pop(name) for name in record.metrics or ()}
    return figures | ({"metrics": scorers} if scorers else {})


def _settings(base: ModelSource, *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in definition(base.manifest.spec).items() if name.startswith(prefixes)}


def _yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True)

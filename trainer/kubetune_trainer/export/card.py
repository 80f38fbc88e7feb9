"""The model card. It holds no time and no path of the run: model/ is the same whenever and wherever it is made."""

import textwrap
from pathlib import Path

import yaml

from kubetune_api.runid import definition, run_id
from kubetune_api.spec import Spec
from kubetune_trainer.model.base import Base


def write_card(folder: Path, spec: Spec, base: Base, step: int) -> None:
    header = {"library_name": "transformers", "pipeline_tag": base.pipeline, "tags": ["kubetune", spec.task]}
    facts = {"runId": run_id(spec), "steps": step, "adapter": spec.adapter_type, "template": base.template.name}
    if base.inputs.model_commit and not spec.model.from_scratch:
        header["base_model"] = spec.model.name
        facts["baseCommit"] = base.inputs.model_commit
    settings = yaml.safe_dump(facts | definition(spec), sort_keys=False, allow_unicode=True)
    own_code = " with `trust_remote_code=True`" if any(folder.glob("*.py")) else ""
    prompts = ", and\n`apply_chat_template` gives prompts as they were in training" * (not base.inputs.labels)
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n"
        "# A fine-tuned model\n\n"
        f"Trained with kubetune. `{base.auto_class.__name__}` loads this folder{own_code}{prompts}.\n\n"
        "The run, with each setting that differs from kubetune's default:\n\n"
        f"{textwrap.indent(settings, '    ')}",
        encoding="utf-8",
    )

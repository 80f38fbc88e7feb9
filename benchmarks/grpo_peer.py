"""Trains the GRPO benchmark's job with TRL, and prints the seconds and the mean reply length of each step.

python -m benchmarks.grpo_peer ORDERS.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

ORDERS = json.loads(Path(sys.argv[1]).read_text())


class Report(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_log(self, _arguments: Any, _state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
        if length := logs.get("completions/mean_length"):
            print("\ntimed", time.perf_counter() - self._start, length, flush=True)


def characters(completions: list[list[dict[str, str]]], **_: Any) -> list[int]:
    return [len(completion[0]["content"]) for completion in completions]


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(ORDERS["model"], dtype=getattr(torch, ORDERS["dtype"]))
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = trl.GRPOConfig(**ORDERS["settings"], **quiet, gradient_checkpointing=False, shuffle_dataset=False)
    data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ORDERS["prompts"]])
    trl.GRPOTrainer(model, characters, config, data, peft_config=lora, callbacks=[Report()]).train()


main()

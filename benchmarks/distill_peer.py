"""Distils with TRL, on the tokens that kubetune made of a job. distill.py writes the orders.

python -m benchmarks.distill_peer ORDERS.json

GKDTrainer takes the data's replies, and DistillationTrainer, whose loss is chunked, samples its own. It prints a line
for each step, with the loss and the tokens so far.
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from trl.experimental import gkd

from benchmarks.peer_settings import training_arguments

ORDERS = json.loads(Path(sys.argv[1]).read_text())
SPEC, ROWS = ORDERS["spec"], ORDERS["rows"]
TRAINING = SPEC["training"]


class Report(transformers.TrainerCallback):
    def on_log(self, _arguments: Any, state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            given = sum(len(row["input_ids"]) for row in ROWS[: state.global_step * TRAINING["batchSize"]])
            tokens = logs["num_tokens"] if TRAINING["onPolicyRatio"] else given
            print(f"\nstep {state.global_step}/", logs["loss"], tokens, flush=True)


def load(name: str) -> Any:
    dtype = getattr(torch, ORDERS["dtype"])
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=ORDERS["device"])


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN makes a plan for every new length.
    lora = {"r": SPEC["adapter"]["rank"], "lora_alpha": SPEC["adapter"]["alpha"], "target_modules": "all-linear"}
    student = peft.get_peft_model(load(SPEC["model"]["name"]), peft.LoraConfig(**lora, task_type="CAUSAL_LM"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SPEC["model"]["name"])
    settings = ORDERS["settings"] | training_arguments(ORDERS, ORDERS["settings"]["per_device_train_batch_size"])
    settings |= {"beta": {"forward": 0.0, "reverse": 1.0}[TRAINING["divergence"]], "temperature": 1.0}
    parts = {"teacher_model": load(SPEC["teacher"]["name"]), "processing_class": tokenizer, "callbacks": [Report()]}
    if TRAINING["onPolicyRatio"]:
        sampling = {"max_completion_length": SPEC["sampling"]["maxNewTokens"], "shuffle_dataset": False}
        prompts = datasets.Dataset.from_list([{"prompt": tokenizer.decode(row["input_ids"])} for row in ROWS])
        config = trl.DistillationConfig(**settings, **sampling)
        trainer = trl.DistillationTrainer(student, args=config, train_dataset=prompts, **parts)
    else:
        rows = datasets.Dataset.from_list([{key: row[key] for key in ("input_ids", "labels")} for row in ROWS])
        config = gkd.GKDConfig(**settings, lmbda=0.0, train_sampling_strategy="sequential", max_length=None)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = gkd.GKDTrainer(student, args=config, data_collator=collator, train_dataset=rows, **parts)
    trainer.train()


main()

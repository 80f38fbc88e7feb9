"""Trains a job with TRL, or for pretraining with the transformers Trainer, on the tokens that kubetune made of it.

python -m benchmarks.peer ORDERS.json

It prints a line for each step. contest.py writes the orders.
"""

import json
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.peer_settings import training_arguments

ORDERS = json.loads(Path(sys.argv[1]).read_text())
SPEC, PEER = ORDERS["spec"], ORDERS["peer"]
UNSLOTH = PEER["unsloth"] and import_module("unsloth")  # It must come before the libraries that it patches.

import datasets  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402


class Report(transformers.TrainerCallback):
    def on_log(self, _arguments: Any, state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
        with suppress(KeyError):
            print(f"\nstep {state.global_step}/", logs["loss"], flush=True)


class TokenisedPairs(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: datasets.Dataset, *_: Any) -> datasets.Dataset:
        return dataset


def load_model() -> Any:
    name, adapter, in_4bit = SPEC["model"]["name"], SPEC["adapter"], SPEC["model"]["quantization"] == "nf4"
    dtype = getattr(torch, ORDERS["dtype"]) if PEER["native_weights"] else torch.float32
    lora = {"r": adapter["rank"], "lora_alpha": adapter.get("alpha"), "use_dora": adapter["type"] == "dora"}
    if UNSLOTH:
        model, _ = UNSLOTH.FastLanguageModel.from_pretrained(name, dtype=dtype, load_in_4bit=in_4bit)
        return UNSLOTH.FastLanguageModel.get_peft_model(model, **lora, use_gradient_checkpointing=False)
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)} if in_4bit else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=ORDERS["device"], **options)
    if adapter["type"] == "none":
        return model
    targets = {"target_modules": "all-linear"}
    if stacks := [name for name, weight in model.named_parameters() if weight.ndim == 3]:  # That would take the router.
        targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_parameters": stacks}
    return peft.get_peft_model(model, peft.LoraConfig(**lora, **targets, task_type="CAUSAL_LM"))


def as_pair(row: dict[str, Any]) -> dict[str, list[int]]:
    start = next(index for index, label in enumerate(row["labels"]) if label != -100)
    chosen, rejected = row["input_ids"], row["rejected"]["input_ids"]
    return {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(not PEER["is_tuned"])  # cuDNN makes a plan for every new length.
    training, rows, model = SPEC["training"], ORDERS["rows"], load_model()
    together = min(PEER["settings"].get("per_device_train_batch_size", 8), training["batchSize"])
    settings = PEER["settings"] | training_arguments(ORDERS, together) | {"train_sampling_strategy": "sequential"}
    kind, arguments = trl.SFTTrainer, {"max_length": None}
    if SPEC["task"] == "pretrain":
        kind, config = transformers.Trainer, transformers.TrainingArguments(**settings)
    elif SPEC["task"] == "dpo":
        kind, config, rows = TokenisedPairs, trl.DPOConfig(**settings, **arguments), list(map(as_pair, rows))
    else:
        config = trl.SFTConfig(**settings, **arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SPEC["model"]["name"])
    data = datasets.Dataset.from_list(rows)
    trainer = kind(model=model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Report()])
    trainer.train()
    merges = SPEC["export"]["merged"] and isinstance(trainer.model, peft.PeftModel)
    (trainer.model.merge_and_unload() if merges else trainer.model).save_pretrained(ORDERS["output"])


main()

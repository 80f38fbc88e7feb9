"""A job's settings as the `TrainingArguments` of a peer."""

from typing import Any


def training_arguments(orders: dict[str, Any], together: int) -> dict[str, Any]:
    """Take the job's steps, with so many rows in each pass, and log each of them."""
    training = orders["spec"]["training"]
    return {
        "output_dir": orders["output"],
        "per_device_train_batch_size": together,
        "gradient_accumulation_steps": training["batchSize"] // together,
        "max_steps": training["maxSteps"],
        "learning_rate": training["learningRate"],
        "use_cpu": orders["device"] == "cpu",
        "bf16": orders["dtype"] == "bfloat16",
        "fp16": orders["dtype"] == "float16",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }

"""GRPO beside TRL, on GSM8K's prompts. docs/benchmarks.md has the method.

python -m benchmarks.grpo DATA_FOLDER [--peer generate]...
"""

import json
import tempfile
from pathlib import Path
from statistics import mean

import click

from benchmarks.cases import KEEP_MEMORY
from benchmarks.contest import DTYPE, GPU, device_name
from benchmarks.measuring import MODEL, PYTHON, Measured, measure, steps_of, train, write_job, write_rows

GENERATIONS = 8
PEERS = {
    "generate": {},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True}
    | ({} if GPU else {"transformers_continuous_batching_config": {"max_memory_percent": 0.15}}),
}
# It differs within every group, so kubetune can skip no backward pass.
REWARD = "def characters(prompt, completion, row):\n    return len(completion)\n"


def report(name: str, replies: int, steps: list[tuple[float, float]], command: Measured) -> None:
    seconds, lengths = zip(*steps, strict=True)
    cells = f"{replies / mean(seconds):.2f} | {mean(lengths):.0f} | {command.peak_bytes / 2**30:.1f} GiB"
    print(f"| {name} | {cells} |", flush=True)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--peer", "peers", multiple=True, default=list(PEERS), type=click.Choice(list(PEERS)))
@click.option("--prompts", default=4, help="In each step.")
@click.option("--steps", default=2)
@click.option("--max-new-tokens", "most", default=128)
def main(data: Path, peers: list[str], prompts: int, steps: int, most: int) -> None:
    lines = (data / "gsm8k-train.jsonl").read_text().splitlines()[: prompts * steps]
    questions, replies = [json.loads(line)["question"] for line in lines], prompts * GENERATIONS
    print(f"{device_name()}, {DTYPE}\n\n| Trainer | Samples/s | Mean reply | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("reward.py").write_text(REWARD)
        spec = {
            "task": "grpo",
            "model": {"name": MODEL, "dtype": DTYPE},
            "data": {"train": write_rows(folder / "rows.jsonl", [{"prompt": q} for q in questions]), "shuffle": False},
            "rewards": [{"type": "python", "function": "reward.py:characters"}],
            "sampling": {"generations": GENERATIONS, "maxNewTokens": most},
            "training": {"batchSize": prompts},
        }
        command = train(job := write_job(folder, spec))
        report("kubetune", replies, [(step["seconds"], step["completionTokens"]) for step in steps_of(job)], command)

        together = GENERATIONS if GPU else 2  # rows in a backward pass; generation takes the whole step at once
        settings = {"output_dir": str(folder / "peer"), "max_steps": steps, "learning_rate": 2e-5}
        settings |= {"per_device_train_batch_size": together, "gradient_accumulation_steps": replies // together}
        settings |= {"num_generations": GENERATIONS, "max_completion_length": most, "pad_to_multiple_of": None}
        settings |= {"use_cpu": not GPU, "bf16": DTYPE == "bfloat16", "fp16": DTYPE == "float16"}
        for peer in peers:
            orders = {"model": MODEL, "dtype": DTYPE, "prompts": questions, "settings": settings | PEERS[peer]}
            (folder / "orders.json").write_text(json.dumps(orders))
            env = KEEP_MEMORY | {"HF_HUB_DISABLE_TELEMETRY": "1"}
            command = measure(*PYTHON, "benchmarks.grpo_peer", folder / "orders.json", env=env)
            timed = [line.split()[1:] for _, line in command.lines if line.startswith("timed ")]
            report(f"TRL, {peer}", replies, [(float(seconds), float(length)) for seconds, length in timed], command)


if __name__ == "__main__":
    main()

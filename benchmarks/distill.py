"""Distillation beside TRL, in turns: on the data's replies, and on the student's own.

python -m benchmarks.distill DATA_FOLDER [--case off-policy] [--rounds 3]
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import click

from benchmarks.cases import GSM8K, tuned_peers
from benchmarks.contest import DEVICE, DTYPE, UNTIMED_STEPS, device_name
from benchmarks.measuring import MODEL, PYTHON, Measured, measure, steps_of, train, write_job
from benchmarks.speed import OURS, verdict
from kubetune_api.manifest import load_manifest
from kubetune_trainer.commands.preview import Preview

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = {"off-policy": {"divergence": "forward"}, "on-policy": {"divergence": "reverse", "onPolicyRatio": 1}}


@dataclass(frozen=True)
class Turn:
    speed: float
    """Tokens of prompts and replies a second. Each side samples its own replies, and so counts its own."""
    first_loss: float
    command: Measured


def run_ours(job: Path) -> Turn:
    command, steps = train(job), steps_of(job)
    start = command.second_of(1) + sum(step["seconds"] for step in steps[1:UNTIMED_STEPS])
    tokens = sum(step["tokens"] for step in steps[UNTIMED_STEPS:])
    return Turn(tokens / (command.second_of(len(steps)) - start), steps[0]["loss"], command)


def run_peer(job: Path, together: int) -> Turn:
    manifest, peer = load_manifest(job), tuned_peers(together)["trl"]
    training, path = manifest.spec.training, job.parent / "orders.json"
    rows = list(map(json.loads, Preview(manifest).json_lines(training.max_steps * training.batch_size)))
    orders = {"spec": manifest.spec.resolved(), "settings": peer.settings, "rows": rows, "dtype": DTYPE}
    path.write_text(json.dumps(orders | {"device": DEVICE.type, "output": str(job.parent / "peer")}))
    command = measure(*PYTHON, "benchmarks.distill_peer", path, env=peer.env | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    steps = [list(map(float, line.split()[-2:])) for _, line in command.lines if line.startswith("step ")]
    losses, tokens_so_far = zip(*steps, strict=True)
    seconds = command.second_of(len(steps)) - command.second_of(UNTIMED_STEPS)
    return Turn((tokens_so_far[-1] - tokens_so_far[UNTIMED_STEPS - 1]) / seconds, losses[0], command)


def compete(case: str, job: Path, rounds: int, peer_rows: list[int]) -> str:
    """Print each entrant's medians, and return the verdict."""
    turns: dict[str, list[Turn]] = {OURS: []}
    for _ in range(rounds):
        turns[OURS].append(ours := run_ours(job))
        for together in peer_rows:
            turns.setdefault(f"TRL, {together} at a time", []).append(theirs := run_peer(job, together))
            if case == "off-policy" and abs(theirs.first_loss - ours.first_loss) > 0.01 * ours.first_loss:
                sys.exit(f"{case}: the first loss is {theirs.first_loss} with TRL, and {ours.first_loss} with {OURS}")
    speeds = {name: [turn.speed for turn in own] for name, own in turns.items()}
    for name, own in turns.items():
        speed = f"{median(speeds[name]):,.0f} ({min(speeds[name]):,.0f} to {max(speeds[name]):,.0f})"
        peak = median(turn.command.peak_bytes for turn in own) / 2**30
        print(f"| {case} | {name} | {speed} | {peak:.1f} GiB | {own[0].first_loss:.4f} |", flush=True)
    return verdict(case, speeds)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--case", "chosen", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--model", default=MODEL)
@click.option("--teacher", default=TEACHER)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--steps", type=click.IntRange(UNTIMED_STEPS + 1), default=UNTIMED_STEPS + 2)
@click.option("--rows", type=click.IntRange(1), default=16, help="In each step.")
@click.option("--new-tokens", type=click.IntRange(1), default=64, help="The most in a sampled reply.")
@click.option("--peer-rows", type=click.IntRange(1), multiple=True, default=[1, 2], help="In each of TRL's passes.")
def main(data: Path, chosen: list[str], rounds: int, peer_rows: list[int], **options: Any) -> None:
    print(f"On {device_name()}, in {DTYPE}.\n\n| Case | Trainer | Tokens/s | Peak of the host | First loss |")
    print("|---" * 5 + "|", flush=True)
    verdicts = []
    for case in chosen:
        spec = {
            "task": "distill",
            "model": {"name": options["model"], "dtype": DTYPE},
            "teacher": {"name": options["teacher"]},
            "data": GSM8K | {"train": [{"path": str(data / GSM8K["train"][0]["path"])}], "shuffle": False},
            "sampling": {"maxNewTokens": options["new_tokens"]} if case == "on-policy" else {},
            "training": CASES[case] | {"batchSize": options["rows"], "maxSteps": options["steps"]},
            "export": {"merged": False},
        }
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(compete(case, write_job(Path(folder), spec), rounds, peer_rows))
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()

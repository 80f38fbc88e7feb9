"""kubetune beside its peers, in turns, on the same tokens. docs/benchmarks.md has the method.

python -m benchmarks.speed DATA_FOLDER [--case lora] [--best] [--rounds 5]
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import matplotlib.pyplot as plt
from transformers import AutoTokenizer

from benchmarks.cases import Case, cases
from benchmarks.contest import DEVICE, DTYPE, GPU, UNTIMED_STEPS, Contest, Turn, device_name, peak_flops
from benchmarks.measuring import MODEL
from benchmarks.shapes import MIXTURE, SHAPES, save_random_model

OURS = "kubetune"
Speeds = dict[str, list[float]]
"""Each entrant's tokens per second in each round."""


def spec_of(case: Case, model: str, data: Path) -> dict[str, Any]:
    sources = [{"path": str(data / source["path"])} for source in case.spec["data"]["train"]]
    return case.spec | {
        "model": {"name": model} | case.spec.get("model", {}),
        "data": case.spec["data"] | {"train": sources},
    }


def cases_by_model(chosen: list[str], models: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in chosen or cases(GPU):
        for model in [own] if (own := cases(GPU)[name].model) else models:
            if chosen or model != "8b" or name not in ("full", "pretrain"):
                found.setdefault(model, []).append(name)
    return found


def entrants_of(case: Case, contest: Contest, only_tuned: bool) -> dict[str, Callable[[], Turn]]:
    library = "transformers" if case.spec.get("task") == "pretrain" else "TRL"
    peers = {name: peer for name, peer in case.peers.items() if peer.is_tuned or not only_tuned}
    return (
        {OURS: contest.run_ours}
        | {f"{OURS}, {change}": partial(contest.run_ours, change) for change in case.variants}
        | {f"{library}, {name}": partial(contest.run_peer, peer) for name, peer in peers.items()}
    )


def compete(title: str, contest: Contest, entrants: dict[str, Callable[[], Turn]], rounds: int, end: float) -> Speeds:
    """Run the rounds, but none after the first that would outlast `end`, and print the medians."""
    turns: dict[str, list[Turn]] = {name: [] for name in entrants}
    limit = 0.0
    for _ in range(rounds):
        start, limit = time.monotonic(), max(limit, peak_flops())
        for name, run in entrants.items():
            turns[name].append(run())
            theirs, ours = turns[name][-1].losses[0], turns[OURS][0].losses[0]
            if abs(theirs - ours) > 0.01 * ours:
                sys.exit(f"{title}: the first loss is {theirs} with {name}, and {ours} with kubetune")
        if 2 * time.monotonic() - start > end:
            break
    print(f"| {title} | The limit, at {limit / 1e9:,.0f} GFLOP/s | {contest.tokens * limit / contest.flops:,.0f} |")
    speeds = {name: [contest.tokens / turn.seconds for turn in own] for name, own in turns.items()}
    for name, own in turns.items():
        cells = [
            f"{median(speeds[name]):,.0f} ({min(speeds[name]):,.0f} to {max(speeds[name]):,.0f})",
            f"{median(speeds[OURS]) / median(speeds[name]):.2f}" if name != OURS else "",
            f"{contest.flops / median(turn.seconds for turn in own) / limit:.0%}",
            f"{median(turn.command.peak_bytes for turn in own) / 2**30:.1f} GiB",
            f"{median(turn.command.second_of(1) for turn in own):.0f} s",
            f"{median(turn.command.seconds for turn in own):.0f} s",
            f"{own[0].losses[0]:.4f}",
        ]
        print(f"| {title} | {name} | {' | '.join(cells)} |", flush=True)
    return speeds


def verdict(title: str, speeds: Speeds) -> str:
    rival = max(speeds.keys() - {OURS}, key=lambda name: median(speeds[name]))
    ratios = [ours / theirs for ours, theirs in zip(speeds[OURS], speeds[rival], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds" if len(ratios) > 1 else "one round"
    return f"{title}: {median(speeds[OURS]) / median(speeds[rival]):.2f} times as fast as {rival} ({spread})"


def draw(speeds: dict[str, Speeds], path: Path) -> None:
    bars = {f"{title}: {name}": own for title, entrants in speeds.items() for name, own in entrants.items()}
    figure, axes = plt.subplots(figsize=(8, 1 + 0.3 * len(bars)), layout="constrained")
    spread = [[abs(end(own) - median(own)) for own in bars.values()] for end in (min, max)]
    colours = ["tab:blue" if label.endswith(OURS) else "silver" for label in bars]
    axes.barh(list(bars), list(map(median, bars.values())), xerr=spread, color=colours)
    axes.invert_yaxis()
    axes.set_xlabel(f"Real tokens per second ({DEVICE.type}, {DTYPE})")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--case", "chosen", type=click.Choice(list(cases(GPU))), multiple=True, help="Default: all.")
@click.option("--model", "models", multiple=True, default=list(SHAPES) if GPU else [MODEL], help="Or a random 1b, 8b.")
@click.option("--best", is_flag=True, help="Leave out the peer's default and leanest settings.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--minutes", type=click.FloatRange(0), help="For each case: take only the rounds that fit, at least one.")
@click.option(
    "--steps",
    type=click.IntRange(UNTIMED_STEPS + 1),
    default=12 if GPU else 4,
    help=f"Those after step {UNTIMED_STEPS} are timed.",
)
@click.option("--rows", type=click.IntRange(1), default=16, help="In each step.")
@click.option("--plot", type=click.Path(path_type=Path), default="runs/speed.png")
def main(
    data: Path,
    chosen: list[str],
    models: list[str],
    best: bool,
    rounds: int,
    minutes: float | None,
    plot: Path,
    **sizes: int,
) -> None:
    print(f"On {device_name()}, in {DTYPE}. A ratio is kubetune's speed over that row's.\n")
    print("| Case | Trainer | Tokens/s | Ratio | MFU | Peak | First step | Whole | First loss |")
    print("|---" * 9 + "|", flush=True)
    speeds = {}
    for model, names in cases_by_model(chosen, models).items():
        with tempfile.TemporaryDirectory() as folder:
            location = model
            if shape := (SHAPES | {"mixture": MIXTURE}).get(model):
                location = save_random_model(Path(folder, model), shape, AutoTokenizer.from_pretrained(MODEL), DEVICE)
            for name in names:
                end, case = math.inf if minutes is None else time.monotonic() + 60 * minutes, cases(GPU)[name]
                title = f"{name}, {model}" if len(models) > 1 and not case.model else name
                contest = Contest(Path(folder), spec_of(case, location, data), **sizes)
                speeds[title] = compete(title, contest, entrants_of(case, contest, best), rounds, end)
                draw(speeds, plot)
    print("", *(verdict(title, own) for title, own in speeds.items()), sep="\n")


if __name__ == "__main__":
    main()

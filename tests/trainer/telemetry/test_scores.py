"""Where scorers' figures, the worst rows and a sampling task's figures are shown."""

import html
import re
import socket
import textwrap
import urllib.request
from dataclasses import dataclass

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import Command, eventually
from tests.support.faults import Hold, MidStep
from tests.support.jobs import Job, Run, sums, write_rows

HOSTILE = "</td><script>x</script>\x1b[2J"
# Put into words or into a series' name, or beside the trackers' own figures, these would change or hide another.
NAMES = ["Loss", "has-a_Vowel", "gradNorm", "rows"]
SCORERS = [
    {"type": "regex", "name": name, "pattern": f"[{s}]"}
    for name, s in zip(NAMES, ["a-z", "aeiou", "0-9", "A-Z"], strict=True)
]


@dataclass
class Shown:
    run: Run
    log: str
    series: dict
    """As Prometheus would have scraped them during the last step, by name and label."""
    page: str

    @property
    def card(self):
        sections = (self.run / "model/README.md").read_text().rpartition("\nSettings")[0].split("\n## ")[1:]
        return {title: yaml.safe_load(textwrap.dedent(body)) for title, body in (s.split("\n", 1) for s in sections)}

    @property
    def board(self):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        return EventAccumulator(str(self.run / "tracking/tensorboard")).Reload()

    @property
    def charts(self):
        return re.findall("<figcaption>(.*)</figcaption>", self.page)


def shown(folder, base, **spec):
    write_rows(folder / "held.jsonl", [{"prompt": "Say it.", "completion": HOSTILE}, *sums(2, seed=1)])
    data, training = {"validation": [{"path": "held.jsonl"}]}, {"maxSteps": 2, "batchSize": 2}
    this = Job(folder, base, data=data, training=training, tracking={"tensorboard": True}, **spec)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = this.start("--metrics-port", port, fault=MidStep(2, hold := Hold(folder / "held")))
    eventually(lambda: hold.flag.exists() or command.code is not None)
    assert command.code is None, command.err
    families = text_string_to_metric_families(
        urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    )
    series = {(s.name.removeprefix("kubetune_"), *s.labels.values()): s.value for f in families for s in f.samples}
    hold.flag.unlink()
    log, run = command.expect(0).err, this.run_at()
    Command("report", run.path).expect(0)
    return Shown(run, log, series, (run / "report.html").read_text())


def test_an_evaluations_scores_and_worst_rows(tmp_path, tiny):
    evaluation = {"every": 1, "beforeTraining": True, "metrics": SCORERS, "maxNewTokens": 4}
    this = shown(tmp_path, tiny(), evaluation=evaluation)
    before, first, last = (line["metrics"] for line in this.run.evaluations)
    assert any(last.values())

    assert "".join(f", {name} {last[name]:.4g}" for name in NAMES) in this.log
    assert re.search(rf"among the worst: \S*held.jsonl, line 1 -> .*, expected {re.escape(repr(HOSTILE))}", this.log)
    assert {name: this.series["eval_metric", name] for name in NAMES} == first
    board = this.board
    assert {name: board.Scalars(f"validation/{name}")[-1].value for name in NAMES} == pytest.approx(last)
    assert "expected: </td>" in str(board.Tensors("validation/worst/text_summary")[-1].tensor_proto)

    assert this.charts[:5] == [*NAMES, "Loss"]
    assert "<th>Validation has-a_Vowel" in this.page
    worst = this.page.partition("Worst rows")[2]
    assert (worst.count("<details"), worst.count("<details open")) == (3, 1)
    assert HOSTILE.replace("\x1b", "\\x1b") in html.unescape(worst)
    assert "<script" not in this.page
    assert "\x1b" not in this.page + this.log

    figures = this.card["Figures"]
    assert (figures["validation"]["rows"], figures["validation"]["metrics"]) == (3, pytest.approx(last, abs=1e-3))
    assert figures["beforeTraining"]["validation"]["metrics"] == pytest.approx(before, abs=1e-3)
    assert "Say it." not in (this.run / "model/README.md").read_text()


def test_a_steps_rewards_and_samples(tmp_path, tiny):
    this = shown(tmp_path, tiny(), task="grpo", rewards=SCORERS, sampling={"generations": 3, "maxNewTokens": 4})
    first, last = this.run.steps
    names = {"reward": "reward", "rewardStd": "reward_std", "completionTokens": "completion_tokens"}
    names["truncatedRatio"] = "truncated_ratio"

    assert "".join(f", {series.replace('_', ' ')} {last[name]:.4g}" for name, series in names.items()) in this.log
    assert all(f"-> {sample['generated']!r}" in this.log for sample in last["samples"])
    assert all(this.series[f"train_{series}",] == first[name] for name, series in names.items())
    assert {name: this.series["train_metric", name] for name in NAMES} == first["metrics"]
    board = this.board
    for tag, value in {
        "reward": last["reward"],
        "gradNorm": last["gradNorm"],
        "metrics/gradNorm": last["metrics"]["gradNorm"],
    }.items():
        assert board.Scalars(f"train/{tag}")[-1].value == pytest.approx(value)
    assert len(board.Tensors("train/samples/text_summary")) == 2

    assert this.charts[0] == "Reward"
    assert {"Reward std", "Completion tokens", "Share of replies cut off", *NAMES} <= set(this.charts)
    assert this.page.partition("Replies drawn in training")[2].count("<details") == 2
    assert this.card["Method"]["rewards[1].name"] == NAMES[1]
    assert this.card["Figures"]["lastStep"]["reward"] == pytest.approx(last["reward"], abs=1e-3)

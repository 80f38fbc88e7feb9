"""`kubetune generate`, `kubetune report` and the model card."""

import shutil
import signal
import textwrap
from html.parser import HTMLParser

import pytest
import yaml

from kubetune_api.manifest import load_manifest
from kubetune_api.runid import run_id
from kubetune_trainer.commands import generate
from kubetune_trainer.commands.models import LoadedModel
from tests.support.commands import Command
from tests.support.encoders import picture
from tests.support.faults import MidStep, power_cut
from tests.support.jobs import Job, labelled, write_rows

HOSTILE = '</td><script>alert("x")</script>\x1b[2J'
ROWS = [{"prompt": "One?", "completion": "yes"}, {"prompt": "Two?", "completion": "no"}]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def count(self, kind):
        return sum(kind in attributes.get("class", "").split() for _, attributes in self.tags)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    """ReLoRA that knows its two rows by heart, and was killed once."""
    folder = tmp_path_factory.mktemp("results")
    write_rows(folder / "held.jsonl", [{"prompt": HOSTILE, "completion": "yes"}])
    this = Job(
        folder,
        tiny("qwen2"),
        ROWS,
        adapter={"trainEmbeddings": True},
        relora={"every": 15},
        data={"template": "alpaca", "instruction": "Answer.", "validation": [{"path": "held.jsonl"}]},
        training={"maxSteps": 40, "learningRate": 2e-2},
        evaluation={"every": 20, "samples": 1, "maxNewTokens": 3},
        checkpoint={"every": 10},
    )
    this.start(fault=MidStep(24, power_cut)).expect(-signal.SIGKILL)
    return this.run()


def test_a_report_shows_what_happened_and_keeps_text_as_text(run, tmp_path):
    Command("report", run.path).expect(0)
    page = Page(run / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe"}
    assert any(HOSTILE.replace("\x1b", "\\x1b") in text for text in page.texts)
    assert {"Loss", "Learning rate", "Tokens per second", "After steps 15, 30.", "Succeeded"} <= set(page.texts)
    charts = sum(tag == "svg" for tag, _ in page.tags)
    assert (page.count("merge"), page.count("restart")) == (2 * charts, charts)
    assert "restart after step 20" in page.texts
    assert f"validation at step 40: {run.evaluations[-1]['loss']:.4g}" in page.texts

    other = shutil.copytree(run.path, tmp_path / "other")
    (other / "job.yaml").write_text((run / "job.yaml").read_text().replace("rank: 16", "rank: 4"))
    other_id = run_id(load_manifest(other / "job.yaml").spec)
    (other / "run.json").write_text((run / "run.json").read_text().replace(run.result["runId"], other_id))
    (other / "result.json").unlink()
    (other / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text()[:1000])  # as while a line is written
    Command("report", run.path, other, cwd=tmp_path).expect(0)
    page = Page(tmp_path / "report.html")
    assert {"2 runs", str(other), "Unfinished", "adapter.rank", "16", "4"} <= set(page.texts)
    assert page.count("differs") == 1
    shutil.copytree(other, tmp_path / "third")
    assert f"The runs inside it: {other}, " in Command("report", tmp_path).expect(2).err


def test_generate_prompts_as_training_did_from_a_model_an_adapter_or_a_checkpoint(run, tmp_path):
    usual = tmp_path / "runs/job" / run.result["runId"]
    usual.parent.mkdir(parents=True)
    usual.symlink_to(run.path)
    assert Command("generate", run.path.parent / "job.yaml", "One?", cwd=tmp_path).expect(0).out == "yes\n"
    assert Command("generate", run / "adapter", "Two?").expect(0).out == "no\n"
    unfinished = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("model", "adapter"))
    raw = "Complete the task below.\n\n## Task\nAnswer.\n\n## Details\nTwo?\n\n## Answer\n"
    command = Command("generate", unfinished, raw, "--raw", "--instruction", "").expect(0)
    assert command.out == "no\n"
    assert "This is its step 40" in command.err
    assert "takes no images" in Command("generate", run.path, "One?", "--image", run / "job.yaml").expect(2).err


def test_generate_gives_the_jobs_instruction_from_inside_the_model_folder(run, monkeypatch):
    monkeypatch.setattr(LoadedModel, "sample", lambda _, prompts, __: [prompts[0].input_ids])
    monkeypatch.chdir(run / "model")
    assert "Answer.\n\n## Details\nTwo?" in generate.answer(".", generate.Request("Two?"))


def test_generate_classifies_and_sees(job, bert, vlm, tmp_path):
    run = job(labelled(5), bert, task="classify").run(output="classifier")
    shares = dict(line.split()[::-1] for line in Command("generate", run.path, "What?").expect(0).out.splitlines())
    assert shares.keys() == {"spam", "ham", "eggs"}
    assert sum(map(float, shares.values())) == pytest.approx(1, abs=0.01)

    for colour in ("red", "blue"):
        picture(colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"prompt": "Which?", "completion": word, "image": f"{c}.png"} for c, word in [("red", "yes"), ("blue", "no")]
    ]
    spec = {"adapter": {"type": "none"}, "training": {"maxSteps": 40}, "data": {"columns": {"image": "image"}}}
    run = job(rows, vlm, **spec).run()
    for row in rows:
        reply = Command("generate", run.path, "Which?", "--image", tmp_path / row["image"]).expect(0).out
        assert reply.strip() == row["completion"]


def test_the_card_records_the_base_the_data_the_method_and_the_figures(run, tiny):
    sections = (run / "model/README.md").read_text().rpartition("\nSettings")[0].split("\n## ")[1:]
    card = {title: yaml.safe_load(textwrap.dedent(body)) for title, body in (s.split("\n", 1) for s in sections)}
    assert card["Base"]["model.name"] == str(tiny("qwen2"))
    assert card["Data"]["fingerprints"].keys() == {"train.jsonl", "held.jsonl"}
    assert {"task": "sft", "adapter.type": "lora", "relora.every": 15}.items() <= card["Method"].items()
    assert card["Figures"]["tokens"] == sum(run.column("tokens"))
    assert card["Figures"]["validation"]["loss"] == pytest.approx(run.evaluations[-1]["loss"], rel=1e-3)

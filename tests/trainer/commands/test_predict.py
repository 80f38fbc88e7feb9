"""`kubetune predict` writes what plain transformers does, and goes on only from what it wrote itself."""

import fcntl
import json
import os
import shutil
import signal
from dataclasses import dataclass

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kubetune_trainer.commands.models import LoadedModel
from kubetune_trainer.commands.predictions_file import PredictionsFile
from tests.support.chats import reply, user
from tests.support.commands import Command
from tests.support.jobs import sums, write_rows
from tests.support.reference import served_prompt, stock_model

ROWS = [{"prompt": row["prompt"], "id": number} for number, row in enumerate(sums(10))]
SAMPLED = ("--temperature", 1, "--max-new-tokens", 3)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class SmallBatches:
    """Batches of four rows. The process gets a signal when the second is in the file but not yet noted as whole."""

    number: int | None = None

    def __call__(self):
        LoadedModel.batch_rows, note = 4, PredictionsFile._note

        def watched(output, **fields):
            if self.number and fields.get("rows") == 8:
                os.kill(os.getpid(), self.number)
            note(output, **fields)

        PredictionsFile._note = watched


@pytest.fixture
def predict(tiny, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)

    def run(*arguments, model=None, source="rows.jsonl", output="out.jsonl", signal=None):
        arguments = (model or tiny(), source, "--output", output, *arguments)
        return Command("predict", *arguments, cwd=tmp_path, fault=SmallBatches(signal))

    return run


def test_each_row_gets_the_reply_of_plain_transformers(predict, tuned, tmp_path):
    talk = [user("One?"), reply("yes"), user("Two?")]
    rows = [
        *({"q": row["prompt"], "n": [1.5, "é"]} for row in ROWS[:3]),
        {"q": "What is 1 plus 2?", "a": "It is 3."},
        {"prompt": "What is 5?", "train": False},
        {"messages": talk},
        {"q": "again " * 600},
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    command = predict("--max-new-tokens", 20, model=tuned.path).expect(0)
    assert "1 rows have no prediction, since their prompts leave no room in 512 tokens" in command.err

    model, tokenizer = stock_model(tuned / "model"), AutoTokenizer.from_pretrained(tuned / "model")
    expected = []
    for row in rows[:-1]:
        first, *rest = row.get("messages") or [user(row.get("q") or row["prompt"])]
        prompt = torch.tensor([served_prompt(tokenizer, [user(f"Add.\n\n{first['content']}"), *rest])])
        tokens = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :]
        expected.append(row | {"prediction": tokenizer.decode(tokens, skip_special_tokens=True)})
    assert read(tmp_path / "out.jsonl") == [*expected, rows[-1] | {"prediction": None}]


def test_a_classifier_scores_every_label(predict, classifier, tmp_path):
    texts = [row["prompt"] for row in ROWS[:5]]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "blob": [b"\xff"] * 5}), tmp_path / "rows.parquet")
    predict(model=classifier.path, source="rows.parquet").expect(0)
    model = AutoModelForSequenceClassification.from_pretrained(classifier / "model")
    tokenizer = AutoTokenizer.from_pretrained(classifier / "model")
    for text, row in zip(texts, read(tmp_path / "out.jsonl"), strict=True):
        shares = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0).tolist()
        scores = dict(zip(model.config.id2label.values(), shares, strict=True))
        best = max(scores, key=scores.get)
        assert row == {"text": text, "blob": "/w==", "prediction": best, "scores": pytest.approx(scores, abs=1e-5)}


@pytest.mark.sampled
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75), (signal.SIGINT, 75)])
def test_it_goes_on_to_the_same_file(predict, tmp_path, number, code):
    options = (*SAMPLED, "--set", "model.dtype=bfloat16")
    predict(*options, output="unbroken.jsonl").expect(0)
    predict(*options, signal=number).expect(code)
    os.truncate(tmp_path / "out.jsonl", (tmp_path / "out.jsonl").stat().st_size - 9)
    assert "already has 4 rows" in predict(*options).expect(0).err
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


@pytest.mark.long
def test_rows_may_be_mended_or_added_after_those_that_are_done(predict, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [*ROWS[:5], {"prompt": " "}])
    assert "rows.jsonl, line 6: the prompt is empty" in predict(*SAMPLED).expect(2).err
    first = read(tmp_path / "out.jsonl")
    write_rows(tmp_path / "rows.jsonl", ROWS + ROWS)
    predict(*SAMPLED).expect(0)
    assert "20 rows are in out.jsonl" in predict(*SAMPLED).expect(0).out
    rows = read(tmp_path / "out.jsonl")
    assert (len(first), rows[:4], [row["id"] for row in rows]) == (4, first, [*range(10)] * 2)
    assert rows[:10] != rows[10:]
    predict(*SAMPLED, "--seed", 1, "--overwrite").expect(0)
    assert len(again := read(tmp_path / "out.jsonl")) == 20
    assert again != rows


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("row", "was begun on other rows or other prompts"),
        ("instruction", "was begun on other rows or other prompts"),
        ("model", "was begun with another model"),
        ("temperature", "was begun with another --temperature"),
        ("output", "has been changed since predict wrote it"),
        ("state", "out.jsonl already exists"),
    ],
)
def test_it_never_adds_to_rows_that_something_else_made(predict, tiny, tmp_path, change, message):
    model, output = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "out.jsonl"
    predict(*SAMPLED, model=model, signal=signal.SIGTERM).expect(75)
    if change == "row":
        write_rows(tmp_path / "rows.jsonl", [ROWS[0] | {"id": 99}, *ROWS[1:]])
    elif change == "model":
        (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-4] + bytes(4))
    elif change == "output":
        output.write_text(output.read_text().replace("What", "Wot?", 1))
    elif change == "state":
        (tmp_path / ".out.jsonl.kubetune").unlink()
    extra = {"instruction": ("--set", "data.instruction=Add."), "temperature": ("--temperature", 2)}.get(change, ())
    before = output.read_bytes()
    assert message in predict(*SAMPLED, *extra, model=model).expect(2).err
    assert output.read_bytes() == before


def test_the_input_is_never_written_to(predict, tmp_path):
    assert "is also read as FILE" in predict("--overwrite", output="rows.jsonl").expect(2).err
    assert read(tmp_path / "rows.jsonl") == ROWS


def test_an_output_named_as_another_format_is_refused(predict, tmp_path):
    assert "predict writes JSON Lines" in predict(output="out.CSV").expect(2).err
    assert not (tmp_path / "out.CSV").exists()


def test_two_commands_do_not_write_one_file(predict, tmp_path):
    with (tmp_path / "out.jsonl").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another predict is writing out.jsonl" in predict().expect(2).err


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rows", "source", "message"),
    [
        ([{"prompt": "a", "prediction": "b"}], "rows.jsonl", "line 1: the row already has 'prediction'"),
        ([{"question": "a"}], "rows.jsonl", "line 1: no column holds the prompt"),
        ([], "rows.jsonl", "rows.jsonl has no rows"),
        (ROWS, "*.jsonl", "is also read as FILE"),
        (ROWS, "{path: rows.jsonl, sheets: 1}", "FILE: sheets: unknown field"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(predict, tmp_path, rows, source, message):
    write_rows(tmp_path / "rows.jsonl", rows)
    assert message in predict(source=source).expect(2).err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.long
def test_the_lines_of_a_text_file_are_prompts_if_that_is_asked(predict, tuned, tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"{row['prompt']}\n" for row in ROWS))
    lines = "{path: rows.txt, documents: lines}"
    predict("--set", "data.columns.prompt=text", model=tuned.path, source=lines, output="lines.jsonl").expect(0)
    predict(model=tuned.path).expect(0)
    from_lines, from_rows = (read(tmp_path / name) for name in ("lines.jsonl", "out.jsonl"))
    assert from_lines == [{"text": row["prompt"], "prediction": row["prediction"]} for row in from_rows]


def test_a_row_that_the_transform_drops_keeps_its_place(predict, tmp_path):
    (tmp_path / "towns.csv").write_text("town,size\nAyr,007\n,1\nOban,2\n")
    (tmp_path / "ask.py").write_text("def ask(row):\n    return {'prompt': row.pop('town')} if row['town'] else None")
    command = predict("--set", "data.transform=ask.py:ask", "--max-new-tokens", 1, source="towns.csv")
    assert "go through ask.py:ask. If they are already in shape, add --set data.transform=null" in command.expect(0).err
    rows = read(tmp_path / "out.jsonl")
    assert [row.pop("prediction") is None for row in rows] == [False, True, False]
    assert rows == [{"town": "Ayr", "size": "007"}, {"town": "", "size": "1"}, {"town": "Oban", "size": "2"}]

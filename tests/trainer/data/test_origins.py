"""What a scorer is told of a row, and rows that are only a prompt."""

import logging

import pytest

from kubetune_api.errors import InputError
from kubetune_trainer.data.encoding.prompts import PromptEncoder
from kubetune_trainer.data.formats.prompts import find_prompt
from kubetune_trainer.data.sampling.leakage import log_repeated_rows
from kubetune_trainer.data.sampling.splits import load_splits
from kubetune_trainer.data.sampling.stream import Stream
from kubetune_trainer.training.batch_loader import instructed
from tests.support.chats import call, reply, tool, user
from tests.support.jobs import TRAINING_COPY, pairs, sums
from tests.support.reference import served_prompt

HELD_OUT = {"validation": [TRAINING_COPY]}
LONG = "Say the word again. " * 40
TOOL = tool("weather", "The weather in a town", "town")


def prompts_of(this):
    base = this.base
    encoder = PromptEncoder(base, this.manifest, find_prompt)
    train = load_splits(this.manifest, base.inputs, encoder).train
    if isinstance(train, Stream):
        return list(train.in_order()), base.tokenizer
    return [instructed(train, index, 0, encoder) for index in range(len(train))], base.tokenizer


def test_only_held_out_rows_have_an_origin(job):
    rows = [row | {"level": [number]} for number, row in enumerate(sums(3))]
    this = job(rows, data=HELD_OUT | {"instruction": "Add."})
    assert not any(row.serialized_origin for row in this.encoded()[0])
    for number, (row, given) in enumerate(zip(this.encoded("validation")[0], rows, strict=True), 1):
        expected = (f"copy.jsonl, line {number}", given, f"Add.\n\n{given['prompt']}", given["completion"])
        assert row.origin[:4] == expected


def test_a_share_that_is_held_out_has_the_origins_of_its_own_lines(job, tmp_path):
    (tmp_path / "more.csv").write_text("prompt,completion\n" + "".join(f"b{n},{n}\n" for n in range(9)))
    (tmp_path / "instructions.txt").write_text("Add.\nWork out the sum of these.\n")
    rows = [{"prompt": f"a{n}", "completion": str(n), "train": n % 3 > 0} for n in range(12)]
    data = {"train": [{"path": "train.jsonl"}, {"path": "more.csv"}], "instructionFile": "instructions.txt"}
    this = job(rows, data=data | {"validationFraction": 0.5})
    (held, tokenizer), (trained, _) = this.encoded("validation"), this.encoded()
    assert (len(held), len(trained)) == (8, 9)
    assert not any(row.serialized_origin for row in trained)
    for row in held:
        name, number = row.origin.row["prompt"], int(row.origin.expected)
        assert (
            row.origin.where == {"a": f"train.jsonl, line {number + 1}", "b": f"more.csv, line {number + 2}"}[name[0]]
        )
        assert row.prompt.input_ids.tolist() == served_prompt(tokenizer, [user(f"Add.\n\n{name}")])
        assert not any(f"{name}<" in tokenizer.decode(other.input_ids) for other in trained)


def test_a_held_out_row_that_is_also_trained_is_found_whatever_its_instruction(job, tmp_path, caplog):
    (tmp_path / "instructions.txt").write_text("Add.\nWork out the sum of these.\n")
    data = {"instructionFile": "instructions.txt", "validationFraction": 0.5, "testFraction": 0.25}
    this = job(sums(1) * 8, data=data)
    log_repeated_rows(this.manifest.spec, this.splits())
    assert "3 of 3 validation rows also occur" in caplog.text
    assert "1 of 1 test rows also occur" in caplog.text


@pytest.mark.parametrize(
    ("messages", "at"),
    [
        ([user("a"), reply("b"), user("c"), reply(LONG)], 3),
        ([user("a"), reply("b"), user(LONG), reply("d")], 1),
        ([user("a"), reply("b"), user("c"), reply("d", weight=0)], 1),
    ],
)
def test_a_cut_row_expects_the_whole_reply_that_follows_its_prompt(job, messages, at):
    (row,), tokenizer = job([{"messages": messages}], data=HELD_OUT | {"maxLength": 48}).encoded("validation")
    assert row.prompt.input_ids.tolist() == served_prompt(tokenizer, messages[:at])
    assert (row.origin.prompt, row.origin.expected) == (messages[at - 1]["content"], messages[at]["content"])


def test_a_pair_expects_its_chosen_reply(job):
    (row,), _ = job(given := pairs(1), task="dpo", data=HELD_OUT).encoded("validation")
    assert row.origin.expected == given[0]["chosen"]


def test_segments_expect_their_first_trained_text(job):
    segments = [{"text": text, "label": text != "What is"} for text in ("What is", " It", " is")]
    (row,), _ = job([{"segments": segments}], data=HELD_OUT).encoded("validation")
    assert (row.origin.prompt, row.origin.expected) == ("What is", " It is")


@pytest.mark.parametrize("data", [{}, {"streaming": True}])
def test_a_prompt_needs_no_reply_and_is_never_cut(job, caplog, data):
    caplog.set_level(logging.INFO)
    calling = reply("", tool_calls=[call("weather", '{"town": "Oban"}')])
    rows = [
        {"prompt": "a", "answer": 4},
        {"prompt": "a", "completion": LONG * 9},
        {"prompt": LONG * 9, "completion": "b"},
        {"messages": [user("a"), reply("b"), user("c")]},
        {"messages": [user("Oban?"), calling], "tools": [TOOL]},
        {"text": "What is"},
    ]
    data = data | {"template": "chatml", "maxLength": 512}
    encoded, tokenizer = prompts_of(this := job(rows, data=data, training={"maxSteps": 1}))
    assert [row.input_ids.tolist() for row in encoded] == [
        *[served_prompt(tokenizer, [user("a")])] * 2,
        served_prompt(tokenizer, rows[3]["messages"]),
        served_prompt(tokenizer, [user("Oban?")], [TOOL]),
        tokenizer.encode("What is"),
    ]
    assert all(row.prompt_length == row.length and not row.supervised for row in encoded)
    assert [row.origin.expected for row in encoded] == [None, LONG * 9, None, "", None]
    assert encoded[0].origin.row == rows[0]
    assert encoded[3].origin.tool_calls == [{"name": "weather", "arguments": {"town": "Oban"}}]
    assert this.manifest.spec.data.streaming or "of 6 rows, 1 were dropped with a prompt" in caplog.text


def test_a_prompt_that_draws_its_instruction_keeps_its_row(job, tmp_path):
    (tmp_path / "instructions.txt").write_text("Add.\nSum.\n")
    rows, _ = prompts_of(job(given := sums(8), data={"instructionFile": "instructions.txt"}))
    assert [row.origin.row for row in rows] == given
    assert {row.origin.prompt[:4] for row in rows} == {"Add.", "Sum."}


def test_a_named_completion_must_be_there(job):
    with pytest.raises(InputError, match=r"train\.jsonl, line 1: there is no column 'answer'"):
        prompts_of(job([{"prompt": "a"}], data={"columns": {"completion": "answer"}}))

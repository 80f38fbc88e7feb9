"""KTO, against TRL."""

from itertools import permutations

import datasets
import pytest

from kubetune_api.errors import InputError
from kubetune_trainer.data.formats.columns import DESIRABLE, UNDESIRABLE
from tests.support.chats import trained_texts
from tests.support.jobs import GRADIENT_STEP, TRAINING_COPY, judged, write_rows
from tests.support.reference import assert_stepped_by_the_gradient, stock_model


def test_loss_and_gradients_match_trl(job, tiny, tmp_path):
    """At the second step, where the baseline is above 0. Each row has a micro-batch to itself."""
    import trl

    rows = [*judged(4), *({"prompt": a, "completion": b, "label": True} for a, b in permutations(["7", "7" * 50]))]
    weights = {"desirableWeight": 1.5, "undesirableWeight": 0.25}
    limit = max(row.length for row in job(rows, task="kto").encoded()[0])  # It cuts only a mismatched row.
    data = {"shuffle": False, "maxLength": limit, "validation": [TRAINING_COPY]}
    training = GRADIENT_STEP | weights | {"beta": 0.05, "batchSize": 6}
    this = job(
        rows, task="kto", adapter={"type": "none"}, data=data, training=training, runtime={"microBatchTokens": 1}
    )
    one, two = this.run(output="one"), this.run("--set", "training.epochs=2", output="two")

    roles = {"prompt": "user", "completion": "assistant"}
    chats = [row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
    tokenizer = this.base.tokenizer
    # TRL trains the line break after the end of a turn, which no model ever writes.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>\n", "<|end|>{{ '\\n' * (message.role == 'user') }}"
    )
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_train_batch_size": 6}
    settings |= {"beta": 0.05, "desirable_weight": 1.5, "undesirable_weight": 0.25, "max_length": limit}
    trainer = trl.KTOTrainer(
        stock_model(one / "model"),
        stock_model(tiny()),
        trl.KTOConfig(str(tmp_path / "trl"), **settings),
        train_dataset=datasets.Dataset.from_list(chats),
        eval_dataset=datasets.Dataset.from_list(chats),  # It shuffles the other.
        processing_class=tokenizer,
    )
    batch = trainer.data_collator(list(trainer.eval_dataset))
    assert batch["KL_input_ids"].shape[1] == limit > batch["input_ids"].shape[1]
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    theirs = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert theirs["kl"] > 0.1
    expected = pytest.approx([loss.item(), theirs["kl"], theirs["rewards/margins"]], abs=1e-4)
    for line in (two.steps[1], one.evaluations[0]):
        assert [line["loss"], line["kl"], line["rewardMargin"]] == expected
    assert_stepped_by_the_gradient(trainer.model, stock_model(two / "model"))


def test_a_label_judges_the_last_turn_and_excludes_no_row(job):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = [{"messages": messages, "kto_tag": False}, {"messages": messages, "label": "yes"}]
    encoded, tokenizer = job([*rows, rows[1] | {"train": False}], task="kto").encoded()
    assert [row.group for row in encoded] == [UNDESIRABLE, DESIRABLE]
    assert [trained_texts(row, tokenizer) for row in encoded] == [["d<|end|>"]] * 2

    named = {"columns": {"prompt": "q", "completion": "a", "label": "liked"}}
    (row,), _ = job([{"q": "a", "a": "b", "liked": 0}], task="kto", data=named).encoded()
    assert row.group == UNDESIRABLE


def test_labels_of_only_one_kind_draw_a_warning(job, caplog):
    caplog.set_level("INFO")
    job(judged(3), task="kto").encoded()
    assert "WARNING" not in caplog.text
    job(judged(3)[1:], task="kto").encoded()
    assert "2 desirable and 0 undesirable rows" in caplog.text
    assert "every row is desirable" in caplog.text


def test_uneven_labels_draw_a_warning_with_the_weight_that_evens_them(job, caplog):
    rows = [row | {"label": number > 0} for number, row in enumerate(judged(13))]
    job(rows, task="kto", training={"undesirableWeight": 12}).encoded()
    assert "WARNING" not in caplog.text
    job(rows, task="kto").encoded()
    assert "training.undesirableWeight: 12 evens that" in caplog.text


def test_each_kind_of_label_may_have_its_own_file(job, tmp_path, caplog):
    bad, good = judged(2)
    write_rows(tmp_path / "bad.jsonl", [bad])
    rows, _ = job([good], task="kto", data={"train": [{"path": "train.jsonl"}, {"path": "bad.jsonl"}]}).encoded()
    assert {row.group for row in rows} == {DESIRABLE, UNDESIRABLE}
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "line 2: no column holds the label"),
        ({"prompt": "a", "completion": "b", "label": 3}, "line 2: 'label' must be true or false, but is '3'"),
        ({"text": "a", "label": True}, "line 2: no column holds the prompt"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(job, row, message):
    with pytest.raises(InputError, match=message):
        job([*judged(1), row], task="kto").encoded()

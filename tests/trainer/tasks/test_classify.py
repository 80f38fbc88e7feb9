"""Classification, against transformers."""

import csv
import json
import re
from collections import Counter

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import kubetune
from kubetune_api.errors import InputError
from tests.support.commands import Command
from tests.support.encoders import save_text_encoder
from tests.support.jobs import GRADIENT_STEP, labelled, write_rows
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.reference import assert_stepped_by_the_gradient

LABELS = ["eggs", "ham", "spam"]


def served(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def logits_of(model, tokenizer, rows):
    return model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("kind", "given", "weights"),
    [
        ("bert", None, None),
        ("roberta", {"spam": 10, "ham": 20, "eggs": 70}, [7, 2, 1]),
        ("llama", "balanced", [3, 3, 1]),
    ],
)
def test_loss_and_gradients_match_transformers(job, tiny, tmp_path, kind, given, weights):
    """At the second step, since the head of the first is random."""
    rows, base = labelled(5), tiny() if kind == "llama" else save_text_encoder(tmp_path / "base", kind)
    training = GRADIENT_STEP | {"batchSize": 5, "classWeights": given}
    this = job(rows, base, task="classify", adapter={"type": "none"}, training=training)
    one = this.run(output="one")
    two = this.run("--set", "training.epochs=2", "--set", "runtime.microBatchTokens=45", output="two")

    model, tokenizer = served(one / "model")
    targets = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    output = model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt"), labels=targets)
    loss = torch.nn.CrossEntropyLoss(torch.tensor(weights).float())(output.logits, targets) if given else output.loss
    loss.backward()
    assert two.column("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert_stepped_by_the_gradient(model, served(two / "model")[0])


@pytest.mark.parametrize("kind", ["bert", "llama"])
@torch.no_grad()
def test_the_figures_are_those_of_the_export_and_of_the_adapter(job, bert, tmp_path, kind):
    """The decoder has no pad token, and one text holds its end-of-sequence."""
    unpadded, rows = tiny_tokenizer(), [*labelled(9, seed=1), {"text": "a</s>b", "label": "ham"}]
    unpadded.pad_token = None
    base = bert if kind == "bert" else save_tiny_model(tmp_path / "base", tokenizer=unpadded)
    write_rows(tmp_path / "test.jsonl", rows)
    run = job(
        labelled(20), base, task="classify", data={"test": [{"path": "test.jsonl"}]}, training={"epochs": 4}
    ).run()

    assert not (run / "model/Modelfile").exists()
    model, tokenizer = served(run / "model")
    logits, (line,) = logits_of(model, tokenizer, rows), run.evaluations
    assert list(model.config.id2label.values()) == LABELS
    torch.testing.assert_close(logits[-1:], logits_of(model, tokenizer, rows[-1:]), atol=1e-5, rtol=0)
    targets = torch.tensor([LABELS.index(row["label"]) for row in rows])
    assert line["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), abs=1e-5)
    outcomes = Counter((row["label"], LABELS[guess]) for row, guess in zip(rows, logits.argmax(1), strict=True))
    assert {(truth, g): n for truth, guesses in line["confusion"].items() for g, n in guesses.items()} == outcomes
    assert line["accuracy"] == pytest.approx(sum(outcomes[label, label] for label in LABELS) / 10)
    wrong = {label: sum(n for pair, n in outcomes.items() if pair.count(label) == 1) for label in LABELS}
    f1 = [2 * outcomes[label, label] / (2 * outcomes[label, label] + wrong[label]) for label in LABELS]
    assert line["f1"] == pytest.approx(sum(f1) / 3)

    headless = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, pad_token_id=1)
    for adapted in (peft.PeftModel.from_pretrained(headless, run / "adapter"), kubetune.load_adapter(run / "adapter")):
        torch.testing.assert_close(logits_of(adapted.eval(), tokenizer, rows), logits, atol=1e-5, rtol=0)


def test_a_tokenizer_may_lack_an_end_of_sequence_as_berts_does(job, tmp_path):
    tokenizer = tiny_tokenizer(chat_template=None)
    tokenizer.eos_token = None
    tokenizer.save_pretrained(base := save_text_encoder(tmp_path / "base"))
    assert [row.group for row in job(labelled(2), base, task="classify").encoded()[0]] == ["spam", "ham"]


def test_labels_stay_as_written(job, bert, tmp_path):
    (tmp_path / "rows.csv").write_text("Text,Label\nNone,007\nNA,7\n")
    sources = [{"path": "rows.csv"}, {"path": "train.jsonl"}]
    run = job(
        [{"text": "a", "label": 7}, {"text": "b", "label": 10}], bert, task="classify", data={"train": sources}
    ).run()
    assert json.loads((run / "model/config.json").read_text())["label2id"] == {"007": 0, "10": 1, "7": 2}


def test_preview_shows_labels_and_speaks_of_no_trained_tokens(job, bert):
    shown = Command("preview", job(labelled(5), bert, task="classify").path).expect(0).out
    assert "tokens, label 'ham'" in shown
    assert "trained" not in shown.lower()


def stored(job, tmp_path, labels, kind):
    features = datasets.Features(text=datasets.Value("string"), label=kind)
    rows = datasets.Dataset.from_dict({"text": ["a"] * len(labels), "label": labels}, features)
    rows.to_parquet(tmp_path / "rows.parquet")
    return job(task="classify", data={"train": [{"path": "rows.parquet"}]}).encoded()[0]


def test_a_stored_class_has_its_name_and_an_absent_one_is_no_class(job, tmp_path):
    classes = datasets.ClassLabel(names=["spam", "ham"])
    assert [row.group for row in stored(job, tmp_path, [1, 0], classes)] == ["ham", "spam"]
    with pytest.raises(InputError, match="row 2: 'label' is -1, which is none of its classes"):
        stored(job, tmp_path, [1, -1], classes)
    with pytest.raises(InputError, match="row 2: 'label' must be text, but is null"):
        stored(job, tmp_path, [1, float("nan")], datasets.Value("float64"))


@pytest.mark.parametrize(
    ("rows", "weights", "message"),
    [
        (labelled(1), None, "1 distinct labels"),
        (labelled(3), None, "test.jsonl, line 4: no training row has the label 'eggs'"),
        (labelled(5), {"spam": 1, "ham": 1}, "the label 'eggs' has no weight"),
        (labelled(5), {"spam": 1, "ham": 1, "eggs": 1, "tea": 1}, "no training row has the label 'tea'"),
        ([{"text": "a", "label": ""}], None, "train.jsonl, line 1: 'label' is empty"),
    ],
)
def test_a_wrong_label_is_named(job, bert, tmp_path, rows, weights, message):
    write_rows(tmp_path / "test.jsonl", labelled(5))
    data, training = {"test": [{"path": "test.jsonl"}]}, {"classWeights": weights}
    assert (
        message in Command("preview", job(rows, bert, task="classify", data=data, training=training).path).expect(2).err
    )


def test_class_weights_are_for_classifiers(job):
    with pytest.raises(InputError, match=re.escape("training.classWeights: applies only to task classify")):
        job(training={"classWeights": "balanced"}).encoded()


def test_it_beats_the_majority_class_on_banking77(job, test_data, tmp_path):
    with (test_data / "banking77-train.csv").open(newline="", encoding="utf-8") as file:
        tokenizer = tiny_tokenizer().train_new_from_iterator([row["text"] for row in csv.DictReader(file)], 1000)
    base = save_tiny_model(tmp_path / "base", tokenizer=tokenizer, vocab_size=1000, num_hidden_layers=1)
    data = {split: [{"path": str(test_data / f"banking77-{split}.csv")}] for split in ("train", "test")}
    training = {"batchSize": 64, "maxSteps": 100}
    (line,) = job(None, base, task="classify", adapter={"type": "none"}, data=data, training=training).run().evaluations
    assert (line["rows"], len(line["confusion"])) == (3080, 77)
    assert line["accuracy"] > 10 * max(label["rows"] for label in line["labels"].values()) / 3080

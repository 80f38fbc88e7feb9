"""data.transform: a user's function between a file's rows and their columns."""

import json
import logging
from itertools import islice

import openpyxl
import pytest

from kubetune_api.errors import InputError
from tests.support.commands import Command

SHAPE = """\
def shape(row):
    if row["level"] in (0, "0"):
        return None
    print("shaping")
    return {"prompt": row.pop("town").upper(), "completion": f"level {row['level']}"}
"""
TOWNS = [{"town": town, "level": level} for level, town in enumerate(["Ayr", "Oban", "Wick"])]
SHAPED = ["OBANlevel 1</s>", "WICKlevel 2</s>"]


@pytest.fixture
def shaped(job, tmp_path):
    def make(code=SHAPE, rows=TOWNS, **data):
        (tmp_path / "shape.py").write_text(code)
        return job(rows, data={"transform": "shape.py:shape", "template": "plain"} | data, training={"maxSteps": 1})

    return make


def texts(this, split="train"):
    rows, tokenizer = this.encoded(split)
    return [tokenizer.decode(row.input_ids).removeprefix("<s>") for row in rows]


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_are_reshaped_and_dropped(shaped, caplog, streaming):
    caplog.set_level(logging.INFO)
    this = shaped(SHAPE + f"# {streaming}", streaming=streaming)
    if streaming:
        stream = this.splits().train
        first = list(islice(stream.shuffled(stream.start), 5))
        resumed = islice(stream.shuffled(first[0][1]), 4)
        assert [row.key for row, _ in resumed] == [row.key for row, _ in first[1:]]
    assert texts(this) == SHAPED
    assert "data.transform dropped 1 of 3 rows" in caplog.text


def test_a_table_needs_none_of_the_usual_columns(shaped, tmp_path):
    (tmp_path / "towns.csv").write_text("\ntown;level\nAyr;0\nOban;1\nWick;2\n")
    assert texts(shaped(validation=[{"path": "towns.csv"}]), "validation") == SHAPED


def test_a_scorer_gets_the_row_that_the_function_returned(shaped):
    (row,), _ = shaped(rows=TOWNS[:1] + TOWNS[1:2] * 2, validationFraction=0.5).encoded("validation")
    assert row.origin.row == {"prompt": "OBAN", "completion": "level 1"}


def test_a_changed_function_is_not_served_from_the_cache(shaped):
    assert texts(shaped()) == SHAPED
    assert texts(shaped(SHAPE.replace("upper", "lower")))[0] == "obanlevel 1</s>"


def test_a_cell_with_no_text_is_an_error_only_if_the_function_reads_it(shaped, tmp_path):
    book = openpyxl.Workbook()
    for cells in (["town", "level", "price"], ["Oban", 1, "#REF!"]):
        book.active.append(cells)
    book.save(tmp_path / "towns.xlsx")
    assert texts(shaped(train=[{"path": "towns.xlsx"}])) == SHAPED[:1]
    with pytest.raises(InputError, match=r"row 2: data\.transform: shape\.py, line 2: cell C2 holds the error #REF!"):
        texts(shaped(SHAPE.replace('"level"', '"price"'), train=[{"path": "towns.xlsx"}]))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (SHAPE.replace('"town"', '"city"'), "train.jsonl, line 2: data.transform: shape.py, line 5: KeyError: 'city'"),
        ("import json\ndef shape(row):\n  return json.loads('')", "shape.py, line 3: JSONDecodeError"),
        ("def shape(row):\n  raise SystemExit(0)", "line 1: data.transform: shape.py, line 2: SystemExit"),
        ("def shape(): pass", "line 1: data.transform: shape.py: TypeError: shape() takes 0 positional"),
        ("def shape(row): return [row]", "line 1: data.transform: shape.py:shape returned [{'town': 'Ayr'"),
        ("def shape(row): return row", "line 1, after data.transform: no column holds the prompt"),
        ("def shape(row): pass", "train.jsonl has no rows that data.transform keeps"),
        ("def other(row): pass", "data.transform: shape.py has no function shape. It defines other"),
        ("\ndef shape(row)", "data.transform: shape.py, line 2: SyntaxError: expected ':'"),
        ("import no_such_library", "data.transform: shape.py, line 1: ModuleNotFoundError"),
    ],
)
def test_a_failure_names_the_row_and_the_line_of_code(shaped, code, message):
    with pytest.raises(InputError) as refusal:
        texts(shaped(code))
    assert message in str(refusal.value)


def test_what_the_function_prints_stays_out_of_json(shaped):
    preview = Command("preview", shaped(SHAPE + "# not cached").path, "--json").expect(0)
    assert [json.loads(line)["row"] for line in preview.out.splitlines()] == [0, 1]
    assert "shaping" in preview.err

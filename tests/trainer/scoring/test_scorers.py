"""What each scorer makes of a reply."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubetune_api.errors import InputError
from kubetune_api.spec.scorers import Scorer
from kubetune_trainer.data.rows import Origin
from kubetune_trainer.scoring.comparisons import COMPARISONS
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.scoring.scorers import Scorers
from kubetune_trainer.scoring.tool_calls import has_these_calls

WEATHER = {"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}
TIME = {"name": "get_time", "arguments": {}}
ARGUMENTS = '{"days": 2.0, "city": "Oslo"}'


@pytest.mark.parametrize(
    ("kind", "reply", "expected", "score"),
    [
        ("exactMatch", " Paris\n", "Paris", 1),
        ("exactMatch", "paris", "Paris", 0),
        ("contains", "It is Paris.", "Paris\n", 1),
        ("contains", "Par", "Paris", 0),
        ("numericMatch", "3 lots make $1,200.", "#### 1200.0", 1),
        ("numericMatch", "1200, not 12", "1200", 0),
        ("numericMatch", "1,2,3", "3", 1),
        ("numericMatch", "10-3", "3", 1),
        ("numericMatch", "a loss: -$5", "\u22125", 1),
        ("numericMatch", "-5", "5", 0),
        ("numericMatch", "about .5", "0.50", 1),
        ("numericMatch", "It ends.5", "5", 1),
        ("numericMatch", "12345678901234567891", "12345678901234567890", 0),
        ("numericMatch", "none", "none", 0),
        ("jsonMatch", '{"b": [1.0, null], "a": "x"}\n', '{"a":"x","b":[1,null]}', 1),
        ("jsonMatch", '{"a": true}', '{"a": 1}', 0),
        ("jsonMatch", '{"a": 1} and more', '{"a": 1}', 0),
        ("jsonMatch", "[" * 9999, "[]", 0),
        ("chrf", "the cat", "the cat", 1),
        ("chrf", "xyz", "the cat", 0),
        # Precision is 1 for all three orders, and recall is the mean of 3/4, 2/3 and 1/2.
        ("chrf", "abc", "abcd", 5 * (23 / 36) / (4 + 23 / 36)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_comparisons(kind, reply, expected, score):
    assert COMPARISONS[kind](reply, expected) == pytest.approx(score)


@given(
    st.integers(-(10**15), 10**15),
    st.sampled_from(["{}", "{:,}", "{:,}.00", "{}.0"]),
    st.sampled_from(["", ".", " km"]),
)
def test_a_number_matches_however_it_is_written(number, form, ending):
    assert COMPARISONS["numericMatch"](f"7 and 8 give {form.format(number)}{ending}", str(number))
    assert not COMPARISONS["numericMatch"](form.format(number + 1), str(number))


@pytest.mark.parametrize(
    "reply",
    [
        f'Let me see. <tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
        f'{{"name": "get_weather", "parameters": {ARGUMENTS}}}',
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {json.dumps(ARGUMENTS)}, "id": "abc"}}]',
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}",
        f" to=functions.get_weather<|channel|>commentary json<|message|>{ARGUMENTS}",
        "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
    ],
)
def test_calls_are_read_in_each_form(reply):
    assert has_these_calls(reply, [WEATHER])
    for wrong in (reply.replace("Oslo", "Rome"), reply.replace("get_weather", "get_weather_now"), reply + reply):
        assert not has_these_calls(wrong, [WEATHER])
    assert not has_these_calls(reply, [WEATHER, TIME])
    assert not has_these_calls(reply, [])


def scorers_of(job, *kinds, template="chatml"):
    this = job(data={"template": template})
    base, scorers = this.base, {f"metrics[{at}]": Scorer.model_validate(kind) for at, kind in enumerate(kinds)}
    scorers = Scorers(this.manifest, scorers, ReplyReader(base.tokenizer, base.template))
    return lambda text, origin: scorers.score(origin, np.array(base.tokenizer.encode(text, add_special_tokens=False)))


def test_only_the_answer_is_compared_but_a_pattern_sees_the_reasoning(job):
    score = scorers_of(job, {"type": "exactMatch"}, {"type": "toolCall"}, {"type": "regex", "pattern": "^<think>.*4$"})
    assert score("<think>2 and 2</think> 4<|im_end|>", Origin("here", {}, "", "4")) == [1, 1, 1]
    assert score("4<|im_end|>", Origin("here", {}, "", "4", [TIME])) == [1, 0, 0]


def test_a_scorer_that_could_only_give_0_is_refused(job):
    with pytest.raises(InputError, match=r"line 3: metrics\[0\]: chrf compares with the row's own reply"):
        scorers_of(job, {"type": "chrf"})("4", Origin("line 3", {}))
    with pytest.raises(InputError, match="toolCall cannot read the calls that this template writes"):
        scorers_of(job, {"type": "toolCall"}, template="plain")


def test_rows_on_which_no_number_can_match_are_pointed_out(job, caplog):
    this, scorers = job(), {"rewards[0]": Scorer(type="numericMatch")}
    scorers = Scorers(this.manifest, scorers, ReplyReader(this.base.tokenizer, this.base.template))
    origins = [Origin(f"line {at}", {}, "", text) for at, text in enumerate(["4", "four", "none"], 1)]
    scorers.check(origins[:1])
    assert not caplog.text
    scorers.check(origins)
    assert "Such rows: 2, first line 2" in caplog.text


def test_a_function_of_another_form_is_refused_before_any_reply(job, tmp_path):
    (tmp_path / "scores.py").write_text("def brief(completions, **others):\n    return [0] * len(completions)\n")
    with pytest.raises(InputError, match=r"'completions'. It is called .* as def brief\(prompt, completion, row\)"):
        scorers_of(job, {"type": "python", "function": f"{tmp_path}/scores.py:brief"})


def test_a_pattern_that_never_ends_is_stopped(job):
    with pytest.raises(InputError, match=r"line 3: metrics\[0\] gave no score in 0.1 seconds"):
        scorers_of(job, {"type": "regex", "pattern": "(a+)+b", "timeoutSeconds": 0.1})("a" * 60, Origin("line 3", {}))

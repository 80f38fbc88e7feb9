"""Which tokens a row becomes, and which of them are trained."""

from itertools import groupby

import pytest
from transformers import AutoTokenizer

from kubetune_api.errors import InputError
from tests.support.models import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer

DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say the word again"},
    {"role": "assistant", "content": "the word again"},
    {"role": "user", "content": "the word again? Say yes"},
    {"role": "assistant", "content": "yes"},
]
DROPS_EARLIER_REASONING = CHAT_TEMPLATE.replace(
    "{{ message.content }}", "{{ message.content if loop.last else message.content.split('</think>')[-1] }}"
)


@pytest.fixture
def encode(job, tmp_path):
    """One row's text, its trained stretches, its ids and the tokenizer."""

    def run(row, tokenizer=None, **data):
        base = tokenizer and save_tiny_model(tmp_path / "base", tokenizer=tokenizer)
        (encoded,), tokenizer = job([row], base, data=data).encoded()
        return tokenizer.decode(encoded.input_ids), stretches(encoded, tokenizer), encoded.input_ids.tolist(), tokenizer

    return run


def stretches(row, tokenizer):
    assert all(label in (-100, token) for label, token in zip(row.labels, row.input_ids, strict=True))
    return [tokenizer.decode(list(run)) for trained, run in groupby(row.labels, lambda label: label != -100) if trained]


def test_chat_trains_each_reply_with_its_end_and_nothing_else(encode):
    _, trained, ids, tokenizer = encode({"messages": DIALOGUE})
    assert trained == ["the word again<|end|>", "yes<|end|>"]
    assert ids == tokenizer.apply_chat_template(DIALOGUE)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_template_that_rewrites_earlier_turns(encode):
    messages = [
        m | {"content": f"<think>hm</think>{m['content']}"} if m["role"] == "assistant" else m for m in DIALOGUE
    ]
    _, trained, ids, tokenizer = encode({"messages": messages}, tiny_tokenizer(DROPS_EARLIER_REASONING))
    assert trained == ["the word again<|end|>", "<think>hm</think>yes<|end|>"]
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]


def test_a_template_that_trims_and_leaves_a_space_before_the_end(encode):
    template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content | trim + ' ' + eos_token }}{% endfor %}"
    )
    assert encode({"prompt": "a", "completion": " yes\n"}, tiny_tokenizer(template))[1] == [" yes </s>"]


def test_a_template_with_no_end_of_turn_token_gets_eos(encode):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    text, trained, _, _ = encode({"prompt": "a", "completion": "b"}, tiny_tokenizer(template))
    assert (text, trained) == ("user:\na\n\nassistant:\nb</s>", ["b</s>"])


@pytest.mark.parametrize("content", ["{{ message.content | upper }}", "", "{{ message.content * 2 }}"])
def test_a_template_whose_replies_cannot_be_found_is_refused(encode, content):
    with pytest.raises(InputError, match="replies cannot be found"):
        encode({"messages": DIALOGUE}, tiny_tokenizer(CHAT_TEMPLATE.replace("{{ message.content }}", content)))


def test_a_conversation_that_the_template_refuses_is_named(encode):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHAT_TEMPLATE
    with pytest.raises(InputError, match=r"train\.jsonl, line 1: .*No system role"):
        encode({"messages": DIALOGUE}, tiny_tokenizer(template))


def test_a_template_that_writes_the_date_writes_the_same_one_every_day(encode):
    tokenizer = tiny_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    assert encode({"prompt": "a", "completion": "b"}, tokenizer)[0].startswith("2025-01-01")


def test_tool_calls_reach_the_template_as_written(encode):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"day": "2024-01-05"}}]
    messages = [DIALOGUE[1], {"role": "assistant", "content": None, "tool_calls": calls}]
    template = "{{ (tools or []) | length }}" + CHAT_TEMPLATE.replace(
        "{{ message.content }}", "{{ message.content }}{% for c in message.tool_calls %}{{ c | tojson }}{% endfor %}"
    )
    text, trained, _, _ = encode({"messages": messages, "tools": [{"name": "f"}]}, tiny_tokenizer(template))
    assert text.startswith("1")
    assert trained == ['{"name": "f", "arguments": {"x": 1}}{"name": "g", "arguments": {"day": "2024-01-05"}}<|end|>']


@pytest.mark.parametrize(("template", "end"), [("plain", "</s>"), ("alpaca", "</s>"), ("chat", "<|end|>")])
@pytest.mark.parametrize("own_end", ["", "</s>"])
def test_a_completion_ends_with_one_trained_stop_token(encode, template, end, own_end):
    _, trained, ids, tokenizer = encode({"prompt": "2 plus 2?", "completion": "4" + own_end}, template=template)
    assert trained == ["4" + end]
    assert ids.count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("prefix_space", [False, True], ids=["byte-level", "sentencepiece"])
@pytest.mark.parametrize("prompt", ["Answer: ", "Answer:", "<s>Answer: "])
def test_a_token_across_the_boundary_gains_and_loses_nothing(encode, prefix_space, prompt):
    row = {"prompt": prompt, "completion": "yes"}
    _, trained, ids, tokenizer = encode(row, tiny_tokenizer(None, prefix_space))
    assert len(tokenizer.tokenize(" yes")) == 1
    assert tokenizer.decode(ids[1:]) == prompt.removeprefix("<s>") + "yes</s>"
    assert [text.strip() for text in trained] == ["yes</s>"]


@pytest.mark.parametrize(("details", "section"), [("1, 2", "\n\n## Details\n1, 2"), ("", ""), (None, "")])
def test_alpaca(encode, details, section):
    _, trained, ids, tokenizer = encode({"instruction": "Add", "input": details, "output": "3"}, template="alpaca")
    prompt = tokenizer.encode(f"Complete the task below.\n\n## Task\nAdd{section}\n\n## Answer\n")
    assert ids == prompt + tokenizer.encode("3</s>", add_special_tokens=False)
    assert trained == ["3</s>"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a\n\nb", "completion": "c"},
        {"input": "a\n\nb", "output": "c"},
        {"prompt": "a", "input": "b", "output": "c", "system": "", "tools": "hammer", "messages": None},
        {"instruction": "a", "input": "b", "output": "c"},
        {" Prompt": "a\n\nb", "COMPLETION": "c", "id": None},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"prompt": [{"role": "user", "content": "a\n\nb"}], "completion": [{"role": "assistant", "content": "c"}]},
        {"messages": '[{"role": "user", "content": "a\\n\\nb"}, {"role": "assistant", "content": [{"text": "c"}]}]'},
    ],
)
def test_every_shape_of_row_gives_the_same_tokens(encode, row):
    assert encode(row)[:2] == ("<s><|user|>\na\n\nb<|end|>\n<|assistant|>\nc<|end|>\n", ["c<|end|>"])


@pytest.mark.parametrize(("template", "end"), [("plain", "</s>"), ("chat", "<|end|>")])
def test_replies_inside_a_prompt_are_not_trained(encode, template, end):
    assert encode({"prompt": DIALOGUE[:4], "completion": "yes"}, template=template)[1] == ["yes" + end]


def test_a_system_column_and_a_weight_of_zero(encode):
    messages = [DIALOGUE[1], DIALOGUE[2] | {"weight": 0}, *DIALOGUE[3:]]
    _, trained, ids, tokenizer = encode({"system": "Be brief.", "messages": messages})
    assert (trained, ids) == (["yes<|end|>"], tokenizer.apply_chat_template(DIALOGUE)["input_ids"])


def test_plain_takes_a_dialogue_turn_by_turn(encode):
    text, trained, _, _ = encode({"messages": DIALOGUE}, template="plain")
    assert text == "<s>Be brief.\n\nSay the word againthe word again</s>the word again? Say yesyes</s>"
    assert trained == ["the word again</s>", "yes</s>"]


def test_train_on_prompt(encode):
    assert encode({"prompt": "a", "completion": "b"}, template="plain", trainOnPrompt=True)[1] == ["ab</s>"]


def test_chat_needs_a_chat_template(encode):
    with pytest.raises(InputError, match=r"data\.template: the tokenizer has no chat template"):
        encode({"prompt": "a", "completion": "b"}, tiny_tokenizer(None), template="chat")


@pytest.mark.parametrize(
    ("name", "end"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"), ("distilbert/distilgpt2", "<|endoftext|>")]
)
def test_real_tokenizers(job, name, end):
    (row,), tokenizer = job([{"messages": DIALOGUE}], name).encoded()
    assert stretches(row, tokenizer) == ["the word again" + end, "yes" + end]
    if tokenizer.chat_template:
        assert row.input_ids.tolist() == AutoTokenizer.from_pretrained(name).apply_chat_template(DIALOGUE)["input_ids"]


def test_the_prompt_of_a_cut_conversation_ends_at_a_reply_that_is_left(job):
    turns = zip(["user", "assistant"] * 2, ["a", "b", "7" * 40, "c"], strict=True)
    rows = [{"messages": [{"role": role, "content": content} for role, content in turns]}]
    (row,), tokenizer = job(rows, data={"maxLength": 20}).encoded()
    assert tokenizer.decode(row.input_ids[: row.prompt_length]) == "<s><|user|>\na<|end|>\n<|assistant|>\n"

"""Each folder of `cases` is a job with model-written rows that is easy to get wrong. These are its right results."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.support.chats import trained_stretches, user
from tests.support.commands import Command
from tests.support.reference import SMOL, assert_gives, served_prompt, stock_logits

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call><|im_end|>'
ANSWER = "About three metres.<|im_end|>"


@pytest.fixture
def case(tmp_path):
    """Copies a case, with the tokenizer and the random model that it describes. Returns a way to run commands in it."""

    def prepare(name):
        shutil.copytree(Path(__file__).with_name("cases") / name, tmp_path, dirs_exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        if (template := tmp_path / "template.jinja").exists():
            tokenizer.chat_template = template.read_text()
            tokenizer.save_pretrained(tmp_path / "tokenizer")
        if (config := tmp_path / "model.json").exists():
            settings = json.loads(config.read_text())
            kind = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
            with torch.random.fork_rng():
                torch.manual_seed(0)
                kind.from_config(AutoConfig.for_model(**settings)).save_pretrained(tmp_path / "MODEL")
            tokenizer.save_pretrained(tmp_path / "MODEL")
        return lambda *arguments: Command(*arguments, cwd=tmp_path)

    return prepare


RUN = ("run", "job.yaml", "--output", "run", "--metrics-port", 0)


@pytest.mark.parametrize(
    ("name", "setting", "before", "trained"),
    [
        ("alpaca-history", None, "Name a wading bird.", ["The curlew.<|im_end|>", "Worms, mostly.<|im_end|>"]),
        ("implicit-text-pair", None, "A curlew is a", [" wading bird.<|im_end|>", " kind of otter.<|im_end|>"]),
        ("marked-bad-but-trained", None, "That is no bird.", ["The curlew.<|im_end|>"]),
        ("reasoning-dropped", None, "assistant\n<think>", ["Six sevens are 35 and 7.</think>42<|im_end|>"]),
        ("sharegpt-pair", None, "Name a wading bird.", ["The curlew.<|im_end|>", "The otter.<|im_end|>"]),
        ("sharegpt-tool-roles", "data.template=chatml", "Height of the tide", [CALL, ANSWER]),
        ("tool-arguments-as-text", None, "Oban?", ['tide {"port": "Oban"}<|im_end|>']),
        ("tool-calls-not-rendered", "data.template=chatml", "Height of the tide", [CALL, ANSWER]),
        ("tool-result-trained", None, "Oban?", ['call tide {"port": "Oban"}<|im_end|>', ANSWER]),
        ("tool-turn-refused", None, "Oban?", ['tide {"port": "Oban"}<issue_closed>', ANSWER]),
        ("tool-turn-refused", "data.train[0].path=call-only.jsonl", "Oban?", ['tide {"port": "Oban"}<issue_closed>']),
    ],
)
def test_what_is_trained(case, name, setting, before, trained):
    shown = case(name)("preview", "job.yaml", "--json", *(("--set", setting) if setting else ())).expect(0).out
    lines, tokenizer = list(map(json.loads, shown.splitlines())), AutoTokenizer.from_pretrained(SMOL)
    sides = [side for line in lines for side in (line, line.get("rejected")) if side]
    found = [stretch for side in sides for stretch in trained_stretches(side["input_ids"], side["labels"])]
    assert [tokenizer.decode(ids) for _, ids in found] == trained
    assert all(before in tokenizer.decode(prompt) for prompt, _ in found)
    assert {line["row"] for line in lines} == {0}


@pytest.mark.parametrize("name", ["sharegpt-tool-roles", "tool-calls-not-rendered"])
def test_calls_that_the_template_cannot_write_are_refused(case, name):
    told = case(name)(*RUN).expect(2).err
    assert all(part in told for part in ("rows.jsonl, line 1", "'tool_calls'", "chatml", "data.chatTemplate"))


def test_the_routers_loss_is_trained(case, tmp_path):
    kubetune, models = case("router-loss-ignored"), []
    for coefficient in (1, 0):
        kubetune(*RUN, "--overwrite", "--set", f"model.config.router_aux_loss_coef={coefficient}").expect(0)
        models.append((tmp_path / "run/model/model.safetensors").read_bytes())
    assert models[0] != models[1]


@pytest.mark.parametrize(
    ("name", "prompt", "expected"),
    [
        ("stop-token-too-early", "What is 6 times 7?", "35 and 7.<issue_closed>42<issue_closed>"),
        (
            "reply-opening-untrained",
            "Where does the wren live?",
            "[notes]\nRecall the wren.\n[/notes]\nHabitat: hedges.",
        ),
    ],
)
@pytest.mark.long
def test_the_model_writes_its_whole_turn(case, name, prompt, expected):
    command = case(name)
    command(*RUN).expect(0)
    assert command("generate", "run", prompt, "--max-new-tokens", 30).expect(0).out.strip() == expected


@pytest.mark.long
def test_a_stop_token_that_the_base_never_trained_is_learned(case, tmp_path):
    case("untrained-stop-token")(*RUN).expect(0)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    ids = served_prompt(tokenizer, [user("Where does the curlew live?")]) + tokenizer.encode("On mudflats.")
    chances = stock_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"), ids)[-1].softmax(-1)
    assert chances[tokenizer.convert_tokens_to_ids("<|im_end|>")] > 0.9


def test_a_multimodal_export_is_whole(case, tmp_path):
    case("multimodal-export-cut-down")(*RUN).expect(0)
    folders = (tmp_path / "MODEL", tmp_path / "run/model")
    before, after = (load_file(folder / "model.safetensors") for folder in folders)
    assert before.keys() == after.keys()
    base, merged = map(AutoModelForImageTextToText.from_pretrained, folders)
    assert merged.config.architectures == base.config.architectures
    assert_gives(peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter"), stock_logits(merged, [9, 8]), [9, 8])

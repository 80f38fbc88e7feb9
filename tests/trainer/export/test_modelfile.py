"""What the Modelfile says, and where there is none. tests/slow/test_ollama.py runs it in Ollama."""

import json
import logging
from itertools import pairwise

import pytest
from transformers import AutoConfig

from kubetune_trainer.data.templates.chat import ChatTemplate
from kubetune_trainer.data.templates.text import AlpacaTemplate, PlainTemplate
from kubetune_trainer.export.ollama import END, START, InexpressibleError, separators_of, write_modelfile
from tests.support import vendors
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer

ROLES = ["system", "user", "assistant", "user"]
CONTENT = "{{ message.content }}"


@pytest.mark.parametrize("name", ["alpaca", "plain", "smollm2", "llama3_2", "gemma3"])
def test_the_separators_give_the_prompts_of_the_exports_template(name):
    built_in = {"alpaca": AlpacaTemplate, "plain": PlainTemplate}.get(name)
    tokenizer = tiny_tokenizer() if built_in else vendors.vendor_tokenizer(name)
    template = (built_in or ChatTemplate)(tokenizer)
    separators = separators_of(template, tokenizer.decode(template.first_ids))
    for roles in (ROLES, ROLES[1:], ROLES[:2]):
        messages = [{"role": role, "content": "\0"} for role in roles]
        jinja = template.jinja.replace("strftime_now is defined", "false").replace("26 Jul 2024", "01 Jan 2025")
        prompt = tokenizer.apply_chat_template(
            messages, chat_template=jinja, add_generation_prompt=True, tokenize=False
        )
        assert prompt.split("\0") == [separators[pair] for pair in pairwise([START, *roles, END])]


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ("{{ loop.index }}: " + CONTENT, "more than their roles"),
        ("{{ 'Answer this: ' if loop.last and message.role == 'user' and not loop.first }}" + CONTENT, "their roles"),
        ("{{ message.content | tojson }}", "rewrites a message"),
        ("{{ message.content | replace('\\n\\n', '\\n') }}", "rewrites a message"),
        ("{{ message.content if loop.revindex < 8 }}", "rewrites a message"),
    ],
)
def test_a_template_that_does_more_than_separate_messages_is_found_out(written, reason):
    with pytest.raises(InexpressibleError, match=reason):
        separators_of(ChatTemplate(tiny_tokenizer(CHAT_TEMPLATE.replace(CONTENT, written))), "")


def test_the_log_says_why_an_export_has_none(job, tmp_path, caplog):
    (tmp_path / "numbered.jinja").write_text(CHAT_TEMPLATE.replace(CONTENT, "{{ loop.index }}: " + CONTENT))
    with caplog.at_level(logging.INFO):
        write_modelfile(tmp_path, job(data={"chatTemplate": "numbered.jinja"}).base)
    assert "has no Modelfile for Ollama: what the chat template puts between messages" in caplog.text
    assert not (tmp_path / "Modelfile").exists()


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 2.0}])
def test_the_config_has_its_rope_where_ollama_reads_it_and_loads_as_before(job, tiny, tmp_path, scaling):
    base = tiny(rope_theta=50.0)
    config = AutoConfig.from_pretrained(base)
    config.rope_parameters |= scaling
    config.save_pretrained(folder := tmp_path / "model")
    write_modelfile(folder, job(base=base).base)
    saved = json.loads((folder / "config.json").read_text())
    assert (saved["rope_theta"], saved.get("rope_scaling", {}).get("type")) == (50, scaling.get("rope_type"))
    assert AutoConfig.from_pretrained(folder).rope_parameters.items() >= config.rope_parameters.items()


def test_an_export_lists_its_modelfile(job):
    folder = job(training={"maxSteps": 1}).run() / "model"
    assert 'PARAMETER stop "<|end|>"\n' in (folder / "Modelfile").read_text()
    assert "Modelfile" in json.loads((folder / "export.json").read_text())["files"]

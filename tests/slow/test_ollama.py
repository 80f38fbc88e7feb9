"""Exports in the real Ollama, which must be on the PATH."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.templates.chat import ChatTemplate
from kubetune_trainer.data.templates.rendering import Renderer, TemplateError
from kubetune_trainer.export.ollama import modelfile
from tests.support import vendors
from tests.support.jobs import Job
from tests.support.models import save_tiny_model, tiny_tokenizer
from tests.support.ollama import serving

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "One?", "completion": "Answer: yes"}, {"prompt": "Two?", "completion": "It is 3."}]
SYSTEM = {"role": "system", "content": 'Be "brief" & say {{ .Prompt }}.\nNo <b>more</b>.'}
TURNS = [
    {"role": ("user", "assistant")[number % 2], "content": text}
    for number, text in enumerate(["Hello", "Hi, naïve\n\nfriend", "What is 12 plus 2?", "14", "And 3?"])
]
CHATS = [[*system, *TURNS[:count]] for system in ([], [SYSTEM]) for count in (1, 3, 5)]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its RoPE base is not the one that Ollama assumes."""
    return save_tiny_model(tmp_path_factory.mktemp("base"), hidden_size=128, rope_theta=50.0)


def ours(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("template", ["chat", "chatml", "alpaca", "plain"])
def test_ollama_prompts_and_stops_as_training_did(ollama, base, tmp_path, template):
    """The tokenizer begins each text with a token, which must come once."""
    spec = {"adapter": {"type": "none"}, "data": {"template": template}}
    folder = Job(tmp_path, base, ROWS, **spec, training={"maxSteps": 40, "learningRate": 3e-3}).run() / "model"
    ollama.create(template, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for messages in CHATS:
        assert ollama.prompt(template, messages) == ours(tokenizer, messages)
    for row in ROWS:
        messages = [{"role": "user", "content": row["prompt"]}]
        answer = ollama.chat(template, messages, options={"num_predict": 20})
        assert (answer["message"]["content"], answer["done_reason"]) == (row["completion"], "stop")
        assert answer["prompt_eval_count"] == len(tokenizer.encode(ours(tokenizer, messages), add_special_tokens=False))
    assert ollama.post("show", model=template).json()["model_info"]["llama.rope.freq_base"] == 50
    asked = ollama.post("generate", model=template, prompt="Hello", system=SYSTEM["content"], _debug_render_only=True)
    assert asked.json()["_debug_info"]["rendered_template"] == ours(tokenizer, [SYSTEM, TURNS[0]])
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert "does not support tools" in ollama.post("chat", model=template, messages=TURNS, tools=tools).text


def test_smollm2_gives_the_replies_that_it_gives_in_transformers(ollama, tmp_path):
    spec = {"model": {"dtype": "auto"}, "training": {"learningRate": 2e-4}}
    folder = Job(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", ROWS, **spec).run() / "model"
    ollama.create("smollm2", folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for messages in CHATS:
        assert ollama.prompt("smollm2", messages) == ours(tokenizer, messages)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "system", "content": "Be brief."}, *TURNS[:2], {"role": "user", "content": "Where is Paris?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :], skip_special_tokens=True)
    answer = ollama.chat("smollm2", messages, options={"num_predict": 20})
    assert (answer["message"]["content"], answer["prompt_eval_count"]) == (expected, ids.shape[1])


def test_the_vendors_templates_and_odd_characters_come_through(ollama, base, tmp_path):
    odd = '{% for m in messages %}{{ m.role + \'"""\\n\\t}}\\\\\u00a0\\x01😀\' + m.content }}<|end|>{% endfor %}'
    tokenizers = {"odd": tiny_tokenizer(odd + "{{ 'assistant' if add_generation_prompt }}")}
    for name in vendors.NAMES:
        if not (vendors.takes_only_parts(name) or name.endswith("_training")):
            tokenizers[name] = vendors.vendor_tokenizer(name)
    (tmp_path / "Modelfile").write_text(f"FROM {base}")
    ollama.create("base", tmp_path)
    for name, tokenizer in tokenizers.items():
        text = modelfile(ChatTemplate(tokenizer), tokenizer).replace("FROM .", "FROM base")
        (tmp_path / "Modelfile").write_text(text, encoding="utf-8")
        ollama.create("vendor", tmp_path)
        for messages in CHATS:
            try:
                expected = Renderer(tokenizer, in_parts=False).text(Conversation(messages), asking=True)
            except TemplateError:
                expected = ""
            if messages[0] != SYSTEM or SYSTEM["content"] in expected:
                assert ollama.prompt("vendor", messages, truncate=False) == expected, name

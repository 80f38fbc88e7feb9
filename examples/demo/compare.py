"""Asks the base model and the fine-tuned one the held-out questions, with plain transformers.

python examples/demo/compare.py RUN
"""

import json
import sys
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, logging


def answers(name: str, questions: list[str]) -> list[str]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    replies = []
    for question in questions:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        replies.append(" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()))
    return replies


def main(run: Path) -> None:
    logging.disable_progress_bar()
    base = yaml.safe_load((run / "job.yaml").read_text())["spec"]["model"]["name"]
    rows = Path(__file__).with_name("validation.jsonl").read_text().splitlines()
    questions = [json.loads(row)["prompt"] for row in rows]
    before, after = answers(base, questions), answers(str(run / "model"), questions)
    for question, old, new in zip(questions, before, after, strict=True):
        print(f"\n{question}\n  before: {old}\n  after:  {new}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

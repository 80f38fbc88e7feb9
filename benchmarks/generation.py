"""The sampler beside transformers' generate, on GSM8K's prompts. docs/benchmarks.md has the method.

python -m benchmarks.generation DATA_FOLDER
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.contest import DEVICE, DTYPE, device_name
from benchmarks.measuring import MODEL
from kubetune_trainer.data.rows import Row
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.forward.fusion import fuse
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.model.kernels.selection import select_kernels
from kubetune_trainer.runtime import allocator


def stock_replies(model: Any, tokenizer: Any, prompts: list[list[int]], most: int) -> list[list[int]]:
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(DEVICE)
    output = model.generate(**inputs, max_new_tokens=most, do_sample=False)[:, inputs["input_ids"].shape[1] :].tolist()
    stop = tokenizer.eos_token_id
    return [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in output]


def timed(name: str, generate: Callable[[], list[list[int]]]) -> tuple[list[list[int]], float]:
    start, replies = time.perf_counter(), generate()
    speed = sum(map(len, replies)) / (seconds := time.perf_counter() - start)
    print(f"| {name} | {len(replies)} | {seconds:.1f} s | {speed:.0f} |", flush=True)
    return replies, speed


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--rows", default=64)
@click.option("--singly", default=8, help="How many of the rows are also timed one by one.")
@click.option("--max-new-tokens", "most", default=128)
def main(data: Path, rows: int, singly: int, most: int) -> None:
    allocator.keep_freed_memory()
    tokenizer, dtype = AutoTokenizer.from_pretrained(MODEL), getattr(torch, DTYPE)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(DEVICE)
    questions = [json.loads(line)["question"] for line in (data / "gsm8k-test.jsonl").read_text().splitlines()[:rows]]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    stock_replies(model, tokenizer, prompts[:2], 2)

    print(f"{device_name()}, {DTYPE}\n\n| | Prompts | Time | New tokens/s |\n|---|---|---|---|")
    _, alone = timed("one by one", lambda: [stock_replies(model, tokenizer, [p], most)[0] for p in prompts[:singly]])
    expected, padded = timed("padded generate", lambda: stock_replies(model, tokenizer, prompts, most))
    sampler = Sampler(DecoderRunner(model, dtype))
    fuse(model, DEVICE, select_kernels("auto", DEVICE, dtype))
    asked, decoding = [Row(np.array(ids), np.array(ids)) for ids in prompts], Decoding(most, [tokenizer.eos_token_id])
    replies, ours = timed("kubetune", lambda: [reply.tolist() for reply in sampler.sample(asked, decoding)])
    same = sum(one == other for one, other in zip(replies, expected, strict=True))
    print(
        f"\n{ours / alone:.1f} times one by one, {ours / padded:.2f} times padded. {same} of {rows} replies are equal"
    )


if __name__ == "__main__":
    main()

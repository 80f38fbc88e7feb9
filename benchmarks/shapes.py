"""Models with random weights, which take as long to train as the real ones."""

import gc
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, PreTrainedTokenizerBase, Qwen3MoeConfig

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {  # Llama 3.2 1B and Llama 3.1 8B
    "1b": LlamaConfig(
        **_LLAMA_3, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True
    ),
    "8b": LlamaConfig(**_LLAMA_3, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
}
MIXTURE = Qwen3MoeConfig(  # 307M parameters, of which a token passes through 84M
    vocab_size=49152,
    hidden_size=768,
    num_hidden_layers=9,
    num_attention_heads=12,
    num_key_value_heads=4,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=384,
    norm_topk_prob=True,
    router_aux_loss_coef=0.0,  # TRL would take that loss whenever it has a weight.
    tie_word_embeddings=True,
)


def save_random_model(
    folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, device: torch.device
) -> str:
    """Draw the weights on `device`, the same each time, and return the name of the saved model."""
    torch.manual_seed(0)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    gc.collect()  # Whoever trains it needs the whole device.
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return str(folder)

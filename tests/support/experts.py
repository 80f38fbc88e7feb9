"""Tiny mixtures of experts, each with a layout or a router of its own."""

_TOP_2 = {"num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": _TOP_2 | {"num_experts": 6, "moe_intermediate_size": 24, "head_dim": 8},
    "mixtral": _TOP_2 | {"num_local_experts": 4},
    "gpt_oss": _TOP_2 | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 5, "swiglu_limit": 1.0},
    "deepseek_v3": _TOP_2
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
    | {"num_hidden_layers": 3, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
}

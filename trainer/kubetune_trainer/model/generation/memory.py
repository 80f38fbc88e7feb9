"""How many rows are generated for at once. It never depends on the memory that is free, so a resume batches alike."""

import torch

from kubetune_trainer.model.forward.decoder import DecoderRunner

_HOST_BYTES = 2**31
_SHARE_OF_A_GPU = 1 / 8  # The activations of training, which are not alive meanwhile, were planned to take more.


def rows_that_fit(runner: DecoderRunner, tokens: int) -> int:
    """Count the rows of this many tokens whose keys and values fit."""
    config, device = runner.model.config.get_text_config(), runner.device
    heads = getattr(config, "num_attention_heads", 1)
    head_width = (
        getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    per_token = 2 * config.num_hidden_layers * width * runner.dtype.itemsize
    is_gpu = device.type == "cuda"
    room = torch.cuda.get_device_properties(device).total_memory * _SHARE_OF_A_GPU if is_gpu else _HOST_BYTES
    return max(1, int(room // (per_token * tokens)))

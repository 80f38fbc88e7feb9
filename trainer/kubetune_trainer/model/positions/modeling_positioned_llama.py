"""Llama with ALiBi or bilevel (BiPE, arXiv 2401.16421) positions.

This file is copied beside the weights of such a model, so it imports only what comes with torch and transformers.

BiPE cuts a sequence into segments, each ended by a separator token. A token's place within its segment selects a
learned vector that is added to its embedding, and attention measures distance in segments instead of in tokens.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    DynamicLayer,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaModel,
    LlamaPreTrainedModel,
)
from transformers.masking_utils import create_causal_mask, sdpa_mask

_ALIBI_ATTENTION = "kubetune_alibi"
_QUERIES_PER_BLOCK = 256
_PADDING = -1


@strict
class PositionedLlamaConfig(LlamaConfig):  # type: ignore[misc]
    model_type = "kubetune_llama"

    positions: Literal["alibi", "bipe-rope", "bipe-alibi"] = "alibi"
    separator_token_ids: list[int] | None = None
    """BiPE: the tokens that end a segment."""
    max_segment_length: int | None = None
    """BiPE: the rows of the learned table. Later tokens of a longer segment share the last row."""
    segment_distance: int | float = 96.0
    """BiPE-ALiBi: one segment of distance costs as much as this many tokens do under plain ALiBi."""

    @property
    def has_alibi(self) -> bool:
        return self.positions.endswith("alibi")

    @property
    def has_segments(self) -> bool:
        return self.positions.startswith("bipe")


def segment_indices(input_ids: Tensor, positions: Tensor, separators: list[int]) -> tuple[Tensor, Tensor]:
    """Each token's segment, and its place in that segment. Both restart at position 0, and padding counts for neither.

    All are [batch, tokens]. Padding has a negative position.
    """
    real, starts = positions >= 0, positions == 0
    ends = real & torch.isin(input_ids, input_ids.new_tensor(separators))
    return _count_since(starts, ends), _count_since(starts | pad(ends, (1, -1)), real)


def _count_since(restarts: Tensor, counted: Tensor) -> Tensor:
    """How many counted tokens lie before each token, going back as far as the last restart."""
    before = counted.cumsum(-1) - counted.long()
    return before - (before * restarts).cummax(-1).values


def alibi_slopes(heads: int, device: torch.device | None = None) -> Tensor:
    """A geometric series over a power of two of the heads. The other heads fall between its terms."""
    power = 1 << heads.bit_length() - 1
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(-8 / power * torch.where(head < power, head + 1, head - power + 0.5))


@dataclass(frozen=True)
class Alibi:
    """Causal attention in which a score falls by its head's slope for each unit of distance."""

    slopes: Tensor  # [heads]
    positions: Tensor  # [batch, keys]; the queries are the last of the keys

    def split(self, lengths: list[int]) -> list["Alibi"]:
        return [Alibi(self.slopes, part) for part in self.positions.split(lengths, dim=1)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float | None
    ) -> Tensor:
        """The bias exists for one block of queries at a time, in the backward pass too, so memory grows linearly."""
        if (groups := query.shape[1] // key.shape[1]) > 1:  # CUDA's fused kernels take grouped heads or a bias.
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        cached = self.positions.shape[1] - query.shape[2]

        def attend_block(block: Tensor, start: int) -> Tensor:
            stop = start + block.shape[2]
            seen = cached + stop
            bias = self._bias(cached + start, seen, None if mask is None else mask[:, :, start:stop, :seen])
            bias = bias.clamp_(min=torch.finfo(value.dtype).min).to(value.dtype)
            return scaled_dot_product_attention(block, key[:, :, :seen], value[:, :, :seen], bias, dropout, scale=scale)

        if query.shape[2] <= _QUERIES_PER_BLOCK:
            return attend_block(query, 0)
        blocks = enumerate(query.split(_QUERIES_PER_BLOCK, dim=2))
        outputs = [checkpoint(attend_block, block, n * _QUERIES_PER_BLOCK, use_reentrant=False) for n, block in blocks]
        return torch.cat(outputs, dim=2)

    def _bias(self, start: int, stop: int, mask: Tensor | None) -> Tensor:
        """For the tokens from `start` to `stop`, on all up to `stop`: [batch, heads, queries, keys], in float32."""
        distance = (self.positions[:, None, start:stop, None] - self.positions[:, None, None, :stop]).float()
        hidden = torch.ones_like(distance, dtype=torch.bool).triu_(start + 1)
        if mask is not None:
            hidden |= ~mask if mask.dtype == torch.bool else mask < 0
        return distance.masked_fill_(hidden, torch.inf) * -self.slopes[:, None, None]


def _alibi_attention(
    module: nn.Module,
    query: Tensor,  # [batch, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    alibi: Alibi,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return alibi.attend(query, key, value, attention_mask, dropout, scaling).transpose(1, 2), None


AttentionInterface.register(_ALIBI_ATTENTION, _alibi_attention)
AttentionMaskInterface.register(_ALIBI_ATTENTION, sdpa_mask)


class PositionedLlamaPreTrainedModel(LlamaPreTrainedModel):  # type: ignore[misc]
    config_class = PositionedLlamaConfig
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = _can_compile_fullgraph = False

    def get_correct_attn_implementation(self, *arguments: Any, **options: Any) -> str:
        chosen: str = super().get_correct_attn_implementation(*arguments, **options)
        return _ALIBI_ATTENTION if self.config.has_alibi and chosen in ("eager", "sdpa") else chosen


class PositionedLlamaModel(PositionedLlamaPreTrainedModel, LlamaModel):  # type: ignore[misc]
    def __init__(self, config: PositionedLlamaConfig) -> None:
        super().__init__(config)
        if config.has_segments and config.max_segment_length:
            self.intra_segment = nn.Embedding(config.max_segment_length, config.hidden_size)
            self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """As Llama's. `position_ids` count tokens, as they do there."""
        config = self.config
        if config.has_segments and input_ids is None:
            raise ValueError("BiPE finds the segments in input_ids, so it cannot run on inputs_embeds alone")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.pop("past_key_values", cache)
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=config)

        new = embeds.shape[1]
        positions = _token_positions(embeds, attention_mask, position_ids, cache)
        tokens = torch.zeros_like(positions) if input_ids is None else input_ids
        if cache is not None:
            tokens, positions = self._with_history(cache, tokens, positions)
        if config.has_segments:
            positions, places = segment_indices(tokens, positions, config.separator_token_ids)
            embeds = embeds + self.intra_segment(places[:, -new:].clamp(max=config.max_segment_length - 1)).to(embeds)

        turns = positions[:, -new:]
        if config.has_alibi:
            slopes = alibi_slopes(config.num_attention_heads, embeds.device)
            kwargs["alibi"] = Alibi(slopes * config.segment_distance if config.has_segments else slopes, positions)
            turns = torch.zeros_like(turns)

        # Llama rotates by the positions that it is given. With no mask it would also cut attention wherever they do
        # not rise by one, so it always gets a mask, made from the order of the tokens.
        mask = create_causal_mask(config, embeds, attention_mask, cache, position_ids)
        mask = torch.ones_like(positions) if mask is None else mask
        return super().forward(
            inputs_embeds=embeds, attention_mask=mask, position_ids=turns, cache=cache, use_cache=use_cache, **kwargs
        )

    def _with_history(self, cache: Any, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Prepend those of earlier calls. As one more layer of the cache, they are reordered and cropped with it."""
        index = self.config.num_hidden_layers
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), index + 1)]
        tokens, positions = cache.update(tokens[:, None, :, None], positions[:, None, :, None], index)
        return tokens[:, 0, :, 0], positions[:, 0, :, 0]


def _token_positions(embeds: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Any) -> Tensor:
    """The position of each new token in its own sequence: [batch, tokens]."""
    batch, new = embeds.shape[:2]
    cached = 0 if cache is None else int(cache.get_seq_length())
    if attention_mask is not None and attention_mask.ndim == 2:
        real = attention_mask[:, : cached + new].bool()
    else:
        real = embeds.new_ones(batch, cached + new, dtype=torch.bool)
    positions = (real.cumsum(-1) - 1)[:, cached:] if position_ids is None else position_ids
    return torch.where(real[:, cached:], positions, _PADDING)


# Llama's constructors would build Llama's own body, so these two pass over them.


class PositionedLlamaForCausalLM(PositionedLlamaPreTrainedModel, LlamaForCausalLM):  # type: ignore[misc]
    def __init__(self, config: PositionedLlamaConfig) -> None:
        LlamaPreTrainedModel.__init__(self, config)
        self.model, self.vocab_size = PositionedLlamaModel(config), config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


class PositionedLlamaForSequenceClassification(PositionedLlamaPreTrainedModel, LlamaForSequenceClassification):  # type: ignore[misc]
    def __init__(self, config: PositionedLlamaConfig) -> None:
        LlamaPreTrainedModel.__init__(self, config)
        self.model, self.num_labels = PositionedLlamaModel(config), config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

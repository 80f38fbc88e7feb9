"""Runs a causal language model on rows, and returns the hidden states that its head would take."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kubetune_api.errors import InputError
from kubetune_trainer.data.rows import Integers, Row
from kubetune_trainer.model.forward.attention import PACKED_ATTENTION, why_no_flash
from kubetune_trainer.model.forward.head import Head
from kubetune_trainer.model.forward.kv_cache import KVCache
from kubetune_trainer.model.forward.prefixes import SharedPrefixes, distinct_tokens
from kubetune_trainer.model.forward.runner import ModelRunner, distance
from kubetune_trainer.model.forward.vision import Vision
from kubetune_trainer.model.kernels.cross_entropy import LossKernel
from kubetune_trainer.model.positions.modeling_positioned_llama import PositionedLlamaConfig
from kubetune_trainer.runtime.device import to_device

log = logging.getLogger(__name__)


class DecoderRunner(ModelRunner):
    """Packs rows into one sequence, with no padding. A model that cannot take that gets padded rows instead.

    Each row has a pass to itself in a model that takes images: every such model batches them in a way of its own.
    """

    def __init__(self, model: Any, dtype: torch.dtype, vision: Vision | None = None, attention: str = "auto") -> None:
        super().__init__(model, dtype, attention)
        self._vision, self._stock_attention = vision, model.config._attn_implementation
        self._shares_prefixes, self._is_random = False, True
        self._kv_cache: KVCache | None = None
        with self._autocast():
            self.head = Head(model, dtype)
        self._choose_attention(attention)
        if vision:
            return
        has_dropout = any(isinstance(part, nn.Dropout) and part.p for part in model.modules())
        effect = self._probe_dropout()
        self._dropout_spans_rows = (self.padded and has_dropout) or effect.on_others
        self._is_random = has_dropout or effect.on_itself
        self._shares_prefixes = not self.padded and self._try_sharing()
        if self._dropout_spans_rows:
            log.info("Each row has a forward pass to itself, because this model's dropout cannot be drawn row by row")

    @property
    def may_run_rows_singly(self) -> bool:
        return self._vision is not None or super().may_run_rows_singly

    @property
    def attention(self) -> str:
        if self.padded:
            return super().attention
        if self._batch_info.flash:
            return "FlashAttention on packed rows"
        if self._batch_info.tiled:
            return "tiled on packed rows"
        return "SDPA for each packed row" + (f", without FlashAttention: {self._no_flash}" if self._no_flash else "")

    def use_loss_kernel(self, kernel: LossKernel) -> None:
        self.head.kernel = kernel

    def hidden_states(self, rows: Sequence[Row]) -> Tensor:
        """Return the head's input at every token of every row, in order: [tokens, width]."""
        return self._outputs(rows)

    # For the sampler

    @property
    def takes_images(self) -> bool:
        return self._vision is not None

    @property
    def can_cache_packed_rows(self) -> bool:
        """Whether a token's state was found to depend on nothing but its position and what attention gives it."""
        return self._shares_prefixes

    @contextmanager
    def generating(self, packed: bool) -> Iterator[None]:
        """Prepare for `prefill` and `decode` if `packed`, and otherwise for `call` with the model's own attention."""
        self.set_training(False)
        if switches := not (packed or self.padded):
            self.model.set_attn_implementation(self._stock_attention)
        try:
            with self._autocast(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._kv_cache = None
            if switches:
                self.model.set_attn_implementation(PACKED_ATTENTION)

    def prefill(self, prompts: Sequence[Row], cache: KVCache) -> Tensor:
        self._kv_cache = cache
        return self.hidden_states(prompts)

    def decode(self, tokens: Integers, positions: Integers, cache: KVCache) -> Tensor:
        """Return the head's input after one more token for each of the cache's rows."""
        self._kv_cache, self._batch_info.lengths, self._batch_info.sharing = cache, [1] * len(tokens), None
        return self._run_packed(tokens, positions)

    def image_inputs(self, row: Row) -> dict[str, Tensor]:
        seen = self._vision.inputs(row) if self._vision else {}
        return {name: to_device(tensor, self.device) for name, tensor in seen.items()}

    def call(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Call the whole model, so that all it does before the head is done, but hand the head no positions.

        Returns what the head would have taken, and the model's output.
        """
        taken = []

        def intercept(_head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]

        with self.head.layer.register_forward_pre_hook(intercept):
            output = self.model(**inputs)
        return taken[0], output

    def _affect_each_other(self, rows: Sequence[Row]) -> bool:
        return self._vision is not None or super()._affect_each_other(rows)

    def _forward(self, rows: Sequence[Row]) -> Tensor:
        if self.padded:
            lengths = self._batch_info.lengths
            if self.in_lockstep and self._vision and not rows[0].images:
                rows = [self._vision.with_blank_image(rows[0])]
                self._batch_info.lengths = [len(rows[0].input_ids)]
                self._draw_dropout_keys()
            real = np.arange(max(self._batch_info.lengths)) < np.array(lengths)[:, None]
            return self._run(**self._pad(rows), **self.image_inputs(rows[0]))[self.tensor(np.flatnonzero(real))]
        tokens = np.concatenate([row.input_ids for row in rows])
        positions = np.concatenate([np.arange(length) for length in self._batch_info.lengths])
        may_share = self._shares_prefixes and not (self.model.training and self._is_random)
        if may_share and (distinct := distinct_tokens([row.input_ids for row in rows])):
            kept, sources, counts = distinct
            tokens, positions = tokens[kept], positions[kept]
            self._batch_info.sharing = SharedPrefixes(self.tensor(kept), self.tensor(sources), counts)
        hidden = self._run_packed(tokens, positions)
        return self._batch_info.sharing.spread(hidden) if self._batch_info.sharing else hidden

    def _run_packed(self, tokens: Integers, positions: Integers) -> Tensor:
        input_ids = self.tensor(tokens)[None]
        return self._run(
            input_ids=input_ids,
            position_ids=self.tensor(positions)[None],
            # With no mask, transformers would wait for the device to tell it whether there are several rows.
            attention_mask=torch.ones_like(input_ids),
            batch_info=self._batch_info,
            **({"kv_cache": self._kv_cache} if self._kv_cache else {}),
        )

    def _run(self, **inputs: Any) -> Tensor:
        return self.call(**inputs, use_cache=False)[0].flatten(0, 1)

    def _choose_attention(self, wanted: str) -> None:
        blocker = "it takes images" if self._vision else why_no_flash(self.device, self.dtype)
        self._batch_info.tiled = wanted == "auto" and self.device.type == "cpu"
        if not self._vision:
            self._require_causal()
        if wanted in ("auto", "flash") and not blocker:
            self._batch_info.flash = True
            blocker = self._try_without_padding()
            self._batch_info.flash = not blocker
        self._no_flash = blocker if wanted == "auto" else None
        if wanted == "flash" and blocker:
            raise InputError(f"runtime.attention: flash cannot run this model here: {blocker}")
        if self.padded and wanted != "eager" and not self._vision and (blocker := self._try_without_padding()):
            log.info("Rows are padded, because this model cannot take them packed: %s", blocker)

    @property
    def _tolerance(self) -> float:
        return 1e-4 if self.dtype == torch.float32 else 1e-1

    @torch.no_grad()
    def _require_causal(self) -> None:
        _, other, last = self._probe_tokens()
        one, forked = (self.hidden_states([Row(ids, ids)]) for ids in (last, np.concatenate([last[:2], other[:2]])))
        if distance(forked[:2], one[:2]) > self._tolerance:
            raise InputError("model.name: this model's tokens see those after them; it is not a causal language model")

    @torch.no_grad()
    def _try_without_padding(self) -> str | None:
        """Switch to packed rows if they give what the stock model gives. Otherwise return the reason why not."""
        first, other, last = (Row(ids, ids) for ids in self._probe_tokens())
        tolerance, expected = self._tolerance, self.hidden_states([last])
        layer_types = set(getattr(self.model.config.get_text_config(), "layer_types", None) or ())
        if unusual := layer_types - {"full_attention", "sliding_attention"}:
            return f"it has {min(unusual)} layers"
        try:
            self.model.set_attn_implementation(PACKED_ATTENTION)
            self.padded = False
            # Both passes have the same tokens, so that each expert's product has the same size, and rounds alike.
            orders = ([first, last, other], [other, last, first])
            after_first, after_other = (self.hidden_states(rows)[4:8] for rows in orders)
            if distance(after_first, expected) < tolerance and distance(after_first, after_other) < tolerance / 100:
                return None
            blocker = "one row would affect the next"
        except Exception as error:  # Model code that does not expect our attention fails in any way it likes.
            blocker = str(error)
        self.model.set_attn_implementation(self._stock_attention)
        self.padded = True
        return blocker

    @torch.no_grad()
    def _try_sharing(self) -> bool:
        """Test whether rows give the same output when their shared prefix is computed once."""
        if isinstance(self.model.config, PositionedLlamaConfig):  # It works its positions out from the tokens in a row.
            return False
        self.set_training(False)
        first, *endings = self._probe_tokens()
        rows = [Row(ids, ids) for ids in (np.concatenate([first, ending]) for ending in endings)]
        expected, self._shares_prefixes = self.hidden_states(rows), True
        return distance(self.hidden_states(rows)[-4:], expected[-4:]) < self._tolerance

"""Joined layers against autograd through each layer by itself, and DoRA's kept norms."""

import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn

from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.cache import AdapterCache
from kubetune_trainer.adapters.joined import join_siblings
from kubetune_trainer.adapters.kinds import KINDS
from kubetune_trainer.model.forward.batch_info import PackedBatchInfo
from kubetune_trainer.model.forward.dropout import RowDropout, token_keys
from kubetune_trainer.model.weights.quantization import Quantization, QuantizedLinear


def siblings(kind, dropout=0.0, quantization=None):
    torch.manual_seed(0)
    info = PackedBatchInfo(token_keys=torch.from_numpy(token_keys([0], [5])))
    layers, shared = nn.ModuleList(), RowDropout(dropout, "shared", info)
    for width, bias in ((12, True), (4, False), (8, True)):
        base = nn.Linear(16, width, bias)
        base.weight.requires_grad_(False)
        if quantization:
            base = QuantizedLinear(base, Quantization(quantization), torch.device("cpu"), torch.float32)
        layers.append(layer := KINDS[kind](base, AdapterSpec(rank=2, alpha=6)))
        layer.dropout = shared
        for weight in layer.parameters(recurse=False):
            weight.data.normal_()
    return layers


def outputs_and_gradients(layers, inputs):
    outputs = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    wanted = [tensor for tensor in (*inputs, *layers.parameters()) if tensor.requires_grad]
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dropout", "quantization"), [(0.0, None), (0.3, None), (0.3, "nf4")])
@pytest.mark.parametrize("reads", [(0, 0, 0), (1, 1, 1), (1, 0, 0)])
def test_joining_changes_no_output_and_no_gradient(kind, dropout, quantization, reads):
    apart = siblings(kind, dropout, quantization)
    joined = deepcopy(apart)
    join_siblings(joined, [joined])
    tensors = [torch.randn(1, 5, 16, requires_grad=True), torch.randn(1, 5, 16)]
    inputs = [tensors[index] for index in reads]
    actual, expected = (outputs_and_gradients(layers, inputs) for layers in (joined, apart))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_a_pass_that_failed_between_two_siblings_is_freed_before_the_next():
    layers, x, model = siblings("lora"), torch.randn(5, 16, requires_grad=True).sin(), nn.Identity()
    join_siblings(model, [layers])
    layers[0](x)
    activation = weakref.ref(x)
    del x
    model(None)
    assert activation() is None


def test_doras_norms_are_computed_once_while_they_are_kept_and_never_go_stale(monkeypatch):
    layer, x, reads = siblings("dora")[0], torch.randn(5, 16), []
    cache, frozen_matrix = AdapterCache([block := nn.Sequential(layer)]), layer.frozen_matrix
    monkeypatch.setattr(layer, "frozen_matrix", lambda: reads.append(1) or frozen_matrix())
    for _ in range(2):
        layer.lora_B.data.mul_(2)
        expected = block(x)
        reads.clear()
        with cache.keeping():
            assert all(torch.equal(block(x), expected) for _ in range(3))
        assert len(reads) == 1

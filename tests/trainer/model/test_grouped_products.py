"""The experts' autograd node, by each of its kernels, against transformers' loop over merged matrices."""

import pytest
import torch
from torch.func import functional_call
from transformers import AutoConfig
from transformers.models.ergo.modeling_ergo import ErgoExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from kubetune_api.spec.adapter import AdapterSpec
from kubetune_trainer.adapters.experts import LoraExperts
from kubetune_trainer.model.forward import experts as forward
from kubetune_trainer.model.forward.batch_info import PackedBatchInfo
from kubetune_trainer.model.forward.dropout import RowDropout, token_keys
from kubetune_trainer.model.weights.experts import stacks_of

TOKENS, WIDTH, COUNT = 7, 16, 5
LAYOUTS = {
    "qwen3_moe": (Qwen3MoeExperts, {"num_experts": COUNT, "moe_intermediate_size": 24}),
    "gpt_oss": (GptOssExperts, {"num_local_experts": COUNT, "intermediate_size": 24, "swiglu_limit": 1.0}),
    "nemotron_h": (
        NemotronHExperts,
        {"n_routed_experts": COUNT, "moe_intermediate_size": 24, "mlp_hidden_act": "prelu"},
    ),
    "ergo": (ErgoExperts, {"num_experts": COUNT, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
}


@pytest.fixture(params=[False, True], ids=["each", "at once"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(forward, "_takes_grouped_kernel", lambda *_: request.param)


def build(layout, adapted=True):
    """Stock experts, ours with the same weights, our adapters, and inputs that leave one expert idle."""
    torch.manual_seed(0)
    kind, settings = LAYOUTS[layout]
    config = AutoConfig.for_model(layout, experts_implementation="eager", **settings)
    config.hidden_size = WIDTH
    stock, ours = kind(config), kind(config)
    for weight in stock.parameters():
        weight.data.normal_(std=0.3)
    ours.load_state_dict(stock.state_dict())
    layers = [LoraExperts(stack, AdapterSpec(rank=3, alpha=6)) for stack in stacks_of(ours) if adapted]
    for layer in layers:
        layer.install(ours, "")
        for weight in layer.parameters():
            weight.data.normal_(std=0.2)
    forward.use_grouped_products(ours)
    choices = torch.tensor([0, 1, 3, 4])[torch.rand(TOKENS, 4).topk(2).indices]
    return stock, ours, layers, (torch.randn(TOKENS, WIDTH).requires_grad_(), choices, torch.rand(TOKENS, 2))


def with_gradients(output, inputs):
    return output, torch.autograd.grad(output.sin().sum(), inputs)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_and_every_gradient_are_those_of_merged_matrices(kernel, layout, adapted):
    stock, ours, layers, (x, choices, weights) = build(layout, adapted)
    wanted = [x, weights.requires_grad_(), *ours.parameters()]
    merged = {name: ours.get_parameter(name) for name, _ in stock.named_parameters()}
    for layer in layers:
        merged[layer.base.attribute] = layer.base.weight + layer.base.oriented(2 * layer.lora_B @ layer.lora_A)
    expected = with_gradients(functional_call(stock, merged, (x, choices, weights)), wanted)
    torch.testing.assert_close(with_gradients(ours(x, choices, weights), wanted), expected, atol=1e-4, rtol=1e-4)


def test_dropout_masks_the_input_of_each_low_rank_term(kernel):
    _, ours, layers, (x, choices, weights) = build("qwen3_moe")
    info = PackedBatchInfo(token_keys=torch.from_numpy(token_keys([0], [TOKENS])))
    for layer in layers:
        layer.dropout = RowDropout(0.4, layer.base.attribute, info)

    def project(layer, inputs, expert):
        low_rank = layer.dropout(inputs) @ layer.lora_A[expert].T @ layer.lora_B[expert].T
        return inputs @ layer.base.weight[expert].T + 2 * low_rank

    dense = [project(layers[1], ours._apply_gate(project(layers[0], x, at)), at) for at in range(COUNT)]
    expected = (torch.stack(dense, 1).take_along_dim(choices[..., None], 1) * weights[..., None]).sum(1)
    wanted = [x, *ours.parameters()]
    torch.testing.assert_close(
        *(with_gradients(output, wanted) for output in (ours(x, choices, weights), expected)), atol=1e-4, rtol=1e-4
    )


def test_float32_stacks_compute_in_the_dtype_of_the_run(kernel):
    _, ours, _, inputs = build("qwen3_moe")
    wanted = [inputs[0], *ours.parameters()]
    exact = with_gradients(ours(*inputs), wanted)
    with torch.profiler.profile(record_shapes=True) as profile:
        with torch.autocast("cpu", torch.bfloat16):
            output = ours(*inputs)
        _, gradients = with_gradients(output, wanted)
    products = [event for event in profile.events() if event.name in ("aten::addmm_", "aten::_grouped_mm")]
    assert {event.input_dtypes[0] for event in products} == {"c10::BFloat16"}
    for found, expected in zip((output, *gradients), (exact[0], *exact[1]), strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_an_update_below_the_rounding_of_bfloat16_is_not_lost(kernel):
    _, ours, layers, _ = build("qwen3_moe")
    x, choices = torch.randn(4096, WIDTH), torch.rand(4096, COUNT).topk(2).indices
    for layer in layers:
        layer.base.weight.data = layer.base.weight.bfloat16().float()

    @torch.no_grad()
    def change(layer, dtype):
        outputs = []
        for scale in (0, 1e-3):
            layers[0].scale = layers[1].scale = 0
            layer.scale = scale
            outputs.append(ours(x.to(dtype), choices, torch.ones(4096, 2)).float())
        return (outputs[1] - outputs[0]).flatten()

    for layer in layers:
        exact = change(layer, torch.float32)
        assert change(layer, torch.bfloat16) @ exact / exact.square().sum() > 0.85

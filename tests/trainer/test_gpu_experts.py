"""Mixtures of experts on the CUDA path, against the CPU's. `make gpu` runs these."""

import pytest

from kubetune_trainer.model.kernels import grouped
from tests.support import gpus
from tests.support.experts import MIXTURES
from tests.support.watchers import forbid_waiting
from tests.trainer.test_gpu import GENTLE, assert_follows_the_cpu

pytestmark = gpus.MARKS

BALANCED = {"config": {"output_router_logits": True}}


@pytest.mark.parametrize(
    ("architecture", "adapter", "dtype"),
    [
        ("qwen3_moe", {"rank": 3, "dropout": 0.1}, "float32"),
        ("mixtral", {"type": "none"}, "bfloat16"),
        ("gpt_oss", {"type": "none"}, "float32"),
        ("gpt_oss", {"rank": 3}, "bfloat16"),
        ("deepseek_v3", {}, "float16"),
    ],
)
def test_losses_match_the_cpu(job, tiny, architecture, adapter, dtype):
    model = {} if architecture == "deepseek_v3" else BALANCED
    this = job(base=tiny(architecture, **MIXTURES[architecture]), model=model, adapter=adapter, training=GENTLE)
    assert_follows_the_cpu(this, dtype=dtype)


def forbid_waiting_with_a_grouped_kernel():
    """The simulated device has only torch's fallback, which reads the offsets."""
    if gpus.SIMULATED:
        from tests.hostcuda.native import as_one_kernel  # It loads the device, which only the command may have.

        grouped.grouped_mm = as_one_kernel()(grouped.grouped_mm)
    forbid_waiting()


def test_no_pass_waits_for_the_device_where_a_grouped_product_is_one_launch(job, tiny):
    if gpus.capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or Blackwell")
    this = job(base=tiny("qwen3_moe", **MIXTURES["qwen3_moe"]), model=BALANCED, training=GENTLE)
    assert_follows_the_cpu(this, dtype="bfloat16", fault=forbid_waiting_with_a_grouped_kernel)

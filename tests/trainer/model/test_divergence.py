"""The fused KL divergence, against autograd."""

import pytest
import torch
from torch.nn.functional import kl_div, linear
from torch.utils._python_dispatch import TorchDispatchMode

from kubetune_trainer.model.kernels.cross_entropy import LOGITS_IN_FLOAT32, LOGITS_PER_CHUNK, LogitTransform
from kubetune_trainer.model.kernels.divergence import Divergence, TeacherLogits

VOCABULARY = 11


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 6 * VOCABULARY)
    monkeypatch.setitem(LOGITS_IN_FLOAT32, "cpu", 2 * VOCABULARY)
    torch.manual_seed(0)


def head_inputs(positions, width):
    return [torch.randn(positions, width), torch.randn(VOCABULARY, width), torch.randn(VOCABULARY)]


def plain_logs(inputs, scale, cap, temperature):
    logits = linear(*inputs) * scale
    return ((cap * torch.tanh(logits / cap) if cap else logits) / temperature).log_softmax(1)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("trained", [(0,), (0, 1, 2)])
@pytest.mark.parametrize(
    ("positions", "ours", "theirs", "temperature"),
    [(10, (1, None), (1, None), 1), (7, (3, 2), (0.5, 4), 2), (8, (1, None), (1, None), 0.05), (0, (1, 2), (1, 2), 1)],
)
def test_the_loss_and_its_gradients(reverse, trained, positions, ours, theirs, temperature):
    inputs, teachers = head_inputs(positions, 5), head_inputs(positions, 7)
    wanted = [inputs[index].requires_grad_() for index in trained]
    logs = [plain_logs(inputs, *ours, temperature), plain_logs(teachers, *theirs, temperature)]
    expected = kl_div(*(logs[::-1] if reverse else logs), reduction="sum", log_target=True)

    teacher = TeacherLogits(teachers, LogitTransform(*theirs).tempered(temperature))
    loss = Divergence(teacher, LogitTransform(*ours).tempered(temperature), torch.float32, reverse)
    actual = loss.total(*inputs)
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(loss.total(*inputs), expected)
    gradients = (torch.autograd.grad(value, wanted, torch.tensor(0.3)) for value in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-5 / temperature, rtol=1e-4)


def test_no_tensor_holds_more_logits_than_half_a_chunk():
    held = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (VOCABULARY,) and result.is_contiguous():
                held.append(len(result))
            return result

    inputs, plain = [tensor.requires_grad_() for tensor in head_inputs(40, 2)], LogitTransform(1, None)
    with Watching():
        Divergence(TeacherLogits(head_inputs(40, 2), plain), plain, torch.float32, False).total(*inputs).backward()
    assert max(held) == 3

"""Experts stay in their files until they are used."""

import weakref

import pytest
import torch
from safetensors.torch import load_file

from kubetune_trainer.adapters.params import TrainableParams
from kubetune_trainer.model.weights.deferred import Deferred
from kubetune_trainer.model.weights.experts import expert_stacks
from tests.support.experts import MIXTURES
from tests.support.prequantized import save_prequantized
from tests.support.reference import stock_model


@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_mixture_loads_and_saves_as_transformers_does(job, tiny, tmp_path, architecture):
    folder = tiny(architecture, **MIXTURES[architecture])
    base, stock = job(base=folder).base, stock_model(folder)
    model = base.load()
    torch.testing.assert_close({name: t.clone() for name, t in model.state_dict().items()}, stock.state_dict())
    assert (model.generation_config, model.name_or_path) == (stock.generation_config, stock.name_or_path)
    base.save(tmp_path / "saved", model)
    torch.testing.assert_close(*(load_file(at / "model.safetensors") for at in (tmp_path / "saved", folder)))


class Reads:
    """Counts how often a model's stacks are read, and the most that are in memory at once."""

    def __init__(self, model):
        self.count, self.most, self._alive = 0, 0, weakref.WeakSet()
        for stack in expert_stacks(model).values():
            assert isinstance(stack.weight, Deferred)
            stack.weight.read = self._watching(stack.weight.read)

    def _watching(self, read):
        def watched():
            self._alive.add((value := read()).untyped_storage())
            self.count, self.most = self.count + 1, max(self.most, len(self._alive))
            return value

        return watched


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("stored", ["in pieces", "in a snapshot", "mxfp4"])
def test_each_stack_is_read_once_and_dropped_before_the_next(job, tiny, tmp_path, stored, quantization):
    folder = (
        save_prequantized(tmp_path / "base", stored) if stored == "mxfp4" else tiny("mixtral", **MIXTURES["mixtral"])
    )
    base = job(base=folder, model={"quantization": quantization}).base
    model = base.load(folder if stored == "in a snapshot" else None)
    reads, adapter = Reads(model), TrainableParams(model, base, None, torch.device("cpu"), torch.float16)
    adapter.start()
    adapter.install(1).move(model)
    assert (reads.count, reads.most) == (4, 1)
    assert {stack.matrices().dtype for stack in expert_stacks(model).values()} == {torch.float16}


def test_a_deferred_weight_refuses_a_change_that_would_be_lost():
    weight = torch.nn.Parameter(Deferred.of((2, 3), torch.float32, lambda: torch.ones(2, 3)), requires_grad=False)
    with pytest.raises(RuntimeError, match="Assign to its data"):
        weight.data.zero_()
    weight.data = weight.mT * 2
    assert (type(weight), weight.add_(1).tolist()) == (torch.nn.Parameter, [[3, 3]] * 3)

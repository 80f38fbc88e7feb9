"""A model's fused experts, found by their structure in any architecture.

transformers keeps a block's experts in one module, with each projection of all of them in one 3-D parameter: a stack.
The module is called with the tokens and the router's choices, and says how its stacks are laid out.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_LAYOUT = ("has_gate", "has_bias", "is_transposed")


@dataclass(frozen=True)
class Stack:
    """One projection of all the experts of a block."""

    experts: Any
    attribute: str

    @property
    def weight(self) -> Any:
        """The parameter as it is stored: [experts, out, in], or [experts, in, out] if `is_transposed`.

        What takes its place when quantised has a `shape`, `dtype` and `device`, and unpacks when it is indexed.
        """
        return getattr(self.experts, self.attribute)

    @property
    def bias(self) -> Tensor | None:
        """[experts, out]."""
        bias: Tensor | None = getattr(self.experts, f"{self.attribute}_bias") if self.experts.has_bias else None
        return bias

    @property
    def is_transposed(self) -> bool:
        return bool(self.experts.is_transposed)

    @property
    def is_packed(self) -> bool:
        """Whether each call of `matrices` unpacks a copy."""
        return not isinstance(self.weight, Tensor)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs."""
        count, rows, columns = self.weight.shape
        return (count, columns, rows) if self.is_transposed else (count, rows, columns)

    def matrices(self, experts: int | slice = slice(None)) -> Tensor:
        """Return one expert's matrix as [out, in], or several as [experts, out, in]."""
        return self.oriented(self.weight[experts])

    def oriented(self, matrices: Tensor) -> Tensor:
        """Turn matrices from the stored layout to [out, in], or back."""
        return matrices.mT if self.is_transposed else matrices


def fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if all(hasattr(module, key) for key in _LAYOUT)}


def stacks_of(experts: nn.Module) -> tuple[Stack, Stack]:
    """Return the projection before the activation, and the one after it."""
    return Stack(experts, "gate_up_proj" if experts.has_gate else "up_proj"), Stack(experts, "down_proj")


def expert_stacks(model: nn.Module) -> dict[str, Stack]:
    """Find every stack, by its parameter's name."""
    found = fused_experts(model)
    return {f"{name}.{stack.attribute}": stack for name, experts in found.items() for stack in stacks_of(experts)}


def unfused_experts(model: nn.Module) -> list[str]:
    """Name the matrices of experts that are neither in stacks nor linear layers."""
    known = {*fused_experts(model).values(), *(module for module in model.modules() if isinstance(module, nn.Linear))}
    return [
        name
        for name, weight in model.named_parameters()
        if ".experts." in name and weight.ndim > 1 and model.get_submodule(name.rpartition(".")[0]) not in known
    ]


def routers(model: nn.Module) -> list[nn.Module]:
    """Find each router: the experts' sibling whose only matrix has a row for each of them."""
    return [
        sibling
        for name, experts in fused_experts(model).items()
        for sibling in model.get_submodule(name.rpartition(".")[0]).children()
        if [weight.shape[0] for weight in sibling.parameters() if weight.ndim == 2] == [stacks_of(experts)[0].shape[0]]
    ]


def router_modules(model: nn.Module) -> set[nn.Module]:
    return {module for router in routers(model) for module in router.modules()}

"""Computes a block's fused experts, with any low-rank terms, in one autograd node and in the run's dtype.

It keeps only the activation's input and the low-rank terms' inner values. The tokens are gathered again for the
backward pass, and a quantised stack is unpacked again. A route's weight is applied before the last product, so that
its gradient needs none of the experts' outputs.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kubetune_trainer.model.forward.dropout import uncompiled
from kubetune_trainer.model.kernels.grouped import ALIGNMENT, Group, groups_of
from kubetune_trainer.model.weights.experts import Stack, fused_experts, routers, stacks_of

_MOST_COPIED = 2**29
"""The elements of the largest stack that is unpacked or cast whole."""
_FEW_ROUTES = 8
"""With no more for each expert, as in generation, a CPU loses more to a loop in Python than it gains from its cache."""


class LowRank(NamedTuple):
    """The term scale B A (mask x) of each expert."""

    down: Tensor
    """A: [experts, rank, in]."""
    up: Tensor
    """B: [experts, out, rank]."""
    scale: float
    mask: Tensor | None
    """[tokens, in]."""


def use_grouped_products(model: nn.Module) -> None:
    for experts in fused_experts(model).values():
        experts.forward = partial(_forward, experts)


def route_without_autocast(model: nn.Module) -> None:
    """Many routers ask for float32. Autocast would undo that, and choose other experts than the exported model does."""
    for router in routers(model):
        names = [name for name, weight in router.named_parameters() if weight.ndim == 2 or name == "bias"]
        router.forward = partial(_route, router, names)


def _route(router: nn.Module, operands: list[str], hidden_states: Tensor, *others: Any, **named: Any) -> Any:
    dtype, *bias_dtype = (attrgetter(name)(router).dtype for name in operands)
    if bias_dtype not in ([], [dtype]):  # Only one of the two trains.
        return type(router).forward(router, hidden_states, *others, **named)
    with torch.autocast(hidden_states.device.type, enabled=False):
        return type(router).forward(router, hidden_states.to(dtype), *others, **named)


def adapter_name(stack: Stack) -> str:
    """Name the child of the experts' module whose `low_rank(tokens)` is added to a stack."""
    return f"{stack.attribute}_lora"


@uncompiled
def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    kind, terms = hidden_states.device.type, []
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden_states.dtype
    for stack in stacks_of(experts):
        adapter = getattr(experts, adapter_name(stack), None)
        terms.append(adapter and adapter.low_rank(len(hidden_states)))
    compute = _with_norms if getattr(experts, "has_post_expert_norm", False) else _weighted_sum
    with torch.autocast(kind, enabled=False):
        output = compute(experts, terms, hidden_states.to(dtype), top_k_index, top_k_weights)
    return output.to(hidden_states.dtype)


def _weighted_sum(experts: Any, terms: list[LowRank | None], x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    first, last = stacks = stacks_of(experts)
    at_once = all(_takes_grouped_kernel(stack, x, choices.numel()) for stack in stacks)
    projections, tensors = [], list[Tensor | None]()
    for stack, bias, term in zip(stacks, (first.bias, None), terms, strict=True):
        projections.append(_Projection(stack, x.dtype, *((term.scale, term.mask) if term else ())))
        factors = (_aligned(term) if at_once else term[:2]) if term else (None, None)
        tensors += [None if stack.is_packed else stack.weight, bias, *factors]
    activation = experts.act_fn.parameters() if isinstance(getattr(experts, "act_fn", None), nn.Module) else ()
    call = _Call(experts, projections, at_once, [w for w in activation if w.requires_grad], torch.is_grad_enabled())
    output: Tensor = _Experts.apply(call, choices, x, weights, *tensors, *call.activation_weights)
    if last.bias is None:
        return output
    by_expert = output.new_zeros(len(x), len(last.bias)).scatter(1, choices, weights.float())
    return torch.addmm(output, by_expert, last.bias.float())


def _with_norms(experts: Any, terms: list[LowRank | None], x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Each route's output is normalised before it is weighted, so each is computed as a token of its own."""
    repeated = partial(torch.repeat_interleave, repeats=choices.shape[1], dim=0)
    terms = [term._replace(mask=repeated(term.mask)) if term and term.mask is not None else term for term in terms]
    outputs = _weighted_sum(experts, terms, repeated(x), choices.reshape(-1, 1), x.new_ones(choices.numel(), 1))
    normalised: Tensor = experts._apply_post_expert_norm(outputs.to(x.dtype), choices.flatten())
    return (normalised.view(*choices.shape, -1) * weights[..., None]).sum(1)


def _takes_grouped_kernel(stack: Stack, x: Tensor, routes: int) -> bool:
    count, *widths = stack.shape
    if any(width % ALIGNMENT for width in widths):
        return False
    is_copied = stack.is_packed or stack.weight.dtype != x.dtype
    if not x.is_cuda:  # In 16 bits every expert's A and B would be cast, also the idle ones'.
        return x.is_cpu and not is_copied and count * (x.dtype != torch.float32) <= routes <= _FEW_ROUTES * count
    generation = torch.cuda.get_device_capability(x.device)[0]
    if generation < 8 or (is_copied and math.prod(stack.shape) > _MOST_COPIED):
        return False
    # Elsewhere torch loops over all the experts itself, which does not pay while most are idle, as in generation.
    is_one_launch = generation in (9, 10) and x.dtype == torch.bfloat16 and not is_copied
    return is_one_launch or routes >= count


def _aligned(term: LowRank) -> tuple[Tensor, Tensor]:
    if not (spare := -term.down.shape[1] % ALIGNMENT):
        return term.down, term.up
    return pad(term.down, (0, 0, 0, spare)), pad(term.up, (0, spare))


class _Gradients(NamedTuple):
    """Where a projection's gradients go, for those that are wanted."""

    weight: Tensor | None
    bias: Tensor | None
    down: Tensor | None
    up: Tensor | None


@dataclass(frozen=True)
class _Projection:
    stack: Stack
    dtype: torch.dtype
    scale: float = 1
    mask: Tensor | None = None
    bias: Tensor | None = None
    down: Any = None
    up: Any = None
    reduced: Any = None
    """scale A (mask x), for every route."""

    def forward(self, group: Group, x: Tensor) -> Tensor:
        matrices = self.stack.matrices(group.experts).to(self.dtype).mT
        if self.down is None:
            output = group.mm(x, matrices)
        else:
            down, up = self._factors(group)
            reduced = torch.mul(group.mm(self._dropped(group, x), down.mT), self.scale, out=self.reduced[group.routes])
            output = group.addmm_small(group.mm(reduced, up.mT), x, matrices)
        return output if self.bias is None else output.add_(group.spread(self.bias))

    def backward(self, group: Group, x: Tensor, upstream: Tensor, into: _Gradients) -> Tensor:
        """Write the gradients of the group's experts, and return that of `x`."""
        own, matrices = group.experts, self.stack.matrices(group.experts).to(self.dtype)
        if into.weight is not None:
            into.weight[own] = group.outer(x, upstream) if self.stack.is_transposed else group.outer(upstream, x)
        if into.bias is not None:
            into.bias[own] = group.sums(upstream)
        if self.down is None:
            return group.mm(upstream, matrices)
        down, up = self._factors(group)
        grad_reduced = group.mm(upstream, up).mul_(self.scale)
        if into.down is not None:
            into.down[own] = group.outer(grad_reduced, self._dropped(group, x))
        if into.up is not None:
            into.up[own] = group.outer(self.reduced[group.routes], upstream).mT  # A CPU is faster with it transposed.
        return group.addmm(self._dropped(group, group.mm(grad_reduced, down)), upstream, matrices)

    def _factors(self, group: Group) -> tuple[Tensor, Tensor]:
        return self.down[group.experts].to(self.dtype), self.up[group.experts].to(self.dtype)

    def _dropped(self, group: Group, x: Tensor) -> Tensor:
        return x if self.mask is None else x * group.gather(self.mask)


@dataclass(frozen=True)
class _Call:
    experts: Any
    projections: list[_Projection]
    at_once: bool
    activation_weights: list[Tensor]
    has_backward: bool

    def groups(self, choices: Tensor) -> tuple[Tensor, list[Group]]:
        return groups_of(choices, self.projections[0].stack.shape[0], self.at_once)

    def bound(self, tensors: Any, reduced: Any) -> list[_Projection]:
        """Return the projections with their tensors, which only autograd may keep between the passes."""
        parts = zip(self.projections, (tensors[:4], tensors[4:8]), reduced, strict=True)
        return [replace(one, bias=bias, down=down, up=up, reduced=own) for one, (_, bias, down, up), own in parts]

    def activate(self, inner: Tensor, weights: Tensor) -> Tensor:
        active: Tensor = self.experts._apply_gate(inner) if self.experts.has_gate else self.experts.act_fn(inner)
        return (active * weights).to(self.projections[0].dtype)


class _Experts(torch.autograd.Function):
    """The weighted sum of each token's experts, in float32. The tensors are each projection's stack, bias, A and B."""

    @staticmethod
    def forward(ctx: Any, call: _Call, choices: Tensor, x: Tensor, weights: Tensor, *tensors: Any) -> Tensor:
        order, groups = call.groups(choices)
        reduced = [None if down is None else x.new_empty(len(order), down.shape[1]) for down in tensors[2:8:4]]
        first, last = call.bound(tensors, reduced)
        kept = x.new_empty(len(order), first.stack.shape[1]) if call.has_backward else None
        by_route = weights.reshape(-1, 1)[order]
        output = x.new_zeros(len(x), last.stack.shape[1], dtype=torch.float32)
        for group in groups:
            inner = first.forward(group, group.gather(x))
            if kept is not None:
                kept[group.routes] = inner
            group.scatter_add_(output, last.forward(group, call.activate(inner, by_route[group.routes])))
        ctx.call = call
        ctx.save_for_backward(choices, x, by_route, kept, *reduced, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        choices, x, by_route, kept, *saved = ctx.saved_tensors
        (order, groups), tensors = call.groups(choices), saved[2:]
        first, last = call.bound(tensors, saved[:2])
        wanted = zip(tensors, ctx.needs_input_grad[4:], strict=True)
        grads: list[Any] = [torch.zeros_like(tensor) if is_wanted else None for tensor, is_wanted in wanted]
        into_first, into_last = _Gradients(*grads[:4]), _Gradients(*grads[4:8])
        grad_output, grad_x = upstream[0].to(x.dtype), torch.zeros_like(x, dtype=torch.float32)
        grad_by_route = torch.empty_like(by_route)
        for group in groups:
            inputs = [tensor[group.routes].detach().requires_grad_() for tensor in (kept, by_route)]
            with torch.enable_grad():
                active = call.activate(*inputs)
            grad_active = last.backward(group, active.detach(), group.gather(grad_output), into_last)
            grad_inner, grad_by_route[group.routes], *others = torch.autograd.grad(
                active, [*inputs, *call.activation_weights], grad_active
            )
            for total, part in zip(grads[8:], others, strict=True):
                total.add_(part)
            group.scatter_add_(grad_x, first.backward(group, group.gather(x), grad_inner, into_first))
        grad_weights = torch.empty_like(by_route).index_copy_(0, order, grad_by_route).view_as(choices)
        return None, None, grad_x, grad_weights, *grads

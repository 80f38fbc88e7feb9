"""Grouped products: each expert's matrix times the tokens that were routed to it.

A route is a token with one of the experts that it chose. Routes are sorted by expert, and a group is those that one
product computes: all of them in torch's grouped kernel, or one expert's, which then stay in a CPU's cache.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

ALIGNMENT = 8
"""The grouped kernel needs every width to be a multiple of this."""


@dataclass(frozen=True)
class Group(ABC):
    experts: int | slice
    """Its matrices, as an index into a stack."""
    routes: slice
    tokens: Tensor
    """The token of each of its routes."""

    def gather(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.tokens)

    @abstractmethod
    def scatter_add_(self, by_token: Tensor, by_route: Tensor) -> None: ...

    @abstractmethod
    def mm(self, x: Tensor, matrices: Tensor) -> Tensor: ...

    @abstractmethod
    def addmm(self, onto: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        """Add a product to `onto`, which is consumed."""

    def addmm_small(self, small: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        """Add a product to a term that the rounding of that product must not erase. The sum may be float32."""
        return self.addmm(small, x, matrices)

    @abstractmethod
    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute leftᵀ right over each expert's routes."""

    @abstractmethod
    def spread(self, by_expert: Tensor) -> Tensor:
        """Return each route's row of an [experts, width] tensor, in a shape that broadcasts."""

    @abstractmethod
    def sums(self, by_route: Tensor) -> Tensor:
        """Sum each expert's routes."""


class _OneExpert(Group):
    def scatter_add_(self, by_token: Tensor, by_route: Tensor) -> None:
        by_token.index_add_(0, self.tokens, by_route.to(by_token.dtype))

    def mm(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch.mm(x, matrices)

    def addmm(self, onto: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        return onto.addmm_(x, matrices)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.mm(left.T, right)

    def spread(self, by_expert: Tensor) -> Tensor:
        return by_expert[self.experts]

    def sums(self, by_route: Tensor) -> Tensor:
        return by_route.sum(0)


@dataclass(frozen=True)
class _AllExperts(Group):
    ends: Tensor
    chosen: Tensor
    """The expert of each route."""
    places: Tensor
    """Where each token's routes are: [tokens, top k]."""

    def scatter_add_(self, by_token: Tensor, by_route: Tensor) -> None:
        by_token += by_route[self.places].sum(1, dtype=by_token.dtype)  # Atomic additions would come in any order.

    def mm(self, x: Tensor, matrices: Tensor) -> Tensor:
        return grouped_mm(x, matrices, offs=self.ends)

    def addmm(self, onto: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        return onto.add_(self.mm(x, matrices))

    def addmm_small(self, small: Tensor, x: Tensor, matrices: Tensor) -> Tensor:
        return self.addmm(small.float(), x, matrices)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return self.mm(left.T, right)

    def spread(self, by_expert: Tensor) -> Tensor:
        return by_expert.index_select(0, self.chosen)

    def sums(self, by_route: Tensor) -> Tensor:
        return self.outer(by_route.new_ones(len(by_route), ALIGNMENT), by_route)[:, 0]


def groups_of(choices: Tensor, experts: int, at_once: bool) -> tuple[Tensor, list[Group]]:
    """Sort the routes of [tokens, top k] choices. Returns their order, and the groups that have any."""
    chosen, order = choices.flatten().sort(stable=True)
    tokens = order // choices.shape[1]
    ends = torch.searchsorted(chosen, torch.arange(experts, device=chosen.device), right=True, out_int32=True)
    if at_once:
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        return order, [_AllExperts(slice(None), slice(None), tokens, ends, chosen, places.view_as(choices))]
    spans = enumerate(pairwise([0, *ends.tolist()]))
    return order, [_OneExpert(at, slice(start, end), tokens[start:end]) for at, (start, end) in spans if start < end]

"""Weights that are made from their files each time they are used, and so take no memory in between.

Most weights are plain views of their files. A stack of experts that is stored in pieces cannot be one, and nor can a
matrix that is stored quantised.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kubetune_trainer.runtime.heartbeat import tick
from kubetune_trainer.runtime.paging import release

_NEED_NO_VALUES = frozenset(
    {"__get__", "__set__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point", "requires_grad_"}
    | {"is_contiguous", "data_ptr", "untyped_storage", "new_empty", "new_zeros", "new_ones", "empty_like", "zeros_like"}
)


class Deferred(Tensor):
    """An operation on it reads it, and returns a plain tensor. Assigning to `data` makes it a plain tensor itself."""

    _POSTPONED: ClassVar[frozenset[str]] = frozenset({"detach", "data", "T", "mT"})
    """The operations and attributes whose result is deferred too."""
    read: Callable[[], Tensor]
    is_a_view = False
    """Whether `read` only returns a view of a file."""

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Self:
        nothing = torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")
        tensor: Self = Tensor._make_subclass(cls, nothing.expand(tuple(shape)))
        tensor.read = read
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if (name, attribute) == ("__set__", "data"):
            return args[0].become(plain(args[1]))
        if (attribute or name) in cls._POSTPONED:
            return cls._postponed(func, args, kwargs)
        if name in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(args[0], Deferred):
            raise RuntimeError(f"{name} would be lost on a weight that is read anew at each use. Assign to its data")
        args, kwargs = tree_map_only(Deferred, plain, (args, kwargs))
        return func(*args, **kwargs)

    def become(self, value: Tensor) -> None:
        kind: Any = nn.Parameter if isinstance(self, nn.Parameter) else Tensor
        del self.read
        self.__class__ = kind
        self.data = value

    @classmethod
    def _postponed(cls, func: Any, args: Any, kwargs: Any) -> Self:
        shapes = tree_map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs))
        result = func(*shapes[0], **shapes[1])
        # Copies, which go on reading the files whatever is assigned to the originals.
        inputs = tree_map_only(Deferred, Deferred._twin, (args, kwargs))

        def read() -> Tensor:
            values, options = tree_map_only(Deferred, plain, inputs)
            value: Tensor = func(*values, **options)
            for source in tree_leaves(inputs):
                if isinstance(source, Deferred) and source.is_a_view:
                    release(source.read())
            tick()
            return value

        return cls.of(result.shape, result.dtype, read)

    def _twin(self) -> "Deferred":
        twin = Deferred.of(self.shape, self.dtype, self.read)
        twin.is_a_view = self.is_a_view
        return twin


class Loading(Deferred):
    """What `from_pretrained` is given for a stored tensor. It also postpones the joining and casting done there."""

    _POSTPONED = Deferred._POSTPONED | {"stack", "cat", "transpose", "contiguous"}

    @classmethod
    def wrapping(cls, stored: Tensor) -> Self:
        is_deferred = isinstance(stored, Deferred)
        tensor = cls.of(stored.shape, stored.dtype, lambda: plain(stored))
        tensor.is_a_view = not is_deferred
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach or (func is Tensor.__getitem__ and args[1] is ...):
            return args[0]
        if func is Tensor.to:
            dtype = torch.empty(0, dtype=args[0].dtype, device="cpu").to(*args[1:], **kwargs or {}).dtype
            return args[0] if dtype == args[0].dtype else cls._postponed(Tensor.type, (args[0], dtype), {})
        return super().__torch_function__(func, types, args, kwargs)

    def finish(self, may_wait: bool) -> None:
        """End the loading. A weight stays deferred if it may, and reading it would take memory."""
        if may_wait and not self.is_a_view:
            self.__class__ = Deferred  # type: ignore[assignment]
        else:
            self.become(self.read())


def plain(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Deferred) else tensor

"""What a torch function would return, and whether it can wait, found on fake tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoremat.compat import _torch
from autoremat.ir import operators
from autoremat.ir.calls import Layout
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.terms import atoms, mapped

aten = torch.ops.aten

_CONSTANTS = (
    type(None), type(...), bool, int, float, str,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_SOFTMAXES = aten._softmax.default, aten._log_softmax.default
_COPIES = aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default
_NEED_THE_LAYOUT = aten.as_strided.default, aten.view.dtype
_MOST_OUTCOMES = 4096

_known: dict[Any, Outcome | None] = {}
_lock = threading.Lock()


class Result(NamedTuple):
    layout: Layout
    differentiable: bool
    alias_of: int | None
    """The tensor argument whose storage it shares, counted among the tensor arguments."""
    is_operand: bool
    """Whether it is that very argument, as `.float()` of a float tensor is."""


@dataclass(frozen=True)
class Outcome:
    results: tuple[Result, ...]
    container: type | None
    """The type of the sequence that holds the results, if there is one."""
    by_row: bool
    """Whether each row of the result comes from the same row of the first argument."""
    autocast: torch.dtype | None


def outcome_of(func: Callable[..., Any], args: Any, kwargs: Any, device: str) -> Outcome | None:
    """What the call would return, or None if it cannot be deferred.

    It cannot if it has an effect, draws random numbers, or needs data for its result's size.
    """
    operands = list(atoms((args, kwargs)))
    if not all(isinstance(x, (Tensor, *_CONSTANTS)) for x in operands):
        return None
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    key = func, repr(mapped(_described, (args, kwargs))), autocast, torch.is_grad_enabled()
    with _lock:
        if key not in _known:
            if len(_known) > _MOST_OUTCOMES:
                _known.clear()
            _known[key] = _rehearse(func, args, kwargs, autocast)
        return _known[key]


@functools.cache
def fake_mode() -> _torch.FakeTensorMode:
    return _torch.FakeTensorMode(allow_fallback_kernels=False)


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad


def _rehearse(func: Any, args: Any, kwargs: Any, autocast: torch.dtype | None) -> Outcome | None:
    tensors: list[Tensor] = []

    def fake(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        shape, strides, dtype, device, trains = _described(x)
        empty = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        tensors.append(empty.requires_grad_(trains).view_as(empty))  # no leaf, so no cached cast
        return tensors[-1]

    witness = _Operators()
    with _subclass.no_modes(), _subclass.no_saved_tensor_hooks(), fake_mode():
        args, kwargs = mapped(fake, (args, kwargs))
        try:
            with witness:
                returned = func(*args, **kwargs)
        except Exception:  # the real call raises it again, if it is no matter of missing data
            return None
        container = type(returned) if isinstance(returned, tuple | list) else None
        results = list(returned) if container else [returned]
        here = tensors[0].device
        if not all(_is_dense(x) and x.device == here for x in results):
            return None
        by_row = witness.by_row and container is None and _maps_rows(args, tensors, returned)
        return Outcome(tuple(_result(x, tensors) for x in results), container, by_row, autocast)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_complex()


def _maps_rows(args: Any, tensors: list[Tensor], result: Tensor) -> bool:
    first, *others = tensors
    alike = bool(args) and args[0] is first and result.shape == first.shape
    return alike and all(x.dim() <= 1 for x in others)


def _result(result: Tensor, tensors: list[Tensor]) -> Result:
    storage = result.untyped_storage()
    alias_of = next((i for i, x in enumerate(tensors) if x.untyped_storage() is storage), None)
    is_operand = alias_of is not None and result is tensors[alias_of]
    differentiable = result.requires_grad and torch.is_grad_enabled()
    return Result(Layout.of(result), differentiable, alias_of, is_operand)


class _Operators(_torch.TorchDispatchMode):
    """Raises at an operator that cannot be deferred, and notes whether all work row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.by_row = True
        self._made: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if self._is_bound_to_the_moment(func, args, kwargs):
            raise NotImplementedError(func)
        along_rows = func in _SOFTMAXES and args[1] in (-1, args[0].dim() - 1)
        self.by_row &= along_rows or func in _COPIES or operators.traits_of(func).pointwise
        result = func(*args, **kwargs)
        if not operators.traits_of(func).view:
            self._made += [x.untyped_storage() for x in atoms(result) if isinstance(x, Tensor)]
        return result

    def _is_bound_to_the_moment(self, func: Any, args: Any, kwargs: Any) -> bool:
        written = (x.untyped_storage() for x in operators.written(func, args, kwargs))
        return (
            operators.traits_of(func).extension
            or operators.traits_of(func).may_draw
            or func in _NEED_THE_LAYOUT
            or torch.Tag.inplace_view in func.tags
            or not all(any(storage is made for made in self._made) for storage in written)
        )

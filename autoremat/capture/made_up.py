"""Lets code that depends on its data run on fake tensors, by making that data up.

Small integer and boolean results, such as masks and a router's choices, are computed for real
beside their fake tensors. Those that come from the ids are exact. Where one needs an activation,
random numbers stand in. So the path is a plausible one, and no activation is ever allocated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from autoremat.compat import _torch
from autoremat.ir.operators import traits_of

_MOST_ELEMENTS = 1 << 22
_MOST_ANSWERS = 100_000  # a loop that waits for made-up data to converge would never end

aten = torch.ops.aten


class MadeUpData(_torch.TorchDispatchMode):
    """A mode to enter inside a fake mode. `known` pairs fake tensors with their real data."""

    def __init__(self, known: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._answers = 0
        self._values = WeakTensorKeyDictionary()
        for fake, real in known:
            self._note([fake], real)
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        try:
            result = func(*args, **given[1])
        except _torch.DATA_DEPENDENCE:
            self._answers += 1
            if self._answers > _MOST_ANSWERS:
                raise
            if _is_small(given):
                return self._faked(self._real(func, given))
            if (bound := _upper_bound(func, args)) is None:
                raise
            return bound
        made = _tensors(result)
        if any(map(_is_discrete, made)) and _is_small((given, made)) and not _is_random(func):
            with contextlib.suppress(RuntimeError, IndexError):  # a kernel rejects made-up data
                self._note(made, self._real(func, given))
        elif func is aten.all.default:  # a check, as of `isfinite`, passes
            self._note(made, self._real(torch.ones, (((),), {"dtype": result.dtype})))
        return result

    def _real(self, func: Any, given: Any) -> Any:
        with _torch.no_dispatch_modes():
            args, kwargs = _torch.tree_map_only(_torch.FakeTensor, self._value, given)
            return func(*args, **kwargs)

    def _value(self, fake: Tensor) -> Tensor:
        if (value := self._values.get(fake)) is not None:
            return value
        value = torch.empty(fake.shape, dtype=fake.dtype, device="cpu")
        if _is_discrete(fake):
            return value.zero_()
        return value.uniform_(generator=self._generator)

    def _note(self, fakes: list[Tensor], real: Any) -> None:
        for fake, value in zip(fakes, _tensors(real), strict=True):
            if _is_discrete(fake):
                self._values[fake] = value

    def _faked(self, real: Any) -> Any:
        def fake(x: Tensor) -> Tensor:
            return torch.empty(x.shape, dtype=x.dtype, device=x.device)

        fakes = _torch.tree_map_only(Tensor, fake, real)
        self._note(_tensors(fakes), real)
        return fakes


def _upper_bound(func: Any, args: Any) -> Tensor | None:
    """The result of selecting by a large mask, if the mask takes everything."""
    x = args[0]
    if func is aten.nonzero.default:
        return x.new_empty((x.numel(), x.ndim), dtype=torch.int64)
    if func is aten.masked_select.default:
        return x.new_empty(torch.broadcast_shapes(x.shape, args[1].shape).numel())
    if func is aten.index.Tensor and len(args[1]) == 1:
        return x.new_empty((args[1][0].numel(), *x.shape[args[1][0].ndim :]))
    return None


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in _torch.tree_leaves(tree) if isinstance(x, Tensor)]


def _is_small(tree: Any) -> bool:
    return all(x.numel() <= _MOST_ELEMENTS for x in _tensors(tree))


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_random(func: Any) -> bool:
    """An extension is taken not to be, since its real result is the more plausible one."""
    traits = traits_of(func) if isinstance(func, _torch.OpOverload) else None
    return traits is not None and traits.may_draw and not traits.extension

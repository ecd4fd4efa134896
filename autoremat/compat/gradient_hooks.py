"""Tells which weights lose their gradient as soon as it is complete, to an optimizer in a hook.

The first step has to go by the hook's code. Later ones go by what happened, and a gradient that has
once outlived a backward pass is expected to do so again.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from autoremat.compat import _torch
from autoremat.compat._autograd import is_partial_backward
from autoremat.support.undo import undoing

_freed = WeakTensorKeyDictionary()
_accumulates: ContextVar[Callable[[Tensor], bool] | None] = ContextVar("adds", default=None)


@contextlib.contextmanager
def accumulating(has_gradient: Callable[[Tensor], bool]) -> Iterator[None]:
    """Plans made inside count a new gradient only until it is added to one that the leaf has."""
    with undoing(_accumulates.set, _accumulates.get()):
        _accumulates.set(has_gradient)
        yield


def has_gradient_hook(leaf: Tensor) -> bool:
    """Whether the caller's code runs when the leaf's `.grad` is complete."""
    return bool(_torch.accumulation_hooks(leaf))


def frees_gradient(leaf: Tensor) -> bool:
    """Whether a new gradient is freed on arrival, by a hook or by being added to `.grad`."""
    if (has_gradient := _accumulates.get()) and has_gradient(leaf):
        return True
    if not (hooks := _torch.accumulation_hooks(leaf)):
        return False
    if leaf in _freed:
        return bool(_freed[leaf])
    return any(_frees(code) for hook in hooks for code in _codes(hook))


def freed_gradients(inputs: Sequence[Any], leaves: Sequence[int]) -> tuple[int, ...]:
    """Those of the indices `leaves` whose inputs `frees_gradient` holds for."""
    if _accumulates.get() or _torch.with_accumulation_hooks(map(inputs.__getitem__, leaves)):
        return tuple(index for index in leaves if frees_gradient(inputs[index]))
    return ()


def observe(leaves: Iterable[Tensor]) -> None:
    """During a backward pass, have `frees_gradient` learn from how it ends for these leaves."""
    hooked = _torch.with_accumulation_hooks(leaves)

    def learn(_retained: bool) -> None:
        for leaf in hooked:
            _freed[leaf] = leaf.grad is None and _freed.get(leaf, True)

    if hooked and not is_partial_backward():
        _torch.after_backward(learn)


def _codes(hook: Any) -> Iterator[types.CodeType]:
    """The code of a hook, and of the functions and methods that it names."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    owner = getattr(hook, "__self__", hook)
    function = inspect.unwrap(hook if inspect.isroutine(hook) else type(hook).__call__)
    if (code := getattr(function, "__code__", None)) is not None:
        outer = inspect.getclosurevars(function)
        methods = (inspect.getattr_static(owner, name, None) for name in code.co_names)
        named = (*outer.nonlocals.values(), *outer.globals.values(), *methods)
        yield from (code, *(x.__code__ for x in named if isinstance(x, types.FunctionType)))


@functools.lru_cache(maxsize=64)
def _frees(code: types.CodeType) -> bool:
    """Whether the code calls `zero_grad`, deletes a `.grad` or sets one to None."""
    constant: object = ...
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if value == "grad" and (name == "DELETE_ATTR" or (name, constant) == ("STORE_ATTR", None)):
            return True
        if name == "LOAD_CONST" or name.startswith(("CALL", "STORE", "POP")):
            constant = value if name == "LOAD_CONST" else ...
    return "zero_grad" in code.co_names

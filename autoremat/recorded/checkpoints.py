"""Takes over the model's own calls of `torch.utils.checkpoint`, so that one plan covers them.

Left alone, each would rebuild a whole block at once, and no plan could go below that. What they
would have cost remains the step's baseline, which a plan never exceeds however loose the budget.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.checkpoint import noop_context_fn

from autoremat import _torch
from autoremat.intercept import intercepted
from autoremat.recorded.entries import Mark, Span


def taken_over(spans: list[Span], mark: Callable[[], Mark]) -> contextlib.AbstractContextManager:
    """Checkpointed modules run as plain ones, and `spans` gets the outermost of them."""

    def instead() -> Iterator[None]:
        start, count = mark(), len(spans)
        yield
        spans[count:] = [Span.between(start, mark())]

    def begin(original: Any, function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        usual = any(x is noop_context_fn for x in (kwargs.get("context_fn"), *args[:2]))
        if usual and _torch.own_hooks_innermost() and _is_stateless_module(function):
            return instead()
        return original(function, *args, **kwargs)

    return intercepted(*_torch.checkpoint_generator(), begin)


def _is_stateless_module(function: Any) -> bool:
    """Anything else is left to PyTorch, since running it once and not twice could show."""
    module = _module_behind(function)
    return isinstance(module, nn.Module) and not any(
        child.training and _torch.has_persistent_buffers(child) for child in module.modules()
    )


def _module_behind(function: Any) -> Any:
    if not isinstance(function, functools.partial):
        return getattr(function, "__self__", function)
    if function.args and getattr(function.func, "__name__", None) == "forward":  # an unbound one
        return function.args[0]
    return _module_behind(function.func)


def own_recomputations(
    spans: Sequence[Span], openings: dict[int, frozenset[int]], ops: dict[int, int]
) -> dict[int, list[int]]:
    """The `ops`, given by entry, that PyTorch would have run again before each backward op."""
    again: dict[int, list[int]] = {}
    for span in spans:
        users = (op for op, handles in openings.items() if not handles.isdisjoint(span.handles))
        if (first := min(users, default=None)) is not None:
            again.setdefault(first, []).extend(ops[i] for i in span.entries if i in ops)
    return again

"""Takes over the model's own calls of `torch.utils.checkpoint`, so that one plan covers them.

Left alone, each would rebuild a whole block at once, and no plan could go below that. What they
would have cost remains the step's baseline, which a plan never exceeds however loose the budget.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, noop_context_fn

from autoremat.capture.tape.entries import Mark, Span
from autoremat.compat import _torch
from autoremat.compat.intercept import intercepted


@contextlib.contextmanager
def taken_over(
    spans: list[Span], mark: Callable[[], Mark], is_in_charge: Callable[[], bool]
) -> Iterator[None]:
    """Checkpointed modules run as plain ones, and `spans` gets the outermost of them.

    A checkpoint is left alone unless the pass `is_in_charge` of what autograd saves at that moment.
    """

    def can_take(function: Any) -> bool:
        return is_in_charge() and _can_run_once(function)

    def span() -> Iterator[None]:
        start, count = mark(), len(spans)
        yield
        spans[count:] = [Span.between(start, mark())]

    def begin(original: Any, function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        usual = any(x is noop_context_fn for x in (kwargs.get("context_fn"), *args[:2]))
        return span() if usual and can_take(function) else original(function, *args, **kwargs)

    def reentrant(original: Any, kind: type, function: Any, preserve: bool, *args: Any) -> Any:
        differentiable = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        if kind is not CheckpointFunction or not (differentiable and can_take(function)):
            return original(kind, function, preserve, *args)
        with contextlib.contextmanager(span)():
            return function(*args)

    with (
        intercepted(*_torch.checkpoint_generator(), begin),
        intercepted(CheckpointFunction, "apply", reentrant),
    ):
        yield


def _can_run_once(function: Any) -> bool:
    """Whether a checkpoint's second run has no effect, as for a module with no statistics."""
    module = _module_behind(function)
    return isinstance(module, nn.Module) and not any(
        m.training and _torch.has_persistent_buffers(m) for m in module.modules()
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

"""The callable that `optimize` puts in place of a model's `forward`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import _modules
from autoremat.options import Options
from autoremat.run.runner import Runner, inside_a_step

_COMPILE_INSTEAD = "Call autoremat.optimize(model, budget, compile=True) in place of torch.compile."


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """A context in which every optimized model runs its original code."""
    entered = inside_a_step.set(True)
    try:
        yield
    finally:
        inside_a_step.reset(entered)


@torch.compiler.assume_constant_result
def runs_as_written() -> bool:
    """Whether an enclosing plan covers this call, or the model is being converted."""
    return (
        inside_a_step.get()
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or _modules.is_symbolically_traced()
    )


class Forward:
    """Copies and pickles as its model and options alone; a copy plans again at its first step."""

    restored = False
    """Set in place of removing it, where another library has since wrapped it."""

    def __init__(
        self, model: Any, options: Options, replaced: Any = None, method: str = "forward"
    ) -> None:
        self.model, self.options, self.method = model, options, method
        self.replaced = replaced
        """A `forward` that the module had as an attribute of its own."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if not isinstance(self.model, nn.Module):
            return self.model
        return self.replaced or getattr(type(self.model), self.method).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "options", "replaced", "method")}

    @functools.cached_property
    def runner(self) -> Runner:
        return Runner(self.model, self.__wrapped__, self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if runs_as_written() or self.restored:
            return self.__wrapped__(*args, **kwargs)
        return self._run(args, kwargs)

    @torch.compiler.disable(reason=_COMPILE_INSTEAD)  # a trace would bypass the plan
    def _run(self, args: Any, kwargs: Any) -> Any:
        return self.runner.run(args, kwargs)

"""The callable that `optimize` puts in place of a model's `forward`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoremat.options import Options
from autoremat.run.runner import Runner, inside_a_step

_COMPILE_INSTEAD = "Call autoremat.optimize(model, budget, compile=True) in place of torch.compile."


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

    @torch.compiler.disable(reason=_COMPILE_INSTEAD)  # a trace would bypass the plan
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if inside_a_step.get() or self.restored:
            return self.__wrapped__(*args, **kwargs)
        return self.runner.run(args, kwargs)

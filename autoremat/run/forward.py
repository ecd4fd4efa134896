"""The callable that `optimize` puts in place of a model's `forward`."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import _torch
from autoremat.budget import Budget
from autoremat.cost.devices import Roofline
from autoremat.errors import Untraceable
from autoremat.plan import Plan
from autoremat.recorded import Recorded
from autoremat.run.session import Session
from autoremat.run.traced import Traced

log = logging.getLogger(__name__)

_inside_a_step = ContextVar("inside_a_step", default=False)


@dataclass(frozen=True)
class Options:
    budget: Budget
    exact: bool = False
    saved: Plan | None = None
    stand_in: Roofline | None = None


class Runner:
    """Runs a step as rewritten regions if it traces whole, and records it as it runs if not."""

    def __init__(self, model: Any, forward: Callable[..., Any], options: Options) -> None:
        self.session = Session(model, options.budget, options.stand_in, options.saved)
        self.traced = Traced(self.session, forward, options.exact)
        self.recorded = Recorded(self.session, forward)

    def run(self, args: Any, kwargs: Any) -> Any:
        output = self._either(self.traced, self.recorded, args, kwargs)
        self.session.stats.steps += 1
        return output

    def plan(self, args: Any, kwargs: Any) -> Plan:
        with torch.enable_grad():
            return self._either(self.traced.plan, self.recorded.plan, args, kwargs)

    def _either(self, traced: Any, recorded: Any, args: Any, kwargs: Any) -> Any:
        entered = _inside_a_step.set(True)
        try:
            if _torch.transforms_active():
                return recorded(args, kwargs, (_why("it runs inside a transform or a mode"),))
            try:
                return traced(args, kwargs)
            except Untraceable as refusal:
                log.debug("the step does not trace whole", exc_info=True)
                reason = str(refusal)
            result = recorded(args, kwargs, (_why(reason),))  # raises what the model raises
            self.traced.give_up(reason)
            return result
        finally:
            _inside_a_step.reset(entered)


def _why(reason: str) -> str:
    return f"Recorded as it runs, because it does not trace whole: {reason}."


class Forward:
    """Copies and pickles as its model and options alone; a copy plans again at its first step."""

    def __init__(self, model: Any, options: Options, replaced: Any = None) -> None:
        self.model, self.options = model, options
        self.replaced = replaced
        """A `forward` that the module had as an attribute of its own."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if not isinstance(self.model, nn.Module):
            return self.model
        return self.replaced or type(self.model).forward.__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "options": self.options, "replaced": self.replaced}

    @functools.cached_property
    def runner(self) -> Runner:
        return Runner(self.model, self.__wrapped__, self.options)

    @torch.compiler.disable  # a trace of this call would bypass the plan
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _inside_a_step.get():  # the outer plan covers this model
            return self.__wrapped__(*args, **kwargs)
        return self.runner.run(args, kwargs)

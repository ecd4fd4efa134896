"""The callables through which a call reaches its plan.

A `Forward` stands in for a method, as an attribute of the instance. Other libraries assign to
`forward` too, and what they put there need not call what it replaced. So each module also has a
`Gate`, through which `module(...)` passes, and which puts a `Forward` back on top.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from autoremat.compat import _modules
from autoremat.run.runner import inside_a_step

if TYPE_CHECKING:
    from autoremat.run.attachment import Site

_COMPILE_INSTEAD = "Call autoremat.optimize(model, budget, compile=True) in place of torch.compile."
_not_compiled = torch.compiler.disable(reason=_COMPILE_INSTEAD)  # a trace would bypass the plan

# What trainers and TorchScript read from a method, to find its name, source and scope.
_OF_THE_METHOD = frozenset(
    ("__name__", "__qualname__", "__self__", "__code__", "__globals__", "__closure__")
) | {"_torchscript_modifier"}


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
    """Looks like the method that it wraps, and runs that under the site's plan."""

    def __init__(self, site: Site, replaced: Callable[..., Any] | None = None) -> None:
        self.site = site
        self.replaced = replaced
        """What the instance had under the method's name, in place of its class's method."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.site.plans_this_call():
            return self._run(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @_not_compiled
    def _run(self, args: Any, kwargs: Any) -> Any:
        return self.site.run(self.__wrapped__, args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.site.class_method() if self.replaced is None else self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this and binds it again, so that a copy runs on its own weights."""
        method = self.__wrapped__
        if not isinstance(method, types.MethodType) or self.site.method != "forward":
            raise AttributeError("__func__")
        return _planned(method.__func__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript asks `inspect.getfile` for the source, and that takes only functions."""
        asker = sys._getframe(1).f_back
        return types.FunctionType if asker and asker.f_code.co_name == "getfile" else Forward

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_METHOD:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A submodule that is copied by itself must not take the whole model along."""
        if self.site.travels_with_copies:
            return super().__reduce_ex__(protocol)
        if self.replaced is None:
            return getattr, (self.site.owner, self.site.method)
        return operator.getitem, ((self.replaced,), 0)


def _planned(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` for any module, which is planned if that module is optimized."""

    @functools.wraps(function)
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_as_written() or (site := site_of(module)) is None:
            return function(module, *args, **kwargs)
        return Forward(site, types.MethodType(function, module))(*args, **kwargs)

    return forward


class Gate:
    """Takes the calls of a module. Its hooks, such as FSDP's, stay outside the plan."""

    def __init__(self, site: Site, replaced: Callable[..., Any] | None) -> None:
        self.site = site
        self.replaced = replaced
        """What `Module.compile` made, if that was called."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.site.plans_this_call():
            self._cover()
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return _modules.call_with_hooks(self.site.owner, args, kwargs)

    @_not_compiled
    def _cover(self) -> None:
        self.site.cover()

    def __bool__(self) -> bool:
        """PEFT takes the attribute's truth to mean that the module is compiled."""
        return self.replaced is not None

    def __reduce__(self) -> Any:
        """Some modules, such as PyTorch's RNNs, copy all their attributes."""
        return type(None), ()


def site_of(module: object) -> Site | None:
    """The site to which a module's calls go."""
    gate = getattr(module, "__dict__", {}).get(_modules.CALL_OVERRIDE)
    return gate.site if isinstance(gate, Gate) else None

"""Gets a step's torch.fx graph from TorchDynamo, whole or not at all.

Dynamo's guards decide when a graph still applies, and its bytecode replays the Python side effects
after the graph has run. An exception from the graph therefore leaves no trace, which is how a step
is planned without being run, and how a wrong guess at a branch is taken back.
"""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import fx

from autoremat import _dynamo
from autoremat.errors import Untraceable

Graph = TypeVar("Graph")
Result = TypeVar("Result")

_numbers = itertools.count()

# Dynamo's cache hangs on a code object, where the cycle collector cannot see it. So what is stored
# there holds only an index, and finds everything else through these.
_on_trace: ContextVar[Callable[[fx.GraphModule, Sequence[Any]], int]] = ContextVar("on_trace")
_on_call: ContextVar[Callable[[int, Sequence[Any]], Any]] = ContextVar("on_call")


class Miss(Exception):
    """No graph traced so far applies to this call."""


class _Stop(Exception):
    """Carries a result out of a graph, past the side effects that would follow it."""


def _entry(function: Any, self: Any, args: Any, kwargs: Any) -> Any:
    if not _dynamo.is_tracing():
        raise Untraceable("TorchDynamo is switched off here")
    output = function(*args, **kwargs) if self is None else function(self, *args, **kwargs)
    return output, torch.empty(0)  # with no tensor work at all there would be no graph to stop at


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _dynamo.refuse_python_randomness()
    index = _on_trace.get()(module, inputs)
    return lambda *inputs: _on_call.get()(index, inputs)


class Tracer(Generic[Graph]):
    """One function's graphs, in a Dynamo cache that no other instance shares."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._graphs: list[Graph] = []
        code = _entry.__code__.replace(co_name=f"step_{next(_numbers)}")
        entry = types.FunctionType(code, dict(globals()))  # Dynamo adds each graph to the globals
        compiled = torch.compile(entry, backend=_backend, fullgraph=True)
        if isinstance(forward, types.MethodType):
            self._compiled = functools.partial(compiled, forward.__func__, forward.__self__)
        else:
            self._compiled = functools.partial(compiled, forward, None)
        weakref.finalize(self, _dynamo.reset_code, code).atexit = False

    def call(self, run: Callable[[Graph, Sequence[Any]], Any], args: Any, kwargs: Any) -> Any:
        """Call the function, with `run` in place of the graph that applies. Raises `Miss`."""
        try:
            return self._call(run, None, args, kwargs)
        except _dynamo.RecompileError:
            raise Miss from None

    def trace(
        self,
        build: Callable[[fx.GraphModule, Sequence[Any]], Graph],
        inspect: Callable[[Graph, Sequence[Any]], Result],
        args: Any,
        kwargs: Any,
    ) -> Result:
        """`inspect` the graph that applies, after a `build` if it is new, and run nothing.

        Raises `Untraceable`, also where the function itself would have raised.
        """

        def stop(graph: Graph, inputs: Sequence[Any]) -> None:
            raise _Stop(inspect(graph, inputs))

        try:
            with _dynamo.tracing_like_eager():
                self._call(stop, build, args, kwargs)
        except _Stop as stopped:
            return stopped.args[0]
        except _dynamo.TRACING_ERRORS as error:
            raise Untraceable(_reason(error)) from error
        raise AssertionError("the function ran without a graph")

    def _call(self, run: Any, build: Any, args: Any, kwargs: Any) -> Any:
        def on_trace(module: fx.GraphModule, inputs: Sequence[Any]) -> int:
            self._graphs.append(build(module, inputs))
            return len(self._graphs) - 1

        tracing = _on_trace.set(on_trace)
        calling = _on_call.set(lambda index, inputs: run(self._graphs[index], inputs))
        try:
            with _dynamo.settings(may_trace=build is not None):
                return self._compiled(args, kwargs)[0]
        finally:
            _on_trace.reset(tracing)
            _on_call.reset(calling)


def _reason(error: Exception) -> str:
    cause = _dynamo.cause(error)
    headline = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    line = _dynamo.user_line(cause)
    return f"{headline} ({line})" if line else headline

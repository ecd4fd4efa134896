"""Gets a step's torch.fx graph from TorchDynamo, whole or not at all.

Dynamo's guards decide when a graph still applies, and its bytecode replays the Python side effects
after the graph has run. An exception from the graph therefore leaves no trace, which is how a step
is planned without being run, and how a wrong guess at a branch is taken back.
"""

from __future__ import annotations

import enum
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

import torch
from torch import fx

from autoremat.capture.graphs import _dynamo
from autoremat.capture.graphs.reasons import needs_data, reason
from autoremat.capture.graphs.thread_state import modes_restored
from autoremat.errors import Untraceable
from autoremat.support.undo import undoing

Graph = TypeVar("Graph")
Result = TypeVar("Result")

_numbers = itertools.count()

# Dynamo's cache hangs on a code object, where the cycle collector cannot see it. So what is stored
# there holds nothing, and finds everything through these.
_on_trace: ContextVar[Callable[[fx.GraphModule, Sequence[Any]], None]] = ContextVar("on_trace")
_on_call: ContextVar[Callable[[Sequence[Any]], Any]] = ContextVar("on_call")


class Miss(Exception):
    """The graph does not apply to this call."""


class _Stop(Exception):
    """Carries a graph's inputs out of it, past the side effects that would follow."""


class Symbols(enum.IntEnum):
    """What becomes an input of a graph, once it has been seen to change."""

    NOTHING = 0
    SIZES = 1
    SIZES_AND_NUMBERS = 2


class History:
    """What the traces of one function have seen change. Its tracers share this."""

    def __init__(self) -> None:
        self.name = f"step_{next(_numbers)}"
        """Dynamo remembers sizes by the name of the code."""
        self.varying: set[str] = set()
        self._first: dict[str, float] = {}

    def varies(self, source: str, number: float) -> bool:
        """Note the value of a Python number, and tell whether it has ever had another."""
        if self._first.setdefault(source, number) != number:
            self.varying.add(source)
        return source in self.varying


def _entry(function: Any, self: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise Miss
    output = function(*args, **kwargs) if self is None else function(self, *args, **kwargs)
    return output, torch.empty(0)  # with no tensor work at all there would be no graph to stop at


def _backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    try:
        _on_trace.get()(module, inputs)
    except _dynamo.FAKE_TENSOR_ERRORS as error:
        raise Untraceable(needs_data(error)) from error
    return lambda *inputs: _on_call.get()(inputs)


class Tracer(Generic[Graph]):
    """One trace of a function, in a Dynamo cache that no other instance shares."""

    def __init__(self, forward: Callable[..., Any], history: History | None = None) -> None:
        self._history = history or History()
        self._target: tuple[Any, Any] = forward, None
        if isinstance(forward, types.MethodType):
            self._target = forward.__func__, forward.__self__
        code = _entry.__code__.replace(co_name=self._history.name)
        self._entry = types.FunctionType(code, dict(globals()))  # Dynamo adds its graph to these
        self._cached = _dynamo.without_tracing(self._entry)
        weakref.finalize(self, _dynamo.reset_code, code).atexit = False

    def trace(
        self,
        build: Callable[[fx.GraphModule, Sequence[Any]], Graph],
        inspect: Callable[[Graph, Sequence[Any]], Result],
        args: Any,
        kwargs: Any,
        symbols: Symbols = Symbols.SIZES_AND_NUMBERS,
    ) -> Result:
        """`build` the graph of this call and `inspect` it, and run nothing.

        Raises `Untraceable`, also where the function itself would have raised.
        """
        if torch.is_anomaly_enabled():
            raise Untraceable("anomaly detection is on")
        try:
            inputs = copy_context().run(self._trace, build, args, kwargs, symbols)
        except Miss:
            raise Untraceable("`torch.compile` is switched off here") from None
        except _dynamo.TRACING_ERRORS as error:
            raise Untraceable(reason(error)) from error
        return inspect(self._graph, inputs)

    def call(self, run: Callable[[Graph, Sequence[Any]], Any], args: Any, kwargs: Any) -> Any:
        """Call the function, with `run` in place of the graph. Raises `Miss`."""
        calling = _on_call.set(functools.partial(run, self._graph))
        try:
            return self._cached(*self._target, args, kwargs)[0]
        finally:
            _on_call.reset(calling)

    def inspect(
        self, inspect: Callable[[Graph, Sequence[Any]], Result], args: Any, kwargs: Any
    ) -> Result:
        """`inspect` the graph with this call's inputs, and run nothing. Raises `Miss`."""
        return inspect(self._graph, copy_context().run(self._inputs, self._cached, args, kwargs))

    def _trace(self, build: Any, args: Any, kwargs: Any, symbols: Symbols) -> Sequence[Any]:
        def on_trace(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
            self._graph: Graph = build(module, inputs)

        def varies(source: str, number: float) -> bool:
            return self._history.varies(source, number) and symbols is Symbols.SIZES_AND_NUMBERS

        _on_trace.set(on_trace)
        compiled = torch.compile(self._entry, backend=_backend, fullgraph=True)
        with undoing(), modes_restored(), _dynamo.tracing(varies, symbols >= Symbols.SIZES):
            return self._inputs(compiled, args, kwargs)

    def _inputs(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Sequence[Any]:
        _on_call.set(_stop)
        try:
            function(*self._target, args, kwargs)
        except _Stop as stopped:
            return stopped.args[0]
        raise AssertionError("the function ran without a graph")


def _stop(inputs: Sequence[Any]) -> None:
    raise _Stop(inputs)

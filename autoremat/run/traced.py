"""Finds, or traces, the graph that serves a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from autoremat.capture.graphs.dynamo import History, Miss, Symbols, Tracer
from autoremat.capture.graphs.frozen_weights import FrozenWeights
from autoremat.capture.graphs.labels import name_modules
from autoremat.capture.graphs.own_errors import contained
from autoremat.capture.graphs.returned_views import take_out_views
from autoremat.compat.stacks import trained_module
from autoremat.errors import Untraceable
from autoremat.plan.plan import Plan
from autoremat.planning.options import Options
from autoremat.run.graph import OtherBranch, TracedGraph
from autoremat.run.patience import Patience
from autoremat.run.session import Session

_MOST_GRAPHS = 32


class Executable(Protocol):
    """What runs, or plans, one Dynamo graph on its inputs."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]: ...

    def plan(self, inputs: Sequence[Any]) -> Plan: ...


GraphFactory = Callable[[fx.GraphModule, Sequence[Any], Session, Options], Executable]


class Traced:
    """One model's graphs. A call that none of them can serve raises `Untraceable`.

    A step that keeps needing new traces is refused too, but only where `fallback`, which plans a
    call as it would then be run, shows that it still fits.
    """

    def __init__(
        self,
        session: Session,
        forward: Callable[..., Any],
        options: Options,
        graph: GraphFactory = TracedGraph,
        fallback: Callable[[Any, Any], Plan] | None = None,
    ) -> None:
        self._session, self._forward, self._options = session, forward, options
        self._graph, self._patience = graph, Patience(session, fallback)
        self._history, self._symbols = History(), Symbols.SIZES_AND_NUMBERS
        self._tracers: dict[tuple[bool, ...], list[Tracer[Executable]]] = {}
        """The traces for each setting of the attention backends, the most recently used first."""

    def __call__(self, args: Any, kwargs: Any) -> Any:
        tracers = self._tracers.get(_attention_backends(), [])
        for tracer in tracers:
            with contextlib.suppress(Miss, OtherBranch):
                output = tracer.call(_run, args, kwargs)
                if tracer is not tracers[0]:
                    self._put_first(tracer)
                return output
        tracer, _ = self._trace(args, kwargs)
        return tracer.call(_run, args, kwargs)

    def plan(self, args: Any, kwargs: Any) -> Plan:
        """Plan this call, and run nothing."""
        for tracer in self._tracers.get(_attention_backends(), ()):
            with contextlib.suppress(Miss, OtherBranch), self._session.planning():
                return tracer.inspect(_plan, args, kwargs)
        return self._trace(args, kwargs)[1]

    def give_up(self, reason: str) -> None:
        """Count a failed trace of a call that turned out to be valid."""
        self._patience.failed(reason)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Tracer[Executable], Plan]:
        """Traces with symbols for what has changed, and with fewer of them if that fails."""
        self._patience.require(args, kwargs)
        *bolder, plainest = self._attempts()
        with self._session.planning():
            for symbols in bolder:
                with contextlib.suppress(Untraceable):
                    return self._trace_with(symbols, args, kwargs)
            return self._trace_with(plainest, args, kwargs)

    def _attempts(self) -> list[Symbols]:
        fewer = [symbols for symbols in reversed(Symbols) if symbols < self._symbols]
        return [self._symbols, *(fewer if self._tracers else ())]

    def _trace_with(
        self, symbols: Symbols, args: Any, kwargs: Any
    ) -> tuple[Tracer[Executable], Plan]:
        tracer = Tracer[Executable](self._forward, self._history)
        try:
            plan = tracer.trace(self._build, _plan, args, kwargs, symbols)
        except OtherBranch:
            raise Untraceable("it branches on data that it changes") from None
        self._symbols = symbols
        self._put_first(tracer)
        self._patience.succeeded(plan)
        return tracer, plan

    def _build(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Executable:
        with contained(runs_model=True):
            if (model := trained_module(self._session.model)) is not None:
                name_modules(module.graph, model)
            weights = FrozenWeights(module, inputs)
            # A view that is made later adds its gradient in another order.
            views = None if self._options.exact else take_out_views(weights.module)
            graph = weights.call(
                lambda plain: self._graph(weights.module, plain, self._session, self._options),
                inputs,
            )
            return _Rewritten(weights, graph, views)

    def _put_first(self, tracer: Tracer[Executable]) -> None:
        others = [x for x in self._tracers.get(_attention_backends(), ()) if x is not tracer]
        self._tracers[_attention_backends()] = [tracer, *others][:_MOST_GRAPHS]


@dataclass(frozen=True)
class _Rewritten:
    """A graph whose inputs and outputs were changed, behind those that Dynamo expects."""

    weights: FrozenWeights
    graph: Executable
    views: fx.GraphModule | None

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        outputs = self.weights.call(self.graph.run, inputs)
        return outputs if self.views is None else self.views.forward(*outputs)

    def plan(self, inputs: Sequence[Any]) -> Plan:
        return self.weights.call(self.graph.plan, inputs)


def _run(graph: Executable, inputs: Sequence[Any]) -> Sequence[Any]:
    return graph.run(inputs)


def _plan(graph: Executable, inputs: Sequence[Any]) -> Plan:
    return graph.plan(inputs)


def _attention_backends() -> tuple[bool, ...]:
    """Settings that choose a kernel while tracing, and that Dynamo does not guard."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()

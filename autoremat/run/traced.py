"""Finds, or traces, the graph that serves a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from autoremat.capture.dynamo import Miss, Tracer
from autoremat.errors import Untraceable
from autoremat.options import Options
from autoremat.plan import Plan
from autoremat.run.graph import Graph, OtherBranch
from autoremat.run.session import Session

_MOST_TRACES = 8  # a step that keeps changing is cheaper to record than to trace again
_FAILURE_COST = 3  # in traces


class Executable(Protocol):
    """What stands in for one graph of Dynamo's."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]: ...

    def plan(self, inputs: Sequence[Any]) -> Plan: ...


GraphFactory = Callable[[fx.GraphModule, Sequence[Any], Session, Options], Executable]


class Traced:
    """One model's graphs. A call that none of them can serve raises `Untraceable`."""

    def __init__(
        self,
        session: Session,
        forward: Callable[..., Any],
        options: Options,
        graph: GraphFactory = Graph,
    ) -> None:
        self._session, self._forward, self._options = session, forward, options
        self._graph = graph
        self._tracers: dict[tuple[bool, ...], list[Tracer[Executable]]] = {}
        self._traces_left = _MOST_TRACES
        self._refusal = "it keeps changing from call to call"

    def __call__(self, args: Any, kwargs: Any) -> Any:
        for tracer in self._tracers.get(_attention_backends(), ()):
            with contextlib.suppress(Miss, OtherBranch):
                return tracer.call(_run, args, kwargs)
        tracer, _ = self._trace(args, kwargs)
        return tracer.call(_run, args, kwargs)

    def plan(self, args: Any, kwargs: Any) -> Plan:
        """Plan this call, and run nothing."""
        return self._trace(args, kwargs)[1]

    def give_up(self, reason: str) -> None:
        """Count a failed trace of a call that turned out to be valid."""
        self._refusal = reason
        self._traces_left = self._traces_left - _FAILURE_COST if self._tracers else 0

    def _trace(self, args: Any, kwargs: Any) -> tuple[Tracer[Executable], Plan]:
        """Each tracer knows one way through the branches on data, for any given sizes."""
        if self._traces_left <= 0:
            raise Untraceable(self._refusal)
        with self._session.planning():
            known = self._tracers.get(_attention_backends(), [])
            for tracer in (*known, Tracer[Executable](self._forward)):
                with contextlib.suppress(OtherBranch):
                    plan = tracer.trace(self._build, _plan, args, kwargs)
                    if tracer not in known:
                        self._tracers[_attention_backends()] = [*known, tracer]
                    return tracer, plan
        raise Untraceable("it branches on data that it changes")

    def _build(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Executable:
        graph = self._graph(module, inputs, self._session, self._options)
        self._traces_left -= 1
        return graph


def _run(graph: Executable, inputs: Sequence[Any]) -> Sequence[Any]:
    return graph.run(inputs)


def _plan(graph: Executable, inputs: Sequence[Any]) -> Plan:
    return graph.plan(inputs)


def _attention_backends() -> tuple[bool, ...]:
    """Settings that choose a kernel while tracing, and that Dynamo does not guard."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()

"""Finds the graphs of a step, while the tape records their operators as it does any others."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.graphs._dynamo_frames import Segment
from autoremat.capture.graphs.derivatives import differentiated_inputs
from autoremat.capture.graphs.outputs import Seeds
from autoremat.capture.graphs.own_errors import contained
from autoremat.capture.tape import storages
from autoremat.compat import _torch
from autoremat.cost.lower import Sizes
from autoremat.errors import Untraceable
from autoremat.ir.calls import Ref
from autoremat.planning.options import Options
from autoremat.run.autograd import OutputHooks
from autoremat.run.deferred import has_deferred
from autoremat.run.graph import TracedGraph
from autoremat.run.programs import Usage
from autoremat.run.recorded.backward_checks import is_the_callers
from autoremat.run.recorded.ending import Turn
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.session import Session

log = logging.getLogger(__name__)

_SAVED_ITEM_BYTES = 4


class Graphs:
    """Traces each segment once, with its backward pass. `session` is not the model's, since the
    graphs are planned within parts of its budget."""

    def __init__(self, session: Session, options: Options) -> None:
        self.session, self._options = session, options
        self._traced: dict[Segment, TracedGraph | None] = {}

    def of(self, segment: Segment, inputs: Sequence[Any]) -> TracedGraph | None:
        """The segment's traced graph, or None if the segment has to run as it is written."""
        if segment not in self._traced:
            try:
                if not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
                    raise Untraceable("none of its inputs needs a gradient")
                if differentiated_inputs(segment.module):
                    raise Untraceable("it runs a backward pass, which may reach other segments")
                with self.session.planning(), contained(runs_model=True):
                    graph = TracedGraph(segment.module, inputs, self.session, self._options)
            except (Untraceable, RuntimeError):  # as for a write to an input with a history
                log.debug("a graph runs as it is written", exc_info=True)
                graph = None
            self._traced[segment] = graph
        return self._traced[segment]


class GraphCalls:
    """Receives the graphs of one forward pass from Dynamo, and measures what lies between them.

    `counted_bytes` adds up every activation that a graph reads or returns, and all that a gap
    saves. It is the same however the graphs run, so a later pass can be compared with the survey.
    """

    def __init__(self, run: RecordedPass, graphs: Graphs) -> None:
        self._run, self._graphs = weakref.proxy(run), graphs
        self.counted_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._activations: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The counted storages whose tensors have a `grad_fn`, and so were made by this pass."""
        self.has_traced = False

    def may_trace(self) -> bool:
        return self._is_in_the_open() and not has_deferred()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self.has_traced = True
        with self._run.suspended(), self._graphs.session.planning():
            yield

    def _is_in_the_open(self) -> bool:
        """Whether no checkpoint, custom `Function`, transform or mode expects to see operators."""
        return (
            self._run.is_innermost()
            and not (_torch.inside_custom_function() or _torch.inside_func_transform())
            and all(mode is self._run.tape for mode in _torch.dispatch_modes())
        )

    def _count(self, values: Sequence[Any]) -> None:
        for tensor in _dense(values):
            if (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self.counted_bytes += storage.nbytes()
                self._activations.update([storage] if tensor.grad_fn else [])

    def _count_saved(self, numel: int) -> None:
        self.counted_bytes += _SAVED_ITEM_BYTES * numel


@dataclass(eq=False)
class Visit:
    """One call of a graph."""

    segment: Segment
    counted_bytes: int
    """`GraphCalls.counted_bytes` when the graph starts, its inputs included."""
    graph: TracedGraph | None = None
    """None if the graph runs as it is written, and so counts as part of a gap."""
    inputs: Sequence[Any] = ()
    """The graph's inputs, with empty tensors in place of the activations."""
    sizes: Sizes = field(default_factory=dict)
    usage: Usage = field(default_factory=lambda: Usage(Seeds(frozenset())))
    output_bytes: dict[int, int] = field(default_factory=dict)
    """The storage of each output that is no view of an input. A mean loss may own a large one."""
    entries: range = range(0)
    nodes: range = range(0)
    """Its autograd nodes, counted from the pass's first."""


class GraphSurvey(GraphCalls):
    """Notes where each graph lies on the tape, while it runs operator by operator.

    `on_look` is called if a hook sees the gradient of an output that its own graph uses too. Such a
    graph would need a second plan, for which the division leaves no room.
    """

    def __init__(self, run: RecordedPass, graphs: Graphs, on_look: Callable[[], None]) -> None:
        super().__init__(run, graphs)
        self._on_look = on_look
        self.visits: list[Visit] = []
        self._handles = 0
        self._saved: dict[Visit, int] = {}
        """How many elements autograd saved inside each graph."""
        self._edges: dict[Visit, dict[tuple[int, int], int]] = {}
        """The position of each differentiable output, by its edge in the autograd graph."""
        self._witnesses: dict[Visit, list[storages.Witness]] = {}

    def run(self, segment: Segment, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self._is_in_the_open():
            return segment.module.forward(*inputs)
        run = self._run
        self._count_saved(before := sum(run.numels[self._handles :]))
        with run.suspended(), _torch.no_function_modes():
            self._count(inputs)
            visit = Visit(segment, self.counted_bytes, self._graphs.of(segment, inputs))
        entry, node = len(run.tape.entries), self._next_node()
        outputs = segment.module.forward(*inputs)
        visit.entries, visit.nodes = (
            range(entry, len(run.tape.entries)),
            range(node, self._next_node()),
        )
        self._saved[visit] = sum(run.numels[self._handles :]) - before
        self._handles = len(run.numels)
        self._count(outputs)
        self.visits.append(visit)
        if (graph := visit.graph) is not None:
            torch.clear_autocast_cache()  # a traced graph shares no cast with the code after it
            visit.sizes, visit.usage = graph.sizes(inputs), graph.usage(inputs)
            self._edges[visit] = {self._edge(outputs[at]): at for at in graph.outputs.order}
            with run.suspended():
                made = (at for at, x in enumerate(graph.step.outputs) if _is_new(x))
                visit.output_bytes = {at: outputs[at].untyped_storage().nbytes() for at in made}
                visit.inputs = [_emptied(x) if type(x) is Tensor else x for x in inputs]
                self._witnesses[visit] = list(map(storages.Witness, _dense(inputs)))
            for output in (outputs[at] for at in graph.outputs.order if graph.outputs.uses[at]):
                hook = functools.partial(_if_seen, OutputHooks(output), self._on_look)
                output.grad_fn.register_hook(hook)
            if any(inputs[index].requires_grad for index in graph.written_inputs):
                visit.graph = None  # autograd has to see the write
        return outputs

    def finish(self, turn: Turn) -> None:
        """Find which outputs of each graph get gradients, and which graphs must stay in a gap."""
        self._count_saved(sum(self._run.numels[self._handles :]))
        senders: dict[tuple[int, int], list[int]] = {x.edge: [-1] for x in turn.starts}
        for number, node in turn.own_nodes.items():
            for child, position in node.next_functions:
                if child is not None:
                    edge = _torch.sequence_number(child) - turn.nodes.start, position
                    senders.setdefault(edge, []).append(number)
        for visit, edges in self._edges.items():
            used = (e for e in edges if any(x not in visit.nodes for x in senders.get(e, ())))
            visit.usage = visit.usage._replace(seeds=Seeds(frozenset(edges[e] for e in used)))
            is_edited = any(witness.changed for witness in self._witnesses[visit])
            if is_edited or not (visit.usage.seeds.roots and visit.entries):
                visit.graph = None
        self._witnesses.clear()
        without = self.counted_bytes
        for visit in self.visits:  # what a graph saves as part of a gap counts as the gap's
            visit.counted_bytes += self.counted_bytes - without
            self._count_saved(self._saved[visit] if visit.graph is None else 0)

    def _next_node(self) -> int:
        return _torch.next_sequence_number() - self._run.first_node

    def _edge(self, output: Tensor) -> tuple[int, int]:
        return _torch.sequence_number(output.grad_fn) - self._run.first_node, output.output_nr


def _is_new(output: object) -> bool:
    return type(output) is Ref and not output.value.external


def _if_seen(hooks: OutputHooks, on_look: Callable[[], None], *_gradients: Any) -> None:
    if hooks.may_look(is_the_callers):
        on_look()


def _emptied(tensor: Tensor) -> Tensor:
    """An empty stand-in for an input. A later trace reads from it whether the input is a leaf."""
    with torch.enable_grad():
        empty = torch.empty(0, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
        return empty if tensor.is_leaf else empty.clone()


def _dense(values: Sequence[Any]) -> Iterator[Tensor]:
    return (x for x in values if type(x) is Tensor and storages.is_dense(x, fake=False))

"""Runs a backward pass with `create_graph=True` as the forward pass of one more planned step.

That step computes the gradients from the first one's inputs and the incoming gradients. It is
traced, chunked and solved like any other, so its own backward pass may create a graph in turn.

This repeats the forward pass, and leaves two steps for the last backward pass to go through. Most
callers ask for the gradient of a sum, whose incoming gradient is known beforehand. Once one has,
later calls of the model compute those gradients along with the outputs, in a single step.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from autoremat.capture.graphs._dynamo_patches import ignores_create_graph
from autoremat.capture.graphs.derivatives import Derivative, with_gradients, with_gradients_of_sum
from autoremat.capture.graphs.outputs import Seeds
from autoremat.capture.graphs.own_errors import contained
from autoremat.errors import BudgetError, Untraceable
from autoremat.run.autograd import make_older_than_next
from autoremat.run.executors import AutogradExecutor, FinishedExecutor
from autoremat.run.recorded_derivative import RecordedDerivative, recorder_for
from autoremat.run.reforward import tied_outputs, wanted_inputs
from autoremat.run.unplanned import allow_unplanned_graph

if TYPE_CHECKING:
    from autoremat.run.graph import Terms, TracedGraph
    from autoremat.run.passes import TracedPass

Derive = Callable[[fx.GraphModule, Derivative], fx.GraphModule]

_GRAD_MODE = (
    "create_graph=True reaches a custom backward that is once_differentiable, or that reads or "
    "sets the grad mode, and autoremat has traced it with gradients off. Later calls of this model "
    "are recorded instead, so run the step again."
)


class Derivatives:
    """The graphs that are derived from one graph, and what its callers are expected to ask for."""

    def __init__(self, graph: TracedGraph) -> None:
        self._graph = graph
        self.derived: dict[tuple[Derive, Derivative], TracedGraph] = {}
        self.expected: dict[tuple[bool, ...], Derivative | None] = {}
        """For each `_kind` of call, the derivative to compute ahead. It becomes None, and stays so,
        when a caller asks for another."""
        self._untraceable: dict[tuple[Derive, Derivative], str] = {}
        self.recorded = recorder_for(graph.session)

    def graph(
        self,
        derive: Derive,
        derivative: Derivative,
        inputs: Sequence[Any],
        expected: Collection[int],
    ) -> TracedGraph:
        """The graph that `derive` makes, traced on first use. Raises `Untraceable`.

        Its first plan expects gradients for the outputs at the positions `expected`.
        """
        source, session, key = self._graph, self._graph.session, (derive, derivative)
        if key in self._untraceable:
            raise Untraceable(self._untraceable[key])
        if (graph := self.derived.get(key)) is None:
            try:
                with session.planning(), source.ambient.restored(), contained(runs_model=True):
                    graph = source.like(derive(source.module, derivative), inputs, expected)
            except Untraceable as refusal:
                self._untraceable[key] = str(refusal)
                raise
            self.derived[key] = graph
        planner = session.planner
        if planner.budget.kind == "share" and planner.own_bytes and not graph.passes:
            # A share refers to the whole step, whose unplanned peak includes this derivative.
            share_bytes = int(planner.budget.amount * graph.baseline_peak_bytes(inputs))
            planner.own_bytes = max(planner.own_bytes, share_bytes)
        return graph

    def expect(self, derivative: Derivative, inputs: Sequence[Any]) -> None:
        """Have later calls of this kind compute the derivative along with their outputs."""
        self.expected.setdefault(self._kind(inputs), derivative)

    def start_ahead(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], TracedPass] | None:
        """Runs the forward pass together with the backward pass that is expected, if one is."""
        if not self.expected or not (derivative := self.expected.get(kind := self._kind(inputs))):
            return None
        count = len(self._graph.step.outputs)
        added = range(count, count + len(derivative.wanted))
        with contextlib.suppress(BudgetError, Untraceable):
            graph = self.graph(
                with_gradients_of_sum, derivative, inputs, [*derivative.roots, *added]
            )
            # The outputs' nodes will hold the gradients. A path back to them would be a cycle.
            if not graph.outputs.above(set(added).intersection(graph.outputs.order)):
                outputs, state = graph.start_alone(inputs)
                ahead = Ahead(derivative, list(outputs[count:]), self.expected, kind)
                for position in derivative.roots:
                    outputs[position].grad_fn.ahead = ahead
                state.ahead = weakref.ref(ahead)
                return outputs[:count], state
        self.expected[kind] = None
        return None

    def _kind(self, inputs: Sequence[Any]) -> tuple[bool, ...]:
        """Which inputs are leaves. A GAN's critic is differentiated where its samples are leaves,
        for the gradient penalty, and not where they come from the generator."""
        return tuple(inputs[index].is_leaf for index in self._graph.outputs.trainers)


class Ahead:
    """Gradients that a forward pass has computed before they were asked for."""

    def __init__(
        self,
        derivative: Derivative,
        gradients: list[Tensor | None],
        expected: dict[tuple[bool, ...], Derivative | None],
        kind: tuple[bool, ...],
    ) -> None:
        self._derivative, self._expected, self._kind = derivative, expected, kind
        self._gradients: list[Tensor | None] | None = gradients

    def take(self, asked: Derivative | None) -> list[Tensor | None] | None:
        """The gradients, once, if they are those `asked`. If not, later calls compute none."""
        gradients, self._gradients = self._gradients, None
        if gradients is not None and asked != self._derivative:
            self._expected[self._kind] = None
            return None
        return gradients


class Family:
    """The pass of one model call and the passes of its derivatives, which share one budget.

    Only the newest keeps saved tensors, and the others keep just their inputs. The last backward
    pass reaches the newest first, so the others leave room for the gradients that it makes.
    """

    def __init__(self, first: TracedPass) -> None:
        self._passes = weakref.WeakSet["TracedPass | RecordedDerivative"]([first])
        self._callers_bytes = 0
        self._gradient_bytes = 0

    def hold(self, nbytes: int) -> None:
        """The caller holds so much more until the step ends."""
        self._callers_bytes += nbytes

    def make_room(self, given: Sequence[Tensor]) -> int:
        """Drop all saved tensors, for a derivative with these incoming gradients. Returns the
        bytes that are still held."""
        self._callers_bytes += (given_bytes := sum(gradient.nbytes for gradient in given))
        for state in self._passes:
            state.shed()
            state.leave_free(given_bytes)
        return self._callers_bytes + sum(state.least_bytes() for state in self._passes)

    def add(self, newest: TracedPass | RecordedDerivative, gradient_bytes: int) -> None:
        """Have the earlier passes leave room for the outputs and the gradients of the `newest`."""
        more_bytes = max(0, gradient_bytes - self._gradient_bytes)
        self._gradient_bytes += more_bytes
        *_, previous = earlier = sorted(self._passes, key=lambda state: state.order)
        for state in earlier:
            is_covered = state is not previous  # it has room for the earlier gradients already
            gradients = more_bytes if is_covered else self._gradient_bytes
            state.leave_free(newest.least_bytes() + gradients)
        newest.family, newest.order = self, previous.order + 1
        self._passes.add(newest)


def differentiate(state: TracedPass, seeds: Seeds, given: Mapping[int, Tensor]) -> FinishedExecutor:
    """Finds differentiable gradients, all at once. A step that does not trace is recorded."""
    graph = state.graph
    if not graph.derivatives.derived and ignores_create_graph(graph.module):
        graph.refusal = "a custom backward that depends on the grad mode is differentiated"
        raise RuntimeError(_GRAD_MODE)
    if state.terms.allow_unplanned_graph:
        state.terms.allow_unplanned_graph()
        return AutogradExecutor(state, seeds, given)
    if state.inputs.swapped():  # the tape would go on reading the old data
        reason = "the data of a weight has been replaced since the forward pass"
        allow_unplanned_graph(graph.session, state.prepared.plan, reason)
        state.take_ahead(None)
        return AutogradExecutor(state, seeds, given)
    with contextlib.suppress(Untraceable):
        return _traced(state, seeds, given)
    make_older_than_next(state)
    recorder = RecordedDerivative(state, list(given.values()))
    executor = AutogradExecutor(state, seeds, given, recorder.run)
    recorder.join()
    return executor


def _traced(state: TracedPass, seeds: Seeds, given: Mapping[int, Tensor]) -> FinishedExecutor:
    """Raises `Untraceable` before it runs anything."""
    saved, derivatives = state.inputs, state.graph.derivatives
    roots = tuple(sorted(seeds.roots))
    replaced = tuple(sorted(seeds.stops.intersection(given)))
    incoming = [given[position] for position in (*roots, *replaced)]
    derivative = Derivative(
        roots,
        replaced,
        differentiable=tuple(gradient.requires_grad for gradient in incoming),
        wanted=wanted_inputs(state),
        stops=tuple(sorted(seeds.stops.difference(given))),
    )
    is_plain = not (seeds.stops or any(derivative.differentiable))
    is_of_sum = is_plain and all(bool(gradient.eq(1).all()) for gradient in incoming)
    gradients = state.take_ahead(derivative if is_of_sum else None)
    if gradients is None:
        copies = [gradient.clone(memory_format=torch.contiguous_format) for gradient in incoming]
        gradients = _run_derived(state, derivative, copies)
        if is_of_sum:
            derivatives.expect(derivative, saved.live)
    else:
        saved.require_unchanged(state.prepared.runnable.saved_inputs)
    return FinishedExecutor(derivative.wanted, derivative.stops, gradients)


def _run_derived(
    state: TracedPass, derivative: Derivative, given: Sequence[Tensor]
) -> list[Tensor | None]:
    make_older_than_next(state)
    ties = tied_outputs(state)
    derivative = derivative._replace(ties=tuple((at, tie.source) for at, tie in ties.items()))
    originals = [tie.original for tie in ties.values()]
    every = range(len(derivative.wanted) + len(derivative.stops))
    examples = [*state.inputs.live, *given, *originals]
    graph = state.graph.derivatives.graph(with_gradients, derivative, examples, every)
    held_bytes = state.family.make_room(given)
    state.graph.has_rerun = True
    inputs = [*_first_inputs(state), *given, *originals]

    def start(terms: Terms) -> tuple[Sequence[Any], TracedPass]:
        with terms.restored(held_bytes):
            return graph.start_alone(inputs, state.draws.copy())

    if state.claim:
        state.claim.expect(lambda: graph.baseline_peak_bytes(inputs))
    gradients, newest = state.planned(start)
    if graph.outputs.order:
        if state.claim:
            newest.join(state.claim, gradients)
        state.family.add(newest, sum(inputs[index].nbytes for index in graph.outputs.trainers))
    return list(gradients)


def _first_inputs(state: TracedPass) -> list[Any]:
    """The values that the forward pass saw, with the history of the caller's tensors."""
    saved, reads = state.inputs, state.prepared.runnable.program.forward.reads
    saved.require_same_contents(reads)
    inputs = saved.for_rerun(reads)
    for index in state.graph.outputs.trainers:
        connected = saved.live[index]
        if not connected.is_set_to(inputs[index]):
            connected = connected.view_as(connected)
            connected.data = inputs[index]
        inputs[index] = connected
    return inputs

"""One graph from Dynamo, traced and planned for the outputs that get gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor, fx, nn

from autoremat.budget import Budget
from autoremat.capture.graphs.ambient import Ambient
from autoremat.capture.graphs.derivatives import (
    differentiated_inputs,
    require_self_contained,
)
from autoremat.capture.graphs.exactness import require_eagers_gradients
from autoremat.capture.graphs.joint import Choose, Joint, trace_joint
from autoremat.capture.graphs.own_errors import contained
from autoremat.codegen.regions import straight_line
from autoremat.compat.gradient_hooks import freed_gradients
from autoremat.cost.lower import Sizes
from autoremat.cost.reserve import Reserve, current_reserve, reserving
from autoremat.errors import BudgetError, Untraceable
from autoremat.ir import operators
from autoremat.ir.step import Step, needed_for
from autoremat.passes.tidy import deciding
from autoremat.plan.plan import Plan
from autoremat.planning.options import Options
from autoremat.planning.portion import Portion
from autoremat.run.by_products import ByProducts
from autoremat.run.draws import Draws
from autoremat.run.higher_order import Derivatives
from autoremat.run.passes import TracedPass
from autoremat.run.programs import Prepared, Programs, Usage
from autoremat.run.recorded import Reach, Recorded
from autoremat.run.session import Session
from autoremat.run.weights import Weights

_WORTH_REPLANNING = 0.05  # added time, as a share of the step's
_NEGLIGIBLE_BYTES = 4 << 10  # a few scalars, for which every plan's margin has room


class OtherBranch(Exception):
    """The data takes another branch than the one that this graph followed."""


class TracedGraph:
    """One Dynamo graph, with its backward passes and their plans.

    Each forward pass is planned for the outputs that got gradients in the last backward pass.
    `expected` gives the positions of those to plan for at first. If one of them then gets no
    gradient, the plan still serves, provided that another output is computed from it.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        session: Session,
        options: Options,
        expected: Collection[int] = (),
    ) -> None:
        self.module, self.session, self._options = module, session, options
        if options.exact:
            require_eagers_gradients(module)
        joint = self._trace(inputs, lambda outputs: outputs.likely(expected))
        self.step, self.outputs, self.seeds = joint.step, joint.outputs, joint.seeds
        if self.outputs.order:
            _require_repeatable(self.step)
        if self.outputs.overlap:
            raise Untraceable("one of its differentiable outputs is a view of another")
        self.refusal: str | None = None
        """Why no further forward pass may run as this graph."""
        self.ambient = Ambient.now(self.step.device)
        self._conditions, self._outcomes = _conditions(self.step)
        handles = enumerate(self.step.inputs)
        self._symbols = {i: x for i, x in handles if isinstance(x, sympy.Symbol)}
        self._weights = Weights.of(session.model, [x for x in inputs if isinstance(x, Tensor)])
        self._joints = {Usage(self.seeds): joint}
        self._programs: dict[tuple[Usage, bool], Programs] = {}
        self.leaves = [index for index in self.outputs.trainers if inputs[index].is_leaf]
        self.trained = tuple(x for x in self.leaves if isinstance(inputs[x], nn.Parameter))
        self._is_whole_step = bool(self.outputs.scalars) or any(
            value.external for call in self.step.calls for value, _ in call.writes
        )
        """Whether the graph has a loss or updates buffers. If no plan fits, it is then refused at
        once, and not only when the backward pass starts."""
        self.by_products = ByProducts(self.step, self.outputs)
        self._differentiated = differentiated_inputs(module)
        self.derivatives = Derivatives(self)
        self._is_tight = False
        self.passes = 0
        self.has_rerun = False
        """Whether a backward pass has had to run the whole forward pass again."""

    @property
    def written_inputs(self) -> list[int]:
        """The inputs that it updates in place, by index."""
        written = {before for call in self.step.calls for before, _ in call.writes}
        return [index for index, x in enumerate(self.step.inputs) if x in written]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.start(inputs)[0]

    def start(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], TracedPass]:
        """Runs the forward pass. Returns its outputs, and what it keeps for the backward pass."""
        return self.derivatives.start_ahead(inputs) or self.start_alone(inputs)

    def start_alone(
        self, inputs: Sequence[Any], draws: Draws | None = None
    ) -> tuple[Sequence[Any], TracedPass]:
        """Like `start`, with no gradients computed ahead, and repeating the given `draws`."""
        sizes = self.sizes(inputs)
        usage, prepared, budget_bytes = self._claimed(inputs, sizes)
        terms = Terms(self, sizes, usage, current_reserve(), budget_bytes)
        state = TracedPass(terms, prepared, draws or Draws())
        outputs = state.forward(inputs)
        self.passes += 1
        if (claim := self.session.claim) and self.outputs.order:
            state.join(claim, outputs)
        return outputs, state

    def plan(self, inputs: Sequence[Any]) -> Plan:
        return self._claimed(inputs, self.sizes(inputs), fastest=True)[1].plan

    def baseline_peak_bytes(self, inputs: Sequence[Any]) -> int:
        """The peak of the unplanned step. Nothing is measured or solved."""
        programs = self.programs(self.usage(inputs), inputs)
        return programs.baseline_peak_bytes(self.sizes(inputs))

    def like(
        self, module: fx.GraphModule, inputs: Sequence[Any], expected: Collection[int]
    ) -> TracedGraph:
        """Another graph under the same budget and options."""
        return TracedGraph(module, inputs, self.session, self._options, expected)

    def programs(self, usage: Usage, inputs: Sequence[Any], rerun: bool = False) -> Programs:
        """The plans for this usage. A `rerun`'s forward pass makes only what backward needs."""
        if (found := self._programs.get((usage, rerun))) is None:
            joint = self._joint(Usage(usage.seeds, swapped=usage.swapped), inputs)
            joint = joint.releasing(usage.released).letting_go(usage.unheld)
            joint = joint.backward_only() if rerun else joint
            found = Programs(joint, self.session, self._options, self._weights)
            self._programs[usage, rerun] = found
        if found.joint.guards and not found.joint.holds_at(self.sizes(inputs)):
            raise Untraceable("its backward pass takes another branch at these sizes")
        return found

    def _joint(self, usage: Usage, inputs: Sequence[Any]) -> Joint:
        if usage not in self._joints:
            with self.session.planning(), self.ambient.restored(), contained():
                self._joints[usage] = self._trace(inputs, lambda _: usage.seeds, usage.swapped)
        return self._joints[usage]

    def _trace(self, inputs: Sequence[Any], choose: Choose, swapped: Sequence[int] = ()) -> Joint:
        return trace_joint(self.module, inputs, choose, self._options.compile, swapped)

    def usage(self, inputs: Sequence[Any]) -> Usage:
        if (claim := self.session.claim) and claim.adds_gradients:
            return Usage(self.seeds, self.trained)
        return Usage(self.seeds, freed_gradients(inputs, self.leaves))

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        return {symbol: inputs[index] for index, symbol in self._symbols.items()}

    def _claimed(
        self, inputs: Sequence[Any], sizes: Sizes, fastest: bool = False
    ) -> tuple[Usage, Prepared, int | None]:
        """A plan that fits beside the model's other waiting passes, and its usage and budget."""
        session = self.session
        if session.claim:
            session.claim.expect(lambda: self.baseline_peak_bytes(inputs))
        return session.planned(
            lambda: (*self._planned(inputs, sizes, fastest), session.planner.budget_bytes),
            self._is_whole_step,
        )

    def _planned(
        self, inputs: Sequence[Any], sizes: Sizes, fastest: bool = False
    ) -> tuple[Usage, Prepared]:
        """A plan, and whether it counts on the caller's dropping the outputs beside the loss.

        It does so under "min", if nothing else fits, or if the caller has dropped them before and
        keeping room for them would cost time.
        """
        holding, planner, others = self.usage(inputs), self.session.planner, self.by_products
        unheld = () if others.held or current_reserve().turn_bytes else others.positions(self.seeds)
        if not (
            unheld and others.matter(sizes, planner.budget_bytes or self._weights.trainable_bytes)
        ):
            return holding, self._prepared(inputs, sizes, holding, fastest)
        dropping = holding._replace(unheld=unheld)
        if planner.budget.kind == "min" or (others.held is False and self._is_tight):
            return dropping, self._prepared(inputs, sizes, dropping, fastest)
        try:
            prepared = self._prepared(inputs, sizes, holding, fastest)
        except BudgetError:
            self._is_tight = True
            with contextlib.suppress(BudgetError):
                return dropping, self._prepared(inputs, sizes, dropping, fastest)
            raise
        self._is_tight = (
            prepared.plan.extra_seconds > _WORTH_REPLANNING * prepared.plan.baseline_seconds
        )
        return holding, prepared

    def _prepared(
        self, inputs: Sequence[Any], sizes: Sizes, usage: Usage, fastest: bool = False
    ) -> Prepared:
        if self.refusal:
            raise Untraceable(self.refusal)
        require_self_contained(inputs, self._differentiated)
        if self._outcomes:
            found = self._conditions.forward([*inputs, *self.step.constants.values()])
            if tuple(map(bool, found)) != self._outcomes:
                raise OtherBranch
        prepared = self.programs(usage, inputs).at(sizes, fastest, inputs)
        self.session.latest = prepared.plan
        return prepared


@dataclass(frozen=True)
class Terms:
    """The sizes, usage and budget for which a forward pass was planned.

    Whatever its backward pass has to plan later keeps to the same.
    """

    graph: TracedGraph
    sizes: Sizes
    usage: Usage
    reserve: Reserve
    budget_bytes: int | None
    allow_unplanned_graph: Callable[[], None] | None = None
    """Given for a graph between breaks, whose part of the budget has no room for a backward pass
    with `create_graph=True`. It warns of that pass or refuses it, as for any recorded step."""

    def serve(self, usage: Usage) -> bool:
        """Whether the program that ran the forward pass can also run such a backward pass."""
        return not usage.swapped and self.graph.outputs.serves(self.usage.seeds, usage.seeds)

    def rerun(
        self, first: Prepared, usage: Usage, inputs: Sequence[Any], held_bytes: int
    ) -> Prepared:
        """A plan that runs the forward pass again, with room for `held_bytes` beside it.

        That is the `first` plan, if it has the room and serves this usage.
        """
        graph, session = self.graph, self.graph.session
        gained_bytes = (self.budget_bytes or first.plan.budget_bytes) - first.plan.budget_bytes
        fits = held_bytes <= max(first.spare_bytes, _NEGLIGIBLE_BYTES) + gained_bytes
        usage = usage._replace(unheld=())
        if fits and self.serve(usage) and usage.released == self.usage.released:
            return first
        # The plan of a derived graph describes more of the step than this graph's do.
        whole = [session.latest] if graph.derivatives.derived and session.latest else []
        with self.restored(held_bytes):
            prepared = graph.programs(usage, inputs, rerun=True).at(self.sizes, inputs=inputs)
        plans = [*whole, prepared.plan, first.plan]
        session.latest = max(plans, key=lambda plan: plan.budget_bytes)
        return prepared

    def recorded(self, function: Callable[[], Any], held_bytes: int) -> Any:
        """Calls `function` as a recorded step, in what the budget leaves beside `held_bytes`."""
        held_bytes += self.reserve.lasting_bytes
        limit = self.budget_bytes
        budget = Budget("min") if limit is None else Budget("bytes", limit - held_bytes)
        return Recorded(Session(function, budget), function, Reach.RETURNED)((), {})

    @contextlib.contextmanager
    def restored(self, held_bytes: int) -> Iterator[None]:
        """A context in which to plan under these terms, with `held_bytes` more in use.

        Nothing is reserved for the turn, since the caller's loss is done once backward has started.
        """
        session, before = self.graph.session, self.reserve
        reserve = Reserve(0, before.lasting_bytes + held_bytes, 0, before.deferred_bytes)
        planner, limit = session.planner, self.budget_bytes
        then = nullcontext() if limit == planner.budget_bytes else planner.within(Portion(limit))
        with session.lock, reserving(reserve), then:
            yield


def _require_repeatable(step: Step) -> None:
    """Raises `Untraceable` unless the forward pass can run a second time with the same result."""
    updated = {
        value for call in step.calls for pair in call.writes for value in pair if value.external
    }
    for call in needed_for(step.calls, step.results):
        again = operators.replayed(call)
        if again is None or (call.forward and not updated.isdisjoint(again.reads)):
            raise Untraceable("it computes with an input or a buffer that it also updates")


def _conditions(step: Step) -> tuple[fx.GraphModule, tuple[bool, ...]]:
    """A module that computes what the step branches on, and the outcomes that the trace saw."""
    conditions = [condition for condition, _ in step.branches]
    module = straight_line(deciding(step, conditions), [*step.inputs, *step.constants], conditions)
    return module, tuple(outcome for _, outcome in step.branches)

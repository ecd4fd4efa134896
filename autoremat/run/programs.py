"""The plans and programs of one traced step, for each set of input sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autoremat.capture.graphs.joint import Joint
from autoremat.capture.graphs.outputs import Outputs, Seeds
from autoremat.capture.graphs.own_errors import contained
from autoremat.codegen.regions import Program, rewrite
from autoremat.cost.lower import Lowering, Sizes
from autoremat.cost.reserve import current_reserve
from autoremat.cost.settings import backend_settings
from autoremat.ir.calls import Layout, Ref, Value
from autoremat.ir.externals import SMALL_BYTES
from autoremat.ir.step import INCOMING, evaluator
from autoremat.offload.transfers import Transfer
from autoremat.plan.plan import Plan
from autoremat.planning.adapt import Adapter
from autoremat.planning.baseline import Baseline
from autoremat.planning.choose import Chosen
from autoremat.planning.options import Options
from autoremat.planning.scheduler import offload_notes
from autoremat.run.session import Session
from autoremat.run.weights import Weights
from autoremat.solve import Schedule
from autoremat.solve.timeline import Timeline, highest_bytes

_REMEMBERED_SIZES = 64
_ALIGNMENT = 256  # bytes: the most on which a library's choice of kernel depends
_LARGEST_STACK_BYTES = 1 << 20  # above this, CUDA's allocator may hand out a much larger block


class Usage(NamedTuple):
    """How a caller runs the backward pass. Inputs are named by index."""

    seeds: Seeds
    released: tuple[int, ...] = ()
    """The inputs whose gradients a hook frees, as an optimizer in the backward pass does."""
    swapped: tuple[int, ...] = ()
    """The inputs whose `.data` has been replaced since the forward pass."""
    unheld: tuple[int, ...] = ()
    """The outputs, by position, that it lets go of before the backward pass."""


class Delivery(NamedTuple):
    """The inputs whose gradients one autograd node hands over."""

    trainers: frozenset[int]
    """The outputs whose gradients reach these inputs with no other output in between."""
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Runnable:
    """A program, with what it takes to join it to autograd and to guard its inputs from edits."""

    program: Program
    code: str
    seeds: Seeds
    deliveries: tuple[Delivery, ...]
    """In the order in which the gradients are completed. Inputs that get none come last."""
    copied: tuple[int, ...]
    """Inputs that are copied after the forward pass, since the caller is free to edit them."""
    stacked: tuple[tuple[int, ...], ...]
    """Likewise, but only a second forward pass would read these. Each group is copied as one."""
    written: tuple[int, ...]
    """Inputs that the forward pass updates, such as running statistics. A rerun gets copies."""
    exposed: frozenset[int]
    """The other tensor inputs. They are not copied, so an edit of one has to be noticed."""
    saved_inputs: tuple[int, ...]
    """The exposed inputs that eager's backward pass reads."""
    made: tuple[int, ...]
    """The outputs that have memory of their own."""
    saved: tuple[int, ...]
    """The outputs that eager's backward pass reads."""

    @classmethod
    def of(cls, program: Program, lowering: Lowering, joint: Joint) -> Runnable:
        step, saved = lowering.step, joint.step.saved
        overwritten = {before for call in step.calls for before, _ in call.writes}
        inputs = {i: x for i, x in enumerate(step.inputs) if type(x) is Value}
        copied = tuple(i for i, x in inputs.items() if x in lowering.protection.copied)
        written = tuple(i for i, x in inputs.items() if x in overwritten)
        exposed = frozenset(inputs).difference(copied, written)
        read = {index for region in program.backward for index in region.reads}
        stacked = tuple(_stacks({i: inputs[i].layout for i in copied if i not in read}))
        outputs = {i: x.value for i, x in enumerate(joint.step.outputs) if type(x) is Ref}
        return cls(
            program,
            program.code,
            joint.seeds,
            _deliveries(program, joint.outputs),
            tuple(sorted(set(copied).difference(*stacked))),
            stacked,
            written,
            exposed,
            saved_inputs=tuple(i for i in sorted(exposed) if joint.step.inputs[i] in saved),
            made=tuple(i for i, value in outputs.items() if not value.external),
            saved=tuple(i for i, value in outputs.items() if value in saved),
        )


@dataclass(frozen=True)
class Prepared:
    """The plan and the program of a step, for one set of sizes."""

    plan: Plan
    runnable: Runnable
    incoming: Mapping[int, Layout]
    """For each output that takes a gradient, the layout in which the program reads it."""
    spare_bytes: int
    """What the plan leaves of its budget."""
    holdable_bytes: float
    """How much of the outputs the caller may still hold when the backward pass starts."""

    @property
    def needed_bytes(self) -> int:
        return self.plan.budget_bytes - max(0, self.spare_bytes)


class Programs:
    """Plans one `Joint`. Sizes that were seen lately cost one lookup."""

    def __init__(self, joint: Joint, session: Session, options: Options, weights: Weights) -> None:
        self.joint, self._session, self._options, self._weights = joint, session, options, weights
        self._adapter = Adapter(joint, session.planner, options)
        self._shaping = tuple(joint.step.size_symbols)  # other numbers need no plan of their own
        self._prepared: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._runnables: dict[Hashable, Runnable] = {}
        self._baseline: Baseline | None = None
        self._saved_bytes: dict[Hashable, int] = {}

    def at(self, sizes: Sizes, fastest: bool = False, inputs: Sequence[object] = ()) -> Prepared:
        """The plan for these sizes, under the present budget, reserve and backend settings.

        Raises `BudgetError`. A known schedule is taken if it fits, unless only the budget is new
        and `fastest` is set. Measuring may read the `inputs`, to save making tensors of their size.
        """
        if (prepared := self._prepared.get(self._key(sizes))) is None:
            with self._session.planning(), contained():
                prepared = self._prepare(sizes, fastest, inputs)
                self._prepared[self._key(sizes)] = prepared  # a share has now become bytes
                if len(self._prepared) > _REMEMBERED_SIZES:
                    self._prepared.popitem(last=False)
        return prepared

    def baseline_peak_bytes(self, sizes: Sizes) -> int:
        costs = self._session.costs(self.joint.step.device)
        return highest_bytes(self._adapter.baseline(sizes, costs))

    def saved_bytes(self, sizes: Sizes) -> int:
        """What the unplanned forward pass keeps, apart from its outputs."""
        if (key := tuple(map(sizes.get, self._shaping))) not in self._saved_bytes:
            costs = self._session.costs(self.joint.step.device)
            self._baseline = self._baseline or Baseline(self.joint, sizes, costs)
            self._saved_bytes[key] = self._baseline.saved_bytes(sizes)
        return self._saved_bytes[key]

    def _key(self, sizes: Sizes) -> Hashable:
        portion = self._session.planner.portion
        return *map(sizes.get, self._shaping), current_reserve(), backend_settings(), portion

    def _prepare(self, sizes: Sizes, fastest: bool, inputs: Sequence[object]) -> Prepared:
        costs = self._session.costs(self.joint.step.device)
        costs.lend(inputs)
        adapted = self._adapter.choose(sizes, costs, fastest)
        for schedule in adapted.ladder:
            self._runnable(adapted.choice.lowering, schedule)
        return self._conclude(adapted.choice, sizes, adapted.baseline)

    def _conclude(self, choice: Chosen, sizes: Sizes, baseline: Timeline) -> Prepared:
        lowering, solution, planner = choice.lowering, choice.solution, self._session.planner
        if not choice.fits:
            raise planner.refuse(choice.problem, solution, choice.slack_bytes)
        runnable = self._runnable(lowering, solution.schedule, choice.transfers)
        seconds = sum(op.seconds for op in choice.problem.ops)
        rewriting_seconds = seconds * max(0.0, 1 - 1 / choice.overhead)
        plan = self._session.conclude(
            choice.problem,
            replace(
                solution,
                extra_seconds=solution.extra_seconds + rewriting_seconds,
                bound_seconds=solution.bound_seconds + rewriting_seconds,
            ),
            costs=lowering.costs,
            capture="traced",
            baseline_peak_bytes=highest_bytes(baseline),
            baseline_timeline=baseline,
            baseline_seconds=seconds - rewriting_seconds,
            weights=self._weights,
            slack_bytes=choice.slack_bytes,
            notes=(*lowering.step.notes, *offload_notes(choice.problem, choice.transfers)),
            code=runnable.code,
        )
        evaluate, calls = evaluator(sizes), lowering.step.calls
        incoming = {c.args[0]: c.makes[0].layout.at(evaluate) for c in calls if c.func is INCOMING}
        spare_bytes = plan.budget_bytes - planner.needed_bytes(plan.peak_bytes, choice.slack_bytes)
        return Prepared(plan, runnable, incoming, spare_bytes, choice.holdable_bytes)

    def _runnable(
        self, lowering: Lowering, schedule: Schedule, transfers: tuple[Transfer, ...] = ()
    ) -> Runnable:
        key = lowering, schedule, transfers
        if key not in self._runnables:
            trainable_bytes = self._weights.trainable_bytes
            program = rewrite(lowering, schedule, transfers, trainable_bytes=trainable_bytes)
            self._runnables[key] = Runnable.of(program, lowering, self.joint)
        return self._runnables[key]


def _stacks(layouts: Mapping[int, Layout]) -> Iterator[tuple[int, ...]]:
    """Groups of inputs to copy with one `torch.stack`, which is quicker than a copy of each.

    Every row of such a stack is aligned, and it takes no more memory than separate copies.
    """
    alike: dict[Layout, list[int]] = {}
    for index, layout in layouts.items():
        nbytes = layout.span_bytes
        fits = isinstance(nbytes, int) and 0 < nbytes <= SMALL_BYTES and nbytes % _ALIGNMENT == 0
        if fits and layout.is_contiguous:
            alike.setdefault(layout, []).append(index)
    for layout, indices in alike.items():
        count = _LARGEST_STACK_BYTES // layout.span_bytes
        yield from (tuple(indices[at : at + count]) for at in range(0, len(indices), count))


def _deliveries(program: Program, outputs: Outputs) -> tuple[Delivery, ...]:
    delivered = [region.delivers for region in program.backward]
    others = sorted(set(outputs.trainers).difference(*delivered))
    found: list[Delivery] = []
    for indices in (*delivered, others):
        groups: dict[frozenset[int], list[int]] = {}
        for index in indices:
            groups.setdefault(outputs.trainers[index], []).append(index)
        found += (Delivery(trainers, tuple(group)) for trainers, group in groups.items())
    return tuple(found)

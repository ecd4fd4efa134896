"""Plans each call that an export serves: both modes, and each batch size up to the example's.

The batch size is traced as a symbol, so one plan serves many sizes, with a peak that shrinks with
the batch. It does not serve them all: PyTorch treats a size of one apart, and picks some kernels by
size. So the largest size that is still open is traced next, until none is left.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch import nn

from autoremat.capture.graphs.joint import Joint
from autoremat.capture.graphs.lifetimes import Lifetimes
from autoremat.capture.graphs.outputs import Seeds
from autoremat.cost.costs import Costs
from autoremat.errors import BudgetError, Untraceable
from autoremat.exporting.examples import Examples
from autoremat.exporting.trace import Trace, trace
from autoremat.ir.calls import Value
from autoremat.ir.step import Step, evaluator, needed_for
from autoremat.planning.choose import Chooser, Chosen
from autoremat.planning.options import Options
from autoremat.planning.planner import Planner
from autoremat.run.forward import as_written
from autoremat.run.weights import Weights, require_same_model

log = logging.getLogger(__name__)

_MOST_TRACES = 8  # in each mode


@dataclass
class Planned:
    """One plan of an export, with the modes and the batch sizes that it serves."""

    trace: Trace
    choice: Chosen
    modes: list[str]
    batches: list[int]

    @property
    def forward_only(self) -> bool:
        """Whether the backward pass was left out, for want of room."""
        return bool(self.trace.joint.step.gradients) and not self.choice.lowering.step.gradients


@dataclass(frozen=True)
class Gap:
    """Smaller batches that have no plan."""

    mode: str
    batches: list[int]
    reason: str


@dataclass
class Cover:
    """All the plans of an export, and the batch sizes that have none."""

    examples: Examples
    budget_bytes: int = 0
    plans: list[Planned] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


def cover(model: nn.Module, examples: Examples, options: Options) -> Cover:
    """The plans for training and evaluation, at each batch size up to the example's.

    Raises `Untraceable` or `BudgetError` if a mode has no plan for the example's own size.
    """
    coverer = _Coverer(model, examples, options)
    with _as_written(model):
        if not model.training:  # or else it trains as it stands, with any layers held in eval mode
            model.train()
        coverer.cover_mode("train")
        model.eval()
        try:
            coverer.cover_mode("eval")
        except Untraceable as refusal:
            raise Untraceable(f"in eval mode, {refusal}") from refusal
    found = coverer.found
    for name in dict.fromkeys(name for plan in found.plans for name in plan.trace.omitted):
        log.warning("The export returns None in place of the model's %s.", name)
    if any(plan.choice.lowering.step.bystanders for plan in found.plans):
        log.warning("To fit the budget, the export takes gradients only from the scalar output.")
    if any(plan.forward_only for plan in found.plans):
        log.warning("To fit the budget, the export takes no gradients in eval mode.")
    return found


@contextlib.contextmanager
def _as_written(model: nn.Module) -> Iterator[None]:
    """Runs the original code of every optimized module, and afterwards puts the modes back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with as_written():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class _Planner(Planner):
    """Leaves room for the copies that an export makes of its inputs and buffers."""

    copied_bytes = 0

    def needed_bytes(self, peak_bytes: int, slack_bytes: int = 0) -> int:
        return super().needed_bytes(peak_bytes, slack_bytes + self.copied_bytes)

    def room_bytes(self, slack_bytes: int = 0) -> int | None:
        return super().room_bytes(slack_bytes + self.copied_bytes)


class _Coverer:
    def __init__(self, model: nn.Module, examples: Examples, options: Options) -> None:
        self.model, self.weights = model, Weights.of(model)
        self.options = replace(options, compile=False, offload=False)  # neither runtime has these
        require_same_model(options.saved, self.weights)
        self.found = Cover(examples)
        self.planner = _Planner(options.budget, options.saved, options.manual)
        self.costs: dict[torch.device, Costs] = {}
        self.any_data = False

    def cover_mode(self, mode: str) -> None:
        full = self.found.examples.batch_size
        missing = list(range(1, full + 1))
        for traces_left in reversed(range(_MOST_TRACES)):
            try:
                covered = set(self._plan(mode, missing).batches)
            except (Untraceable, BudgetError) as error:
                if missing[-1] == full:
                    raise
                return self._give_up(mode, missing, str(error))
            one_by_one = len(covered) == 1 and full not in covered
            missing = [size for size in missing if size not in covered]
            if not missing:
                return None
            if one_by_one and len(missing) > traces_left:
                break
        return self._give_up(mode, missing, "the model's code differs for each batch size")

    def _give_up(self, mode: str, batches: list[int], reason: str) -> None:
        self.found.gaps.append(Gap(mode, batches, f"{reason.rstrip('.')}."))
        sizes = f"{batches[0]} to {batches[-1]}" if len(batches) > 1 else batches[0]
        log.warning("The export takes no batch of %s in %s mode: %s", sizes, mode, reason)

    def _plan(self, mode: str, missing: list[int]) -> Planned:
        """A plan for the largest of the `missing` sizes, and for as many others as it can serve."""
        if len(missing) > 1:
            with contextlib.suppress(Untraceable, BudgetError):  # a fixed size may still do
                return self._plan_trace(mode, missing, self._trace(missing[-1], varying=True))
        return self._plan_trace(mode, missing, self._trace(missing[-1], varying=False))

    def _trace(self, batch_size: int, varying: bool) -> Trace:
        examples = self.found.examples
        traced = trace(self.model, examples.resized(batch_size, varying), self.any_data)
        if not self.any_data and _branches_on_inputs(traced.joint.step):
            self.any_data = True
            return self._trace(batch_size, varying)
        if traced.varying and not self.found.plans:  # a mask may have the batch's size by chance
            fixed = {x for x in traced.operands if isinstance(x, str)} - set(traced.varying)
            batched = tuple(name for name in examples.batched if name not in fixed)
            self.found.examples = replace(examples, batched=batched)
        return traced

    def _plan_trace(self, mode: str, missing: list[int], traced: Trace) -> Planned:
        batches = list(filter(traced.holds_for, missing))
        for known in self.found.plans:
            if known.batches == batches and _alike(known.trace, traced):
                known.modes.append(mode)
                return known
        self.found.plans.append(
            Planned(traced, self._choose(mode, traced, missing[-1]), [mode], batches)
        )
        return self.found.plans[-1]

    def _choose(self, mode: str, traced: Trace, batch_size: int) -> Chosen:
        """Plan for gradients from every output, or else from the loss alone, or else for none."""
        planner, kind = self.planner, self.options.budget.kind
        if traced.loss_only and kind == "share" and planner.budget_bytes is None:
            self._solve(traced.loss_only, batch_size)  # a share is of the step that users run
        inference = _without_backward(traced.joint) if mode == "eval" else None
        for joint in filter(None, (traced.joint, traced.loss_only, inference)):
            choice = self._solve(joint, batch_size)
            if kind == "min":  # the least in which every plan fits
                needed_bytes = planner.needed_bytes(choice.solution.peak_bytes, choice.slack_bytes)
                planner.budget_bytes = max(planner.budget_bytes or 0, needed_bytes)
            if kind == "min" or choice.fits:
                self.found.budget_bytes = planner.budget_bytes or 0
                return choice
        raise planner.refuse(choice.problem, choice.solution, choice.slack_bytes)

    def _solve(self, joint: Joint, batch_size: int) -> Chosen:
        sizes = {x: batch_size for x in joint.step.inputs if isinstance(x, sympy.Symbol)}
        costs = self.costs.setdefault(joint.step.device, Costs(joint.step.device))
        updated_bytes = sum(evaluator(sizes)(x.nbytes) for x in updated_then_read(joint.step))
        self.planner.copied_bytes = self.found.examples.copied_bytes + updated_bytes
        chooser = Chooser(joint, sizes, costs, self.planner, self.options)
        return chooser.choose()


def updated_then_read(step: Step) -> set[Value]:
    """The inputs that the forward pass updates and then reads, such as a spectral norm's vectors.

    A recomputation reads copies of them, since another forward pass may have updated them again.
    """
    first: dict[Value, Value] = {}
    found: set[Value] = set()
    for call in (call for call in step.calls if call.forward):
        found.update(first[value] for value in call.reads if value in first)
        first |= {new: first.get(old, old) for old, new in call.writes if old.external}
    return found


def _without_backward(joint: Joint) -> Joint:
    calls = tuple(call for call in joint.step.calls if call.forward)
    step = replace(joint.step, calls=calls, gradients={}, saved=frozenset())
    return Joint(step, Lifetimes({}, {}), step, joint.outputs, Seeds(frozenset()))


def _alike(first: Trace, second: Trace) -> bool:
    """Whether two traces are the same computation, as train and eval mode often are."""
    return (
        first.code == second.code
        and first.outline == second.outline
        and all(
            a is b or (not isinstance(a, torch.Tensor) and a == b)
            for a, b in zip(first.operands, second.operands, strict=True)
        )
    )


def _branches_on_inputs(step: Step) -> bool:
    conditions = [condition.value for condition, _ in step.branches]
    read = (value for call in needed_for(step.calls, conditions) for value in call.reads)
    return not set(step.inputs).isdisjoint((*conditions, *read))

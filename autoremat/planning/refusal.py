"""Why no plan fits a budget and what would help, in the user's terms. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoremat.budget import format_bytes
from autoremat.errors import BudgetError, module_phrase
from autoremat.plan.footprint import Footprint
from autoremat.solve.problem import Op, Problem, Schedule
from autoremat.solve.simulate import simulate

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_UNPLANNED_GRAPH = "A backward pass with create_graph=True cannot be planned here, because"
_WHOLE_FUNCTION = "call `torch.autograd.grad` inside a function, and optimize that function"

STOPPED_CALL = (
    "It was stopped before it took that, and may need more further on. It cannot be split into "
    "chunks, so shrink its batch or raise the budget."
)


@dataclass(frozen=True)
class Cause:
    """A sentence that says what takes the memory, and a clause that says how to need less."""

    fact: str
    remedy: str = ""


def of_graph(
    problem: Problem, smallest: Schedule, budget_bytes: int, needed_bytes: int
) -> BudgetError:
    """For a graph file, which has ops and costs but no model behind it."""
    return BudgetError(_shortfall(problem, smallest, budget_bytes, needed_bytes), needed_bytes)


def of_step(
    problem: Problem,
    smallest: Schedule,
    budget_bytes: int,
    needed_bytes: int,
    found: Sequence[Cause],
) -> BudgetError:
    """For a budget that bounds the step alone."""
    remedies = ["raise the budget", 'use "min"', *(cause.remedy for cause in found)]
    remedies += ["shrink the batch"] * (gradient_bytes(problem) < budget_bytes)
    opening = _shortfall(problem, smallest, budget_bytes, needed_bytes)
    return _error(opening, found, remedies, needed_bytes)


def of_total(
    problem: Problem,
    smallest: Schedule,
    footprint: Footprint,
    step_bytes: int,
    found: Sequence[Cause],
) -> BudgetError:
    """For a total that leaves less than the `step_bytes` of the smallest plan."""
    assert footprint.total_bytes is not None
    needed_bytes = footprint.peak_bytes(step_bytes)
    opening = _shortfall(problem, smallest, footprint.total_bytes, needed_bytes, " in total")
    if culprit := _culprit(footprint):
        return _error(opening, [culprit, _contents(footprint)], [culprit.remedy], needed_bytes)
    step = Cause(f"The forward and backward passes take {format_bytes(step_bytes)} more.")
    remedies = [*(cause.remedy for cause in found), "shrink the batch", "allow a larger total"]
    return _error(opening, [_contents(footprint), step, *found], remedies, needed_bytes)


def of_update(footprint: Footprint, step_bytes: int) -> BudgetError:
    """For a total that is too small for the optimizer's step. A plan takes `step_bytes`."""
    culprit = _culprit(footprint)
    assert culprit is not None and footprint.total_bytes is not None
    asked, needed = _told_apart(footprint.total_bytes, footprint.updating_bytes)
    opening = f"Cannot fit {asked} in total. The optimizer's step needs {needed}."
    needed_bytes = footprint.peak_bytes(step_bytes)
    return _error(opening, [culprit, _contents(footprint)], [culprit.remedy], needed_bytes)


def of_work(
    what: str, needed_bytes: int, budget_bytes: int, footprint: Footprint | None, advice: str
) -> BudgetError:
    """For work that turns out too large while it runs. `what` is the subject of a sentence."""
    scope, contents = "", ""
    if footprint and footprint.total_bytes:
        needed_bytes, budget_bytes = footprint.peak_bytes(needed_bytes), footprint.total_bytes
        scope, contents = " in total", f" {_contents(footprint).fact}"
    return BudgetError(
        f"{what} needs {_exactly(needed_bytes)}{scope}, and the budget is "
        f"{_exactly(budget_bytes)}.{contents} {advice}",
        needed_bytes,
    )


def without_gradients(error: BudgetError) -> BudgetError:
    """The same refusal, of a call under `no_grad`."""
    opening = "This call is made without gradients, as in evaluation."
    return BudgetError(f"{opening} {error}", error.minimum_bytes)


def of_passes(budget_bytes: int, own_bytes: int, others_bytes: int) -> BudgetError:
    """For a pass whose smallest plan takes `own_bytes`, beside others that await backward."""
    needed_bytes = own_bytes + others_bytes
    return BudgetError(
        f"Cannot fit {format_bytes(budget_bytes)}. The budget covers all the forward passes that "
        f"await a backward pass, and those so far need {_exactly(needed_bytes)}. The smallest plan "
        f"for one needs {format_bytes(own_bytes)}, and the inputs, outputs and gradients of the "
        f'others take {format_bytes(others_bytes)}. Raise the budget, use "min", shrink the batch '
        "or call backward() sooner. Make a call that is only logged under torch.no_grad().",
        needed_bytes,
    )


def of_share(fraction: float, share_bytes: int, needed_bytes: int) -> BudgetError:
    """For a share that is still too small when all the step's forward passes have run."""
    return BudgetError(
        f"Cannot fit {format_bytes(share_bytes)}, which is {fraction:.0%} of this step's unplanned "
        f"peak. The smallest plan found needs {_exactly(needed_bytes)}. Raise the budget or use "
        '"min".',
        needed_bytes,
    )


def of_unplanned_graph(reason: str, budget_bytes: int, needed_bytes: int) -> BudgetError:
    """For a backward pass with `create_graph=True` that cannot be planned, for this `reason`."""
    return BudgetError(
        f"Cannot fit {format_bytes(budget_bytes)}. {_UNPLANNED_GRAPH} {reason}. Without a plan it "
        f"needs at least {format_bytes(needed_bytes)}. Raise the budget, or {_WHOLE_FUNCTION}.",
        needed_bytes,
    )


def unplanned_graph_warning(reason: str) -> str:
    """For such a pass that is allowed to run."""
    return f"{_UNPLANNED_GRAPH} {reason}. To keep it inside autoremat's budget, {_WHOLE_FUNCTION}."


def _exactly(nbytes: int) -> str:
    return f"{format_bytes(nbytes)} ({nbytes:,} bytes)"


def _culprit(footprint: Footprint) -> Cause | None:
    """What takes the device over its total at any batch size, adding up from the weights on."""
    fewer, held_bytes = "train fewer weights, as with LoRA", 0
    for nbytes, what, remedy in (
        (footprint.weight_bytes, "The weights alone", "quantize or shard them"),
        (footprint.gradient_bytes, "The weights and their gradients", f"{fewer}, or shard them"),
        (
            footprint.state_bytes,
            "The weights, their gradients and the optimizer state",
            f"use an optimizer with less state, {fewer}, or shard them",
        ),
        (footprint.other_bytes, "The device's other tensors", "free them, or allow a larger total"),
        (
            footprint.update_bytes,
            "The temporaries of the optimizer's step",
            "give the optimizer fused=True or foreach=False, or allow a larger total",
        ),
    ):
        if (held_bytes := held_bytes + nbytes) > (footprint.total_bytes or 0):
            return Cause(f"{what} do not fit.", remedy)
    return None


def _contents(footprint: Footprint) -> Cause:
    parts = {
        "their gradients": footprint.gradient_bytes,
        f"the optimizer state of {footprint.optimizer}": footprint.state_bytes,
        "its step's temporaries": footprint.update_bytes if footprint.state_bytes else 0,
        "other tensors": footprint.other_bytes,
    }
    listed = "".join(f", {name} {format_bytes(size)}" for name, size in parts.items() if size)
    return Cause(f"The weights take {format_bytes(footprint.weight_bytes)}{listed}.")


def _error(
    opening: str, found: Sequence[Cause], remedies: list[str], minimum_bytes: int
) -> BudgetError:
    sentences = opening, *(cause.fact for cause in found), _advice(list(filter(None, remedies)))
    return BudgetError(" ".join(sentences), minimum_bytes)


def _shortfall(
    problem: Problem, smallest: Schedule, budget_bytes: int, minimum_bytes: int, scope: str = ""
) -> str:
    """What was asked, what it would take, and where in the model."""
    asked, needed = _told_apart(budget_bytes, minimum_bytes)
    return (
        f"Cannot fit {asked}{scope}. The smallest plan found needs {needed} "
        f"({minimum_bytes:,} bytes), peaking in {_place(_peak_op(problem, smallest))}."
    )


def causes(problem: Problem, smallest: Schedule, minimum_bytes: int) -> Iterator[Cause]:
    """The large parts of the smallest peak that no schedule can avoid."""
    new_bytes = gradient_bytes(problem)
    outputs = [problem.tensor_bytes[tensor] for tensor in problem.outputs]
    if 2 * new_bytes > minimum_bytes:
        fact = f"The new gradients alone take {format_bytes(new_bytes)}."
        yield Cause(fact, "train fewer weights")
    if 6 * sum(outputs) > minimum_bytes:  # with their gradients, a third of it
        several = 4 * max(outputs) < 3 * sum(outputs)
        yield Cause(
            f"What the model returns takes {format_bytes(sum(outputs))}, and must exist whole.",
            "turn off outputs that you do not use" if several else "",
        )
    workspace_bytes = _peak_op(problem, smallest).workspace_bytes
    if 2 * workspace_bytes > minimum_bytes:
        yield Cause(f"Temporaries there take {format_bytes(workspace_bytes)}.")


def gradient_bytes(problem: Problem) -> int:
    return sum(problem.tensor_bytes[t] for t in set(problem.results) - problem.outputs)


def _advice(remedies: list[str]) -> str:
    *others, last = remedies
    sentence = f"{', '.join(others)} or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]


def _peak_op(problem: Problem, schedule: Schedule) -> Op:
    return problem.ops[schedule[simulate(problem, schedule).peak_step]]


def _place(op: Op) -> str:
    return module_phrase(op.module, op.source) + ("" if op.forward else ", in the backward pass")


def _told_apart(smaller: int, larger: int) -> tuple[str, str]:
    """Two sizes, with as many digits as show the difference."""
    if format_bytes(smaller) != format_bytes(larger):
        return format_bytes(smaller), format_bytes(larger)
    unit, size = next((item for item in _UNITS.items() if larger >= item[1]), ("B", 1))
    for digits in (2, 3):
        first, second = (f"{count / size:.{digits}f} {unit}" for count in (smaller, larger))
        if first != second:
            return first, second
    return f"{smaller:,} bytes", format_bytes(larger)

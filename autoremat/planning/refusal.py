"""Why no plan fits a budget and what would help, in the user's terms. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from autoremat.budget import format_bytes
from autoremat.solve.problem import Op, Problem, Schedule
from autoremat.solve.simulate import simulate

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


@dataclass(frozen=True)
class Cause:
    """A sentence that says what takes the memory, and a clause that says how to need less."""

    fact: str
    remedy: str = ""


def shortfall(problem: Problem, smallest: Schedule, budget_bytes: int, minimum_bytes: int) -> str:
    """What was asked, what it would take, and where in the model."""
    asked, needed = _told_apart(budget_bytes, minimum_bytes)
    return (
        f"Cannot fit {asked}. The smallest plan found needs {needed} ({minimum_bytes:,} bytes), "
        f"peaking in {_place(_peak_op(problem, smallest))}."
    )


def causes(problem: Problem, smallest: Schedule, minimum_bytes: int) -> Iterator[Cause]:
    """What fills much of the smallest peak, and no schedule can do without."""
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


def advice(remedies: list[str]) -> str:
    *others, last = remedies
    sentence = f"{', '.join(others)} or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]


def _peak_op(problem: Problem, schedule: Schedule) -> Op:
    return problem.ops[schedule[simulate(problem, schedule).peak_step]]


def _place(op: Op) -> str:
    module = f"`{op.module}`" if op.module else "the top module"
    line = f" at {PurePath(op.source).name}" if op.source else ""
    return f"{module}{line}{'' if op.forward else ', in the backward pass'}"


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

"""Lists the tensors that a schedule holds at its peak."""

from __future__ import annotations

from typing import NamedTuple

from autoremat.solve.graph import first_steps
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate


class Holding(NamedTuple):
    nbytes: int
    module: str
    op: str
    kind: str


def holdings_at_peak(problem: Problem, schedule: Schedule) -> list[Holding]:
    """Everything that is held at the peak, largest first. It adds up to the peak."""
    if not schedule:
        return []
    run, results = simulate(problem, schedule), set(problem.results)
    step, firsts = run.peak_step, first_steps(schedule)
    running = problem.ops[schedule[step]]
    held = [
        Holding(running.workspace_bytes, running.module, running.name, "workspace"),
        Holding(problem.reserved_bytes, "", "", "copies held throughout"),
    ]
    for tensor, first, last in run.lifetimes:
        if first <= step <= last and run.overwritten.get(step) != tensor:
            op = problem.ops[schedule[first]]
            if not op.forward:
                kind = "weight or input gradient" if tensor in results else "gradient"
            else:
                kind = "recomputed activation" if first > firsts[schedule[first]] else "activation"
            held.append(Holding(problem.tensor_bytes[tensor], op.module, op.name, kind))
    return sorted((each for each in held if each.nbytes), key=lambda each: -each.nbytes)

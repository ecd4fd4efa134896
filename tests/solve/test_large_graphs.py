"""The quality of plans on graphs of real size."""

import functools
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from benchmarks import solver_graphs as graphs
from solve.small_graphs import replayed_profile

from autoremat import solve
from autoremat.solve import Op, Problem, lower_bound_bytes, moves
from autoremat.solve.simulate import unplanned_peak_bytes


class Solver(solve.Solver):
    """First plans must be good by themselves, since `optimize` gives CP-SAT little time."""

    def solve(self, budget_bytes, time_limit_seconds=graphs.WITHOUT_CP_SAT):
        return super().solve(budget_bytes, time_limit_seconds)


@pytest.mark.parametrize("name", graphs.MEASURED)
def test_measured_graphs_beat_the_reference(name):
    problem = graphs.measured(name)
    solver, peak_bytes = Solver(problem), unplanned_peak_bytes(problem)
    for share, reference in zip(graphs.SHARES, graphs.REFERENCE_TIME[name], strict=False):
        solution = solver.solve(int(share * peak_bytes))
        assert solution.peak_bytes <= share * peak_bytes
        assert graphs.added_time(problem, solution) <= reference
        assert solution.extra_seconds >= solution.bound_seconds >= 0.7 * solution.extra_seconds
    assert solver.solve(None).peak_bytes <= graphs.REFERENCE_FLOOR[name] * peak_bytes


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_nesting_makes_the_floor_cheap(name):
    """The reference planner added 156% and 211% at its floors."""
    problem = graphs.measured(name)
    solver = Solver(problem)
    same_peak = solver.solve(int(graphs.REFERENCE_FLOOR[name] * unplanned_peak_bytes(problem)))
    assert graphs.added_time(problem, same_peak) < 0.7
    assert graphs.added_time(problem, solver.solve(None)) < 1.05


@functools.cache
def binomial_optimum(length, slots):
    """Forward steps to reverse a chain from its first tensor, by Revolve's recurrence."""
    if length == 1:
        return 0
    splits = range(1, length) if slots > 2 else [1] * (slots == 2)
    costs = (
        k + binomial_optimum(length - k, slots - 1) + binomial_optimum(k, slots) for k in splits
    )
    return min(costs, default=float("inf"))


@pytest.mark.parametrize("length", [24, 48, 96])
def test_a_uniform_chain_is_near_the_binomial_optimum(length):
    ops = [Op("", "", True, (i - 1,) * (i > 0), (i,), 1.0, 0, 0, i > 0) for i in range(length)]
    ops += [Op("", "", False, (i,), (), 1.0) for i in reversed(range(length))]
    solver = Solver(Problem((1000,) * length, tuple(ops), ()))
    for slots in (4, 5, 6, 8, 12, 20):
        solution, optimum = solver.solve(1000 * slots), binomial_optimum(length, slots) - length + 1
        assert solution.peak_bytes <= 1000 * slots
        assert optimum <= solution.extra_seconds <= 1.12 * optimum


@pytest.mark.parametrize(
    ("build", "added_at_half"),
    [(graphs.unet, 0.10), (graphs.densenet, 0.095), (graphs.encoder_decoder, 0.07)],
)
def test_graphs_that_are_no_chains(build, added_at_half):
    problem = build()
    solver = Solver(problem)
    assert (
        graphs.added_time(problem, solver.solve(unplanned_peak_bytes(problem) // 2)) < added_at_half
    )
    assert solver.solve(None).peak_bytes < 1.15 * lower_bound_bytes(problem)


def test_cp_sat_improves_on_the_first_plan():
    problem = graphs.measured("resnet50")
    solver, budget_bytes = Solver(problem), unplanned_peak_bytes(problem) // 4
    first, refined = solver.solve(budget_bytes), solver.solve(budget_bytes, 3)
    assert max(replayed_profile(problem, refined.schedule)) <= budget_bytes
    assert refined.bound_seconds < refined.extra_seconds < first.extra_seconds


def test_cp_sat_gets_no_plan_that_is_within_the_tolerance(monkeypatch):
    problem = graphs.measured("resnet50")
    budget_bytes = unplanned_peak_bytes(problem) // 2
    monkeypatch.setattr("autoremat.solve.neighbourhoods.search_neighbourhoods", None)
    found = solve.Solver(problem, tolerance=0.05).solve(budget_bytes)
    step_seconds = sum(op.seconds for op in problem.ops)
    assert found.peak_bytes <= budget_bytes
    assert 0 < found.extra_seconds < found.bound_seconds + 0.05 * step_seconds


def test_overwrites_lower_the_floor():
    plain = graphs.measured("vit")
    problem = graphs.with_overwrites(plain)
    floor = Solver(problem).solve(None)
    assert max(replayed_profile(problem, floor.schedule)) == floor.peak_bytes
    assert floor.peak_bytes < Solver(plain).solve(None).peak_bytes


def test_each_distinct_block_is_solved_once(monkeypatch):
    pieces, make_options = [], moves.make_options

    def counting(piece, thorough):
        pieces.append(piece)
        return make_options(piece, thorough)

    monkeypatch.setattr(moves, "make_options", counting)
    counts = []
    for problem in map(graphs.llama, (16, 64)):
        pieces.clear()
        solver = Solver(problem)
        for parts in (2, 3):
            solver.solve(unplanned_peak_bytes(problem) // parts)
        counts.append(len(pieces))
    assert 0 < counts[0] == counts[1] < 32


def test_the_plan_depends_on_the_problem_alone():
    """Not on the process, nor on what the solver was asked before. And it needs no torch."""
    problem = graphs.measured("resnet50")
    budget_bytes, solver = unplanned_peak_bytes(problem) // 2, Solver(problem)
    solver.solve(None)
    script = (
        "import sys; from benchmarks.solver_graphs import Solver, measured;"
        f"print(Solver(measured('resnet50')).solve({budget_bytes}, 1).schedule);"
        "assert 'torch' not in sys.modules"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == str(solver.solve(budget_bytes, 1).schedule)


def test_any_time_limit_gives_a_plan():
    problem = graphs.measured("bert")
    budget_bytes, solver = unplanned_peak_bytes(problem) // 2, Solver(problem)
    hasty = solver.solve(budget_bytes, time_limit_seconds=1e-9)
    assert hasty.status == "feasible"
    assert hasty.peak_bytes <= budget_bytes
    for limit in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="time limit"):
            solver.solve(budget_bytes, limit)


def test_dropping_cheap_activations_costs_little():
    problem = graphs.measured("bert")
    budget_bytes = unplanned_peak_bytes(problem) // 2
    activations = [op.outputs[0] for op in problem.ops if op.name == "gelu"]
    free = Solver(problem).solve(budget_bytes)
    bound = Solver(replace(problem, dropped=tuple(activations))).solve(budget_bytes)
    assert activations
    assert bound.peak_bytes <= budget_bytes
    assert bound.extra_seconds <= 1.05 * free.extra_seconds

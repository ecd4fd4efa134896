"""The solver against exhaustive search, and the simulator against a replay."""

import itertools
import random
from dataclasses import replace

import pytest
from benchmarks.solver_graphs import WITHOUT_CP_SAT
from solve.small_graphs import (
    least_extra_seconds,
    random_problem,
    replayed_profile,
    staged,
    with_movable_ops,
)

from autoremat.solve import Op, Problem, Solver, lower_bound_bytes
from autoremat.solve.front import pareto_front
from autoremat.solve.graph import Graph
from autoremat.solve.mincut import convex_hull
from autoremat.solve.simulate import simulate, unplanned, unplanned_peak_bytes


def assert_honest(problem, solution, budget_bytes):
    profile = replayed_profile(problem, solution.schedule)
    assert profile == simulate(problem, solution.schedule).profile_bytes
    assert solution.peak_bytes == max(profile) >= lower_bound_bytes(problem)
    seconds = sum(problem.ops[index].seconds for index in solution.schedule)
    assert solution.extra_seconds == seconds - sum(op.seconds for op in problem.ops)
    assert 0 <= solution.bound_seconds <= solution.extra_seconds
    over = budget_bytes is not None and solution.peak_bytes > budget_bytes
    assert (solution.status == "over budget") == over


def statuses_against_exhaustive_search(problem):
    """Checks that every budget that has a plan gets an optimal one, with a bound that holds."""
    solver = Solver(problem)
    for budget_bytes in range(unplanned_peak_bytes(problem) - 100, -100, -100):
        optimum = least_extra_seconds(problem, budget_bytes)
        if optimum is None:
            return
        solution = solver.solve(budget_bytes)
        assert_honest(problem, solution, budget_bytes)
        assert solution.peak_bytes <= budget_bytes
        assert solution.extra_seconds == optimum
        yield solution.status


def test_every_plan_is_optimal():
    problems = (staged(random_problem(seed, awkward=seed % 2 == 0)) for seed in range(80))
    statuses = [s for problem in problems for s in statuses_against_exhaustive_search(problem)]
    print(f"{len(statuses)} optimal plans, of which {statuses.count('optimal')} are proved")
    assert len(statuses) == 561
    assert statuses.count("optimal") >= 0.9 * len(statuses)


def test_plans_that_move_ops_and_repeat_any_are_optimal():
    problems = (with_movable_ops(random_problem(seed, forward_ops=5)) for seed in range(25))
    statuses = [s for problem in problems for s in statuses_against_exhaustive_search(problem)]
    assert statuses.count("optimal") >= 0.9 * len(statuses) > 50


@pytest.mark.parametrize("seed", range(6))
def test_neighbourhoods_keep_every_constraint(seed):
    problem = with_movable_ops(random_problem(seed, forward_ops=24))
    turn = sum(op.forward for op in problem.ops)
    problem = replace(problem, reruns_from=(0, 9, turn)[seed % 3], dropped=(3, 8) * (seed % 2))
    solver = Solver(problem)
    for budget_bytes in (None, unplanned_peak_bytes(problem) * 2 // 3):
        solution = solver.solve(budget_bytes, 0.5)
        assert_honest(problem, solution, budget_bytes)
        assert Graph(problem).allows(solution.schedule)


def test_moving_an_op_costs_nothing():
    """Two branches each make a large tensor and reduce it. In order, both are held at once."""
    reads = [(), (), (0,), (1,), (2, 3)]
    ops = tuple(Op("", "", True, inputs, (i,), 1.0) for i, inputs in enumerate(reads))
    problem = Problem((100, 100, 1, 1, 1), ops, (4,))
    in_order, moved = (Solver(each).solve(110) for each in (problem, with_movable_ops(problem)))
    assert (in_order.status, in_order.extra_seconds) == ("optimal", 2.0)
    assert (moved.status, moved.extra_seconds) == ("optimal", 0.0)
    assert Solver(replace(problem, reruns_from=5)).solve(110).status == "over budget"


@pytest.mark.parametrize("seed", range(30))
def test_every_budget_from_the_floor_up_gets_a_plan(seed):
    problem = random_problem(seed, forward_ops=10 + seed)
    solver = Solver(problem)
    floor = solver.solve(None, WITHOUT_CP_SAT)
    assert_honest(problem, floor, None)
    for budget_bytes in (floor.peak_bytes, (floor.peak_bytes + unplanned_peak_bytes(problem)) // 2):
        solution = solver.solve(budget_bytes, WITHOUT_CP_SAT)
        assert_honest(problem, solution, budget_bytes)
        assert solution.status != "over budget"
        assert solution.extra_seconds <= floor.extra_seconds
    assert solver.solve(0, WITHOUT_CP_SAT).schedule == floor.schedule


@pytest.mark.parametrize("seed", range(30))
def test_dropped_tensors_are_never_read_from_the_forward_pass(seed):
    problem = random_problem(seed, forward_ops=8 + seed // 2)
    forward = [op for op in problem.ops if op.forward]
    made = [tensor for op in forward for tensor in op.outputs]
    problem = replace(problem, dropped=tuple(random.Random(seed).sample(made, len(made) // 2)))
    fixed = {*problem.results, *(t for op in forward if not op.recomputable for t in op.outputs)}
    solver = Solver(problem)
    for budget_bytes in (10**9, unplanned_peak_bytes(problem) * 3 // 4, None):
        solution = solver.solve(budget_bytes, 0.15)
        assert_honest(problem, solution, budget_bytes)
        gone = set(problem.dropped) - fixed
        for index in solution.schedule[simulate(problem, solution.schedule).turn :]:
            assert gone.isdisjoint(problem.ops[index].inputs)
            gone.difference_update(problem.ops[index].outputs)


@pytest.mark.parametrize("seed", range(20))
def test_the_front_of_a_small_range_is_exact(seed):
    problem = random_problem(seed, forward_ops=9)
    graph, ops = Graph(problem), problem.ops

    def trade(again):
        reads = {t for i, op in enumerate(ops) if i in again or not op.forward for t in op.inputs}
        kept = [t for i in range(graph.turn) if i not in again for t in ops[i].outputs]
        kept_bytes = sum(problem.tensor_bytes[t] for t in kept if t in reads)
        return kept_bytes, sum(ops[i].seconds for i in again)

    may = [i for i in range(graph.turn) if ops[i].recomputable]
    trades = {trade(s) for n in range(len(may) + 1) for s in itertools.combinations(may, n)}
    front = {a for a in trades if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in trades)}
    assert set(map(trade, pareto_front(graph, grain_bytes=1))) == front
    assert set(map(trade, convex_hull(graph, 12)[1:])) <= front


def test_the_simulator_refuses_what_is_no_schedule():
    problem = staged(random_problem(1, forward_ops=3, awkward=False))
    first, *rest = problem.ops
    pinned = replace(problem, ops=(replace(first, recomputable=False), *rest))
    assert simulate(problem, (0, 1, 2, 0, 3, 4, 5)).extra_seconds == first.seconds
    with pytest.raises(ValueError, match="op 0 cannot run"):
        simulate(pinned, (0, 1, 2, 0, 3, 4, 5))
    for schedule in [(0, 2, 1, 3, 4, 5), (0, 1, 0, 2, 3, 4, 5), (0, 1, 2, 3, 3, 4, 5), (0, 1, 2)]:
        with pytest.raises(ValueError, match="op"):
            simulate(problem, schedule)
    free = with_movable_ops(random_problem(1, forward_ops=3, awkward=False))
    assert simulate(free, (0, 1, 0, 2, 3, 3, 4, 5)).turn == 4
    with pytest.raises(ValueError, match="before it is made"):
        simulate(free, (1, 0, 2, 3, 4, 5))
    with pytest.raises(ValueError, match="op 3 cannot run"):
        simulate(free, (0, 1, 3, 2, 4, 5))


@pytest.mark.parametrize("passes", [(), (True,), (False,), (True, True), (False, False)])
def test_a_step_that_lacks_a_pass_stays_as_it_is(passes):
    ops = tuple(Op("", "", way, tuple(range(i)), (i,), 1.0) for i, way in enumerate(passes))
    problem = Problem((8,) * len(ops), ops, ())
    assert Solver(problem).solve(None).schedule == unplanned(problem)

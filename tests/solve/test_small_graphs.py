"""The solver against exhaustive search, and the simulator against a replay."""

import itertools
import random
from dataclasses import replace

import pytest
from solve.small_graphs import least_extra_seconds, random_problem, replayed_profile

from autoremat.solve import Op, Problem, Solver, lower_bound_bytes
from autoremat.solve.exact import pareto_front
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


def test_plans_are_close_to_the_optimum():
    pairs, missed = [], 0
    for seed in range(80):
        problem = random_problem(seed, awkward=seed % 2 == 0)
        solver = Solver(problem)
        for budget_bytes in range(unplanned_peak_bytes(problem) - 100, -100, -100):
            solution = solver.solve(budget_bytes)
            assert_honest(problem, solution, budget_bytes)
            optimum = least_extra_seconds(problem, budget_bytes)
            if optimum is None:
                assert solution.status == "over budget"
                break
            assert lower_bound_bytes(problem) <= budget_bytes
            if solution.status == "over budget":
                missed += 1
            else:
                assert solution.extra_seconds >= optimum
                pairs.append((solution.extra_seconds, optimum))
    found, optima = map(sum, zip(*pairs, strict=True))
    exact = sum(seconds == optimum for seconds, optimum in pairs)
    print(f"{len(pairs)} plans, {exact} optimal, {found / optima - 1:.1%} over, {missed} missed")
    assert len(pairs) > 500
    assert exact >= 0.95 * len(pairs)
    assert found <= 1.025 * optima
    assert missed <= 0.02 * len(pairs)


@pytest.mark.parametrize("seed", range(30))
def test_every_budget_from_the_floor_up_gets_a_plan(seed):
    problem = random_problem(seed, forward_ops=10 + seed)
    solver = Solver(problem)
    floor = solver.solve(None)
    assert_honest(problem, floor, None)
    for budget_bytes in (floor.peak_bytes, (floor.peak_bytes + unplanned_peak_bytes(problem)) // 2):
        solution = solver.solve(budget_bytes)
        assert_honest(problem, solution, budget_bytes)
        assert solution.status != "over budget"
        assert solution.extra_seconds <= floor.extra_seconds
    assert solver.solve(0).schedule == floor.schedule


@pytest.mark.parametrize("seed", range(30))
def test_dropped_tensors_are_never_read_from_the_forward_pass(seed):
    problem = random_problem(seed, forward_ops=8 + seed // 2)
    forward = [op for op in problem.ops if op.forward]
    made = [tensor for op in forward for tensor in op.outputs]
    problem = replace(problem, dropped=tuple(random.Random(seed).sample(made, len(made) // 2)))
    fixed = {*problem.results, *(t for op in forward if not op.recomputable for t in op.outputs)}
    solver = Solver(problem)
    for budget_bytes in (10**9, unplanned_peak_bytes(problem) * 3 // 4, None):
        solution = solver.solve(budget_bytes)
        assert_honest(problem, solution, budget_bytes)
        gone = set(problem.dropped) - fixed
        for index in solution.schedule[len(forward) :]:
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
    problem = random_problem(1, forward_ops=3, awkward=False)
    first, *rest = problem.ops
    pinned = replace(problem, ops=(replace(first, recomputable=False), *rest))
    assert simulate(problem, (0, 1, 2, 0, 3, 4, 5)).extra_seconds == first.seconds
    with pytest.raises(ValueError, match="op 0 cannot run"):
        simulate(pinned, (0, 1, 2, 0, 3, 4, 5))
    for schedule in [(0, 2, 1, 3, 4, 5), (0, 1, 0, 2, 3, 4, 5), (0, 1, 2, 3, 3, 4, 5), (0, 1, 2)]:
        with pytest.raises(ValueError, match="op"):
            simulate(problem, schedule)


@pytest.mark.parametrize("passes", [(), (True,), (False,), (True, True), (False, False)])
def test_a_step_that_lacks_a_pass_stays_as_it_is(passes):
    ops = tuple(Op("", "", way, tuple(range(i)), (i,), 1.0) for i, way in enumerate(passes))
    problem = Problem((8,) * len(ops), ops, ())
    assert Solver(problem).solve(None).schedule == unplanned(problem)

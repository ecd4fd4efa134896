"""Small random problems, and judges of them that share no code with the solver."""

import functools
import heapq
import math
import random
from dataclasses import replace

from autoremat.solve import Op, Problem


def random_problem(seed, forward_ops=7, awkward=True):
    """A forward pass with skips, and a backward op for each of its ops.

    An awkward one also has ops that cannot run again or make nothing, forward results, empty
    tensors, overwrites and backward reads out of order.
    """
    rng = random.Random(seed)
    sizes, ops, results = [], [], []

    def odd(chance):
        return awkward and rng.random() < chance

    def add(forward, inputs, count):
        outputs = tuple(range(len(sizes), len(sizes) + count))
        sizes.extend(0 if odd(0.05) else 100 * rng.choice([1, 2, 2, 3, 4, 8]) for _ in outputs)
        inputs = tuple(dict.fromkeys(inputs))
        seconds = 0.0 if odd(0.05) else float(rng.randint(1, 9))
        op = Op(f"op{len(ops)}", "", forward, inputs, outputs, seconds, 100 * odd(0.2))
        if inputs and outputs and odd(0.3):
            sizes[outputs[0]] = sizes[inputs[0]]
            op = replace(op, overwrites=tuple(t for t in inputs if sizes[t] == sizes[inputs[0]]))
        ops.append(replace(op, recomputable=not odd(0.1)))
        return outputs

    for _ in range(forward_ops):
        made = range(len(sizes))
        inputs = list(made[-1:])
        if made and rng.random() < 0.35:
            inputs.append(rng.choice(made if odd(0.3) else made[-5:]))
        outputs = add(True, inputs, 0 if odd(0.05) else 1 + (rng.random() < 0.15))
        results += [tensor for tensor in outputs if odd(0.05)]

    activations, gradient = range(len(sizes)), ()
    for op in reversed(ops.copy()):
        saved = [tensor for tensor in (*op.inputs, *op.outputs) if rng.random() < 0.5]
        if activations and odd(0.1):
            saved.append(rng.choice(activations))
        outputs = add(False, [*gradient, *saved], 1 + odd(0.2))
        gradient = outputs[:1]
        results += outputs[1:]
    return Problem(tuple(sizes), tuple(ops), tuple(results), reserved_bytes=50 * odd(0.3))


def step_bytes(problem, op, before, after):
    """Memory while `op` runs, given the tensors held before it and after it."""
    sizes = problem.tensor_bytes
    dying = [tensor for tensor in op.overwrites if tensor not in after]
    held = sum(sizes[tensor] for tensor in before) + sum(sizes[tensor] for tensor in op.outputs)
    return problem.reserved_bytes + held + op.workspace_bytes - (sizes[dying[0]] if dying else 0)


def replayed_profile(problem, schedule):
    """Run the schedule, asking after each step which tensors will still be read."""

    def is_needed(tensor, rest):
        for index in rest:
            if tensor in problem.ops[index].inputs:
                return True
            if tensor in problem.ops[index].outputs:
                return False
        return False

    held, profile = set(), []
    for step, index in enumerate(schedule):
        op = problem.ops[index]
        assert held >= set(op.inputs)
        after = {
            tensor
            for tensor in held | set(op.outputs)
            if tensor in problem.results or is_needed(tensor, schedule[step + 1 :])
        }
        profile.append(step_bytes(problem, op, held, after))
        held = after
    return profile


def with_movable_ops(problem):
    ops = tuple(replace(op, movable=op.recomputable) for op in problem.ops)
    return replace(problem, ops=ops)


def staged(problem):
    """Only forward ops run again, and only in the backward pass."""
    ops = tuple(replace(op, recomputable=op.recomputable and op.forward) for op in problem.ops)
    return replace(problem, ops=ops, reruns_from=sum(op.forward for op in ops))


def may_run_first(problem, done):
    """The first op that has not run, and the movable ones that follow it with no fence between."""
    ops = problem.ops
    start = min(set(range(len(ops))) - done)
    yield start
    for index in range(start + 1, len(ops)):
        alike = ops[index].movable and ops[start].movable
        if not alike or ops[index].forward != ops[start].forward or index == problem.reruns_from:
            return
        if index not in done:
            yield index


def least_extra_seconds(problem, budget_bytes):
    """Shortest paths over (ops done, tensors held): every schedule there is. None if none fits."""
    ops, results = problem.ops, frozenset(problem.results)

    @functools.cache
    def outlook(done):
        """The tensors worth holding, those that may be dropped, and the runs that may come next."""
        again = [ops[index] for index in sorted(done) if ops[index].recomputable]
        read = useful = results.union(*(op.inputs for i, op in enumerate(ops) if i not in done))
        for op in reversed(again):
            if not useful.isdisjoint(op.outputs):
                useful = useful.union(op.inputs)
        spare = useful - results - read.difference(*(op.outputs for op in again))
        if len(done) == len(ops):
            return useful, spare, []
        runs = [(ops[index], 0.0, done | {index}) for index in may_run_first(problem, done)]
        runs += [(op, op.seconds, done) for op in again if len(done) >= problem.reruns_from]
        return useful, spare, runs

    def ways(done, held):
        _, spare, runs = outlook(done)
        yield from ((0.0, done, held - {tensor}) for tensor in held & spare)
        for op, seconds, now_done in runs:
            if held.issuperset(op.inputs):
                for dying in [(), *((t,) for t in op.overwrites if t not in results)]:
                    after = held.difference(dying).union(op.outputs) & outlook(now_done)[0]
                    if step_bytes(problem, op, held, after) <= budget_bytes:
                        yield seconds, now_done, after

    queue, best = [(0.0, 0, 0, frozenset(), frozenset())], {}
    while queue:
        seconds, _, _, done, held = heapq.heappop(queue)
        if len(done) == len(ops):
            return seconds
        for added, now_done, after in ways(done, held):
            if seconds + added < best.get((now_done, after), math.inf):
                best[now_done, after] = seconds + added
                heapq.heappush(queue, (seconds + added, -len(now_done), len(best), now_done, after))
    return None

"""Small random problems, and judges of them that share no code with the solver."""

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


def least_extra_seconds(problem, budget_bytes):
    """Shortest paths over (ops done, tensors held): every schedule there is. None if none fits."""
    turn = sum(op.forward for op in problem.ops)
    again = [op for op in problem.ops[:turn] if op.recomputable]
    results = frozenset(problem.results)
    remade = {tensor for op in again for tensor in op.outputs}
    read, useful = [], []  # for each number of ops done
    for done in range(len(problem.ops) + 1):
        read.append(results.union(*(op.inputs for op in problem.ops[done:])))
        useful.append(read[-1])
        for op in reversed(again):
            if not useful[-1].isdisjoint(op.outputs):
                useful[-1] = useful[-1].union(op.inputs)

    def ways(done, held):
        spare = held - results - (read[done] - remade)
        yield from ((0.0, done, held - {tensor}) for tensor in spare)
        runs = [(problem.ops[done], 0.0, done + 1)]
        runs += [(op, op.seconds, done) for op in again if done >= turn]
        for op, seconds, now_done in runs:
            if held.issuperset(op.inputs):
                for dying in [(), *((t,) for t in op.overwrites if t not in results)]:
                    after = held.difference(dying).union(op.outputs) & useful[now_done]
                    if step_bytes(problem, op, held, after) <= budget_bytes:
                        yield seconds, now_done, after

    queue, best = [(0.0, 0, frozenset())], {}
    while queue:
        seconds, minus_done, held = heapq.heappop(queue)
        if -minus_done == len(problem.ops):
            return seconds
        for added, done, after in ways(-minus_done, held):
            if seconds + added < best.get((done, after), math.inf):
                best[done, after] = seconds + added
                heapq.heappush(queue, (seconds + added, -done, after))
    return None

"""Finds the groups of calls that become one fused kernel.

A group grows as calls read its results, and runs in the place of its last call. It closes once a
call outside it reads a result, so no cycle can form.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import sympy

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.step import ROWS, Loop, Step, evaluator
from autoremat.passes.fuse.kernel import fused_call
from autoremat.passes.fuse.operators import gains_alone, is_fusible
from autoremat.passes.fuse.sums import is_bias_gradient
from autoremat.solve.manual import Manual

_SMALLEST = 1 << 14  # elements: a group with no larger tensor is not worth compiling
_LONGEST_WAIT = 4  # unfused calls that a group may outlast, holding its inputs meanwhile


@dataclass(eq=False)
class _Group:
    positions: list[int]
    opened: int
    """How many unfused calls came before its first."""


def grouped(
    step: Step, evaluate: Evaluate, manual: Manual, fixed: dict[sympy.Symbol, int] | None = None
) -> Step:
    """`fixed` gives the symbols that always have the same value."""
    readers: dict[Value, set[int]] = defaultdict(set)
    for position, call in enumerate(step.calls):
        for value in call.reads:
            readers[value].add(position)
    results = set(step.results)
    calls: dict[int, Call] = {
        position: _with_fused_body(call, evaluate) if isinstance(call.func, Loop) else call
        for position, call in enumerate(step.calls)
    }
    for positions in _groups(step, evaluate, manual):
        members = [step.calls[position] for position in positions]
        gains = len(members) > 1 or gains_alone(members[0])
        if gains and any(_is_large(v, evaluate) for c in members for v in _touched(c)):
            made = (value for call in members for value in call.makes)
            exported = [v for v in made if v in results or not readers[v].issubset(positions)]
            for position in positions[: -1 if exported else None]:
                del calls[position]
            if exported:
                calls[positions[-1]] = fused_call(members, exported, fixed or {})
    return step.with_calls(calls.values())


def _groups(step: Step, evaluate: Evaluate, manual: Manual) -> list[list[int]]:
    saved = {value for call in step.calls if not call.forward for value in call.reads}
    groups: dict[_Group, None] = {}
    open_groups: dict[Value, _Group] = {}
    unfused, forward = 0, True

    def close(group: _Group) -> None:
        for position in group.positions:
            for value in step.calls[position].makes:
                del open_groups[value]

    for position, call in enumerate(step.calls):
        if call.forward != forward or any(before.external for before, _ in call.writes):
            open_groups.clear()
        forward, fusible = call.forward, is_fusible(call)
        group = _Group([position], unfused)
        joined = [*call.reads, *_sums_before(step, position)]
        for source in dict.fromkeys(open_groups[v] for v in joined if v in open_groups):
            close(source)
            alike = not forward or manual.treats_alike(
                call.module, step.calls[source.positions[0]].module
            )
            if fusible and alike and unfused - source.opened <= _LONGEST_WAIT:
                del groups[source]
                positions = sorted(source.positions + group.positions)
                group = _Group(positions, min(source.opened, group.opened))
        if not fusible:
            unfused += 1
            continue
        groups[group] = None
        # A kernel is recomputed whole. One that ends at each large value which the backward pass
        # reads lets the solver keep that value and drop what follows from it.
        widest = max(evaluate(value.layout.numel) for value in _touched(call))
        if not forward or not any(
            value in saved and evaluate(value.layout.numel) == widest >= _SMALLEST
            for value in call.makes
        ):
            open_groups.update({v: group for p in group.positions for v in step.calls[p].makes})
    return [group.positions for group in groups]


def _sums_before(step: Step, position: int) -> list[Value]:
    """For a bias's gradient, those of other biases that the last two calls made.

    They share a kernel, since one call of Inductor's code takes less host time than several.
    """
    if not is_bias_gradient(step.calls[position]):
        return []
    before = step.calls[max(0, position - 2) : position]
    return [call.makes[0] for call in before if is_bias_gradient(call)]


def _touched(call: Call) -> list[Value]:
    return call.reads + call.makes


def _is_large(value: Value, evaluate: Evaluate) -> bool:
    return evaluate(value.layout.numel) >= _SMALLEST


def _with_fused_body(call: Call, evaluate: Evaluate) -> Call:
    loop: Loop = call.func
    rows = -(-evaluate(loop.rows) // loop.chunks)
    fixed = {ROWS: rows} if isinstance(loop.rows, int) and loop.rows % rows == 0 else {}
    inside = evaluator({ROWS: rows})
    body = grouped(loop.body, lambda size: evaluate(inside(size)), Manual(), fixed)
    return replace(call, func=replace(loop, body=body))

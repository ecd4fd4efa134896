"""From a `Step`, traced or recorded, to the solver's `Problem`."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import sympy

from autoremat.compat._torch import OpOverload
from autoremat.cost.costs import Cost, Costs
from autoremat.cost.kernel import Kernel
from autoremat.cost.releases import releases
from autoremat.cost.rescale import rescale
from autoremat.cost.reserve import NO_RESERVE, Reserve
from autoremat.cost.stretches import kernels_inside, stretch_cost
from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.externals import Protection, protect
from autoremat.ir.inplace import overwritable
from autoremat.ir.step import INCOMING, ROWS, START, Fused, Loop, Step, Stretch, evaluator
from autoremat.solve.problem import Op, Problem
from autoremat.solve.simulate import unplanned_peak_bytes

Sizes = Mapping[sympy.Symbol, int]

_FREE = Cost(0.0, 0, 0)


class Lowering:
    """A step costed at given sizes. Op `i` is `step.calls[i]`, and tensor `i` is `values[i]`.

    Unless it `recomputes`, every call is pinned, and no input has to be copied for their sake.
    """

    def __init__(
        self,
        step: Step,
        sizes: Sizes,
        costs: Costs,
        reserve: Reserve = NO_RESERVE,
        recomputes: bool = True,
        kernels: dict[Call, Kernel] | None = None,
    ) -> None:
        """`kernels` may be given by another lowering of the same calls, at the same sizes."""
        self.step, self.sizes, self.costs, self._reserve = step, sizes, costs, reserve
        self.values = [value for call in step.calls for value in call.makes if not value.external]
        self._ids = {value: index for index, value in enumerate(self.values)}
        self._evaluate = evaluate = evaluator(sizes)
        forward = (call for call in step.calls if call.forward)
        if step.observed or not recomputes:
            pinned = step.observed.pinned if step.observed else frozenset(forward)
            self.protection = Protection(frozenset(), pinned)
        else:
            self.protection = protect(forward, step.saved, step.parameters, evaluate)
        self.kernels = _kernels(step, evaluate) if kernels is None else kernels
        self.bodies = {
            call: Lowering(call.func.body, _first_chunk(call.func, sizes), costs)
            for call in step.calls
            if isinstance(call.func, Loop)
        }
        self._compiled, self._revision = False, costs.revision
        self._resized: tuple[Sizes, dict[Call, Kernel]] = sizes, {}
        self.problem = self._problem()

    def measure(self, limit_bytes: float, required: bool = True) -> int:
        """Replace estimates with measurements, for the kernels that fit in `limit_bytes`.

        Unless they are `required`, kernels with a workspace yet to be found must leave room for it.
        Returns the most memory that measuring one kernel took.
        """
        taken = [body.measure(limit_bytes, required) for body in self.bodies.values()]
        ready = [
            k for k in self.kernels.values() if self._compiled or not isinstance(k.func, Fused)
        ]
        if not required:
            taken.append(self.costs.measure(ready, limit_bytes / 2))
            ready = [kernel for kernel in dict.fromkeys(ready) if kernel.is_simple]
        taken.append(self.costs.measure(ready, limit_bytes, required=required))
        self.refresh()
        return max(taken)

    def refresh(self) -> None:
        """Bring `problem` up to date with what `costs` has measured."""
        if self._revision != self.costs.revision:
            self._revision, self.problem = self.costs.revision, self._problem()

    def measure_at(self, sizes: Sizes, limit_bytes: float) -> bool:
        """Find the workspace at other sizes, where scaling could miss it. False if all is known."""
        bodies = [body.measure_at(at, limit_bytes) for body, at in self._bodies_at(sizes)]
        new = [k for k in self._kernels_at(sizes).values() if not self.costs.knows(k)]
        _compile(new)
        self.costs.measure(new, limit_bytes, timed=False, required=True)
        return any([bool(new), *bodies])

    def compile(self) -> bool:
        """Compile the fused kernels, for `measure` to include. False if there is nothing to do."""
        if self._compiled or not self.costs.measures:
            return False
        self._compiled = True
        fused = _compile(self.kernels.values())
        return any([fused, *(body.compile() for body in self.bodies.values())])

    def layouts_hold(self, sizes: Sizes) -> bool:
        """Whether each measured kernel gave the strides that the trace's views assume."""
        kernels = self.kernels if sizes == self.sizes else self._kernels_at(sizes)
        for kernel in set(kernels.values()):
            if found := self.costs.measurements.get(kernel):
                for layout, strides in zip(kernel.outputs, found.strides, strict=False):
                    if layout and strides and not layout.agrees_with(strides):
                        return False
        return all(body.layouts_hold(at) for body, at in self._bodies_at(sizes))

    def serves(self, sizes: Sizes) -> bool:
        """Whether what the passes assumed of the sizes holds of these."""
        return all(map(evaluator(sizes), self.step.assumptions))

    def at(self, sizes: Sizes, reserve: Reserve = NO_RESERVE) -> Problem:
        """The problem at other sizes. What `measure_at` has not found is scaled from these."""
        if sizes == self.sizes:
            return reserve.added_to(self._unreserved)
        problem = rescale(self._unreserved, self._tensor_bytes(sizes))
        ops, found = list(problem.ops), self._found_at(sizes)
        for index, call in enumerate(self.step.calls):
            if cost := found.get(call):
                ops[index] = replace(ops[index], workspace_bytes=cost.workspace_bytes)
            elif body := self.bodies.get(call):
                inside = body.at(_first_chunk(call.func, sizes))
                ops[index] = replace(ops[index], workspace_bytes=unplanned_peak_bytes(inside))
        problem = replace(problem, ops=tuple(ops), reserved_bytes=self._copied_bytes(sizes))
        return reserve.added_to(problem)

    def storage_bytes(self, sizes: Sizes) -> Callable[[Value], int]:
        """What the allocator takes for each value, by its real storage where that was measured."""
        evaluate, allocated = evaluator(sizes), self.costs.allocated_bytes
        surplus = self._surplus(self._found_at(sizes))
        return lambda value: allocated(evaluate(value.nbytes) + surplus.get(value, 0))

    @property
    def seconds(self) -> float:
        return sum(op.seconds for op in self.problem.ops)

    @property
    def is_timed(self) -> bool:
        """Whether `seconds` comes from the clock alone, with no kernel's time estimated."""
        found = map(self.costs.measurements.get, set(self.kernels.values()))
        own = all(each is not None and each.seconds is not None for each in found)
        return own and all(body.is_timed for body in self.bodies.values())

    @functools.cached_property
    def estimated_seconds(self) -> float:
        """By the roofline. Unlike `seconds`, it does not move with the machine's load."""
        counts = Counter(self.kernels.values())
        own = sum(count * self.costs.estimate(kernel) for kernel, count in counts.items())
        loops = self.bodies.items()
        return own + sum(self._trips(call.func) * body.estimated_seconds for call, body in loops)

    def _problem(self) -> Problem:
        ids, observed = self._ids, self.step.observed
        costs = {call: self._cost(call) for call in self.step.calls}
        self._oversized = {} if observed else {c: x for c, x in costs.items() if x.surplus_bytes}
        beside_bytes = observed.beside_bytes if observed else {}
        # A result written over one of these would hold on to memory that is not its own.
        spared = {call.makes[0] for call in self.step.calls if call.func is INCOMING}
        oversized, released = self._surplus({}), releases(self.step)
        freed = set[Value]().union(*released.values())
        let_go, forward = self.step.let_go, [call for call in self.step.calls if call.forward]
        returning = forward[-1] if let_go else None  # they must exist until it has run
        freed.update(let_go)
        spared |= freed

        def op(call: Call, cost: Cost) -> Op:
            targets = overwritable(call) if call.writes or not observed else ()
            targets = [v for v in targets if call.writes or v not in oversized]
            due = let_go if call is returning else released.get(call, ())
            awaited = (v for v in due if v not in (*call.reads, *call.makes))
            pinned = call is returning or call in self.protection.pinned
            return Op(
                name=call.name,
                module=call.module,
                forward=call.forward,
                inputs=tuple(ids[value] for value in (*call.reads, *awaited) if not value.external),
                outputs=tuple(ids[value] for value in call.makes if not value.external),
                seconds=cost.seconds,
                workspace_bytes=cost.workspace_bytes + beside_bytes.get(call, 0),
                flops=cost.flops,
                recomputable=call.forward and not pinned,
                overwrites=tuple(ids[value] for value in targets if value not in spared),
                source=call.source,
            )

        self._unreserved = Problem(
            tensor_bytes=tuple(self._tensor_bytes(self.sizes)),
            ops=tuple(op(call, cost) for call, cost in costs.items()),
            results=tuple(ids[value] for value in self.step.results if value not in freed),
            reserved_bytes=observed.standing_bytes if observed else self._copied_bytes(self.sizes),
            reruns_from=len(forward) if observed else 0,
        )
        return self._reserve.added_to(self._unreserved)

    def _cost(self, call: Call) -> Cost:
        if call in self.kernels:
            return self.costs[self.kernels[call]]
        if isinstance(call.func, Stretch):
            return stretch_cost(call.func, call.makes, self.kernels, self.costs)
        if call not in self.bodies:
            return _FREE
        body, trips = self.bodies[call], self._trips(call.func)
        flops = sum(op.flops for op in body.problem.ops)
        return Cost(body.seconds * trips, unplanned_peak_bytes(body.problem), int(flops * trips))

    def _surplus(self, found: Mapping[Call, Cost]) -> dict[Value, int]:
        """What real storages have beyond their values. A later version of one has as much."""
        oversized = {call: cost for call, cost in found.items() if cost.surplus_bytes}
        surplus = {
            value: nbytes
            for call, cost in (self._oversized | oversized).items()
            for value, nbytes in zip(call.outputs, cost.surplus_bytes, strict=False)
            if value and nbytes
        }
        for call in self.step.calls if surplus else ():
            surplus |= {new: surplus[old] for old, new in call.writes if old in surplus}
        return surplus

    @functools.cached_property
    def _unscalable(self) -> dict[Kernel, list[Call]]:
        """The calls that need measuring at new sizes, by their kernel with symbols for sizes."""
        calls = defaultdict(list)
        for call, kernel in self.kernels.items():
            if not self.costs.scales(kernel):
                calls[Kernel.of(call, _unevaluated)].append(call)
        return calls

    def _kernels_at(self, sizes: Sizes) -> dict[Call, Kernel]:
        if sizes == self.sizes:
            return {}
        if self._resized[0] != sizes:
            evaluate = evaluator(sizes)
            groups = ((kernel.at(evaluate), calls) for kernel, calls in self._unscalable.items())
            self._resized = sizes, {call: kernel for kernel, calls in groups for call in calls}
        return self._resized[1]

    def _found_at(self, sizes: Sizes) -> dict[Call, Cost]:
        kernels = self._kernels_at(sizes).items()
        return {call: self.costs[kernel] for call, kernel in kernels if self.costs.knows(kernel)}

    def _bodies_at(self, sizes: Sizes) -> Iterable[tuple[Lowering, Sizes]]:
        return ((body, _first_chunk(call.func, sizes)) for call, body in self.bodies.items())

    def _trips(self, loop: Loop) -> float:
        return self._evaluate(loop.rows) / _first_chunk(loop, self.sizes)[ROWS]

    def _tensor_bytes(self, sizes: Sizes) -> list[int]:
        return list(map(self.storage_bytes(sizes), self.values))

    def _copied_bytes(self, sizes: Sizes) -> int:
        evaluate = evaluator(sizes)
        copied = (value for value in self.step.inputs if value in self.protection.copied)
        return sum(self.costs.allocated_bytes(evaluate(value.nbytes)) for value in copied)


def _kernels(step: Step, evaluate: Evaluate) -> dict[Call, Kernel]:
    own = (call for call in step.calls if isinstance(call.func, OpOverload | Fused))
    inside = kernels_inside(call.func for call in step.calls if isinstance(call.func, Stretch))
    return {call: Kernel.of(call, evaluate) for call in own} | inside


def _compile(kernels: Iterable[Kernel]) -> bool:
    """Whether there were fused kernels among these."""
    fused = {kernel: None for kernel in kernels if isinstance(kernel.func, Fused)}
    for kernel in fused:
        kernel.func.compile(kernel.args)
    return bool(fused)


def _unevaluated(size: Any) -> Any:
    return size


def _first_chunk(loop: Loop, sizes: Sizes) -> Sizes:
    rows = evaluator(sizes)(loop.rows)
    return {**sizes, START: 0, ROWS: -(-rows // loop.chunks)}

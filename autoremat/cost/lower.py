"""From a traced `Step` to the solver's `Problem`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import sympy

from autoremat._torch import OpOverload
from autoremat.capture.ir import Call, Ref, Value
from autoremat.capture.lifetimes import Lifetimes
from autoremat.capture.step import INCOMING, ROWS, START, Fused, Loop, Step, evaluator
from autoremat.cost.costs import Cost, Costs
from autoremat.cost.externals import protect
from autoremat.cost.kernel import Kernel
from autoremat.cost.rescale import rescale
from autoremat.reserve import NO_RESERVE, Reserve
from autoremat.rewrite.inplace import overwritable
from autoremat.solve.problem import Op, Problem
from autoremat.solve.simulate import unplanned_peak_bytes
from autoremat.stacks import will_be_upcast
from autoremat.timeline import Timeline, timeline

Sizes = Mapping[sympy.Symbol, int]

_FREE = Cost(0.0, 0, 0)
_UPCAST_BYTES = 8  # for each element of an output: its copy in fp32, and the gradient of that


class Lowering:
    """A step costed at given sizes. Op `i` is `step.calls[i]`, and tensor `i` is `values[i]`."""

    def __init__(
        self, step: Step, sizes: Sizes, costs: Costs, reserve: Reserve = NO_RESERVE
    ) -> None:
        self.step, self.sizes, self.costs, self._reserve = step, sizes, costs, reserve
        self.values = [value for call in step.calls for value in call.makes if not value.external]
        self._evaluate = evaluate = evaluator(sizes)
        forward = (call for call in step.calls if call.forward)
        self.protection = protect(forward, step.saved, step.parameters, evaluate)
        self.kernels = {
            call: Kernel.of(call, evaluate)
            for call in step.calls
            if isinstance(call.func, OpOverload | Fused)
        }
        self.bodies = {
            call: Lowering(call.func.body, _first_chunk(call.func, sizes), costs)
            for call in step.calls
            if isinstance(call.func, Loop)
        }
        self._compiled, self._measurements = False, len(costs.measurements)
        self.problem = self._problem()

    def measure(self, limit_bytes: float) -> None:
        """Replace estimates with measurements, for the kernels that fit in `limit_bytes`."""
        for body in self.bodies.values():
            body.measure(limit_bytes)
        ready = (
            k for k in self.kernels.values() if self._compiled or not isinstance(k.func, Fused)
        )
        self.costs.measure(ready, limit_bytes)
        if self._measurements != len(self.costs.measurements):
            self._measurements, self.problem = len(self.costs.measurements), self._problem()

    def compile(self) -> bool:
        """Compile the fused kernels, for `measure` to include. False if there is nothing to do."""
        if self._compiled or not self.costs.measures:
            return False
        self._compiled = True
        fused = {k: None for k in self.kernels.values() if isinstance(k.func, Fused)}
        for kernel in fused:
            kernel.func.compiled(kernel.args)
        return any([bool(fused), *(body.compile() for body in self.bodies.values())])

    def layouts_hold(self) -> bool:
        """Whether each measured kernel gave the strides that the trace's views assume."""
        for kernel in set(self.kernels.values()):
            if found := self.costs.measurements.get(kernel):
                for layout, strides in zip(kernel.outputs, found.strides, strict=False):
                    if layout and strides and not layout.agrees_with(strides):
                        return False
        return all(body.layouts_hold() for body in self.bodies.values())

    def at(self, sizes: Sizes, reserve: Reserve = NO_RESERVE) -> Problem:
        """The problem at other sizes, with costs scaled from these."""
        problem = rescale(self._unreserved, self._tensor_bytes(sizes))
        ops = list(problem.ops)
        for index, call in enumerate(self.step.calls):
            if body := self.bodies.get(call):
                inside = body.at(_first_chunk(call.func, sizes))
                ops[index] = replace(ops[index], workspace_bytes=unplanned_peak_bytes(inside))
        problem = replace(problem, ops=tuple(ops), reserved_bytes=self._copied_bytes(sizes))
        return reserve.added_to(problem)

    @property
    def seconds(self) -> float:
        return sum(op.seconds for op in self.problem.ops)

    @functools.cached_property
    def estimated_seconds(self) -> float:
        """By the roofline. Unlike `seconds`, it does not move with the machine's load."""
        counts = Counter(self.kernels.values())
        own = sum(count * self.costs.estimate(kernel) for kernel, count in counts.items())
        loops = self.bodies.items()
        return own + sum(self._trips(call.func) * body.estimated_seconds for call, body in loops)

    def incoming_bytes(self, sizes: Sizes) -> int:
        """The gradients that the caller hands in, and may hold until the backward pass ends."""
        calls = [call for call in self.step.calls if call.func is INCOMING]
        retained = [call for call in calls if call.reads]  # a hook may keep a copy of these
        incoming = [call.makes[0].nbytes for call in calls + retained]
        outputs = (output.layout for output in self.step.outputs if type(output) is Ref)
        upcast = [_UPCAST_BYTES * x.numel for x in outputs if will_be_upcast(x.dtype, x.device)]
        return sum(map(evaluator(sizes), incoming + upcast))

    def eager_timeline(self, lifetimes: Lifetimes, sizes: Sizes) -> Timeline:
        ops = (self.problem if sizes == self.sizes else self.at(sizes)).ops
        levels = zip(lifetimes.held_bytes(self.step.calls, evaluator(sizes)), ops, strict=True)
        return timeline(ops, [held + op.workspace_bytes for held, op in levels])

    def _problem(self) -> Problem:
        ids = {value: index for index, value in enumerate(self.values)}
        borrowed = {call.makes[0] for call in self.step.calls if call.func is INCOMING}

        def op(call: Call) -> Op:
            cost = self._cost(call)
            return Op(
                name=call.func.__name__ if call in self.kernels else call.func.name,
                module=call.module,
                forward=call.forward,
                inputs=tuple(ids[value] for value in call.reads if not value.external),
                outputs=tuple(ids[value] for value in call.makes if not value.external),
                seconds=cost.seconds,
                workspace_bytes=cost.workspace_bytes,
                flops=cost.flops,
                recomputable=call.forward and call not in self.protection.pinned,
                overwrites=tuple(ids[v] for v in overwritable(call) if v not in borrowed),
            )

        self._unreserved = Problem(
            tensor_bytes=tuple(self._tensor_bytes(self.sizes)),
            ops=tuple(map(op, self.step.calls)),
            results=tuple(ids[value] for value in self.step.results),
            reserved_bytes=self._copied_bytes(self.sizes),
        )
        return self._reserve.added_to(self._unreserved)

    def _cost(self, call: Call) -> Cost:
        if call in self.kernels:
            return self.costs[self.kernels[call]]
        if call not in self.bodies:
            return _FREE
        body, trips = self.bodies[call], self._trips(call.func)
        flops = sum(op.flops for op in body.problem.ops)
        return Cost(body.seconds * trips, unplanned_peak_bytes(body.problem), int(flops * trips))

    def _trips(self, loop: Loop) -> float:
        return self._evaluate(loop.rows) / _first_chunk(loop, self.sizes)[ROWS]

    def _tensor_bytes(self, sizes: Sizes) -> list[int]:
        return list(self._allocated(self.values, sizes))

    def _copied_bytes(self, sizes: Sizes) -> int:
        return sum(
            self._allocated([v for v in self.step.inputs if v in self.protection.copied], sizes)
        )

    def _allocated(self, values: list[Value], sizes: Sizes) -> Iterator[int]:
        evaluate = evaluator(sizes)
        return (self.costs.allocated_bytes(evaluate(value.nbytes)) for value in values)


def _first_chunk(loop: Loop, sizes: Sizes) -> Sizes:
    rows = evaluator(sizes)(loop.rows)
    return {**sizes, START: 0, ROWS: -(-rows // loop.chunks)}

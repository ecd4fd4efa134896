"""Turns a schedule into `GraphModule`s: the forward pass, and the regions of the backward pass.

Every module is called as `module(kept, *its inputs)`, without autograd or autocast. `kept` is a
dict through which tensors pass from one module to a later one. A module pops what it uses, so that
no caller's reference delays the freeing. Each holds its own recomputation. A backward region ends
where enough gradients are complete to hand them over.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor, fx

from autoremat.codegen.bindings import use_bindings
from autoremat.codegen.source import source_of
from autoremat.codegen.unused import joining, origins
from autoremat.compat._torch import OpOverload
from autoremat.cost.lower import Lowering
from autoremat.ir import operators
from autoremat.ir.calls import Call, Ref, Value, map_operands
from autoremat.ir.draws import random_operator
from autoremat.ir.emit import Emitter
from autoremat.ir.primitives import get_random_state, set_random_state, zero_if_unused
from autoremat.ir.step import INCOMING, Loop
from autoremat.offload.splice import Splicer
from autoremat.offload.transfers import Transfer
from autoremat.solve.graph import first_steps
from autoremat.solve.problem import Schedule
from autoremat.solve.simulate import simulate, unplanned

_REGIONS = 32  # so that about 3% of the gradients wait to be handed over, at most

PARTS = "parts"
DRAWS = "draws"
"""The key of the dict in which the random operators note their draws, to repeat them."""


@dataclass(frozen=True)
class Region:
    """One generated module: the forward pass, or one stretch of the backward pass."""

    module: fx.GraphModule
    reads: tuple[int, ...]
    """The inputs that follow `kept`, by index."""
    delivers: tuple[int, ...] = ()
    """The inputs whose gradients a backward region returns."""
    recomputed_ops: int = 0
    stop: int | None = None
    """The output whose total gradient autograd must supply before the next region can run.

    The region leaves the step's own contributions to that gradient in `kept[PARTS]`.
    """
    is_tracked: bool = True
    """Whether PyTorch has to track its views and version counters, which takes host time."""

    @property
    def modules(self) -> list[fx.GraphModule]:
        """Its own module, and the bodies of its loops."""
        return [each for each in self.module.modules() if isinstance(each, fx.GraphModule)]


@dataclass(frozen=True)
class Program:
    """A rewritten step. Its inputs are those of the `Step`, followed by `constants`."""

    forward: Region
    """Returns the step's outputs."""
    backward: tuple[Region, ...]
    """In the order in which they run."""
    incoming: dict[int, str]
    """For each output that takes a gradient, the key under which that must be put in `kept`."""
    kept_outputs: tuple[int, ...]
    """The outputs that the backward pass reads, and that therefore must not change."""
    constants: tuple[Tensor, ...]
    rereads: frozenset[int]
    """The inputs from which it recomputes, by index. An edit of one would go unnoticed."""

    @property
    def code(self) -> str:
        modules = (module for region in (self.forward, *self.backward) for module in region.modules)
        return "\n\n".join(source_of(module, type(module).__name__) for module in modules)


def rewrite(
    lowering: Lowering,
    schedule: Schedule,
    transfers: Sequence[Transfer] = (),
    exported: bool = False,
    trainable_bytes: int = 0,
) -> Program:
    """The code that runs `schedule`.

    An `exported` program cannot be planned again for other outputs, and so serves any subset:
    `kept["given"]` is the set of those whose gradients are not zeros. It needs no `kept[DRAWS]`.

    `trainable_bytes` are the whole model's. A graph that covers only a part gets fewer regions.
    """
    splicer = Splicer(transfers, lowering.values)
    return _Rewriter(lowering, schedule, splicer, exported).program(trainable_bytes)


class _Rewriter:
    def __init__(
        self, lowering: Lowering, schedule: Schedule, splicer: Splicer, exported: bool
    ) -> None:
        self.lowering, self.step, self.splicer = lowering, lowering.step, splicer
        self.exported = exported
        self.calls = [self.step.calls[index] for index in schedule]
        self.first_runs = set(first_steps(schedule).values())
        self.runs = Counter(self.calls)
        simulation = simulate(lowering.problem, schedule)
        self.turn, values = simulation.turn, lowering.values
        self.overwritten = {at: values[tensor] for at, tensor in simulation.overwritten.items()}
        self.results = set(self.step.results).difference(self.step.let_go)
        self.origins = origins(self.step) if exported else {}
        self.joining = joining(self.step, self.origins) if exported else set()
        self.stops = {
            at + 1: call.args[0]
            for at, call in enumerate(self.calls)
            if call.func is INCOMING and call.reads
        }
        self.slots = self._input_slots()
        self.keys = {value: f"t{index}" for index, value in enumerate(values)}
        random = (call for call in self.step.calls if call.forward and operators.is_random(call))
        self.draws = {call: number for number, call in enumerate(random)}
        self.bodies: dict[Call, fx.GraphModule] = {}
        self.last_reads = {
            self.slots.get(value, value): at
            for at in range(len(schedule))
            for value in self._call_at(at).reads
        }
        """The last position that reads each internal value, or each input by index."""
        self.needed_until = {
            (values[tensor], first): last for tensor, first, last in simulation.lifetimes
        }
        self.live: dict[Value, int] = {}
        """For each value made so far, the last position at which its current copy is needed."""

    def program(self, trainable_bytes: int) -> Program:
        ends = dict.fromkeys(self.stops, ()) | self._region_ends(trainable_bytes)
        ends = dict(sorted(ends.items()))
        forward = self._region("forward", range(self.turn), None)
        kept_outputs = tuple(
            index
            for index, output in enumerate(self.step.outputs)
            if type(output) is Ref and self.live.get(output.value, -1) >= self.turn
        )
        starts = [self.turn, *ends]
        backward = tuple(
            self._region(f"backward_{number}", range(start, end), delivers)
            for number, (start, (end, delivers)) in enumerate(
                zip(starts, ends.items(), strict=False)
            )
        )
        incoming = {c.args[0]: self.keys[c.makes[0]] for c in self.calls if c.func is INCOMING}
        constants = tuple(self.step.constants.values())
        return Program(forward, backward, incoming, kept_outputs, constants, self._rereads())

    def _rereads(self) -> frozenset[int]:
        """The inputs of recomputed calls, and of loops, which recompute inside themselves."""
        calls = (
            self._call_at(at)
            for at, call in enumerate(self.calls)
            if (self._is_replay(at) and at >= self.turn) or isinstance(call.func, Loop)
        )
        values = self.step.rederived_from.union(*(call.reads for call in calls))
        return frozenset(self.slots[value] for value in values if value.external)

    def _input_slots(self) -> dict[Any, int]:
        handles = enumerate((*self.step.inputs, *self.step.constants))
        slots: dict[Any, int] = {handle: index for index, handle in handles}
        for call in self.step.calls:
            slots.update({new: slots[old] for old, new in call.writes if old.external})
        return slots

    def _is_replay(self, at: int) -> bool:
        return at not in self.first_runs

    def _call_at(self, at: int) -> Call:
        call = self.calls[at]
        return (operators.replayed(call) or call) if self._is_replay(at) else call

    def _region_ends(self, trainable_bytes: int) -> dict[int, tuple[int, ...]]:
        """Where each backward region ends, and whose gradients it delivers.

        A gradient waits for the last read of its weight, which a hook may update on delivery.
        """
        made_at = {value: at for at, call in enumerate(self.calls) for value in call.makes}
        sizes = dict(zip(self.lowering.values, self.lowering.problem.tensor_bytes, strict=True))
        ready = sorted(
            (
                max(made_at[ref.value], *(self.last_reads.get(x, 0) for x in (ref.value, index))),
                index,
            )
            for index, ref in self.step.gradients.items()
        )
        self.delivered_at: dict[Value, int] = {}
        gradient_bytes = sum(sizes[ref.value] for ref in self.step.gradients.values())
        share = max(gradient_bytes, trainable_bytes) / _REGIONS
        ends: dict[int, tuple[int, ...]] = {}
        waiting: list[int] = []
        waiting_bytes = 0
        for rank, (at, index) in enumerate(ready, start=1):
            waiting.append(index)
            waiting_bytes += sizes[self.step.gradients[index].value]
            if waiting_bytes >= share or rank == len(ready) or index in self.step.released:
                end = len(self.calls) if at == ready[-1][0] else at + 1
                ends[end] = (*ends.get(end, ()), *waiting)
                self.delivered_at |= {self.step.gradients[i].value: end - 1 for i in waiting}
                waiting, waiting_bytes = [], 0
        return ends

    def _region(self, name: str, span: range, delivers: tuple[int, ...] | None) -> Region:
        reads: dict[int, fx.Node] = {}

        def fetch(wanted: Any) -> fx.Node:
            if wanted not in self.slots:
                return emitter.node("pop", kept, self.keys[wanted])
            index = self.slots[wanted]
            if index not in reads:
                with emitter.graph.inserting_after(next(reversed(reads.values()), kept)):
                    reads[index] = emitter.graph.placeholder(self._input_name(wanted, index))
            return reads[index]

        emitter = Emitter(fetch)
        kept = emitter.graph.placeholder("kept")
        for at in span:
            self.splicer.before(at, emitter, kept)
            self._run(emitter, kept, at)
            self.splicer.after(at, emitter, kept)
        gradients = self.step.gradients
        results = self.step.outputs if delivers is None else [gradients[i] for i in delivers]
        returned = map_operands(emitter.operand, results)
        for value, tensor in list(emitter.tensors.items()):
            if self.live.get(value, -1) >= span.stop and value not in self.splicer.away:
                emitter.node(operator.setitem, kept, self.keys[value], tensor)
        module, recomputed_ops = (
            self._module(emitter, returned, name),
            sum(map(self._is_replay, span)),
        )
        stop = self.stops.get(span.stop)
        is_tracked = any(map(_needs_tracking, self.calls[span.start : span.stop]))
        is_tracked |= delivers is None and _shares_memory(results)
        return Region(module, tuple(reads), delivers or (), recomputed_ops, stop, is_tracked)

    def _module(self, emitter: Emitter, result: Any, name: str) -> fx.GraphModule:
        if not self.exported:
            use_bindings(emitter)
        return emitter.module(result, name)

    def _input_name(self, handle: Any, index: int) -> str:
        if isinstance(handle, sympy.Symbol):
            return str(handle)
        names = self.step.input_names
        return names[index] if index < len(names) else f"constant_{index - len(names)}"

    def _run(self, emitter: Emitter, kept: fx.Node, at: int) -> None:
        call, replay = self._call_at(at), self._is_replay(at)
        made = [value for value in call.makes if not value.external]
        first_copies = {
            v: emitter.tensor(v) for v in made if replay and self._is_held_result(v, at)
        }
        if self.calls[at] in self.draws:
            self._run_random(emitter, kept, at)
        elif call.func is not INCOMING:
            self._run_plain(emitter, call, self.overwritten.get(at))
        elif call.reads:
            parts = map_operands(emitter.operand, call.args[1:])
            emitter.node(operator.setitem, kept, PARTS, parts)
        emitter.tensors.update(first_copies)
        for value in made:
            if value in self.joining:
                outputs = tuple(sorted(self.origins[value]))
                emitter.node(zero_if_unused, emitter.tensor(value), kept, outputs)
            if value in self.results:
                self.live[value] = self.delivered_at.get(value, self.last_reads.get(value, -1))
            else:
                self.live[value] = self.needed_until[value, at]

    def _is_held_result(self, value: Value, at: int) -> bool:
        return value in self.results and self.live[value] >= at

    def _run_random(self, emitter: Emitter, kept: fx.Node, at: int) -> None:
        call, overwritten = self._call_at(at), self.overwritten.get(at)
        device, number = call.makes[0].layout.device, self.draws[self.calls[at]]
        if not self.exported:
            made = emitter.node(operator.getitem, kept, DRAWS)
            return emitter.run(
                call, overwritten, lambda func: (random_operator(func, device), made, number)
            )
        if self.runs[self.calls[at]] == 1:
            return emitter.run(call, overwritten)
        state, key = emitter.node(get_random_state, device), f"random{number}"
        if not self._is_replay(at):
            emitter.node(operator.setitem, kept, key, state)
            return emitter.run(call, overwritten)
        emitter.node(set_random_state, device, emitter.node(operator.getitem, kept, key))
        emitter.run(call, overwritten)
        emitter.node(set_random_state, device, state)
        return None

    def _run_plain(self, emitter: Emitter, call: Call, overwritten: Value | None) -> None:
        if not isinstance(call.func, Loop):
            return emitter.run(call, overwritten)
        if call not in self.bodies:
            body = _loop_body(self.lowering.bodies[call])
            self.bodies[call] = self._module(body, None, f"chunk_{len(self.bodies)}")
        return emitter.run_loop(call, self.bodies[call], overwritten)


def _needs_tracking(call: Call) -> bool:
    """Whether a call writes to an input, or runs an extension, which may use autograd inside."""
    if any(before.external for before, _ in call.writes):
        return True
    if isinstance(call.func, Loop):
        return any(map(_is_an_extensions, call.func.body.calls))
    return _is_an_extensions(call)


def _is_an_extensions(call: Call) -> bool:
    return isinstance(call.func, OpOverload) and call.func.namespace != "aten"


def _shares_memory(outputs: Sequence[Any]) -> bool:
    """Whether an output aliases an input or another output, and so shares its version counter."""
    values = [ref.value for ref in {x for x in outputs if type(x) is Ref}]
    return len(set(values)) < len(values) or any(value.external for value in values)


def _loop_body(lowering: Lowering) -> Emitter:
    """Code that takes the body's inputs in order."""
    body = lowering.step
    emitter = Emitter.taking(body.inputs, body.input_names)
    overwritten = simulate(lowering.problem, unplanned(lowering.problem)).overwritten
    for at, call in enumerate(body.calls):
        emitter.run(call, lowering.values[overwritten[at]] if at in overwritten else None)
    return emitter


def straight_line(calls: Sequence[Call], inputs: Sequence[Any], results: Any) -> fx.GraphModule:
    """A module that runs `calls` on a list of the `inputs`, and returns `results`."""
    slots = {handle: index for index, handle in enumerate(inputs)}
    emitter = Emitter(lambda handle: emitter.node(operator.getitem, listed, slots[handle]))
    listed = emitter.graph.placeholder("inputs")
    for call in calls:
        emitter.run(call)
    return emitter.module(map_operands(emitter.operand, results), "conditions")

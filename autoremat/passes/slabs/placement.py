"""Decides which values are never made whole, and which calls share a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from autoremat.ir.calls import Call, Ref, Value
from autoremat.ir.step import Step
from autoremat.passes.assumptions import Assumptions
from autoremat.passes.slabs.cuts import Cuts, operands_read
from autoremat.passes.tidy import has_effect

aten = torch.ops.aten

_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_NEARBY = 8  # calls, for which a reader may keep the sources of a value alive in its place
_LONGEST_CHAIN = 24  # calls that are repeated for a slab of one value
_EXPANSION = 4  # a convolution with a result this many times its input is cheap to repeat


@dataclass
class Sweep:
    """The calls of one loop."""

    sinks: list[Call] = field(default_factory=list)
    """The calls whose results leave the loop."""
    calls: set[Call] = field(default_factory=set)
    """The sinks, and the makers of the inlined values that they need."""


class Placement:
    """Groups the calls into loops.

    An *inlined* value is never whole: each loop that needs it makes it a slab at a time.
    """

    def __init__(
        self,
        step: Step,
        cuts: Cuts,
        is_wide: Callable[[Value], bool],
        repeats_convolutions: bool,
        sizes: Assumptions,
    ) -> None:
        self._step, self._is_wide, self._sizes = step, is_wide, sizes
        self._repeats_convolutions, self.cuts = repeats_convolutions, cuts
        self.positions = {call: position for position, call in enumerate(step.calls)}
        self.makers = {value: call for call in step.calls for value in call.makes}
        self.results = set(step.results)
        self.readers: dict[Value, list[Call]] = defaultdict(list)
        for call in list(cuts.of):
            touched = (*call.reads, *call.makes)
            if call.func not in _CONVOLUTIONS and not any(map(is_wide, touched)):
                del cuts.of[call]
        for call in step.calls:
            for value in self.reads([call]):
                self.readers[value].append(call)
        for call, cut in list(cuts.of.items()):
            if cut.stencil and any(map(self.is_used, call.makes[1:])):
                del cuts.of[call]  # a slab's pooling indices count from the slab's first row
        self.inlined: dict[Value, set[Call]] = {}
        """For each inlined value, the calls that make a slab of it."""
        for call, cut in cuts.of.items():
            for value in cut.results:
                if self._can_inline(value) and self._should_inline(value, self._chain(call)):
                    self.inlined[value] = self._chain(call)

    def is_used(self, value: Value) -> bool:
        return bool(self.readers[value]) or value in self.results

    def dies_in(self, value: Value, sweep: Sweep) -> bool:
        """Whether a loop of the backward pass is the last to need a value of that pass."""
        if value.external or value in self.results or self.makers[value].forward:
            return False
        return self._last_use(value) <= self.positions[sweep.sinks[-1]]

    def _last_use(self, value: Value) -> int:
        """The position of the last call that needs the value, itself or through an inlined one."""
        readers = self.readers[value]
        inlined = (made for reader in readers for made in reader.makes if made in self.inlined)
        return max([*map(self.positions.__getitem__, readers), *map(self._last_use, inlined)])

    def exported(self, call: Call) -> list[Value]:
        return [value for value in call.makes if value not in self.inlined and self.is_used(value)]

    def reads(self, calls: Iterable[Call]) -> set[Value]:
        refs = (operands_read(call) if call in self.cuts.of else call.refs for call in calls)
        return {ref.value for each in refs for ref in each}

    def arranged(self) -> Iterator[Call | Sweep]:
        """The step's calls in order, with each loop in the place of its last sink."""
        waiting: list[Call] = []
        sweep = Sweep()
        for call in self._step.calls:
            if call in self.cuts.of and not self.exported(call):
                continue
            is_sink = self._is_sink(call)
            chain = self._chain(call) if is_sink else {call}
            if sweep.sinks and not self._passes(sweep, call, chain, is_sink):
                yield sweep
                yield from waiting
                sweep, waiting = Sweep(), []
            if is_sink:
                yield from waiting
                waiting = []
                sweep.sinks.append(call)
                sweep.calls |= chain
            elif sweep.sinks:
                waiting.append(call)
            else:
                yield call
        if sweep.sinks:
            yield sweep
        yield from waiting

    def _passes(self, sweep: Sweep, call: Call, chain: set[Call], is_sink: bool) -> bool:
        """Whether the loop can stay open: `call` joins it, or may run before it."""
        first = sweep.sinks[0]
        made = {value for sink in sweep.sinks for value in self.exported(sink)}
        if call.forward != first.forward or has_effect(call) or made & self.reads(chain):
            return False
        if not is_sink:
            return not any(map(self._is_wide, call.makes))
        rows = self.cuts.of[call].rows, self.cuts.of[first].rows
        return not sweep.calls.isdisjoint(chain) and self._sizes.equal(*rows)

    def _is_sink(self, call: Call) -> bool:
        if (cut := self.cuts.of.get(call)) is None:
            return False
        return call.func in _CONVOLUTIONS or bool(cut.stencil) or len(self._chain(call)) > 1

    def _chain(self, call: Call) -> set[Call]:
        return {call}.union(*(self.inlined.get(value, ()) for value in self.reads([call])))

    def _can_inline(self, value: Value) -> bool:
        if value in self.results or not self._is_wide(value) or not self.readers[value]:
            return False
        return all(
            reader in self.cuts.of and self._reads_by_rows(reader, ref)
            for reader in self.readers[value]
            for ref in reader.refs
            if ref.value is value
        )

    def _reads_by_rows(self, reader: Call, ref: Ref) -> bool:
        axis, extent = self.cuts.axes[ref.value], self.cuts.of[reader].operands.get(ref)
        return (
            extent is not None
            and ref.layout.dtype == ref.value.layout.dtype
            and self._sizes.equal(extent.rows, axis.rows)
            and axis.view(ref.layout, extent.dim, axis.rows, self._sizes) is not None
        )

    def _should_inline(self, value: Value, chain: set[Call]) -> bool:
        """Whether inlining neither keeps more in memory nor repeats much work."""
        evaluate, (reader, *others) = self._sizes.evaluate, self.readers[value]
        sources = (v for v in self.reads(chain) if v not in self.inlined and self._is_wide(v))
        smaller = sum(evaluate(v.nbytes) for v in sources) <= evaluate(value.nbytes)
        nearby = self.positions[reader] - self.positions[self.makers[value]] <= _NEARBY
        if len(chain) > _LONGEST_CHAIN or not (smaller or (nearby and not others)):
            return False
        runs_once = not others and reader.func not in _CONVOLUTIONS
        return runs_once or all(map(self._is_cheap, chain))

    def _is_cheap(self, call: Call) -> bool:
        if call.func is not aten.convolution.default:
            return True
        x, y = (self._sizes.evaluate(t.layout.numel) for t in (call.refs[0], call.makes[0]))
        return self._repeats_convolutions and y >= _EXPANSION * x

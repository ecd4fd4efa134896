"""Lets fused backward kernels derive elementwise values again, so that those never exist at all."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.externals import SMALL_BYTES
from autoremat.ir.step import Step, substituted
from autoremat.passes.fuse.operators import is_elementwise, is_fusible
from autoremat.passes.tidy import without_dead_calls
from autoremat.solve.manual import Manual

_LONGEST_CHAIN = 12  # calls
_MOST_TRAFFIC = 2.1  # bytes read, for each byte that is not kept


def rederived(step: Step, evaluate: Evaluate, manual: Manual) -> Step:
    """A value is derived from what is kept anyway, or from something smaller than itself."""
    repeatable = (call for call in step.calls if call.forward and not manual.keeps(call.module))
    makers = {value: call for call in repeatable for value in call.makes}
    derived = _Derivation(step, makers, evaluate).choose()
    calls: list[Call] = []
    twins: dict[Value, Value] = {}

    def derive(values: Iterable[Value], beside: Call) -> None:
        for value in values:
            if value in derived and value not in twins:
                maker = makers[value]
                derive(maker.reads, beside)
                twins.update({made: replace(made) for made in maker.makes})
                calls.append(replace(substituted(maker, twins), forward=False))

    for call in step.calls:
        if not call.forward and not derived.isdisjoint(call.reads):
            derive(call.reads, call)
            call = substituted(call, twins)
        elif not is_fusible(call):  # the next reader is in another kernel
            twins.clear()
        calls.append(call)
    sources = frozenset(v for value in derived for v in makers[value].reads if v.external)
    return without_dead_calls(replace(step, calls=tuple(calls), rederived_from=sources))


class _Derivation:
    def __init__(self, step: Step, makers: dict[Value, Call], evaluate: Evaluate) -> None:
        self.step, self.makers, self.evaluate = step, makers, evaluate
        backward = [call for call in step.calls if not call.forward]
        self.wanted = {value for call in backward for value in call.reads}
        self.kept = {value for call in backward if not is_fusible(call) for value in call.reads}
        self.kept.update(step.results)
        self.updated = {
            v for call in step.calls for pair in call.writes for v in pair if v.external
        }

    def choose(self) -> set[Value]:
        derived: set[Value] = set()
        for value in self.makers:
            if value in self.wanted and value not in self.kept:
                chain, sources = self._chain(value)
                if self._pays(value, sources):
                    derived |= chain
                    self.kept |= sources
                    derived -= sources
                else:
                    self.kept.add(value)
        return derived

    def _chain(self, value: Value) -> tuple[set[Value], set[Value]]:
        """The elementwise values behind `value`, itself included, and what they start from."""
        chain, sources, pending = set[Value](), set[Value](), [value]
        while pending:
            each = pending.pop()
            maker = None if each in self.kept else self.makers.get(each)
            if maker and is_elementwise(maker) and len(chain) < _LONGEST_CHAIN:
                chain.add(each)
                pending += [read for read in maker.reads if read not in chain]
            elif each not in chain:
                sources.add(each)
        return chain, sources

    def _pays(self, value: Value, sources: set[Value]) -> bool:
        if not all(map(self._stays_intact, sources)):
            return False
        nbytes, read_bytes = self._bytes([value]), self._bytes(sources)
        new_bytes = self._bytes(v for v in sources - self.kept if not v.external)
        nearly_free = new_bytes * 16 < nbytes and read_bytes < _MOST_TRAFFIC * nbytes
        return nearly_free or read_bytes < nbytes

    def _stays_intact(self, value: Value) -> bool:
        """Whether a value is safe to read later. An input must be saved by eager, or copied."""
        protected = value in self.step.saved or self._bytes([value]) <= SMALL_BYTES
        return not value.external or (protected and value not in self.updated)

    def _bytes(self, values: Iterable[Value]) -> int:
        return sum(self.evaluate(value.nbytes) for value in values)

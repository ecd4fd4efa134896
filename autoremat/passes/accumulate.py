"""Lets loops add into one weight's gradient, so that no second buffer of its size is needed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from autoremat.ir.build import Builder, fills
from autoremat.ir.calls import Call, Layout, Ref, Size, Value
from autoremat.ir.step import Loop, Step, substituted

aten = torch.ops.aten

_MOST_BLOCKS = 8


def add_product(build: Builder, total: Ref, factors: Sequence[Ref], blocks: int) -> None:
    """A half-precision product needs a buffer before it is added, so it is made in blocks."""
    if factors[0].layout.dtype == total.layout.dtype:
        build.write(aten.addmm_.default, total, *factors)
        return
    lengths = [n if isinstance(n, int) else 0 for n in total.layout.shape]
    dim = lengths.index(length := max(lengths))
    starts = range(0, length, -(-length // min(blocks, _MOST_BLOCKS))) if length else [0]
    for start, stop in pairwise([*starts, total.layout.shape[dim]]):
        parts = [_block(x, dim, start, stop) if n == dim else x for n, x in enumerate(factors)]
        target = _block(total, dim, start, stop)
        layout = Layout.contiguous(target.layout.shape, factors[0].layout)
        product = build.call(aten.mm.default, layout, *parts)
        total = Ref(build.write(aten.add_.Tensor, target, product).value, total.layout)


def _block(matrix: Ref, dim: int, start: Size, stop: Size) -> Ref:
    shape, strides, offset, _, _ = layout = matrix.layout
    shape = (*shape[:dim], stop - start, *shape[dim + 1 :])
    return Ref(matrix.value, layout._replace(shape=shape, offset=offset + start * strides[dim]))


def accumulate_in_place(step: Step, users_casts: Collection[Value]) -> Step:
    """Where two loops' sums are added, the later loop goes on from the earlier one's sum.

    Under autocast a sum is rounded to half precision only to be cast back, so it is left as it is.
    The roundings that make `users_casts` are the model's own, and stay.
    """
    sums = _Sums(step, users_casts)
    for call in step.calls:
        sums.add(call)
    return replace(
        step,
        calls=tuple(sums.calls),
        outputs=tuple(map(sums.renamed, step.outputs)),
        gradients={index: sums.renamed(ref) for index, ref in step.gradients.items()},
    )


class _Sums:
    def __init__(self, step: Step, users_casts: Collection[Value]) -> None:
        self.calls: list[Call] = []
        self._users_casts = users_casts
        self._uses = Counter(ref.value for call in step.calls for ref in call.refs)
        self._uses.update(step.results)
        self._renamed: dict[Value, Value] = {}
        self._trails: dict[Value, tuple[Value, ...]] = {}
        """For a sum that was cast or scaled, the loop's output and each later form of it."""
        self._makers: dict[Value, Call] = {}

    def renamed(self, operand: Any) -> Any:
        changes = type(operand) is Ref and operand.value in self._renamed
        return Ref(self._renamed[operand.value], operand.layout) if changes else operand

    def add(self, call: Call) -> None:
        if not self._renamed.keys().isdisjoint(call.reads):
            call = substituted(call, self._renamed)
        if same := self._merged(call) or self._uncast(call):
            (made,) = call.makes
            self._renamed[made], self._uses[same] = same, self._uses[made]
            return
        if isinstance(call.func, Loop):
            self._trails |= {call.makes[at]: (call.makes[at],) for at in call.func.sums}
        elif self._is_scaling(call) and self._takes_over(call, call.args[0]):
            self._trails[call.makes[0]] = *self._trails[call.args[0].value], call.makes[0]
        self._insert(len(self.calls), call)

    def _insert(self, position: int, call: Call) -> None:
        self.calls.insert(position, call)
        self._makers |= dict.fromkeys(call.makes, call)

    def _position(self, value: Value) -> int:
        return self.calls.index(self._makers[value]) if value in self._makers else -1

    def _takes_over(self, call: Call, operand: Any) -> bool:
        """Whether `operand` is a sum that only `call` reads, laid out as the call's result is."""
        if type(operand) is not Ref or operand.value not in self._trails:
            return False
        alike = operand.layout[:3] == call.makes[0].layout[:3]
        return alike and self._uses[operand.value] == 1 and fills(operand)

    def _merged(self, call: Call) -> Value | None:
        if call.func is not aten.add.Tensor or call.kwargs or len(call.args) != 2:
            return None
        if not all(self._takes_over(call, operand) for operand in call.args):
            return None
        trails = map(self._trails.__getitem__, call.reads)
        early, late = sorted(trails, key=lambda trail: self._position(trail[0]))
        # The later sum's casts and scalings must serve both. The earlier one's others go first.
        own, shared = early[: len(early) - len(late) + 1], early[len(early) - len(late) + 1 :]
        if len(early) < len(late) or self._scalings(shared) != self._scalings(late[1:]):
            return None
        loop, position = self._makers[late[0]], self._position(late[0])
        ahead = [self._makers[value] for value in own[1:]]
        needed = {own[0], *(ref.value for each in ahead for ref in each.refs[1:])}
        if loop.writes or max(map(self._position, needed)) >= position:
            return None
        if own[-1].layout != late[0].layout or self._makers[own[-1]].forward != loop.forward:
            return None
        for value in early[1:]:
            self.calls.remove(self._makers[value])
        for each in (*ahead, continuing(loop, own[-1], late[0])):
            self._insert(self.calls.index(loop), each)
        self.calls.remove(loop)
        return late[-1]

    def _is_scaling(self, call: Call) -> bool:
        if call.func is aten.mul.Tensor:
            return type(call.args[1]) is Ref and call.args[1].layout.shape == ()
        return call.func is aten._to_copy.default and call.makes[0] not in self._users_casts

    def _scalings(self, forms: tuple[Value, ...]) -> list[object]:
        makers = map(self._makers.__getitem__, forms)
        return [(call.func, call.args[1:], call.makes[0].layout.dtype) for call in makers]

    def _uncast(self, call: Call) -> Value | None:
        if call.func is not aten._to_copy.default or not self._takes_over(call, call.args[0]):
            return None
        rounding = self._makers[call.args[0].value]
        if rounding.func is not aten._to_copy.default:
            return None
        if rounding.args[0].layout[3:] != call.makes[0].layout[3:]:
            return None
        self.calls.remove(rounding)
        return rounding.reads[0]


def continuing(call: Call, start: Value, total: Value) -> Call:
    """The loop with its output `total` written over `start`, which makes that its first output."""
    loop: Loop = call.func
    moved, count = call.makes.index(total), len(call.makes)
    order = [moved, *(position for position in range(count) if position != moved)]
    arguments, names = loop.body.inputs[:-count], loop.body.input_names
    outputs = [loop.body.inputs[position - count] for position in order]
    body = replace(
        loop.body,
        inputs=(*arguments, replace(start, external=True), *outputs),
        input_names=(*names[:-count], f"in_sum_{len(call.writes)}", *names[-count:]),
    )
    sums = frozenset(map(order.index, loop.sums))
    return replace(
        call,
        func=replace(loop, body=body, sums=sums),
        args=(*call.args, Ref.whole(start)),
        outputs=tuple(value for value in call.outputs if value is not total),
        writes=((start, total), *call.writes),
    )

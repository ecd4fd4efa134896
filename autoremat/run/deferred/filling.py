"""Gives deferred tensors their values, after making room for them in the budget."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.compat import _torch
from autoremat.ir.calls import Layout
from autoremat.run.deferred.deferral import Deferral
from autoremat.run.deferred.heads import SMALLEST_BYTES
from autoremat.run.deferred.memory import (
    Hollow,
    Memory,
    NotDeferrable,
    is_describing,
    is_hollow,
    is_wide,
    natively,
)
from autoremat.run.deferred.node import attached, make_room_for_gradients
from autoremat.run.deferred.room import callers_line
from autoremat.run.deferred.steps import evaluate
from autoremat.run.deferred.terms import Term, nbytes, walk


def flush(deferral: Deferral) -> None:
    """Compute the narrow results that still wait, since each holds its call's hidden states."""
    while deferral.waiting:
        if is_hollow(tensor := deferral.waiting.pop()()):
            fill([tensor])


def fill(tensors: Sequence[Any]) -> None:
    """Give these tensors their values. Waiting narrow results share the pass over the head."""
    if not (memories := list(dict.fromkeys(x._memory for x in tensors if is_hollow(x)))):
        return
    if is_describing():
        raise NotDeferrable
    terms = [memory.term for memory in memories]
    for term in terms:
        _make_room_for_whole(term)
    memories += [memory for memory in waiting_with(terms) if memory not in memories]
    store(memories, evaluate([memory.term for memory in memories])[0])


def filled(value: Any) -> Any:
    """Any value unchanged, except that a deferred tensor becomes an ordinary one, filled."""
    if not isinstance(value, Hollow):
        return value
    fill([value])
    if is_hollow(value):  # a model without weights
        term = value._term
        return attached(term, lambda: evaluate([term])[0][0])
    with natively():
        return value.view_as(value)


def copied(value: Any) -> Any:
    """Like `filled`, except that a small part of wide logits is computed alone."""
    if not is_hollow(value) or not is_wide(value._memory.term) or is_wide(value._term):
        return filled(value)
    term = value._term
    return attached(term, lambda: evaluate([term])[0][0])


def observe(tensor: Any) -> None:
    """Stop deferring a tensor whose gradient the caller wants to see, as a hook does."""
    if not isinstance(tensor, Hollow) or (term := tensor._origin()) is None:
        return
    fill([tensor])
    if term.differentiable and term.unedited_tensor() is tensor:
        term.observe()
        for room in term.rooms if _is_large(term) else ():
            room.keep(("gradient", id(term)), 2 * nbytes(term.layout))  # with a copy to retain


def store(memories: Sequence[Any], values: Sequence[Tensor]) -> None:
    """Give each `Memory` its computed value, which all its tensors then become views of."""
    storages: set[torch.UntypedStorage] = set()
    for memory, value in zip(memories, values, strict=True):
        layout = memory.term.layout
        if isinstance(value, _torch.FakeTensor):
            continue
        with torch.inference_mode(False), natively(), torch.no_grad():
            if Layout.of(value) != layout or value.untyped_storage() in storages:
                value = value.new_empty_strided(layout.shape, layout.strides).copy_(value)
            storages.add(value.untyped_storage())
            for tensor in memory.living():
                tensor.data = value.as_strided(
                    tensor.shape, tensor.stride(), tensor.storage_offset()
                )
                tensor._term.filled = True
                del tensor._term
        memory.term, memory.tensors = None, []


def waiting_with(terms: Sequence[Any]) -> list[Any]:
    """The `Memory` of each narrow result that waits for the same heads as `terms`.

    Results that only lead to a term, such as the operands of its call, are about to be dropped, and
    are left out.
    """
    rooms, inner = {room for term in terms for room in term.rooms}, set(walk(terms))
    found: dict[Memory, None] = {}
    for deferral in {room.deferral for room in rooms}:
        waiting: list[Any] = [x for ref in deferral.waiting if is_hollow(x := ref())]
        deferral.waiting = list(map(weakref.ref, waiting))
        for memory in (x._memory for x in waiting):
            if memory.term not in inner and rooms.issuperset(memory.term.rooms):
                found[memory] = None
    return list(found)


def _make_room_for_whole(term: Term) -> None:
    for room in term.rooms:
        room.line = callers_line()
        if _is_large(term):
            room.keep(id(term), nbytes(term.layout))
            if room.is_forward_running:
                room.deferral.read_whole.update((x.width, x.classes) for x in room.heads)
    if term.differentiable:
        make_room_for_gradients(term)


def _is_large(term: Term) -> bool:
    return is_wide(term) and 4 * nbytes(term.layout) >= SMALLEST_BYTES

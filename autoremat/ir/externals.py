"""Protects recomputation from weights and inputs that change before the backward pass.

Eager autograd notices a change only to what it saved. A recomputation also reads biases, buffers
and inputs that eager had no more use for, and the caller is free to edit or refill those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.ir.operators import replayed

SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class Protection:
    """How recomputation is protected from edits of externals: weights, buffers and inputs.

    An external that is not copied is checked by its version counter, as eager checks saved tensors.
    """

    copied: frozenset[Value]
    """Externals to copy during the forward pass."""
    pinned: frozenset[Call]
    """Forward calls that must not run again."""


def protect(
    calls: Iterable[Call],
    saved: Collection[Value],
    parameters: Collection[Value],
    evaluate: Evaluate = int,
) -> Protection:
    """Choose, for each external that the forward `calls` read, how to keep an edit harmless.

    Those in `saved` are left alone, since an edit of them is an error in eager too. Any other is
    copied if that is cheap, or else the calls that read it are not recomputed. Large weights get
    neither, and an edit of one raises an error.
    """
    readers: dict[Value, list[Call]] = defaultdict(list)
    overwritten: set[Value] = set()
    pinned: set[Call] = set()
    for call in calls:
        overwritten.update(before for before, _ in call.writes)
        if (again := replayed(call)) is None:
            pinned.add(call)
            continue
        for value in again.reads:
            if value.external:
                readers[value].append(call)

    copied: set[Value] = set()
    for value, its_readers in readers.items():
        nbytes = evaluate(value.nbytes)
        if value in overwritten:
            pinned.update(its_readers)
        elif value in saved:
            continue
        elif nbytes <= SMALL_BYTES:
            copied.add(value)
        elif value not in parameters:  # copying every large weight would cost more than it saves
            made_bytes = sum(evaluate(v.nbytes) for call in its_readers for v in call.makes)
            if made_bytes > nbytes:
                copied.add(value)
            else:
                pinned.update(its_readers)
    return Protection(frozenset(copied), frozenset(pinned))

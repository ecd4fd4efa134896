"""Sentences for the user about what limits a recorded step's plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autoremat.budget import format_bytes
from autoremat.recorded.ending import Remains
from autoremat.recorded.entries import UNSEEN
from autoremat.recorded.lower import Lowering
from autoremat.recorded.roots import is_scalar

_WIDE = 1000  # classes, from which logits are worth chunking
_MOST_NAMES = 3


def about(lowering: Lowering, remains: Remains) -> Iterator[str]:
    yield from _logits(remains)
    yield from _unseen(lowering)
    if guessed := lowering.survey.guessed:
        yield f"The memory of {_listed(guessed)} is estimated, since it cannot be known beforehand."


def _logits(remains: Remains) -> Iterator[str]:
    returned = [x for x in remains.returned if x.requires_grad and not x.is_nested]
    roots = set(map(id, remains.roots))
    wide = [x for x in returned if x.dim() > 1 and x.shape[-1] >= _WIDE and id(x) not in roots]
    if wide and any(map(is_scalar, returned)):
        nbytes = sum(x.numel() * x.element_size() for x in wide)
        yield (
            f"The step returns {format_bytes(nbytes)} of logits beside its loss, which prevents "
            "chunking of the head. If only the loss is needed, optimize that: "
            "`autoremat.optimize(lambda **batch: model(**batch).loss, budget)`."
        )


def _unseen(lowering: Lowering) -> Iterator[str]:
    tape = lowering.tape
    if modules := [call.module for call in tape.calls if call.func is UNSEEN]:
        nbytes = sum(tape.slots[index].nbytes for index in lowering.sources.pins)
        yield (
            f"In {_listed(modules)}, code that PyTorch cannot see (an extension, Triton or NumPy) "
            f"reaches into tensors, so {format_bytes(nbytes)} around it is never recomputed."
        )


def _listed(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" if name else "the top module" for name in dict.fromkeys(names)]
    others = len(quoted) - _MOST_NAMES
    return ", ".join(quoted[:_MOST_NAMES]) + (f" and {others} more" if others > 0 else "")

"""The state of a deferred tensor: the term that it stands for, and the views that share it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from autoremat.compat import _torch
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.terms import Term, atoms

_only_describing = ContextVar("only_describing", default=False)


class NotDeferrable(Exception):
    """A call inside `describing` needs real values."""


class Memory:
    """The storage that a deferred tensor and its views will share."""

    def __init__(self, term: Term) -> None:
        self.term: Term | None = term
        """The computation that the tensor stands for, or None once it has been filled."""
        self.tensors: list[weakref.ref[Hollow]] = []
        """The tensors that will share this storage. All others are views of the first."""

    def living(self) -> list[Hollow]:
        return [tensor for ref in self.tensors if (tensor := ref()) is not None]


class Hollow(Tensor):
    """The attributes of a deferred tensor. Its subclass `Deferred` adds the behaviour."""

    _term: Term
    """The computation that the tensor stands for, until it is filled."""
    _origin: weakref.ref[Term]
    """The same term, for as long as other deferred work comes from it."""
    _memory: Memory


def is_hollow(value: object) -> bool:
    """Whether this is a deferred tensor that has not been filled."""
    return isinstance(value, Hollow) and value._memory.term is not None


def hollow_among(arguments: Any) -> list[Hollow]:
    return [x for x in atoms(arguments) if is_hollow(x)]


def term_of(tensor: Any) -> Term:
    return tensor._term


def joined(tensor: Any, term: Term, memory: Memory) -> Hollow:
    """The tensor, made to stand for `term` and to share `memory`."""
    tensor._memory = memory
    memory.tensors.append(weakref.ref(tensor))
    stand_for(tensor, term)
    return tensor


def stand_for(tensor: Hollow, term: Term) -> None:
    tensor._term, tensor._origin = term, weakref.ref(term)
    term.tensor, term.version = weakref.ref(tensor), _torch.version(tensor)


def is_wide(term: Term) -> bool:
    """Whether a term is larger than its heads' input, as logits are and a per-token loss is not."""
    widest = max((head.rows * head.width for room in term.rooms for head in room.heads), default=0)
    return term.layout.numel > widest


@contextlib.contextmanager
def describing() -> Iterator[None]:
    """A block in which calls on deferred tensors only build terms, and compute nothing."""
    token = _only_describing.set(True)
    try:
        yield
    finally:
        _only_describing.reset(token)


def is_describing() -> bool:
    return _only_describing.get()


@contextlib.contextmanager
def natively() -> Iterator[None]:
    """A block in which calls go straight to PyTorch, past the subclass and any dispatch mode."""
    with _subclass.no_subclass_functions(), _torch.no_dispatch_modes():
        yield

"""The tensor that stands in for a result which has not been computed.

It has a shape and an autograd history, and no memory. A torch function that can wait returns
another such tensor. A differentiable scalar is computed at once, together with its gradients.
Anything else first fills the tensor with its values, after which it acts as an ordinary one.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from autoremat import _subclass, _torch
from autoremat.capture.ir import Layout
from autoremat.deferred import functions
from autoremat.deferred.deferral import Deferral
from autoremat.deferred.heads import SMALLEST_BYTES
from autoremat.deferred.node import attached, make_room_for_gradients, sources
from autoremat.deferred.outcome import Outcome, Result, outcome_of
from autoremat.deferred.room import Room, callers_line
from autoremat.deferred.rows import masks_fit, without_masks
from autoremat.deferred.steps import evaluate
from autoremat.deferred.terms import Leaf, Term, atoms, mapped, nbytes, walk
from autoremat.recorded import aside

_MOST_TERMS = 64  # a longer record is no work on logits any more
_NO_MEMORY = (
    "Native code asked for the memory of logits that autoremat has deferred. Call "
    "`logits.data_ptr()` first, which computes them, or pass exact=True to autoremat.optimize."
)

_only_describing = ContextVar("only_describing", default=False)


class NotDeferrable(Exception):
    """A call inside `describing` needs real values."""


class _Memory:
    """The storage that a deferred tensor and its views will share."""

    def __init__(self, term: Term) -> None:
        self.term: Term | None = term
        """None once it has been filled."""
        self.tensors: list[weakref.ref[Deferred]] = []


class Deferred(Tensor):
    _term: Term
    """Until it is filled."""
    _origin: weakref.ref[Term]
    """The same term, for as long as other deferred work comes from it."""
    _memory: _Memory

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if functions.reads_no_data(func, args, kwargs or {}):
            with _natively():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached from C++, as when a custom `Function` returns its input."""
        with enable_reentrant_dispatch():
            fill(_hollow_among((args, kwargs)))
        with _torch.no_dispatch_modes():
            return func(*args, **(kwargs or {}))


def is_hollow(value: object) -> bool:
    return type(value) is Deferred and value._memory.term is not None


def term_of(tensor: Any) -> Term:
    return tensor._term


def defer_head(func: Any, args: Any, kwargs: Any, room: Room) -> Tensor | None:
    """The deferred result of a head's product, or None if that must be computed as usual."""
    with aside():
        outcome = _outcome(func, args, kwargs)
        if outcome is None:
            return None
        (term,) = _terms(func, args, kwargs, outcome)
        term.by_row, term.rooms = True, (room,)
        for leaf in term.operands:
            if isinstance(leaf, Leaf) and leaf.is_weight:
                room.hold_weight(leaf)
        return _new(term)


@contextlib.contextmanager
def describing() -> Iterator[None]:
    """Calls on deferred tensors only build their terms, for results that are computed elsewhere."""
    token = _only_describing.set(True)
    try:
        yield
    finally:
        _only_describing.reset(token)


def flush(deferral: Deferral) -> None:
    """Compute the narrow results that still wait, since each holds its call's hidden states."""
    while deferral.waiting:
        if is_hollow(tensor := deferral.waiting.pop()()):
            fill([tensor])


def fill(tensors: Sequence[Any]) -> None:
    """Give these tensors their values. The narrow results that wait come along in the same pass."""
    if not (memories := list(dict.fromkeys(x._memory for x in tensors if is_hollow(x)))):
        return
    if _only_describing.get():
        raise NotDeferrable
    terms = [memory.term for memory in memories]
    for term in terms:
        _make_room_for_whole(term)
    memories += [memory for memory in _waiting_with(terms) if memory not in memories]
    _store(memories, evaluate([memory.term for memory in memories])[0])


@torch.compiler.disable
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if (watched := functions.observed_by(func, args, kwargs)) is not None:
        return _on_itself(func, args, kwargs, _observe, watched)
    if functions.changes_the_object(func):
        return _on_itself(func, args, kwargs, _filled, args)
    if getter := functions.computed_property(func):
        return getter(args[0])
    given, templates = list(args), functions.templates(func, args)
    with aside():
        given[templates] = map(_template, args[templates])
        hollow = _hollow_among((given, kwargs))
        if hollow and (result := _deferred_call(func, tuple(given), kwargs, hollow)) is not None:
            return result
        copies = functions.copies_values_out(func)
        fill([] if copies else hollow)
        given, kwargs = mapped(_copied if copies else _filled, (given, kwargs))
    result = func(*given, **kwargs)
    return args[0] if args and result is given[0] else result


def _on_itself(func: Any, args: Any, kwargs: Any, prepare: Callable[[Any], Any], some: Any) -> Any:
    with aside():
        for tensor in some:
            prepare(tensor)
    with _subclass.no_subclass_functions():
        return func(*args, **kwargs)


def _template(value: Any) -> Any:
    if not is_hollow(value):
        return value
    return torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)


def _deferred_call(func: Any, args: Any, kwargs: Any, hollow: list[Deferred]) -> Any:
    """None if the call cannot wait."""
    if _is_ddp_copy(func):
        with torch.enable_grad():
            return _defer(func, args, kwargs)
    if not _may_wait(hollow):
        return None
    if func is Tensor.__getitem__ and is_hollow(args[0]) and masks_fit(args[1], args[0].shape):
        args = args[0], without_masks(mapped(_filled, args[1]))
    return _defer(func, args, kwargs)


def _may_wait(hollow: list[Deferred]) -> bool:
    """A custom `Function` or a checkpoint relies on what happens inside it happening then."""
    terms = walk(x._term for x in hollow)
    hooks = _torch.innermost_hooks()
    return (
        not (_torch.inside_custom_function() or _torch.inside_func_transform())
        and len(terms) < _MOST_TERMS
        and not any(isinstance(term, Term) and term.observed for term in terms)
        and all(hooks is None or hooks == room.hooks for x in hollow for room in x._term.rooms)
    )


def _is_ddp_copy(func: Any) -> bool:
    """DDP copies each output in a `Function` whose backward hands the gradients on."""
    if func is not Tensor.clone or not _torch.inside_custom_function():
        return False
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _subclass.DDP_SINK_CODE:
        frame = frame.f_back
    return frame is not None


def _defer(func: Any, args: Any, kwargs: Any) -> Any:
    if (outcome := _outcome(func, args, kwargs)) is None:
        return None
    tensors = [x for x in atoms((args, kwargs)) if isinstance(x, Tensor)]
    aliased = [tensors[x.alias_of] for x in outcome.results if x.alias_of is not None]
    if aliased and not (len(aliased) == len(outcome.results) and all(map(is_hollow, aliased))):
        return None
    if outcome.container is None and outcome.results[0].is_operand:
        return aliased[0]
    terms = _terms(func, args, kwargs, outcome)
    if aliased:
        with _natively():
            returned = func(*args, **kwargs)
            views = list(returned) if outcome.container else [returned]
            results = list(map(_view, views, terms, aliased))
    else:
        results = list(map(_result, terms))
    return outcome.container(results) if outcome.container else results[0]


def _outcome(func: Any, args: Any, kwargs: Any) -> Outcome | None:
    tensors = [x for x in atoms((args, kwargs)) if isinstance(x, Tensor)]
    with _subclass.no_subclass_functions():
        if not all(type(x) is Deferred or functions.is_plain(x) for x in tensors):
            return None
        return outcome_of(func, args, kwargs, tensors[0].device.type)


def _terms(func: Any, args: Any, kwargs: Any, outcome: Outcome) -> list[Term]:
    def node(x: Any) -> Any:
        if is_hollow(x):
            return x._term
        return Leaf(_filled(x)) if isinstance(x, Tensor) else x

    args, kwargs = mapped(node, (args, kwargs))
    earlier = [x for x in atoms((args, kwargs)) if isinstance(x, Term)]
    rooms = tuple(dict.fromkeys(room for term in earlier for room in term.rooms))

    def term(position: int, result: Result) -> Term:
        pick = position if outcome.container else None
        facts = outcome.autocast, pick, outcome.by_row, rooms
        return Term(func, args, kwargs, result.layout, result.differentiable, *facts)

    return [term(*each) for each in enumerate(outcome.results)]


def _result(term: Term) -> Tensor:
    if _only_describing.get():
        return _new(term)
    if term.differentiable and not term.layout.shape:
        return _loss(term)
    tensor = _new(term)
    if not _is_wide(term):
        for room in term.rooms:
            room.deferral.waiting.append(weakref.ref(tensor))
        if any(isinstance(x, Leaf) and x.is_weight for x in term.operands):  # a further network
            return _filled(tensor)
    return tensor


def _loss(term: Term) -> Tensor:
    """In float16, gradients wait for the loss's scale, without which they would underflow."""
    halves = any(node.layout.dtype == torch.float16 for node in walk([term]))
    wanted = [] if halves else sources(term)
    make_room_for_gradients(term)
    memories = _waiting_with([term])
    (value, *others), gradients = evaluate([term, *(memory.term for memory in memories)], wanted)
    _store(memories, others)
    for room in term.rooms:
        room.has_loss = True
    return attached(term, lambda: value, gradients or None)


def _new(term: Term) -> Deferred:
    def hollow() -> Any:
        tensor: Any = _subclass.hollow_tensor(Deferred, term.layout, _NO_MEMORY)
        return _joined(tensor, term, _Memory(term))

    with _subclass.no_subclass_functions():
        return attached(term, hollow)  # type: ignore[return-value]


def _view(view: Tensor, term: Term, base: Deferred) -> Deferred:
    """A view to autograd too, so that an edit in place later reaches the history of its base."""
    return _joined(view.as_subclass(Deferred), term, base._memory)


def _joined(tensor: Deferred, term: Term, memory: _Memory) -> Deferred:
    tensor._term, tensor._memory, term.tensor = term, memory, weakref.ref(tensor)
    tensor._origin = weakref.ref(term)
    memory.tensors.append(weakref.ref(tensor))
    return tensor


def _is_wide(term: Term) -> bool:
    """Whether it has more than a few numbers for each row of its heads."""
    widest = max((head.rows * head.width for room in term.rooms for head in room.heads), default=0)
    return term.layout.numel > widest


def _waiting_with(terms: Sequence[Any]) -> list[Any]:
    """The memories of the narrow results that wait for the same heads as `terms`.

    Those that only lead to a term, such as the operands of its call, are about to be dropped.
    """
    rooms, inner = {room for term in terms for room in term.rooms}, set(walk(terms))
    found: dict[_Memory, None] = {}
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
    return _is_wide(term) and 4 * nbytes(term.layout) >= SMALLEST_BYTES


def _store(memories: Sequence[Any], values: Sequence[Tensor]) -> None:
    storages: set[torch.UntypedStorage] = set()
    for memory, value in zip(memories, values, strict=True):
        layout = memory.term.layout
        if isinstance(value, _torch.FakeTensor):
            continue
        with torch.inference_mode(False), _natively(), torch.no_grad():
            if Layout.of(value) != layout or value.untyped_storage() in storages:
                value = value.new_empty_strided(layout.shape, layout.strides).copy_(value)
            storages.add(value.untyped_storage())
            for tensor in filter(lambda x: x is not None, (ref() for ref in memory.tensors)):
                tensor.data = value.as_strided(
                    tensor.shape, tensor.stride(), tensor.storage_offset()
                )
                tensor._term.filled = True
                del tensor._term
        memory.term, memory.tensors = None, []


def _filled(value: Any) -> Any:
    """For a deferred tensor, an ordinary view of it with its values."""
    if type(value) is not Deferred:
        return value
    fill([value])
    if is_hollow(value):  # a model without weights
        term = value._term
        return attached(term, lambda: evaluate([term])[0][0])
    with _natively():
        return value.view_as(value)


def _copied(value: Any) -> Any:
    """Like `_filled`, except that a small part of wide logits is computed alone."""
    if not is_hollow(value) or not _is_wide(value._memory.term) or _is_wide(value._term):
        return _filled(value)
    term = value._term
    return attached(term, lambda: evaluate([term])[0][0])


def _observe(tensor: Any) -> None:
    """Hooks, `retain_grad` and `autograd.grad` need the tensor's whole gradient, and its values."""
    if type(tensor) is not Deferred or (term := tensor._origin()) is None:
        return
    fill([tensor])
    if term.differentiable and term.unedited_tensor() is tensor:
        term.observed = True
        for room in term.rooms if _is_large(term) else ():
            room.keep(("gradient", id(term)), 2 * nbytes(term.layout))  # with a copy to retain


def _hollow_among(arguments: Any) -> list[Deferred]:
    return [x for x in atoms(arguments) if is_hollow(x)]


@contextlib.contextmanager
def _natively() -> Iterator[None]:
    with _subclass.no_subclass_functions(), _torch.no_dispatch_modes():
        yield

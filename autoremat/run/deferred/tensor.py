"""The tensor that stands in for a result which has not been computed.

It has a shape and an autograd history, and no memory. A torch function that can wait returns
another such tensor. A differentiable scalar is computed at once, together with its gradients.
Anything else first fills the tensor with its values, after which it acts as an ordinary one.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from autoremat.compat import _torch
from autoremat.run.deferred import _subclass, functions
from autoremat.run.deferred.edits import edited, without_kernels
from autoremat.run.deferred.filling import copied, fill, filled, observe, store, waiting_with
from autoremat.run.deferred.memory import (
    Hollow,
    Memory,
    hollow_among,
    is_describing,
    is_hollow,
    is_wide,
    joined,
    natively,
    term_of,
)
from autoremat.run.deferred.node import attached, make_room_for_gradients, sources
from autoremat.run.deferred.outcome import Outcome, Result, outcome_of
from autoremat.run.deferred.room import Room
from autoremat.run.deferred.rows import masks_fit, without_masks
from autoremat.run.deferred.steps import evaluate
from autoremat.run.deferred.terms import Leaf, Term, atoms, mapped, walk
from autoremat.run.recorded import aside

_MOST_TERMS = 64  # a longer chain is more than a loss or a metric, and is not deferred
_NO_MEMORY = (
    "Native code asked for the memory of logits that autoremat has deferred. Call "
    "`logits.data_ptr()` first, which computes them, or pass exact=True to autoremat.optimize."
)


class Deferred(Hollow):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if functions.reads_no_data(func, args, kwargs or {}):
            with natively():
                return func(*args, **(kwargs or {}))
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from C++, as when a custom `Function` returns its input."""
        if not without_kernels.get():
            with enable_reentrant_dispatch():
                fill(hollow_among((args, kwargs)))
        elif not func.is_view:
            return args[0]
        with _torch.no_dispatch_modes():
            return func(*args, **(kwargs or {}))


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


@torch.compiler.disable
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if (watched := functions.observed_by(func, args, kwargs)) is not None:
        return _on_itself(func, args, kwargs, observe, watched)
    if functions.changes_the_object(func):
        return _on_itself(func, args, kwargs, filled, args)
    if spelling := functions.spelled_out(func):
        return spelling(*args)
    given, templates = list(args), functions.templates(func)
    with aside():
        given[templates] = map(_template, args[templates])
        hollow = hollow_among((given, kwargs))
        if hollow and (result := _deferred_call(func, tuple(given), kwargs, hollow)) is not None:
            return result
        copies = functions.copies_values_out(func)
        fill([] if copies else hollow)
        given, kwargs = mapped(copied if copies else filled, (given, kwargs))
    result = func(*given, **kwargs)
    return args[0] if args and result is given[0] else result


def _on_itself(func: Any, args: Any, kwargs: Any, prepare: Callable[[Any], Any], some: Any) -> Any:
    """Run a call on the deferred tensor objects themselves, after `prepare` of `some` of them."""
    with aside():
        for tensor in some:
            prepare(tensor)
    with _subclass.no_subclass_functions():
        return func(*args, **kwargs)


def _template(value: Any) -> Any:
    """For a deferred tensor, a tiny ordinary one with its shape, dtype and device."""
    if not is_hollow(value):
        return value
    return torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)


def _deferred_call(func: Any, args: Any, kwargs: Any, hollow: list[Hollow]) -> Any:
    """The deferred result of a call on deferred tensors, or None if it must run now."""
    if _is_ddp_copy(func):
        with torch.enable_grad():
            return _defer(func, args, kwargs)
    if not _may_wait(hollow):
        return None
    if (copying := functions.copying_form(func)) and is_hollow(args[0]):
        return _edit(func, copying, args, kwargs)
    if func is Tensor.__getitem__ and is_hollow(args[0]) and masks_fit(args[1], args[0].shape):
        args = args[0], without_masks(mapped(filled, args[1]))
    return _defer(func, args, kwargs)


def _edit(func: Any, copying: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Defer an edit such as `logits /= temperature`, whose derivative needs no old value."""
    target, others = args[0], [x for x in atoms((args[1:], kwargs)) if isinstance(x, Tensor)]
    if any(x.requires_grad or (is_hollow(x) and is_wide(term_of(x))) for x in others):
        return None
    rest, kwargs = mapped(filled, (args[1:], kwargs))
    if not is_hollow(target) or not (outcome := _outcome(copying, (target, *rest), kwargs)):
        return None
    (term,) = _terms(copying, (target, *rest), kwargs, outcome)
    return edited(target, term, lambda: func(target, *rest, **kwargs))


def _may_wait(hollow: list[Hollow]) -> bool:
    """Whether a call can be deferred. Inside a custom `Function` or a checkpoint it cannot."""
    terms = walk(x._term for x in hollow)
    hooks = _torch.innermost_hooks()
    return (
        not (_torch.inside_custom_function() or _torch.inside_func_transform())
        and len(terms) < _MOST_TERMS
        and not any(isinstance(term, Term) and term.observed for term in terms)
        and all(hooks is None or hooks == room.hooks for x in hollow for room in x._term.rooms)
    )


def _is_ddp_copy(func: Any) -> bool:
    """Whether this is DDP cloning an output, in a `Function` that only passes gradients on."""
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
        with natively():
            returned = func(*args, **kwargs)
            views = list(returned) if outcome.container else [returned]
            results: list[Tensor] = list(map(_view, views, terms, aliased))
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
        return Leaf(filled(x)) if isinstance(x, Tensor) else x

    args, kwargs = mapped(node, (args, kwargs))
    earlier = [x for x in atoms((args, kwargs)) if isinstance(x, Term)]
    rooms = tuple(dict.fromkeys(room for term in earlier for room in term.rooms))

    def term(position: int, result: Result) -> Term:
        pick = position if outcome.container else None
        facts = outcome.autocast, pick, outcome.by_row, rooms
        return Term(func, args, kwargs, result.layout, result.differentiable, *facts)

    return [term(*each) for each in enumerate(outcome.results)]


def _result(term: Term) -> Tensor:
    if is_describing():
        return _new(term)
    if term.differentiable and not term.layout.shape:
        return _loss(term)
    tensor = _new(term)
    if not is_wide(term):
        for room in term.rooms:
            room.deferral.waiting.append(weakref.ref(tensor))
        if any(isinstance(x, Leaf) and x.is_weight for x in term.operands):  # another layer
            return filled(tensor)
    return tensor


def _loss(term: Term) -> Tensor:
    """Compute a scalar loss, and its gradients in the same pass where that is safe.

    The gradients wait for the backward pass in float16, where they would underflow without the
    loss's scale. They also wait while another loss holds its own, since each set has the size of
    the head.
    """
    halves = any(node.layout.dtype == torch.float16 for node in walk([term]))
    wanted = [] if halves or any(room.early_gradients for room in term.rooms) else sources(term)
    make_room_for_gradients(term)
    memories = waiting_with([term])
    (value, *others), gradients = evaluate([term, *(memory.term for memory in memories)], wanted)
    store(memories, others)
    for room in term.rooms:
        room.has_loss = True
        room.early_gradients.update(x.untyped_storage() for x in gradients if x is not None)
    return attached(term, lambda: value, gradients or None)


def _new(term: Term) -> Hollow:
    def hollow() -> Any:
        tensor: Any = _subclass.hollow_tensor(Deferred, term.layout, _NO_MEMORY)
        return joined(tensor, term, Memory(term))

    with _subclass.no_subclass_functions():
        return attached(term, hollow)  # type: ignore[return-value]


def _view(view: Tensor, term: Term, base: Any) -> Hollow:
    """A deferred view. Autograd knows it as a view too, so an edit reaches its base's history."""
    return joined(view.as_subclass(Deferred), term, base._memory)

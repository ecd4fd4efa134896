"""Edits a deferred tensor in place, by changing the terms that it and its aliases stand for."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor

from autoremat.ir.calls import Layout
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.memory import Hollow, stand_for
from autoremat.run.deferred.terms import Term

without_kernels = ContextVar("without_kernels", default=False)
"""Set while autograd notes an edit that has no values to work on."""


def edited(target: Hollow, term: Term, edit: Callable[[], Any]) -> Hollow | None:
    """Make `target` stand for `term`, the result of the in-place `edit`, without running it.

    Its base and the other views of that change too. Returns None if the edit cannot be deferred.
    """
    memory, layout = target._memory, Layout.of(target)
    (base, *views), before = memory.living(), memory.term
    assert before is not None
    if not (
        (term.layout.shape, term.layout.dtype) == (layout.shape, layout.dtype)
        and term.differentiable == target._term.differentiable == before.differentiable
        and base._term is before
        and base.is_contiguous()
        and 0 not in layout.strides
    ):
        return None
    copy_context().run(_note, edit)
    for view in views:
        view.grad_fn  # noqa: B018 - renewed on demand, which would otherwise fill the base
    if target is base:
        term.layout, after = before.layout, term
    else:
        after = _like(before, _with_window, before, term, *_place(target))
        after.parts, after.rooms = (term,), term.rooms
        stand_for(target, term)
    stand_for(base, after)
    memory.term = after
    for view in (view for view in views if view is not target):
        stand_for(view, _like(view._term, _window, after, *_place(view)))
    return target


def _note(edit: Callable[[], Any]) -> None:
    """Record the edit with autograd, whose history takes over once the tensors have values."""
    without_kernels.set(True)
    with _subclass.no_subclass_functions():
        edit()


def _like(term: Term, func: Callable[..., Tensor], *args: Any) -> Term:
    return Term(func, args, {}, term.layout, term.differentiable, rooms=term.rooms)


def _place(view: Tensor) -> tuple[Any, ...]:
    return tuple(view.shape), view.stride(), view.storage_offset()


def _window(base: Tensor, *place: Any) -> Tensor:
    return base.contiguous().as_strided(*place)


def _with_window(base: Tensor, values: Tensor, *place: Any) -> Tensor:
    """A copy of `base` with one strided window replaced.

    `as_strided_scatter` would do, but has a wrong gradient for `base`.
    """
    whole = base.clone(memory_format=torch.contiguous_format)
    whole.as_strided(*place).copy_(values)
    return whole

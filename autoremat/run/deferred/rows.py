"""Moves each choice of rows in front of the head: `head(x)[:, :-1]` becomes `head(x[:, :-1])`.

What is left behind the head then has the same rows throughout, so it splits into tokens, and rows
that nobody chose are never computed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoremat.ir.calls import Layout
from autoremat.run.deferred.terms import Leaf, Term, mapped, walk

_REGROUPINGS = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
# For each, where its `dim` stands among the arguments. It is 0 if it is left out.
_CHOICES = {"chunk": 2, "index_select": 1, "narrow": 1, "select": 1, "split": 2, "unbind": 1}


def rows_first(terms: Sequence[Term], given: Collection[Term]) -> list[Term]:
    """Equal terms, in which rows are chosen before the head. Those `given` stay as they are."""
    new: dict[Any, Any] = {}
    heads_chains: set[Term] = set()
    for term in walk(terms, lambda term: term not in given):
        if isinstance(term, Leaf) or term in given:
            continue
        args, kwargs = mapped(
            lambda x: new.get(x, x) if isinstance(x, Term) else x, (term.args, term.kwargs)
        )
        rebuilt = replace(term, args=args, kwargs=kwargs)
        source = args[0] if args and isinstance(args[0], Term) else None
        if source in heads_chains and _chooses_rows(rebuilt, source):
            rebuilt = _on_fewer_rows(source, rebuilt)
            heads_chains.add(rebuilt)
        elif term.by_row and (source in heads_chains or isinstance(term.args[0], Leaf)):
            heads_chains.add(rebuilt)
        new[term] = rebuilt
    return [new.get(term, term) for term in terms]


def _chooses_rows(term: Term, source: Term) -> bool:
    name, rank = term.func.__name__, len(source.layout.shape)
    if term.layout.shape[-1:] != source.layout.shape[-1:]:
        return False
    if name == "__getitem__":
        return _spares_columns(term.args[1], rank)
    if name in _CHOICES:
        given = term.args[_CHOICES[name] :]
        return (given[0] if given else term.kwargs.get("dim", 0)) % rank != rank - 1
    return name in _REGROUPINGS


def _spares_columns(index: Any, rank: int) -> bool:
    """Whether an index leaves the last dimension whole."""
    parts = index if isinstance(index, tuple) else (index,)
    used = [part for part in parts if part is not None and part is not ...]
    reaches = len(used) >= rank or any(part is ... for part in parts[:-1])
    nested = isinstance(index, list) and not all(type(part) is int for part in index)
    return not nested and (not reaches or parts[-1] == slice(None))


def _on_fewer_rows(term: Term, choice: Term) -> Term:
    """`choice` of `term`, with the choice made on the head's input."""
    source, *rest = term.args
    if isinstance(source, Term) and source.by_row:
        rows = _on_fewer_rows(source, choice)
    else:
        layout = _with_rows(source.layout, choice)
        differentiable = source.differentiable and choice.differentiable
        rows = replace(
            choice, args=(source, *choice.args[1:]), layout=layout, differentiable=differentiable
        )
        if choice.func.__name__ in _REGROUPINGS:
            rows = replace(rows, func=Tensor.reshape, args=(source, layout.shape), kwargs={})
        rows.by_row = False
    layout = _with_rows(term.layout, choice)
    differentiable = term.differentiable and choice.differentiable
    return replace(term, args=(rows, *rest), layout=layout, differentiable=differentiable)


def _with_rows(layout: Layout, choice: Term) -> Layout:
    return Layout.contiguous((*choice.layout.shape[:-1], layout.shape[-1]), layout)


def without_masks(index: Any) -> Any:
    """An index with positions in place of its masks, so that the result's size is known."""
    parts = index if isinstance(index, tuple) else (index,)
    if not any(map(_is_mask, parts)):
        return index
    return tuple(x for part in parts for x in (torch.where(part) if _is_mask(part) else (part,)))


def masks_fit(index: Any, shape: Sequence[int]) -> bool:
    """Whether an index begins with its only mask, and that has the shape of the leading sizes."""
    first, *rest = (index or (None,)) if isinstance(index, tuple) else (index,)
    fits = _is_mask(first) and first.shape == tuple(shape[: first.dim()])
    return fits and not any(map(_is_mask, rest))


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool and part.dim() > 0

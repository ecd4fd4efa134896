"""Decides whether a call that no graph serves is worth another trace.

A step that keeps changing is cheaper to record than to trace again. A Python loop over an input is
the usual case: Dynamo unrolls it, so each length needs a graph of its own, while one recorded plan
serves all shorter lengths. But a recorded step cannot be chunked or compacted, so it may not fit
where the traced one did. Then the budget comes first.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from autoremat.compat._torch import tree_leaves
from autoremat.compat.stacks import trained_module
from autoremat.errors import BudgetError, Untraceable
from autoremat.plan.plan import Plan
from autoremat.run.session import Session

_MOST_TRACES = 8
_UNROLLED = 3  # graphs of different lengths for one kind of call, which suggest an unrolled loop
_WORTH_A_GRAPH = 8  # calls with the same sizes, after which such a loop is traced for them
_MOST_FAILURES = 3  # in a row, of one kind of call


class Patience:
    """Counts one model's traces and failed traces, and says when to stop trying."""

    def __init__(self, session: Session, fallback: Callable[[Any, Any], Plan] | None) -> None:
        self._session, self._fallback = session, fallback
        self._traces = 0
        self._traced_bytes = 0
        """The largest budget of a traced plan. Under "min", a fallback must need no more."""
        self._needs_trace = False
        """Whether a plan has used chunks or host memory. A trial without them would overshoot."""
        self._failures = Counter[Hashable]()
        self._reasons: dict[Hashable, str] = {}
        self._fitting: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
        """For each kind of call, the sizes at which the fallback was seen to fit."""
        self._lengths: dict[Hashable, set[int]] = defaultdict(set)
        """For each kind of call, the numbers of operators in its graphs."""
        self._calls = Counter[Hashable]()
        """How often an unrolled loop has been called with each kind and sizes."""
        self._attempted: Hashable = None
        self._first_types: list[torch.dtype] = []

    def require(self, args: Any, kwargs: Any) -> None:
        """Raise `Untraceable` unless this call should be traced."""
        self._attempted = None
        if self._reasons and not self._traces:
            raise Untraceable(next(iter(self._reasons.values())))
        kind, sizes = _described(self._session.model, args, kwargs)
        if self._failures[kind] >= _MOST_FAILURES:
            raise Untraceable(self._reasons[kind])
        if self._keeps_changing(kind, sizes) and self._falls_back_safely(kind, sizes, args, kwargs):
            raise Untraceable("it keeps changing from call to call")
        self._attempted = kind
        if not self._session.stats.steps:
            self._first_types = self._weight_types()

    def succeeded(self, plan: Plan) -> None:
        self._traces += 1
        self._traced_bytes = max(self._traced_bytes, plan.budget_bytes)
        self._needs_trace |= bool(plan.notes)
        self._lengths[self._attempted].add(len(plan.problem.ops))
        self._failures.pop(self._attempted, None)
        self._attempted = None

    def failed(self, reason: str) -> None:
        """A first step that casts its weights, as bitsandbytes does, says nothing of the next."""
        kind, self._attempted = self._attempted, None
        has_cast = not self._session.stats.steps and self._weight_types() != self._first_types
        if kind is not None and not has_cast:
            self._failures[kind] += 1
            self._reasons[kind] = reason

    def _weight_types(self) -> list[torch.dtype]:
        model = trained_module(self._session.model)
        return [] if model is None else [x.dtype for x in model.parameters()]

    def _keeps_changing(self, kind: Hashable, sizes: tuple[int, ...]) -> bool:
        if self._traces >= _MOST_TRACES:
            return True
        if len(self._lengths[kind]) < _UNROLLED:
            return False
        self._calls[kind, sizes] += 1
        return self._calls[kind, sizes] < _WORTH_A_GRAPH

    def _falls_back_safely(
        self, kind: Hashable, sizes: tuple[int, ...], args: Any, kwargs: Any
    ) -> bool:
        if self._needs_trace:
            return False
        fitting = self._fitting[kind]
        if any(all(map(operator.le, sizes, larger)) for larger in fitting):
            return True
        with contextlib.suppress(BudgetError):
            if self._fallback and self._fallback(args, kwargs).peak_bytes <= self._traced_bytes:
                fitting[:] = [x for x in fitting if not all(map(operator.le, x, sizes))] + [sizes]
                return True
        return False


def _described(model: object, args: Any, kwargs: Any) -> tuple[Hashable, tuple[int, ...]]:
    """A call's kind, which decides the path that it takes, and its sizes."""
    kinds: list[Any] = [getattr(model, "training", None), *kwargs]
    sizes: list[int] = []
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            kinds.append((type(leaf), leaf.dtype, leaf.dim(), leaf.requires_grad))
            sizes += leaf.shape
        else:
            kinds.append(leaf if isinstance(leaf, bool) else type(leaf))
            sizes += [leaf] if type(leaf) is int else []
    return tuple(kinds), tuple(sizes)

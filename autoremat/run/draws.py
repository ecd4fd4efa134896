"""The random numbers of one forward pass, for each later run of its operators."""

from __future__ import annotations

import itertools
from typing import Any

from autoremat.compat._torch import ThreadMode
from autoremat.ir.calls import Call
from autoremat.ir.draws import Draw, redraw
from autoremat.ir.operators import is_random


class Draws:
    """What each random operator drew, by its place in eager's order, which all variants keep."""

    def __init__(self) -> None:
        self.made: dict[int, Draw | None] = {}

    def copy(self) -> Draws:
        """A copy, for a step that begins with the same random operators and may go on to others."""
        twin = Draws()
        twin.made = dict(self.made)
        return twin

    def repeated(self) -> ThreadMode:
        """A context in which the original forward pass draws the same numbers again."""
        return _Repeating(self)


class _Repeating(ThreadMode):
    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws, self._numbers = draws, itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(Call(func, args, kwargs, ())):
            return func(*args, **kwargs)
        return redraw(self._draws.made[next(self._numbers)], func, *args, **kwargs)

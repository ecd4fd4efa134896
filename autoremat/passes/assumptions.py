"""Compares sizes that may be symbolic, and records the answers that hold only at some sizes."""

from __future__ import annotations

import sympy

from autoremat.ir.calls import Evaluate, Size


class Assumptions:
    """A true answer holds at every size for which the `relations` do."""

    def __init__(self, evaluate: Evaluate) -> None:
        self.evaluate = evaluate
        self.relations: dict[sympy.Basic, None] = {}

    def equal(self, left: Size, right: Size) -> bool:
        holds = self.evaluate(left) == self.evaluate(right)
        if holds and left != right:
            self._note(sympy.Eq, left - right)
        return holds

    def less(self, left: Size, right: Size) -> bool:
        holds = self.evaluate(left) < self.evaluate(right)
        if holds:
            self._note(sympy.Lt, left - right)
        return holds

    def quotient(self, size: Size, divisor: Size) -> Size | None:
        """None if there is a remainder."""
        number, remainder = divmod(self.evaluate(size), self.evaluate(divisor))
        if remainder:
            return None
        if not isinstance(size, int) or not isinstance(divisor, int):
            ratio = sympy.cancel(sympy.sympify(size) / divisor)
            if sympy.denom(ratio) == 1:
                return ratio
            self._note(sympy.Eq, size - number * divisor)
        return number

    def _note(self, relation: type[sympy.Rel], difference: Size) -> None:
        if (
            not isinstance(difference, int)
            and (difference := sympy.expand(difference)).free_symbols
        ):
            self.relations[relation(difference, 0, evaluate=False)] = None

"""Turns terms into a function of their real operands, to be run as it is or traced in chunks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoremat.run.deferred.rows import rows_first
from autoremat.run.deferred.terms import Leaf, Term, atoms, mapped, nbytes, walk

_LARGEST_DIM = 4  # a larger integer is a size or an index, which may change from step to step


@dataclass(frozen=True)
class Operand:
    """An input of the function or an earlier line's result, by its position."""

    position: int
    detached: bool


class Line(NamedTuple):
    func: Callable[..., Any] | str
    """A function, or the name of a method of the first argument."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    device: str


@dataclass
class Recipe:
    """A chain of deferred calls as a straight-line function.

    Recipes with the same `key` differ only in their inputs.
    """

    inputs: list[Any] = field(default_factory=list)
    """Leaves, terms whose values are given, and numbers."""
    lines: list[Line] = field(default_factory=list)
    results: list[Operand] = field(default_factory=list)
    unchunked_bytes: int = 0
    """What all of its lines allocate together."""
    result_bytes: int = 0

    @classmethod
    def of(cls, terms: Sequence[Term], given: Collection[Term] = ()) -> Recipe:
        """The recipe that computes these terms, from real tensors and the `given` terms.

        Inputs get negative positions, so that inputs and lines can both be numbered as they are
        met.
        """
        recipe, positions, calls = cls(), dict[Any, int](), dict[Any, int]()
        terms = rows_first(terms, given)
        for node in walk(terms, lambda term: term not in given):
            if isinstance(node, Leaf) or node in given:
                positions[node] = recipe._input(node)
            else:
                positions[node] = recipe._lines(node, positions, calls)
        recipe.results = [Operand(positions[term], False) for term in terms]
        recipe.result_bytes = sum(nbytes(term.layout) for term in terms)
        return recipe

    @property
    def key(self) -> Any:
        return tuple(line.func for line in self.lines), repr((self.lines, self.results))

    def function(self) -> Callable[..., list[Tensor]]:
        """The recipe as a function of `inputs`, which keeps no line's result past its last use."""
        lines, results = self.lines, self.results
        last_uses = {
            x.position: number
            for number, line in enumerate(lines)
            for x in atoms((line.args, line.kwargs))
            if isinstance(x, Operand) and x.position >= 0
        }
        dying = last_uses.keys() - {result.position for result in results}
        drops = [[at for at in dying if last_uses[at] == n] for n in range(len(lines))]

        def deferred_work(*inputs: Any) -> list[Tensor]:
            values: list[Any] = [None] * len(lines) + list(inputs[::-1])
            for number, line in enumerate(lines):
                values[number] = _run(line, values)
                for position in drops[number]:
                    values[position] = None
            return [values[result.position] for result in results]

        return deferred_work

    def _input(self, node: Any) -> int:
        self.inputs.append(node)
        return -len(self.inputs)

    def _lines(self, term: Term, positions: dict[Any, int], calls: dict[Any, int]) -> int:
        def operand(x: Any) -> Any:
            if not isinstance(x, Term | Leaf):
                return x
            return Operand(positions[x], x.differentiable and not term.differentiable)

        def lifted(x: Any) -> Any:
            varies = type(x) is float or (type(x) is int and abs(x) > _LARGEST_DIM)
            return Operand(self._input(x), False) if varies else x

        def line(func: Any, arguments: Any, autocast: torch.dtype | None) -> int:
            if (key := (func, repr(arguments), autocast)) not in calls:
                args, kwargs = mapped(lifted, arguments)
                calls[key] = len(self.lines)
                self.lines.append(Line(func, args, kwargs, autocast, term.layout.device.type))
            return calls[key]

        count, name = len(self.lines), term.func.__name__
        func = name if getattr(Tensor, name, None) is term.func else term.func
        position = line(func, mapped(operand, (term.args, term.kwargs)), term.autocast)
        if term.pick is not None:
            position = line("__getitem__", ((Operand(position, False), term.pick), {}), None)
        self.unchunked_bytes += nbytes(term.layout) if len(self.lines) > count else 0
        return position


def _run(line: Line, values: list[Any]) -> Any:
    def value(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x
        return values[x.position].detach() if x.detached else values[x.position]

    args, kwargs = mapped(value, line.args), mapped(value, line.kwargs)
    if line.autocast is None:
        return _call(line.func, args, kwargs)
    with torch.autocast(line.device, line.autocast, cache_enabled=False):
        return _call(line.func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func == "__getitem__":
        return args[0][args[1]]
    return (
        getattr(args[0], func)(*args[1:], **kwargs) if type(func) is str else func(*args, **kwargs)
    )

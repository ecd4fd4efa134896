"""`keep=` and `recompute=`: modules chosen by hand, as constraints on a `Problem`."""

from __future__ import annotations

import difflib
import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate

from torch import nn

from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem, Schedule

Patterns = str | Iterable[str] | None


@dataclass(frozen=True, init=False)
class Manual:
    """Module names or `fnmatch` patterns. Each covers the children of what it matches."""

    keep: tuple[str, ...]
    recompute: tuple[str, ...]
    rooted: bool
    """False for a function, whose modules have no common root: a pattern may start at any dot."""
    sharded: tuple[str, ...]
    """Modules whose outputs are kept, since FSDP would not gather their weights to remake them."""

    def __init__(
        self,
        keep: Patterns = (),
        recompute: Patterns = (),
        rooted: bool = True,
        sharded: tuple[str, ...] = (),
    ) -> None:
        object.__setattr__(self, "sharded", sharded)
        object.__setattr__(self, "keep", _patterns("keep", keep))
        object.__setattr__(self, "recompute", _patterns("recompute", recompute))
        object.__setattr__(self, "rooted", rooted)

    def __bool__(self) -> bool:
        return bool(self.keep or self.recompute or self.sharded)

    def keeps(self, module: str) -> bool:
        return self._covers(self.keep, module)

    def recomputes(self, module: str) -> bool:
        return self._covers(self.recompute, module)

    def treats_alike(self, module: str, other: str) -> bool:
        """Whether the two modules' ops may become one, which is recomputed whole or not at all."""
        return all(covers(module) == covers(other) for covers in (self.keeps, self.recomputes))

    def check(self, modules: Iterable[str]) -> None:
        """Raises `ValueError` if a pattern matches nothing, or a module is kept and recomputed."""
        names = list(dict.fromkeys(name for module in modules for name in _lineage(module)))
        for argument, patterns in (("keep", self.keep), ("recompute", self.recompute)):
            for pattern in patterns:
                if not any(self._matches(pattern, name) for name in names):
                    hint = _hint(pattern, names)
                    raise ValueError(f"{argument}={pattern!r} matches no module. {hint}")
        for name in names:
            if self.keeps(name) and self.recomputes(name):
                raise ValueError(
                    f"`{name}` is both kept and recomputed. A name covers its children, so narrow "
                    "keep= or recompute= until they do not overlap."
                )

    def applied_to(self, model: object) -> Manual:
        """Checked against a module's names, and covering each alias that an op might go by."""
        if not isinstance(model, nn.Module):
            return replace(self, rooted=False)
        if not self:
            return self
        modules = dict(_named_modules(model))
        names_of = defaultdict(list)
        for name, module in modules.items():
            names_of[id(module)].append(name)

        def with_aliases(patterns: tuple[str, ...]) -> tuple[str, ...]:
            covered = {name for name in modules if self._covers(patterns, name)}
            aliases = {alias for name in covered for alias in names_of[id(modules[name])]}
            outermost = (name for name in aliases - covered if _parent(name) not in aliases)
            return (*patterns, *map(glob.escape, sorted(outermost)))

        manual = Manual(with_aliases(self.keep), with_aliases(self.recompute))
        manual.check(modules)
        return manual

    def _covers(self, patterns: Iterable[str], module: str) -> bool:
        return any(self._matches(each, name) for name in _lineage(module) for each in patterns)

    def _matches(self, pattern: str, name: str) -> bool:
        found = name == pattern or fnmatchcase(name, pattern)
        return found or (not self.rooted and fnmatchcase(name, f"*.{pattern}"))


def allows(problem: Problem, manual: Manual, schedule: Schedule) -> bool:
    """Whether a schedule found elsewhere keeps and recomputes as `manual` asks."""
    return not manual or Graph(constrain(problem, manual)).allows(schedule)


def constrain(problem: Problem, manual: Manual) -> Problem:
    """Bar kept modules' ops from running again, and have recomputed modules' tensors dropped."""
    if not manual:
        return problem
    keeps = cache(manual.keeps)
    leaving = _leaving(problem, frozenset(manual.sharded))
    ops = tuple(
        replace(op, recomputable=False)
        if keeps(op.module) or leaving.intersection(op.outputs)
        else op
        for op in problem.ops
    )
    problem = replace(problem, ops=ops)
    return replace(problem, dropped=(*problem.dropped, *_Units(problem, manual).dropped()))


def _leaving(problem: Problem, blocks: frozenset[str]) -> set[int]:
    """The tensors that one of the blocks makes, and that the forward pass reads outside it."""
    block_of = cache(lambda module: next(filter(blocks.__contains__, _lineage(module)), None))
    forward = [op for op in problem.ops if op.forward] if blocks else []
    made_in = {tensor: block_of(op.module) for op in forward for tensor in op.outputs}
    return {t for op in forward for t in op.inputs if made_in[t] not in (None, block_of(op.module))}


class _Units:
    """The recomputed modules that count as one call of `torch.utils.checkpoint` each.

    They are the outermost ones, except that a list of layers stands for its layers.
    """

    def __init__(self, problem: Problem, manual: Manual) -> None:
        self._graph = Graph(problem)
        modules = {op.module for op in problem.ops}
        self._children: dict[str, set[str]] = {}
        for module in modules:
            for name in _lineage(module):
                self._children.setdefault(_parent(name), set()).add(name)
        lists = {name for name in self._children.keys() - modules if self._holds_layers(name)}
        unit_of = {
            module: next(
                (n for n in _lineage(module) if n not in lists and manual.recomputes(n)), ""
            )
            for module in modules
        }
        self._unit_of_op = [unit_of[op.module] for op in problem.ops]

    def _holds_layers(self, name: str) -> bool:
        children = self._children[name]
        return all(c.rpartition(".")[2].isdigit() and c in self._children for c in children)

    def dropped(self) -> Iterator[int]:
        for tensor in sorted(self._graph.rebuildable):
            unit = self._unit_of_op[self._graph.maker[tensor]]
            if unit and not self._may_keep(tensor, unit):
                yield tensor

    def _may_keep(self, tensor: int, unit: str) -> bool:
        """A layer's output may stay, or each layer would have to be rebuilt from the first.

        A module without children, such as an activation, has little else to drop, so its output
        stays only as a start for recomputation that the solver chooses.
        """
        graph, units = self._graph, self._unit_of_op
        takers = {units[i] for i in graph.forward_readers[tensor] if graph.ops[i].outputs} - {unit}
        savers = {units[i] for i in graph.backward_readers[tensor]}
        if unit in self._children:
            return any(takers) or (bool(takers) and savers != {unit})
        return takers == {""} and not savers


def _patterns(argument: str, given: Patterns) -> tuple[str, ...]:
    if given is None:
        return ()
    several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = list(given) if several else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f'{argument}= takes module names or patterns, such as "blocks.*.mlp", '
                f"not a {type(pattern).__name__}."
            )
    return tuple(str(pattern).strip() for pattern in patterns)


def _named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every name of every submodule, also through plain lists and dictionaries of them."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield name, module
        for attribute, value in vars(module).items():
            if attribute != "_modules" and isinstance(value, list | tuple | dict):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(item, nn.Module):
                        prefix = f"{name}.{attribute}.{key}".removeprefix(".")
                        yield from item.named_modules(prefix=prefix, remove_duplicate=False)


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _lineage(module: str) -> Iterable[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    return accumulate(module.split("."), "{}.{}".format) if module else ()


def _hint(pattern: str, names: list[str]) -> str:
    longer = [name for name in names if fnmatchcase(name, f"*.{pattern}")]
    if longer:
        return f"Names start at the top module: try {f'*.{pattern}'!r} or {longer[0]!r}."
    if close := difflib.get_close_matches(pattern, names):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if top := [name for name in names if "." not in name]:
        return f"Names begin with {', '.join(map(repr, top[:8]))}."
    return "The model calls no submodules."

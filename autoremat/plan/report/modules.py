"""Adds up what a schedule keeps and recomputes, for each of the user's modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from autoremat.budget import format_bytes
from autoremat.plan.report.summary import format_seconds
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate

TREE_HEADINGS = ("Module", "Kept", "Recomputed", "Recompute time")
DEFAULT_ROWS = 40


@dataclass
class Branch:
    """One module. Its figures include its children's."""

    name: str
    kept_bytes: int = 0
    """Made in the forward pass and still held when the backward pass begins."""
    recomputed_bytes: int = 0
    """Made again for the backward pass. A tensor counts once, however often it is remade."""
    extra_seconds: float = 0.0
    children: dict[str, Branch] = field(default_factory=dict)

    def along(self, path: str) -> Iterator[Branch]:
        """This branch and each one down to `path`, which are added if they are new."""
        yield (branch := self)
        for name in filter(None, path.split(".")):
            yield (branch := branch.children.setdefault(name, Branch(name)))

    @property
    def cells(self) -> tuple[str, str, str]:
        kept, recomputed = format_bytes(self.kept_bytes), format_bytes(self.recomputed_bytes)
        return kept, recomputed, format_seconds(self.extra_seconds)

    @property
    def busy_children(self) -> list[Branch]:
        return [x for x in self.children.values() if x.kept_bytes or x.recomputed_bytes]


class Row(NamedTuple):
    level: int
    label: str
    cells: tuple[str, str, str]


def module_tree(name: str, problem: Problem, schedule: Schedule) -> Branch:
    """The totals as a tree of modules. Each tensor counts for the module that makes it."""
    root, sizes, runs = Branch(name), problem.tensor_bytes, Counter(schedule)
    run = simulate(problem, schedule)
    kept = {tensor for tensor, first, last in run.lifetimes if first < run.turn <= last}
    for index, op in enumerate(problem.ops):
        if not op.forward and runs[index] == 1:
            continue
        kept_bytes = sum(sizes[tensor] for tensor in op.outputs if tensor in kept)
        made_bytes = sum(sizes[tensor] for tensor in op.outputs)
        for branch in root.along(op.module):
            branch.kept_bytes += kept_bytes
            branch.recomputed_bytes += made_bytes if runs[index] > 1 else 0
            branch.extra_seconds += (runs[index] - 1) * op.seconds
    return root


def tree_rows(root: Branch, depth: int | None = None) -> list[Row]:
    """The tree down to `depth`; by default, to the last level that fits on a screen."""
    if depth is not None:
        return list(_rows(root, root.name, 0, depth))
    rows = tree_rows(root, depth := 1)
    while len(rows) < len(deeper := tree_rows(root, depth := depth + 1)):
        if len(deeper) > DEFAULT_ROWS and len(rows) > DEFAULT_ROWS // 5:
            break
        rows = deeper
    return rows


def _rows(branch: Branch, label: str, level: int, depth: int) -> Iterator[Row]:
    yield Row(level, label, branch.cells)
    if level < depth:
        for _, alike in groupby(branch.busy_children, key=_likeness):
            first, *rest = alike
            label = (
                f"{first.name}..{rest[-1].name} (each of {len(rest) + 1})" if rest else first.name
            )
            yield from _rows(first, label, level + 1, depth)


def _likeness(branch: Branch) -> object:
    """A key under which numbered neighbours that are planned alike share a row."""
    return _contents(branch) if branch.name.isdigit() else branch.name


def _contents(branch: Branch) -> object:
    return branch.cells, [(child.name, _contents(child)) for child in branch.busy_children]

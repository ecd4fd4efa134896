"""What the commands print. Names come from models and files, so none is read as markup."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autoremat.budget import format_bytes
from autoremat.plan.report.summary import (
    Figure,
    figures,
    format_seconds,
    share,
    table_lines,
    verdict,
)

if TYPE_CHECKING:
    from autoremat.plan.plan import Plan
    from autoremat.plan.report.curve import Curve
    from autoremat.solve import Problem, Schedule

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_BAR_COLUMNS = 16


def printable(text: str) -> str:
    """`text` without the characters that would steer a terminal."""
    return _CONTROL.sub("?", text)


def print_json(fields: object) -> None:
    typer.echo(json.dumps(fields))


def print_verdict(sentence: str, rows: Sequence[Figure] = (), notes: Iterable[str] = ()) -> None:
    typer.secho(printable(sentence), bold=True)
    for line in (*table_lines(rows), *notes):
        typer.echo(printable(line))


def print_plan(plan: Plan, depth: int | None) -> None:
    print_verdict(verdict(plan), figures(plan), plan.notes)
    print_tree(plan.model, plan.problem, plan.schedule, depth)


def print_tree(name: str, problem: Problem, schedule: Schedule, depth: int | None) -> None:
    from autoremat.plan.report.modules import TREE_HEADINGS, module_tree, tree_rows

    rows = tree_rows(module_tree(name, problem, schedule), depth)
    headings = (f"{TREE_HEADINGS[0]} (all predicted)", *TREE_HEADINGS[1:])
    print_table(headings, [("  " * row.level + row.label, *row.cells) for row in rows], left=0)


def print_curve(name: str, curve: Curve) -> None:
    before, floor = curve.baseline_peak_bytes, curve.points[-1]
    print_verdict(
        f"{name} peaks at {format_bytes(before)} without a plan and fits in as little as "
        f"{format_bytes(floor.budget_bytes)} ({floor.budget_bytes:,} bytes; all predicted)."
    )
    rows = [
        (
            format_bytes(point.budget_bytes),
            format_bytes(point.peak_bytes),
            f"{(part := share(point.peak_bytes, before)):.0%}",
            "#" * round(_BAR_COLUMNS * part),
            format_seconds(point.extra_seconds),
            f"{share(point.extra_seconds, curve.baseline_seconds):+.1%}",
        )
        for point in curve.points
    ]
    print_table(("Budget", "Peak", "Of eager's", "", "Added time", "Of a step"), rows, left=3)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> None:
    """Column `left` holds text, and the others numbers."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index == left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print("", table)

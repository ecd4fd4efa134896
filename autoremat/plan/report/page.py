"""A plan as HTML: a page that needs no other file and no script, or a notebook's output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jinja2

from autoremat.budget import format_bytes
from autoremat.plan.report.chart import curve_chart, timeline_chart
from autoremat.plan.report.curve import curve_around
from autoremat.plan.report.holdings import holdings_at_peak
from autoremat.plan.report.modules import TREE_HEADINGS, module_tree, tree_rows
from autoremat.plan.report.summary import figures, verdict
from autoremat.solve.simulate import unplanned
from autoremat.solve.timeline import timeline_of

if TYPE_CHECKING:
    from autoremat.plan.plan import Plan

_LISTED_TENSORS = 12

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("autoremat.plan.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["size"] = format_bytes


def page(plan: Plan, depth: int | None = None) -> str:
    """The whole report. Drawing its curve solves the plan's graph for several budgets."""
    curve = curve_chart(curve_around(plan), plan.peak_bytes, plan.extra_seconds)
    return _templates.get_template("page.html").render(_contents(plan, depth), curve=curve)


def fragment(plan: Plan) -> str:
    """The parts of the report that need no solving."""
    return _templates.get_template("report.html").render(_contents(plan, None), curve=None)


def _contents(plan: Plan, depth: int | None) -> dict[str, Any]:
    problem, schedule = plan.problem, plan.schedule
    before = plan.baseline_timeline or timeline_of(problem, unplanned(problem))
    holdings = holdings_at_peak(problem, schedule)
    return {
        "plan": plan,
        "verdict": verdict(plan),
        "figures": figures(plan),
        "timeline": timeline_chart(before, timeline_of(problem, schedule), plan.budget_bytes),
        "headings": TREE_HEADINGS,
        "rows": tree_rows(module_tree(plan.model, problem, schedule), depth),
        "largest": holdings[:_LISTED_TENSORS],
        "others": holdings[_LISTED_TENSORS:],
    }

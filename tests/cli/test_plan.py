import json
import re
import runpy
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import autoremat
from autoremat.peak import measure_peak_bytes
from autoremat.plan.report.holdings import holdings_at_peak
from autoremat.plan.report.modules import module_tree, tree_rows
from autoremat.solve import Op, Problem
from autoremat.solve.timeline import highest_bytes, timeline


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_verdict_comes_first_and_each_figure_has_its_basis(shell):
    verdict, *lines = shell.run("plan nets.py:build --budget 50%").stdout.splitlines()
    assert re.match(r"Net fits in .*: the peak goes from .* to .*, for .*% more time", verdict)
    for label in ("Peak before", "Peak after", "Added time", "Solver", "Weights"):
        assert re.search("predicted|measured", next(x for x in lines if label in x))
    assert any(line.startswith("  blocks ") for line in lines)


def test_a_saved_plan_trains_inside_its_budget(shell):
    printed = shell.json("plan nets.py:build -b 50% -o plan.json")
    assert printed == json.loads(Path("plan.json").read_text())
    assert printed["budget_bytes"] == printed["baseline_peak_bytes"] // 2

    model, (x,) = runpy.run_path("nets.py")["build"]()
    autoremat.optimize(model, "plan.json", (x,))
    assert list(autoremat.get_plan(model).schedule) == printed["schedule"]
    assert measure_peak_bytes(lambda: model(x).sum().backward()) <= printed["budget_bytes"]
    assert "another model" in shell.error("plan nets.py:shallow -b plan.json")


def test_what_the_model_prints_stays_out_of_the_json(shell):
    result = shell.run("plan nets.py:chatty -b 10MB --json")
    assert json.loads(result.stdout)["budget_bytes"] == 10**7
    assert "loading" in result.stderr


def test_keep_and_recompute_reach_the_solver(shell):
    shell.run(
        "plan nets.py:build -b 90% --exact --recompute 'blocks.[23]' --keep blocks.0 -o plan.json"
    )
    plan = autoremat.Plan.load("plan.json")
    blocks = module_tree("", plan.problem, plan.schedule).children["blocks"].children
    assert [bool(block.recomputed_bytes) for block in blocks.values()] == [0, 0, 1, 1]


def test_the_page_is_one_file_and_names_stay_text(shell):
    markup = runpy.run_path("nets.py")["MARKUP"]
    result = shell.run("plan nets.py:oddly_named -b 80% --html report.html --depth 1")
    assert markup in result.stdout

    page = Page(Path("report.html").read_text())
    assert markup in page.text
    assert "def forward" in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attrs) for tag, attrs in page.tags)
    drawn = [attrs["class"] for tag, attrs in page.tags if tag == "polyline"]
    assert drawn == ["before", "after", "budget", "curve"]


def test_a_plan_file_cannot_steer_the_terminal(shell, stored_plan):
    stored_plan.write_text(stored_plan.read_text().replace('"blocks.', '"\\u001b[2J.'))
    assert "  ?[2J " in shell.run("show stored.json").stdout


def test_show_prints_what_plan_printed(shell):
    planned = shell.run("plan nets.py:untraceable -b 60% -o plan.json").stdout
    assert "Recorded as it runs" in planned
    assert shell.run("show plan.json").stdout == planned


def test_a_plan_renders_in_a_notebook(stored_plan):
    plan = autoremat.Plan.load(stored_plan)
    page = Page(plan._repr_html_())
    assert plan.summary().splitlines()[0] in page.text
    assert {"svg", "table"} <= {tag for tag, _ in page.tags}
    assert "html" not in {tag for tag, _ in page.tags}


def test_a_step_with_no_work_renders():
    plan = autoremat.analyze(torch.nn.Identity(), "1MiB", torch.ones(2))
    assert "Identity fits" in plan._repr_html_()


def test_the_report_adds_up(stored_plan):
    plan = autoremat.Plan.load(stored_plan)
    assert sum(x.nbytes for x in holdings_at_peak(plan.problem, plan.schedule)) == plan.peak_bytes
    assert highest_bytes(plan.baseline_timeline) == plan.baseline_peak_bytes


def test_a_long_timeline_keeps_its_peak_and_its_length():
    ops = [Op("op", "", True, (), (), 0.5)] * 5001
    spans = timeline(ops, [7 if index == 1234 else 1 for index in range(5001)])
    assert len(spans) <= 400
    assert (spans[-1][0], highest_bytes(spans)) == (2500.5, 7)


@pytest.fixture
def chain():
    """Three blocks whose results backward reads. The last is kept and the others are made again."""
    forward = [Op("f", f"blocks.{i}", True, (), (i,), 0.25) for i in range(3)]
    backward = [Op("b", f"blocks.{i}", False, (i,), (), 1.0) for i in (2, 1, 0)]
    return Problem((100, 100, 300), (*forward, *backward), ()), (0, 1, 2, 3, 1, 4, 0, 5)


def test_the_tree_sums_its_children_and_joins_alike_neighbours(chain):
    assert tree_rows(module_tree("Net", *chain)) == [
        (0, "Net", ("300 B", "200 B", "500.0 ms")),
        (1, "blocks", ("300 B", "200 B", "500.0 ms")),
        (2, "0..1 (each of 2)", ("0 B", "100 B", "250.0 ms")),
        (2, "2", ("300 B", "0 B", "0.00 ms")),
    ]

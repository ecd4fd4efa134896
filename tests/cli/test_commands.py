import gzip
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from autoremat.solve.graphfile import read_graph
from autoremat.solve.simulate import simulate

MEASURED = Path(__file__).parents[2] / "examples" / "benchmarks" / "graphs"


def test_help_and_files_need_no_torch(shell, stored_plan):
    script = """
import runpy, sys
for line in ("--help", "plan --help", "show stored.json --html a.html", "solve stored.json -b min"):
    sys.argv[1:] = line.split()
    try:
        runpy.run_module("autoremat", run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 0
    assert "torch" not in sys.modules, line
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "max-batch-size" in result.stdout


def test_version(shell):
    assert shell.run("--version").stdout == f"autoremat {metadata.version('autoremat')}\n"


def test_solve_prints_a_schedule_that_fits(shell):
    found = shell.json(f"solve {MEASURED}/resnet50.json.gz --budget 50%")
    run = simulate(read_graph(MEASURED / "resnet50.json.gz"), tuple(found["schedule"]))
    assert run.peak_bytes == found["peak_bytes"] <= found["baseline_peak_bytes"] // 2
    assert found["extra_seconds"] == pytest.approx(run.extra_seconds)


def test_solve_reads_the_graphs_that_show_writes(shell, stored_plan):
    shell.run("show stored.json --graph graph.json")
    shell.run("show stored.json --graph graph.json.gz")
    assert gzip.decompress(Path("graph.json.gz").read_bytes()) == Path("graph.json").read_bytes()
    floor_bytes = shell.json("solve graph.json.gz -b min")["peak_bytes"]
    assert shell.run(f"solve graph.json -b {floor_bytes}").stdout.startswith("graph.json fits in")
    assert shell.json("solve graph.json -b 2kB", status=3)["minimum_bytes"] == floor_bytes


@pytest.mark.parametrize("target", ["nets.py:build", "nets.py:untraceable", "stored.json"])
def test_sweep_trades_time_for_memory(shell, stored_plan, target):
    curve = shell.json(f"sweep {target} --points 4")
    budgets, peaks, seconds = zip(*(point.values() for point in curve["points"]), strict=True)
    assert list(budgets) == sorted(set(budgets), reverse=True)
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True))
    assert peaks[-1] < curve["baseline_peak_bytes"] / 2
    assert seconds[0] < seconds[-1]


def test_a_point_of_the_sweep_is_the_plan_for_that_budget(shell):
    point = shell.json("sweep nets.py:build --points 3 --device T4")["points"][1]
    plan = shell.json(f"plan nets.py:build -b {point['budget_bytes']} --device T4")
    assert point == {key: plan[key] for key in point}


def test_sweep_prints_a_row_for_each_budget(shell, stored_plan):
    assert shell.run("sweep stored.json --points 5").stdout.count("#  ") == 5


@pytest.mark.parametrize("target", ["build", "untraceable"])
def test_verify_measures_real_steps(shell, target):
    found = shell.json(f"verify nets.py:{target} -b 60% --exact --steps 1")
    assert found["ok"]
    assert found["differences"] == {"outputs": 0, "gradients": 0, "buffers": 0}
    assert found["peak_bytes"] <= found["budget_bytes"] < found["baseline_peak_bytes"]
    assert found["peak_bytes"] == pytest.approx(found["predicted_peak_bytes"], rel=0.05)


def test_verify_fails_when_results_differ(shell):
    verdict = shell.run("verify nets.py:unrepeatable -b 60% --steps 1", status=1).stdout
    assert "FAILS" in verdict.splitlines()[0]
    assert "the gradients differ" in verdict


def test_verify_fails_when_the_peak_is_over_the_budget(shell, monkeypatch):
    from autoremat.cli import verify

    monkeypatch.setattr(verify, "measure_peak_bytes", lambda step, _: step() or 10**9)
    assert "over the budget" in shell.run("verify nets.py:shallow -b 9MB", status=1).stdout


@pytest.mark.parametrize(("format", "file"), [("python", "__init__.py"), ("libtorch", "train.cpp")])
def test_export(shell, format, file):
    line = f"export nets.py:shallow -b 80% --format {format} -o out"
    assert shell.run(line).stdout.startswith("Exported Net")
    assert Path("out", file).is_file()
    assert "out" in shell.error(line)


def test_max_batch_size(shell):
    size = shell.json("max-batch-size nets.py:shallow -b 1MiB --exact -o plan.json")["batch_size"]
    assert json.loads(Path("plan.json").read_text())["budget_bytes"] == 1 << 20
    shell.run(f"plan nets.py:shallow -b 1MiB --exact -i {size}x32")
    shell.error(f"plan nets.py:shallow -b 1MiB --exact -i {size + 1}x32", status=3)

import json
from pathlib import Path

import pytest
import torch
from against_eager import observe
from torch import nn

import autoremat
from autoremat import Plan

VERSION_1 = Path(__file__).parent / "data" / "plan-v1.json"


class Net(nn.Module):
    """The model of the stored plan."""

    def __init__(self, activation=nn.Tanh, width=32):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, width), activation()) for _ in range(12))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x).sum()


@pytest.fixture
def x():
    return torch.randn(512, 32)


@pytest.fixture
def fields():
    return json.loads(VERSION_1.read_text())


def test_version_1_always_opens(x, fields):
    """Never write this file again: it stands for the plans that users have saved."""
    plan = Plan.load(VERSION_1)
    for key in (
        "budget_bytes",
        "peak_bytes",
        "baseline_peak_bytes",
        "extra_seconds",
        "solve_seconds",
    ):
        assert getattr(plan, key) == fields[key]
    assert plan.summary().startswith("Net fits in")
    assert observe(autoremat.optimize(Net(), VERSION_1), x).peak_bytes <= plan.budget_bytes
    assert observe(Net(), x).peak_bytes > plan.budget_bytes


def test_a_saved_plan_comes_back_equal_and_is_not_solved_again(capture, x, tmp_path, monkeypatch):
    plan = autoremat.analyze(Net(), "60%", x)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan

    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(autoremat.solve, "Solver", None)
    model = autoremat.optimize(Net(), str(tmp_path / "plan.json"))
    assert observe(model, x).peak_bytes <= plan.budget_bytes
    assert autoremat.get_plan(model).schedule == plan.schedule


def test_a_larger_input_is_planned_anew_in_the_same_budget(x):
    model = autoremat.optimize(Net(), VERSION_1)
    larger = torch.cat([x, x[:128]])
    assert observe(model, larger).peak_bytes <= Plan.load(VERSION_1).budget_bytes


@pytest.mark.parametrize("other", [Net(width=16), Net(nn.ReLU), nn.Linear(32, 32)])
def test_a_plan_for_another_model_is_refused(other):
    with pytest.raises(ValueError, match=r"another model \(Net\)"):
        autoremat.optimize(other, VERSION_1)
    assert "forward" not in vars(other)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_an_editor_or_a_shell(fields, tmp_path, encoding):
    text = json.dumps(
        fields | {"comment": "für später"}, indent=4, sort_keys=True, ensure_ascii=False
    )
    (tmp_path / "plan.json").write_text(text, encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == Plan.load(VERSION_1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3, "schedule": "in a new form"}, "Upgrade autoremat"),
        ({"format": "other"}, "not a plan"),
        ({"budget_bytes": "8GiB"}, "budget_bytes"),
        ({"extra_seconds": -1}, "extra_seconds"),
        ({"schedule": [0, 1]}, "schedule"),
        ({"schedule": [10**6]}, "schedule"),
        ({"problem": {"tensor_bytes": [], "ops": [], "results": [3]}}, "tensor 3"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(fields, tmp_path, change, cause):
    (tmp_path / "plan.json").write_text(json.dumps(fields | change))
    with pytest.raises(ValueError, match=cause):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04pickle", b"[]", b'{"format": "autoremat-plan", "v']
)
def test_other_files_are_refused(tmp_path, data):
    (tmp_path / "plan.json").write_bytes(data)
    with pytest.raises(ValueError, match=r"Cannot read the plan .*plan\.json: it is"):
        Plan.load(tmp_path / "plan.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(path, data):
        with path.open("wb") as file:
            file.write(data[:10])
        raise OSError("No space left on device")

    (path := tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(OSError, match="No space"):
        Plan.load(VERSION_1).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]

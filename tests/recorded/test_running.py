"""What code inside a recorded forward pass can ask of that pass."""

import copy

import pytest
import torch
from torch import nn

import autoremat
from autoremat.budget import parse_budget
from autoremat.compat import _torch
from autoremat.cost.reserve import Reserve, reserving
from autoremat.peak import measure_peak_bytes
from autoremat.run.recorded import Recorded, aside
from autoremat.run.recorded.running import running_pass
from autoremat.run.session import Session

pytestmark = pytest.mark.usefixtures("recorded")

ROW_BYTES = 1024 * 32 * 4


class Net(nn.Sequential):
    def __init__(self, middle=lambda x: x):
        super().__init__(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)))
        self.middle = middle

    def forward(self, x):
        return self.middle(super().forward(x)).square().mean()


def running_bytes():
    """What the running pass holds now, and what plain autograd would have saved so far."""
    run = running_pass()
    return run and (run.forward_bytes(), run.saved_bytes())


def test_code_set_aside_runs_as_it_would_outside():
    seen = []

    def middle(x):
        with aside():
            seen.append((_torch.dispatch_modes(), _torch.innermost_hooks(), running_bytes()))
            return x @ torch.eye(32)

    eager, x = Net(middle), torch.randn(1024, 32)
    planned = autoremat.optimize(copy.deepcopy(eager), "min")
    for model in (eager, planned):
        model(x).backward()
    assert seen == [([], None, None)] * 2
    assert torch.equal(planned[0][0].weight.grad, eager[0][0].weight.grad)
    assert "cannot see" not in " ".join(autoremat.get_plan(planned).notes)


@pytest.mark.parametrize(("budget", "most_held"), [("1GiB", 13), ("50%", 6)])
def test_a_running_pass_tells_its_bytes(budget, most_held):
    seen = []
    model = autoremat.optimize(Net(lambda x: seen.append(running_bytes()) or x), budget)
    for _ in range(3):
        model(torch.randn(1024, 32)).backward()
    assert seen[0] == (ROW_BYTES, 12 * ROW_BYTES)
    assert ROW_BYTES < seen[2][0] <= most_held * ROW_BYTES
    assert 12 * ROW_BYTES <= seen[2][1] <= 13 * ROW_BYTES


@pytest.mark.parametrize("when", ["during", "after"])
def test_shedding_costs_only_time(when):
    passes = []

    def middle(x):
        passes.append(running_pass())
        if when == "during" and passes[-1]:
            passes[-1].shed()
            assert running_bytes()[0] == ROW_BYTES
        return x

    def step():
        loss = planned(x)
        if when == "after":
            passes.pop().shed()
            assert autoremat.get_stats(planned).held_bytes == 0
        loss.backward()

    eager, x = Net(middle), torch.randn(1024, 32)
    planned = autoremat.optimize(copy.deepcopy(eager), "60%")
    eager(x).backward()
    for _ in range(3):
        planned.zero_grad()
        assert measure_peak_bytes(step) <= autoremat.get_plan(planned).budget_bytes
        assert torch.equal(planned[0][0].weight.grad, eager[0][0].weight.grad)


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_work_beside_the_step_counts_in_its_baseline(budget):
    session = Session(model := Net(), parse_budget(budget))
    run, beside_bytes = Recorded(session, model), 100 * ROW_BYTES
    for rows in (1024, 1024, 1024, 512):
        with reserving(Reserve(unplanned_bytes=beside_bytes)):
            run((torch.randn(rows, 32),), {}).backward()
        saved_bytes = 12 * ROW_BYTES * rows // 1024
        assert session.latest.baseline_peak_bytes == pytest.approx(beside_bytes + saved_bytes, 0.01)
        assert session.latest.peak_bytes < 20 * ROW_BYTES

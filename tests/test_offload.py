"""Offload's scheduling and its generated code. NumPy's memory stands in for the host's."""

import itertools

import mockgpu
import numpy as np
import pytest
import torch
from against_eager import check
from torch import nn

from autoremat.offload.transfers import Link, peak_with, plan_transfers
from autoremat.solve import Op, Problem
from autoremat.solve.simulate import simulate, unplanned

MIB, DEPTH = 1 << 20, 12


def chain():
    """Each op takes a second and makes a MiB, which the backward pass reads."""
    forward = [Op("f", "", True, (i - 1,) * (i > 0), (i,), 1.0) for i in range(DEPTH)]
    backward = [Op("b", "", False, (i,), (), 1.0) for i in reversed(range(DEPTH))]
    return Problem((MIB,) * DEPTH, (*forward, *backward), ())


def transfers_of(link, room_bytes=None):
    problem = chain()
    transfers = plan_transfers(problem, unplanned(problem), link, room_bytes)
    return transfers, peak_with(problem, unplanned(problem), transfers)


@pytest.mark.parametrize("seconds", [1, 2, 3])
def test_copies_hide_behind_compute_and_take_turns(seconds):
    transfers, peak_bytes = transfers_of(Link(MIB / seconds, 1 << 30))
    assert peak_bytes <= (DEPTH - len(transfers) + 1) * MIB < DEPTH * MIB
    for each in transfers:
        assert each.released - each.made >= seconds <= each.needed - each.fetched
    for earlier, later in itertools.pairwise(transfers):
        assert later.released - earlier.released >= seconds <= earlier.fetched - later.fetched


def test_a_slow_link_moves_nothing():
    assert transfers_of(Link(MIB / 100, 1 << 30)) == ((), DEPTH * MIB)


def test_host_memory_is_bounded():
    assert len(transfers_of(Link(MIB, 3 * MIB))[0]) == 3


def test_no_more_moves_than_the_budget_needs():
    transfers, peak_bytes = transfers_of(Link(MIB, 1 << 30), 10 * MIB)
    assert (len(transfers), peak_bytes) == (2, 10 * MIB)


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.card)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(
            "autoremat.planning.scheduler.link_to_host", lambda _: Link(2e9, 1 << 30)
        )
        unseen = lambda nbytes: torch.from_numpy(np.empty(nbytes, np.uint8))  # noqa: E731
        monkeypatch.setattr("autoremat.offload.host._pinned", unseen)
    elif mockgpu.ACTIVE:
        pytest.skip("needs a real card's bandwidth and arithmetic")
    return request.param


@pytest.mark.parametrize("budget", ["50%", "min"])
def test_an_offloaded_step_matches_eager_below_what_recomputation_reaches(budget, device):
    width = 256 if device == "cpu" else 8192
    layers = [(nn.Linear(width, width), nn.Tanh()) for _ in range(DEPTH)]
    model = Net(*itertools.chain(*layers)).to(device).requires_grad_(False)
    model[0].bias.requires_grad_()
    plan, ours, _ = check(model, budget, torch.randn(2048, width, device=device), offload=True)
    if budget == "50%":
        assert any("pinned host memory" in note for note in plan.notes)
        assert ours < simulate(plan.problem, plan.schedule).peak_bytes

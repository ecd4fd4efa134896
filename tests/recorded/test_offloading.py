"""`offload=True` on the tape. NumPy's memory stands in for the host's, so peaks leave it out."""

import copy

import numpy as np
import pytest
import torch
from recorded.stepping import gradients, peak
from torch import nn

import autoremat
from autoremat.offload.transfers import Link
from autoremat.run.recorded.running import running_pass

pytestmark = pytest.mark.usefixtures("recorded")

ROWS, WIDTH, DEPTH = 1024, 32, 12


@pytest.fixture(autouse=True)
def link(monkeypatch):
    """So fast that what it moves does not depend on any kernel's time."""

    def set_host_bytes(nbytes):
        monkeypatch.setattr(
            "autoremat.planning.scheduler.link_to_host", lambda _: Link(1e18, nbytes)
        )

    unseen = lambda nbytes: torch.from_numpy(np.empty(nbytes, np.uint8))  # noqa: E731
    monkeypatch.setattr("autoremat.offload.host._pinned", unseen)
    set_host_bytes(1 << 30)
    return set_host_bytes


class Net(nn.ModuleList):
    def __init__(self, between=torch.tanh):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.between = between

    def forward(self, x):
        for layer in self:
            x = self.between(layer(x))
        return x.square().mean(), x


def loss_only(model, x):
    model(x)[0].backward()


def train(model, budget, sizes=(ROWS,) * 3, step=loss_only):
    """Holds each step to eager and to the budget. Returns the last plan and its recomputed ops."""
    planned = autoremat.optimize(copy.deepcopy(model), budget, offload=True)
    for rows in sizes:
        x, before = torch.randn(rows, WIDTH), autoremat.get_stats(planned).ops_recomputed
        peak(model, x, step=step)
        assert peak(planned, x, step=step) <= autoremat.get_plan(planned).budget_bytes
        torch.testing.assert_close(gradients(planned), gradients(model), rtol=0, atol=0)
    plan = autoremat.get_plan(planned)
    assert plan.capture == "recorded"
    assert any("pinned host memory" in note for note in plan.notes)
    return plan, autoremat.get_stats(planned).ops_recomputed - before


def test_half_the_peak_needs_no_recomputation_after_the_first_step():
    plan, recomputed = train(Net(), "50%")
    assert (recomputed, plan.extra_seconds) == (0, 0)


def test_recomputation_covers_what_the_host_has_no_room_for(link):
    link(3 * ROWS * WIDTH * 4)
    assert train(Net(), "50%")[1] > 0


def test_new_sizes_get_their_own_transfers():
    train(Net(), "55%", sizes=(ROWS, 800, 1100, 900, ROWS))


def in_place(x):
    return nn.functional.dropout(x.relu_(), 0.1).mul_(1.5).sin()


def shedding(x):
    if run := running_pass():
        run.shed()
    return x.tanh()


@pytest.mark.parametrize("between", [in_place, shedding])
def test_results_are_eagers_whatever_happens_to_a_tensor_on_its_way(between):
    train(Net(between), "50%")


def test_an_edit_through_numpy_during_a_copy_is_not_lost():
    """The edit is new in the last step, whose plan still sends that tensor away."""
    seen = []

    def between(x):
        y = x.tanh()
        z = y * 2
        seen.append(None)
        if len(seen) in (4 * DEPTH + 1, 5 * DEPTH + 1):  # the first layer, in eager and planned
            y.detach().numpy()[0] = 0.5
        return z

    train(Net(between), "60%")


def twice(model, x):
    loss = model(x)[0]
    loss.backward(retain_graph=True)
    model.zero_grad()
    loss.backward()


def unexpected(model, x):
    loss, extra = model(x)
    (loss + extra.sum()).backward()


def inputs_only(model, x):
    model(x)[0].backward(inputs=list(model[DEPTH // 2].parameters()))


@pytest.mark.parametrize("step", [twice, unexpected, inputs_only])
def test_backward_passes_that_the_plan_did_not_expect(step):
    train(Net(), "60%", step=step)

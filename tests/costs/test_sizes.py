"""The budget holds for the storage and the workspace that kernels really take, at every size."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes
from autoremat.run.attachment import Attachment


def peak_of(model, *inputs):
    model.zero_grad()
    return measure_peak_bytes(lambda: model(*inputs).backward())


def blocks(count, width=64):
    layers = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count))
    return nn.Sequential(*layers)


class Supervised(nn.Module):
    """A loss after every block."""

    def __init__(self, loss):
        super().__init__()
        self.blocks, self.loss = blocks(5), loss

    def forward(self, x, y):
        terms = []
        for block in self.blocks:
            x = block(x)
            terms.append(self.loss(x, y))
        return torch.stack(terms).mean()


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def encoder():
    return Mean(*(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(2)))


@pytest.mark.parametrize(("loss", "budget"), [(F.mse_loss, "70%"), (F.smooth_l1_loss, "min")])
def test_a_scalar_that_owns_a_full_size_storage(loss, budget):
    """These losses reduce into the buffer of their elementwise terms, and keep all of it."""
    model = autoremat.optimize(Supervised(loss), budget, exact=True)
    for rows in (1024, 900, 960):
        peak_bytes = peak_of(model, torch.randn(rows, 64), torch.rand(rows, 64))
        plan = autoremat.get_plan(model)
        assert plan.capture == "traced"
        assert 0.95 * plan.peak_bytes <= peak_bytes <= plan.budget_bytes


def test_workspace_is_measured_again_for_a_longer_sequence_of_as_many_tokens():
    """Attention's blocks follow the length, while every tensor of the step keeps its size."""
    torch.set_num_threads(2)
    model, plans = autoremat.optimize(encoder(), "min"), []
    for shape in (128, 16), (64, 32), (2, 1024):
        peak_bytes = peak_of(model, torch.randn(*shape, 32))
        plans.append(autoremat.get_plan(model))
        assert peak_bytes <= plans[-1].budget_bytes
    assert plans[-1].peak_bytes > 1.25 * plans[0].peak_bytes


def test_more_threads_take_more_workspace_and_get_a_plan_of_their_own():
    model, x, peaks = autoremat.optimize(encoder(), "min"), torch.randn(2, 1024, 32), []
    for threads in (1, 4, 1):
        torch.set_num_threads(threads)
        peaks.append(peak_of(model, x))
        assert peaks[-1] <= autoremat.get_plan(model).budget_bytes
    assert peaks[1] > 1.5 * peaks[2]
    assert autoremat.get_stats(model).plans == 2


def test_another_back_end_gets_a_plan_of_its_own():
    model, x = autoremat.optimize(Mean(nn.Conv2d(8, 8, 5)), "min"), torch.randn(4, 8, 48, 48)
    peaks = []
    for enabled in (True, False):
        with torch.backends.mkldnn.flags(enabled, allow_tf32=None):
            peaks.append(peak_of(model, x))
        assert peaks[-1] <= autoremat.get_plan(model).budget_bytes
    assert peaks[1] > 2 * peaks[0]


def test_min_is_as_low_after_a_short_batch_as_without_one():
    """The gradients hold the short batch's peak, so its lowest plan recomputes next to nothing."""

    def last_peak(*rows):
        model = autoremat.optimize(Mean(*blocks(12, 128)), "min", exact=True)
        return [peak_of(model, torch.randn(count, 128)) for count in rows][-1]

    assert last_peak(8, 12, 2048) <= 1.1 * last_peak(2048, 2048)


def test_sizes_that_fitted_still_do_after_others_and_after_a_refusal():
    model = autoremat.optimize(Mean(*blocks(6)), "1.5MiB", exact=True)
    for rows in (64, 1024, 1100, 1 << 15, *range(2, 72), 1100, 1024):
        refused = pytest.raises(autoremat.BudgetError)
        with refused if rows == 1 << 15 else contextlib.nullcontext():
            model.zero_grad()
            model(torch.randn(rows, 64)).backward()
    assert peak_of(model, torch.randn(1100, 64)) <= 1.5 * 2**20


def test_the_budget_may_change_between_calls():
    model, x = autoremat.optimize(Mean(*blocks(12)), "1GiB", exact=True), torch.randn(1024, 64)
    loose_bytes = peak_of(model, x)
    planner = Attachment.of(model).latest.runner.session.planner
    for share in (0.6, 0.3, 0.58):
        planner.budget_bytes = int(share * loose_bytes)
        assert 0.75 * planner.budget_bytes < peak_of(model, x) <= planner.budget_bytes


def test_a_number_that_shapes_nothing_needs_no_plan_at_new_sizes():
    net = blocks(6)
    step = autoremat.optimize(lambda x, weight: weight * net(x).square().mean(), "min")
    for rows, weight in (512, 0.5), (520, -1.0), (530, -3.0), (540, -1.0):
        step(torch.randn(rows, 64), weight).backward()
    plan = autoremat.get_plan(step)
    assert (plan.capture, plan.solve_seconds) == ("traced", 0)

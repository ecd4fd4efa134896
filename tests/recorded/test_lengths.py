"""A step that is a known one with stretches left out runs under the known one's plan."""

import copy

import pytest
import torch
from recorded.stepping import gradients, peak
from torch import nn

import autoremat

pytestmark = pytest.mark.usefixtures("recorded")

ROWS, WIDTH = 64, 64


class Loop(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.cell, self.head, self.end = nn.LSTMCell(8, WIDTH), nn.Linear(WIDTH, 4), end

    def forward(self, xs):
        h, c, states = torch.zeros(ROWS, WIDTH), torch.zeros(ROWS, WIDTH), []
        for x in xs:
            h, c = self.cell(x, (nn.functional.dropout(h, 0.1), c))
            states += [h] if self.end == "stacked" else []
        if self.end == "state":
            return h
        if self.end == "twice":
            for x in xs:
                h, c = self.cell(x.sin(), (h, c))
        return self.head(torch.stack(states) if states else h).square().mean()


def step(model, *inputs):
    model(*inputs).sum().backward()


def assert_as_eager(eager, planned, *inputs, step=step):
    eager_bytes, peak_bytes = (peak(x, *inputs, step=step) for x in (eager, planned))
    assert peak_bytes <= autoremat.get_plan(planned).budget_bytes
    torch.testing.assert_close(gradients(planned), gradients(eager), rtol=0, atol=0)
    return peak_bytes / eager_bytes


def pair(model, budget):
    return model, autoremat.optimize(copy.deepcopy(model), budget)


@pytest.mark.parametrize(
    ("end", "budget"), [("last", "min"), ("state", "55%"), ("stacked", "55%"), ("twice", "55%")]
)
def test_shorter_loops_are_not_planned(end, budget):
    eager, planned = pair(Loop(end), budget)
    shares = [
        assert_as_eager(eager, planned, torch.randn(length, ROWS, 8))
        for length in (14, 7, 2, 9, 14)
    ]
    assert shares[0] < 0.56
    assert autoremat.get_stats(planned).plans == 1


def test_a_longer_loop_and_one_that_keeps_coming_get_their_own_plans():
    eager, planned = pair(Loop("last"), "1MiB")
    for length, plans in [(8, 1), (12, 2), (6, 2), (6, 2), (6, 3), (6, 3)]:
        assert_as_eager(eager, planned, torch.randn(length, ROWS, 8))
        assert autoremat.get_stats(planned).plans == plans


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(8)
        )

    def forward(self, x, skipped):
        for index, block in enumerate(self.blocks):
            x = x if index in skipped else x + block(x)
        return x.square().mean(), x.tanh()


def test_dropped_layers_are_not_planned_and_larger_tensors_are():
    eager, planned = pair(Layers(), "50%")

    def loss_only(model, *inputs):
        model(*inputs)[0].backward()

    for rows, skipped in [(1024, ()), (1024, (1, 5, 6)), (700, (0, 2, 4, 7))]:
        assert_as_eager(eager, planned, torch.randn(rows, 16), skipped, step=loss_only)
    assert autoremat.get_stats(planned).plans == 1
    assert "calls left out" in autoremat.get_plan(planned).summary()
    assert_as_eager(eager, planned, torch.randn(1400, 16), (3, 4), step=loss_only)
    assert autoremat.get_stats(planned).plans == 2


def test_a_shorter_step_survives_an_unexpected_gradient_and_a_second_backward_pass():
    eager, planned = pair(Layers(), "60%")
    x = torch.randn(1024, 16)
    planned(x, ())[0].backward()

    def both(model, *inputs):
        loss, extra = model(*inputs)
        assert model is eager or "calls left out" in autoremat.get_plan(model).summary()
        (loss + extra.sum()).backward(retain_graph=True)
        loss.backward()

    assert_as_eager(eager, planned, x, (1, 5, 6), step=both)

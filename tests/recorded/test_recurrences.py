"""Long sequences go through the fused RNNs in chunks of time."""

import pytest
import torch
from against_eager import assert_same, check, observe
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.run.recorded.recurrences import NOTE


class Reader(nn.Module):
    def __init__(self, rnn, checkpoints=False):
        super().__init__()
        self.rnn, self.checkpoints, self.drop = rnn, checkpoints, nn.Dropout(0.1)

    def forward(self, x):
        torch._dynamo.graph_break()
        run = self.read
        return checkpoint(lambda x: run(x), x, use_reentrant=False) if self.checkpoints else run(x)

    def read(self, x):
        outputs, state = self.rnn(x)
        return self.drop(outputs).square().mean() + state[0].square().mean()


def same_as_eager(model, budget, x, rounding, **options):
    eager = observe(model, x)
    autoremat.optimize(model, budget, **options)
    for _ in range(2):
        ours = observe(model, x)
        assert_same(ours, eager, rounding)
        assert ours.peak_bytes <= autoremat.get_plan(model).budget_bytes
    return autoremat.get_plan(model), ours.peak_bytes / eager.peak_bytes


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("budget", ["min", "8MiB"])
def test_a_long_lstm_never_holds_all_its_gates(budget, batch_first):
    x = torch.randn(16, 250, 8) if batch_first else torch.randn(250, 16, 8)
    model = Reader(nn.LSTM(8, 32, 2, batch_first=batch_first))
    plan, share = same_as_eager(model, budget, x, 1e-4)
    assert NOTE in plan.notes
    assert share < 0.45


def test_a_gru():
    plan, _, _ = check(Reader(nn.GRU(8, 64)), "min", torch.randn(32, 64, 8), rounding=1e-4)
    assert NOTE in plan.notes


@pytest.mark.parametrize(
    ("layer", "checkpoints", "budget", "exact"),
    [
        ({}, False, "min", True),
        ({}, False, "1GiB", False),
        ({}, True, "min", False),
        ({"bidirectional": True}, False, "min", False),
        ({"dropout": 0.5}, False, "min", False),
    ],
)
def test_a_call_stays_whole_where_chunks_are_wrong_or_needless(layer, checkpoints, budget, exact):
    model = Reader(nn.LSTM(8, 32, 2, **layer), checkpoints)
    plan, _ = same_as_eager(model, budget, torch.randn(128, 16, 8), 0.0, exact=exact)
    assert NOTE not in plan.notes

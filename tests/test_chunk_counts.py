"""The number of chunks follows from the budget, and more memory never costs time."""

import itertools
import random

import pytest
import torch
from test_chunking import LanguageModel, Mean, flat, tokens
from test_edges import Network, graph
from torch import nn

import autoremat


def mlps(rng):
    hidden = rng.choice([512, 1024])
    layers = [
        x for _ in range(3) for x in (nn.Linear(32, hidden), nn.GELU(), nn.Linear(hidden, 32))
    ]
    return Mean(*layers), (torch.randn(rng.choice([2048, 4096]), 32),)


def head(rng):
    return LanguageModel(flat), tokens(length=rng.choice([200, 512]))


def edges(rng):
    return Network(), graph(512, rng.choice([30_000, 65_536]))


def seconds(plan):
    return sum(plan.problem.ops[index].seconds for index in plan.schedule)


@pytest.mark.parametrize(("build", "device"), [(mlps, "h100"), (head, "cpu"), (edges, "h100")])
def test_a_looser_budget_never_gives_a_slower_plan(build, device):
    """Planned by a roofline, so that no clock is read. Gains of 1.5% are not searched for."""
    rng = random.Random(0)
    model, inputs = build(rng)
    floor = autoremat.analyze(model, "min", inputs, device=device)
    span = floor.baseline_peak_bytes / floor.budget_bytes
    budgets = [int(floor.budget_bytes * span ** ((n + rng.random()) / 6)) for n in range(6)]
    plans = [floor, *(autoremat.analyze(model, x, inputs, device=device) for x in budgets)]
    for tight, loose in itertools.combinations(plans, 2):
        assert seconds(loose) <= 1.016 * seconds(tight)
    assert len({plan.notes for plan in plans}) > 2


def test_chunks_grow_into_the_budget():
    model, inputs = mlps(random.Random(0))
    plan = autoremat.analyze(model, "30%", inputs, device="h100")
    assert plan.peak_bytes > plan.budget_bytes / 2

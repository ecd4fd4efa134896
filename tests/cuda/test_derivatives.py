"""A backward pass with `create_graph=True` makes its nodes in the device's own thread."""

import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


def test_a_derivative_is_differentiated_before_the_models_own_step():
    """The engine compares sequence numbers, and those of the device's thread may lag far behind."""

    def step(count):
        model.zero_grad()
        for _ in range(10_000):
            weights.exp()
        energy = model(x := torch.rand(count, 2, requires_grad=True))
        (force,) = torch.autograd.grad(energy, x, torch.rand_like(energy), create_graph=True)
        (energy.mean() + force.square().mean()).backward()

    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6)]
    model = nn.Sequential(nn.Linear(2, 64), nn.GroupNorm(4, 64), *blocks, nn.Linear(64, 1))
    weights = torch.ones(1, device="cpu", requires_grad=True)
    eager_bytes = [measure_peak_bytes(lambda: step(2048), "cuda") for _ in range(2)][-1]
    autoremat.optimize(model, budget_bytes := int(0.7 * eager_bytes))
    for count, capture in (2048, "traced"), (2000, "traced"), (1990, "recorded"):
        assert measure_peak_bytes(lambda count=count: step(count), "cuda") <= budget_bytes
        assert autoremat.get_plan(model).capture == capture

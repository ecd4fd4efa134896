"""Steps whose loss holds a gradient: forces, gradient penalties, PINNs and MAML."""

import copy

import pytest
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes


def network(*extra):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6)]
    return nn.Sequential(nn.Linear(2, 48), *extra, *blocks, nn.Linear(48, 1)).double()


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    """The last bias gets no gradient."""
    x = x.detach().requires_grad_()
    return slope(model(x), x).square().mean()


def forces(model, x):
    x = x.detach().requires_grad_()
    energy = model(x).square().mean()
    return energy + slope(energy, x).square().sum()


def burgers(model, x):
    x = x.detach().requires_grad_()
    first = slope(u := model(x), x)
    second = slope(first[:, 0], x)[:, 0]
    return (first[:, 1] + u[:, 0] * first[:, 0] - 0.01 * second).square().mean()


def weight_penalty(model, x):
    loss = model(x).square().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


def observe(model, loss, x):
    model.zero_grad()
    torch.manual_seed(1)
    peak_bytes = measure_peak_bytes(lambda: loss(model, x).backward(), x.device)
    return ([p.grad for p in model.parameters()], [*model.buffers()], torch.rand(1)), peak_bytes


def points(count=2048):
    return torch.rand(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("loss", [penalty, forces, burgers, weight_penalty])
def test_a_share_bounds_the_whole_step_from_the_first(loss):
    eager, planned = network(nn.Dropout(0.1)), autoremat.optimize(network(nn.Dropout(0.1)), "70%")
    expected, eager_bytes = observe(eager, loss, points())
    for _ in range(2):
        found, peak_bytes = observe(planned, loss, points())
        torch.testing.assert_close(found, expected)
        assert peak_bytes <= autoremat.get_plan(planned).budget_bytes <= 0.72 * eager_bytes


@pytest.mark.parametrize("loss", [forces, burgers])
def test_a_step_that_differentiates_inside_is_traced_whole(loss):
    eager, model = network(), network()
    planned = autoremat.optimize(lambda x: loss(model, x), "60%")
    expected, eager_bytes = observe(eager, loss, points())
    found, peak_bytes = observe(model, lambda _, x: planned(x), points())
    torch.testing.assert_close(found, expected)
    plan = autoremat.get_plan(planned)
    assert plan.capture == "traced"
    assert peak_bytes <= plan.budget_bytes <= 0.62 * eager_bytes


def test_batch_norm_a_retained_graph_and_new_sizes():
    def twice(model, x):
        (loss := forces(model, x)).backward(retain_graph=True)
        return loss

    eager = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    planned = autoremat.optimize(copy.deepcopy(eager), "min")
    for count in 64, 48, 80:
        found, expected = (observe(each, twice, points(count))[0] for each in (planned, eager))
        torch.testing.assert_close(found, expected)


def test_a_gradient_inside_the_step_follows_paths_outside_it():
    def energy(x, y):
        return slope((x * y).sin(), x).square().sum()

    planned, found = autoremat.optimize(energy, "min"), []
    planned(points(8).requires_grad_(), points(8).requires_grad_()).backward()
    for function in planned, energy:
        x = points(8).requires_grad_()
        found.append(torch.autograd.grad(function(x, x.exp()), x))
    torch.testing.assert_close(*found)

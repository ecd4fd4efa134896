"""Random networks that return random layers' results, which a random caller then uses."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat

WIDTH, LAYERS = 8, 7
SEEDS = range(int(os.environ.get("FUZZ_OUTPUTS", "3")))


class Network(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS - 1))
        self.layers.append(rng.choice(self.layers))
        self.layers[rng.randrange(LAYERS)].requires_grad_(False)
        self.sources = [[rng.randint(max(0, n - 2), n) for _ in range(2)] for n in range(LAYERS)]
        self.returned = [rng.randint(1, LAYERS) for _ in range(4)]

    def forward(self, x):
        states = [x]
        for layer, (first, second) in zip(self.layers, self.sources, strict=True):
            states.append(F.dropout(layer(states[first]).tanh(), 0.1) + states[second])
        return [states[-1].square().mean(), *(states[n] for n in self.returned)]


def use(model, x, rng):
    """One forward pass and some backward passes. Returns all that the caller saw."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    outputs, seen = model(x), {}

    def hook(position, scale):
        return lambda gradient: seen.setdefault(position, []).append(gradient) or gradient * scale

    for position, output in enumerate(outputs):
        if rng.random() < 0.2:
            output.register_hook(hook(position, rng.choice([1, 2])))
        if rng.random() < 0.2:
            output.retain_grad()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    passes = rng.choice([1, 1, 2])
    for number in range(passes):
        loss = sum(output.sin().sum() for output in rng.sample(outputs, rng.randint(1, 3)))
        retain_graph, kind = number + 1 < passes, rng.random()
        targets = rng.sample([x, *outputs, *weights], 3)
        if kind < 0.2:
            found = torch.autograd.grad(loss, targets, None, retain_graph, allow_unused=True)
            seen[f"pass {number}"] = found
        else:
            loss.backward(retain_graph=retain_graph, inputs=targets if kind < 0.3 else None)
    retained = [output.grad for output in outputs if output.retains_grad]
    return seen, retained, [tensor.grad for tensor in (x, *weights)], torch.rand(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_gradient_that_the_caller_sees_is_eagers(seed):
    eager, x = Network(random.Random(seed)).double(), torch.randn(64, WIDTH).double()
    planned = autoremat.optimize(copy.deepcopy(eager), "min", exact=True)
    for step in range(6):
        found = []
        for model in planned, eager:
            torch.manual_seed(step)
            found.append(use(model, x, random.Random(f"{seed} {step}")))
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert autoremat.get_plan(planned).capture == "traced"


def differentiate_twice(model, x, rng):
    model.zero_grad()
    x = x.clone().requires_grad_()
    loss, *states = model(x)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = loss + rng.choice(states).sin().sum()
    first = torch.autograd.grad(loss, [x, *states], create_graph=True, materialize_grads=True)
    penalty = sum(gradient.square().sum() for gradient in rng.sample(first, 3)) + loss
    second = torch.autograd.grad(penalty, [x, *states, *weights], materialize_grads=True)
    return first, second


@pytest.mark.parametrize("seed", SEEDS)
def test_second_derivatives_reach_the_outputs(seed):
    eager, x = Network(random.Random(seed)).double(), torch.randn(64, WIDTH).double()
    planned, found = autoremat.optimize(copy.deepcopy(eager), "min"), []
    for model in planned, eager:
        torch.manual_seed(0)
        found.append(differentiate_twice(model, x, random.Random(seed)))
    torch.testing.assert_close(*found)
    assert autoremat.get_plan(planned).capture == "traced"

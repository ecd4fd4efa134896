"""Targets for the command line."""

import functools
import random
import sys
from collections import OrderedDict

import torch
from torch import nn

MARKUP = "<script>alert(1)<[bold]"


def block():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32))


class Net(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x, scale=1.0):
        return self.norm(self.blocks(x)) * scale


class Untraceable(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x, self.calls + random.random()).square().mean()


class Choosy(Net):
    def forward(self, x):
        y = super().forward(x)
        return y[y > 0].sum()


class Unrepeatable(Net):
    def forward(self, x):
        return super().forward(x, random.SystemRandom().uniform(1, 1e6))


def batch():
    return (torch.randn(256, 32),)


def build():
    return Net(), batch()


def bare():
    return Net()


def with_keywords():
    return Net(), batch(), {"scale": 2.0}


def function():
    student, teacher = Net(), Net().requires_grad_(False)

    def distance(x):
        return (student(x) - teacher(x)).square().mean()

    return distance, batch()


def enormous_function():
    model, inputs = enormous()
    return functools.partial(lambda model, x: model(x).sum(), model), inputs


def chatty():
    print("loading")
    return build()


def untraceable():
    return Untraceable(), batch()


def choosy():
    return Choosy(), batch()


def unrepeatable():
    return Unrepeatable(), batch()


def shallow():
    return Net(2), batch()


def oddly_named():
    return nn.Sequential(OrderedDict({MARKUP: block(), "next": block()})), batch()


def enormous():
    """Sixty-four layers of 1 GiB each."""
    return nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(64))), (torch.randn(2, 2**14),)


def moved():
    return enormous()[0].to("cpu")


def on_meta():
    with torch.device("meta"):
        return build()


def nothing():
    pass


def broken():
    raise KeyError("no checkpoint")


def leaves():
    sys.exit(0)

"""A pass that returns a malformed step costs its variant, and never the user's run."""

from dataclasses import replace

import pytest
import sympy
import torch
from against_eager import check
from torch import nn

from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Layout, Ref, Value
from autoremat.ir.step import Step
from autoremat.ir.wellformed import Checker, MalformedStep

aten = torch.ops.aten


@pytest.fixture
def step():
    size = sympy.Symbol("size")
    layout = Layout((size,), (1,), 0, torch.float32, torch.device("cpu"))
    x, calls = Value(layout, 4 * size, external=True), []
    build = Builder(calls, Call(None, (), {}, ()))
    y = build.call(aten.cos.default, layout, build.call(aten.sin.default, layout, Ref.whole(x)))
    return Step((size, x), ("size", "x"), tuple(calls), (y,))


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda step: step.with_calls(step.calls[::-1]), "cos.* reads a value that no earlier"),
        (lambda step: step.with_calls(step.calls[:1]), "no call makes one of the step's results"),
        (lambda step: step.with_calls(2 * step.calls), "already made"),
        (lambda step: replace(step, inputs=(None, step.inputs[1])), "size, which no input gives"),
    ],
)
def test_the_check_names_what_is_wrong(step, damaged, cause):
    Checker().check(step)
    with pytest.raises(MalformedStep, match=cause):
        Checker().check(damaged(step))


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean()


def test_a_malformed_variant_is_skipped_and_logged(monkeypatch, caplog):
    def compact(step, evaluate):
        return step.with_calls(step.calls[1:])

    monkeypatch.setattr("autoremat.planning.variants.compact", compact)
    model = Mean(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)))
    plan, ours, eager = check(model, "min", torch.randn(1024, 32))
    assert plan.capture == "traced"
    assert ours < 0.6 * eager
    assert "plans without its pass `compact`" in caplog.text
    caplog.clear()

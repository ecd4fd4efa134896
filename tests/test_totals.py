"""Budgets that bound all that the process holds."""

import gc
import re

import pytest
import torch
from torch import nn

import autoremat
from autoremat.budget import Budget, parse_budget
from autoremat.compat._optimizers import appetite, state_bytes
from autoremat.compat.held import HostTensors
from autoremat.peak import measure_peak_bytes

MIB = 1 << 20


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def deep(count, width):
    return Mean(*(nn.Sequential(nn.Linear(width, width, False), nn.GELU()) for _ in range(count)))


def held_bytes():
    gc.collect()
    tensors = HostTensors()
    tensors.search()
    return tensors.held_bytes


@pytest.mark.parametrize(
    "text", ["24GiB total", " 24 gib TOTAL", "total=24Gi", "24GiB-total", "24 GiB (in total)"]
)
def test_totals_as_people_type_them(text):
    assert parse_budget(text) == Budget("total", 24 << 30)


@pytest.mark.parametrize("text", ["total", "24 total", "min total", "120% total", "-1GB total"])
def test_malformed_totals(text):
    with pytest.raises(ValueError, match="total"):
        parse_budget(text)


def test_a_total_holds_with_accumulation_adam_and_a_tensor_that_comes_later(capture):
    model, x = deep(8, 128), torch.randn(2048, 128)
    optimizer, total_bytes = torch.optim.Adam(model.parameters()), held_bytes() + 12 * MIB
    autoremat.optimize(model, f"{total_bytes} total")
    later = []
    for step in range(3):
        later += [torch.ones(MIB // 2)] * (step == 2)
        for action in [lambda: model(x).backward()] * 2 + [optimizer.step]:
            assert held_bytes() + measure_peak_bytes(action) <= total_bytes
        optimizer.zero_grad()
    plan = autoremat.get_plan(model)
    assert (plan.footprint.optimizer, plan.footprint.held_gradient_bytes) == ("Adam", MIB // 2)
    assert plan.baseline_peak_bytes > 12 * MIB


def test_sgd_trains_where_adams_state_is_refused_with_nothing_lost():
    model, x = deep(4, 512), torch.randn(4, 512)
    autoremat.optimize(model, f"{held_bytes() + 7 * MIB} total")
    for _ in range(3):  # gradients that are added to earlier ones are not counted twice
        model(x).backward()
    torch.optim.SGD(model.parameters()).step()
    adam, before = torch.optim.Adam(model.parameters()), model[0][0].weight.sum().item()
    with pytest.raises(autoremat.BudgetError, match=r"state of Adam 8\.0 MiB") as caught:
        adam.step()
    assert "shrink the batch" not in str(caught.value).lower()
    assert model[0][0].weight.sum().item() == before
    assert not adam.state


def test_a_refused_call_leaves_buffers_and_gradients_as_they_were(capture):
    model, x = Mean(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)), torch.randn(8, 64)
    autoremat.optimize(model, f"{held_bytes() + 3 * MIB} total")
    model(x).backward()
    state = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    before = [tensor.clone() for tensor in state]
    with pytest.raises(autoremat.BudgetError, match="in total"):
        model(x.repeat(1024, 1))
    torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_weights_that_do_not_fit_are_named_and_the_minimum_would_do():
    model, x = deep(4, 512), torch.randn(4, 512)
    with pytest.raises(autoremat.BudgetError, match=r"weights alone .* take 4\.0 MiB") as caught:
        autoremat.analyze(model, "3MiB total", (x,), device="CPU")
    autoremat.analyze(model, f"{caught.value.minimum_bytes} total", (x,), device="CPU")


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor", "RMSprop"])
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_memory_is_foreseen(name, foreach):
    model = deep(4, 256)
    model(torch.randn(4, 256)).backward()
    optimizer = getattr(torch.optim, name)(model.parameters(), foreach=foreach)
    found = appetite(optimizer, lambda _: True, gpu=False)
    assert not optimizer.state
    assert sum(found) == pytest.approx(measure_peak_bytes(optimizer.step), abs=8192)
    assert found.state_bytes == pytest.approx(state_bytes(optimizer, torch.device("cpu")), abs=64)


def test_the_summary_counts_accumulated_gradients_once():
    model, x = deep(16, 256), torch.randn(64, 256)
    plan = autoremat.analyze(model, "1GiB", (x,), optimizer="sgd", accumulation=2)
    autoremat.optimize(model, "1GiB")(x).backward()
    step_bytes = measure_peak_bytes(lambda: model(x).backward())
    shown = re.search(r"Whole device +([\d.]+) MiB", plan.summary())
    assert float(shown[1]) * MIB == pytest.approx(plan.footprint.held_bytes + step_bytes, rel=0.03)


def test_a_saved_plan_keeps_its_total(tmp_path):
    plan = autoremat.analyze(deep(2, 64), "1GiB total", (torch.randn(8, 64),), optimizer="SGD")
    plan.save(tmp_path / "plan.json")
    assert autoremat.Plan.load(tmp_path / "plan.json").footprint == plan.footprint
    assert (plan.footprint.state_bytes, plan.footprint.total_bytes) == (0, 1 << 30)
    assert "Whole device" in plan.summary()

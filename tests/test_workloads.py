"""The benchmark's six models, held to eager and to their budgets."""

import functools

import pytest
import torch
from against_eager import check
from benchmarks.workloads import WORKLOADS, load

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@functools.lru_cache(1)
def workload(name):
    return load(WORKLOADS[name], "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize(("budget", "rounding"), [("75%", 0), ("50%", 1e-3), ("min", 1e-3)])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_matches_eager_inside_its_budget(name, budget, rounding, device):
    model, inputs = workload(name).model.to(device), [x.to(device) for x in workload(name).args]
    if device == "cuda":  # whose own backward kernels add in no fixed order
        rounding = 1e-2
    plan, ours, eager = check(model, budget, *inputs, rounding=rounding)
    assert plan.capture == "traced"
    assert plan.baseline_peak_bytes == pytest.approx(eager, rel=0.02)
    assert ours <= {"75%": 0.75, "50%": 0.5, "min": 0.35}[budget] * eager

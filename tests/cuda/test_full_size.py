"""The benchmarks' models at their GPU sizes keep the budget in every step, the first included."""

import functools

import mockgpu
import pytest
import torch
from benchmarks.jobs import JOBS
from benchmarks.workloads import WORKLOADS, load

import autoremat
from autoremat.peak import measure_peak_bytes

pytestmark = pytest.mark.slow


def workload(name):
    loaded = load(WORKLOADS[name], "cuda")
    return loaded.model, functools.partial(loaded.step, loaded.model)


def job(name):
    built = JOBS[name]()
    return built.model, lambda: built.loss().backward()


MODELS = dict.fromkeys(WORKLOADS, workload) | {"stock_call": job, "preferences": job}


@pytest.mark.parametrize("budget", ["50%", "min"])
@pytest.mark.parametrize("name", MODELS)
def test_every_step_keeps_the_budget(name, budget):
    with mockgpu.shapes_only():
        model, step = MODELS[name](name)
        autoremat.optimize(model, budget)
        for _ in range(3):
            model.zero_grad()
            peak_bytes = measure_peak_bytes(step, "cuda")
            assert peak_bytes <= autoremat.get_plan(model).budget_bytes
    plan = autoremat.get_plan(model)
    assert plan.capture == "traced"
    assert peak_bytes <= 0.5 * plan.baseline_peak_bytes
    torch.cuda.empty_cache()

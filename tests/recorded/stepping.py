"""Compares a few steps of a planned model with eager's, in results and in memory."""

import torch

import autoremat
from autoremat.peak import measure_peak_bytes


def backward(model, *inputs):
    model(*inputs).backward()


def peak(model, *inputs, step=backward):
    model.zero_grad()
    torch.manual_seed(0)
    return measure_peak_bytes(lambda: step(model, *inputs))


def gradients(model):
    found = (p.grad for p in model.parameters())
    return [x.to_local() if hasattr(x, "to_local") else x for x in found]


def share_of_eager(model, budget, *inputs, step=backward, steps=3):
    """Asserts eager's gradients and the budget at each step. Returns the last peak over eager's."""
    eager_bytes, wanted = peak(model, *inputs, step=step), gradients(model)
    autoremat.optimize(model, budget(eager_bytes) if callable(budget) else budget)
    for _ in range(steps):
        peak_bytes = peak(model, *inputs, step=step)
        assert peak_bytes <= autoremat.get_plan(model).budget_bytes
        torch.testing.assert_close(gradients(model), wanted, rtol=0, atol=0)
    return peak_bytes / eager_bytes

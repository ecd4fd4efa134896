"""Runs a step with and without a plan, and compares everything that the user can observe."""

import contextlib
import copy
from dataclasses import dataclass

import torch

import autoremat
from autoremat.peak import measure_peak_bytes


@dataclass
class Observed:
    loss: torch.Tensor
    gradients: dict
    buffers: dict
    next_random: torch.Tensor
    peak_bytes: int


def observe(model, *inputs, context=contextlib.nullcontext):
    """One step of a model that returns its loss."""
    device, losses = inputs[0].device, []

    def step():
        with context():
            loss = model(*inputs)
        loss.backward()
        losses.append(loss.detach())

    model.zero_grad()
    torch.manual_seed(1)
    peak_bytes = measure_peak_bytes(step, device)
    return Observed(
        losses[0],
        {name: parameter.grad for name, parameter in model.named_parameters()},
        {name: buffer.clone() for name, buffer in model.named_buffers()},
        torch.rand(4, device=device),
        peak_bytes,
    )


def assert_same(ours, eager, rounding=0.0):
    """Bit for bit, or else to within `rounding` of the size of the loss and of all gradients."""
    assert torch.equal(ours.next_random, eager.next_random)
    torch.testing.assert_close(ours.loss, eager.loss, rtol=rounding, atol=0)
    torch.testing.assert_close(ours.buffers, eager.buffers, rtol=rounding, atol=rounding)
    largest = max(x.abs().max().item() for x in eager.gradients.values() if x is not None)
    torch.testing.assert_close(ours.gradients, eager.gradients, rtol=0, atol=rounding * largest)


def check(model, budget, *inputs, rounding=0.0, context=contextlib.nullcontext, **options):
    """Plan a copy of `model`, hold it to eager and to its budget, and return plan and peaks."""
    planned, plain = copy.deepcopy(model), copy.deepcopy(model)
    with context():
        autoremat.optimize(planned, budget, inputs, exact=not rounding, **options)
    eager, ours = (observe(each, *inputs, context=context) for each in (plain, planned))
    plan = autoremat.get_plan(planned)
    assert_same(ours, eager, rounding)
    assert ours.peak_bytes <= plan.budget_bytes
    unspent = plan.problem.reserved_bytes  # for copies of inputs, which the forward pass makes last
    tolerance = (0.05 if inputs[0].is_cuda else 0.02) * ours.peak_bytes + (16 << 10) + unspent
    assert abs(ours.peak_bytes - plan.peak_bytes) <= tolerance
    return plan, ours.peak_bytes, eager.peak_bytes

"""Steps under CUDA graph capture, of which only the answer to "is it on?" is stood in for."""

import mockgpu
import pytest
import torch
from torch import nn

import autoremat
from autoremat.ir import draws


@pytest.fixture
def capturing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def noisy():
    blocks = (nn.Sequential(nn.Linear(48, 48), nn.Dropout(), nn.Tanh()) for _ in range(8))
    return nn.Sequential(*blocks)


@pytest.mark.mock
def test_a_captured_step_recomputes_eagers_masks_and_measures_nothing(capturing):
    def gradients():
        torch.manual_seed(1)
        return torch.autograd.grad(model(x).sum(), list(model.parameters()))

    model, x = noisy(), torch.randn(1111, 48)
    expected = gradients()
    autoremat.optimize(model, "min", exact=True)
    syncs = mockgpu.syncs()
    found = gradients()
    assert mockgpu.syncs() == syncs
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert any("dropout" in op.name for op in recomputed(autoremat.get_plan(model)))


def recomputed(plan):
    return [op for index, op in enumerate(plan.problem.ops) if plan.schedule.count(index) > 1]


def test_no_generator_is_copied_and_a_second_graph_is_refused(capturing):
    func, x = torch.ops.aten.bernoulli.default, torch.full((64,), 0.5)
    result, drawn = draws.draw(func, x.device, x)
    assert not isinstance(drawn.before, torch.Generator)
    assert torch.equal(draws.redraw(drawn, func, x), result)
    drawn.source.set_offset(0)  # as at the start of a graph
    with pytest.raises(RuntimeError, match="in one graph"):
        draws.redraw(drawn, func, x)

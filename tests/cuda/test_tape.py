"""Recorded steps on a GPU, whose backward pass has a thread, a stream and libraries of its own."""

import mockgpu
import pytest
import torch
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes

pytestmark = pytest.mark.usefixtures("recorded")


def peak(model, x, finish=lambda output: output):
    model.zero_grad()
    return measure_peak_bytes(lambda: finish(model(x)).backward(), "cuda")


class Net(nn.Sequential):
    def __init__(self, end):
        super().__init__(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))
        self.end = end

    def forward(self, x):
        x = x.detach().requires_grad_()
        return self.end(x, super().forward(x))


def test_a_gradient_taken_inside_the_forward_pass(capture):
    def force(x, energy):
        return torch.autograd.grad(energy.sum(), x, create_graph=True)[0].square().mean()

    model, x = Net(force), torch.randn(2048, 64)
    eager_bytes = [peak(model, x) for _ in range(2)][-1]
    autoremat.optimize(model, "min")
    for _ in range(2):
        assert peak(model, x) <= autoremat.get_plan(model).budget_bytes < 0.6 * eager_bytes
    assert torch.autograd.is_multithreading_enabled()


def test_an_unexpected_gradient_is_noticed_from_the_devices_thread():
    model = autoremat.optimize(Net(lambda _, y: (y.square().mean(), y)), "min")
    peak_bytes = peak(model, torch.randn(2048, 64), lambda pair: pair[0] + pair[1].sum())
    plan = autoremat.get_plan(model)
    assert peak_bytes <= plan.budget_bytes
    assert sum(op.name == "incoming gradient" for op in plan.problem.ops) == 2


def test_record_stream_holds_a_block_back():
    side, held_back = torch.cuda.Stream(), []

    def end(_, y):
        z = y + 1
        z.record_stream(side)
        del z
        stats = torch.cuda.memory_stats()
        held_back.append(stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"])
        return y.sum()

    model, x = Net(end), torch.randn(1024, 64)
    peak(model, x), peak(autoremat.optimize(model, "1GiB"), x)
    assert held_back == [x.nbytes] * 2


def test_tensors_that_the_caller_offloads_are_outside_the_budget():
    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            return model(x)

    model, x = Net(lambda _, y: y.square().mean()), torch.randn(2048, 64)
    model(x).backward()
    model.zero_grad()
    eager_bytes = measure_peak_bytes(lambda: offloaded(x).backward(), "cuda")
    wanted = model[0][0].weight.grad
    autoremat.optimize(model, int(1.05 * eager_bytes)).zero_grad()
    assert measure_peak_bytes(lambda: offloaded(x).backward(), "cuda") <= 1.05 * eager_bytes
    assert torch.equal(model[0][0].weight.grad, wanted)


class Recurrent(nn.ModuleList):
    def __init__(self, depth=8, **options):
        super().__init__(nn.LSTM(128, 128, **options) for _ in range(depth))

    def forward(self, x):
        for rnn in self:
            x = rnn(x)[0]
        return x.square().mean()


def test_a_long_sequence_goes_through_cudnn_in_chunks():
    with mockgpu.shapes_only():
        model, x = Recurrent(depth=1, num_layers=4).cuda(), torch.randn(256, 64, 128)
        eager_bytes = [peak(model, x) for _ in range(2)][-1]
        autoremat.optimize(model, "min")
        peaks = [peak(model, x) for _ in range(2)]
        assert max(peaks) <= autoremat.get_plan(model).budget_bytes < 0.5 * eager_bytes


def test_cudnns_rnns_are_recomputed():
    with mockgpu.shapes_only():
        model, x = Recurrent().cuda(), torch.randn(100, 64, 128)
        eager_bytes = [peak(model, x) for _ in range(2)][-1]
        autoremat.optimize(model, "min")
        assert [peak(model, x) for _ in range(2)][-1] < 0.4 * eager_bytes


@pytest.mark.mock
def test_cudnns_rnn_dropout_has_the_same_masks_in_backward():
    with mockgpu.shapes_only():
        model = autoremat.optimize(Recurrent(num_layers=2, dropout=0.3).cuda(), "min")
        for _ in range(2):
            mockgpu.rnn_masks("forward"), mockgpu.rnn_masks("backward")
            model(torch.randn(100, 64, 128)).backward()
    masks = mockgpu.rnn_masks("forward")
    assert masks == mockgpu.rnn_masks("backward")[::-1]
    assert len(masks) == len(model)

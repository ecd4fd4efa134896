"""What callers do to a traced step's weights, inputs and generator before its backward pass."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.capture.checksums import Checksums
from autoremat.peak import measure_peak_bytes

WIDTH = 32


def network():
    """Eager saves a view of a linear layer's weight, and a norm's weight itself."""
    blocks = ((nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(6))
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def gradients(model, x, between, **options):
    model.zero_grad()
    loss = model(x).square().mean()
    between(model)
    return torch.autograd.grad(loss, [*model.parameters()], **options)


def replace_data(model):
    for weight in model.parameters():
        weight.data = (weight.data * 0.9).t().contiguous().t()


@pytest.mark.parametrize("create_graph", [False, True])
def test_new_data_reaches_what_it_reaches_in_eager(create_graph):
    eager, x = network(), torch.randn(512, WIDTH)
    planned = autoremat.optimize(copy.deepcopy(eager), "min", exact=True)
    found = [gradients(m, x, replace_data, create_graph=create_graph) for m in (eager, planned)]
    torch.testing.assert_close(*found)
    assert autoremat.get_plan(planned).capture == "traced"


def test_new_data_keeps_to_the_budget():
    x = torch.randn(2048, WIDTH)
    eager_bytes = measure_peak_bytes(lambda: gradients(network(), x, replace_data), x.device)
    planned = autoremat.optimize(network(), eager_bytes // 2)
    outside_bytes = 3 * x.nbytes  # the loss
    peak_bytes = measure_peak_bytes(lambda: gradients(planned, x, replace_data), x.device)
    assert peak_bytes <= eager_bytes // 2 + outside_bytes


@pytest.mark.parametrize(
    "edit", [torch.Tensor.neg_, lambda w: w.copy_(w.flip(0)), lambda w: w[3, 5].mul_(1 + 1e-6)]
)
def test_an_edit_through_data_is_an_error_if_it_would_be_recomputed_from(edit):
    planned, x = autoremat.optimize(network(), "min"), torch.randn(512, WIDTH)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"shape \[32, 32\].*through `.data`"):
            gradients(planned, x, lambda model: edit(model[1][0].weight.data))


def test_an_edit_through_data_is_eagers_if_nothing_is_recomputed():
    eager, x = network(), torch.randn(512, WIDTH)
    planned = autoremat.optimize(copy.deepcopy(eager), "1GiB")
    found = [gradients(m, x, lambda m: m[1][0].weight.data.neg_()) for m in (eager, planned)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.cpu
def test_a_numpy_input_may_be_refilled_only_beside_the_batch():
    buffer = np.random.default_rng(0).random((1024, WIDTH), dtype=np.float32)
    planned, x = autoremat.optimize(network(), "min"), torch.from_numpy(buffer)[:512]

    def swap_two_rows(_):
        buffer[[0, 1]] = buffer[[1, 0]]

    gradients(planned, x, lambda _: buffer[512:].fill(0))
    with pytest.raises(RuntimeError, match=r"shape \[512, 32\].*NumPy"):
        gradients(planned, x, swap_two_rows)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_a_checksum_covers_each_element_and_no_neighbour(dtype):
    for length in 0, 1, 7, 8, 29:
        whole = torch.zeros(length + 2, dtype=dtype)
        checksums = Checksums({0: whole[1:-1]})
        for index in range(len(whole)):
            whole[index] = 1
            assert checksums.changed() == ({0} if 0 < index <= length else set())
            whole[index] = 0


@pytest.mark.parametrize("length", [1, 16, 17, 64, 1000])
def test_a_checksum_shows_a_change_of_every_sign(length):
    tensor = torch.rand(length, dtype=torch.float64)
    checksums = Checksums({0: tensor})
    tensor.neg_()
    assert checksums.changed() == {0}


def test_a_checksum_does_not_read_a_storage_that_was_freed():
    tensor = torch.rand(1 << 20)
    checksums = Checksums({0: tensor})
    tensor.untyped_storage().resize_(0)
    assert checksums.changed() == set()


class Dropping(nn.Module):
    """Linear in `scale`, whose gradient is therefore the loss if the masks stay the same."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6))

    def forward(self, x):
        x = x * self.scale
        for layer in self.layers:
            x = F.dropout(layer(x), 0.5)
        return x.sum()


@pytest.mark.cpu
def test_another_thread_draws_from_the_global_generator():
    model = autoremat.optimize(Dropping().double(), "min")
    x, drawn, stop = torch.randn(512, WIDTH).double(), [], threading.Event()
    model(x)

    def prefetch():
        while not stop.wait(0.0005):
            drawn.append(torch.randint(2**62, ()).item())

    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        for _ in range(10):
            loss = model(x)
            for options in {"retain_graph": True}, {"retain_graph": True}, {"create_graph": True}:
                torch.testing.assert_close(*torch.autograd.grad(loss, model.scale, **options), loss)
    finally:
        stop.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 0
    assert autoremat.get_plan(model).capture == "traced"


@pytest.mark.parametrize("edited", range(7))
def test_small_tensors_are_checked_together_within_their_room(edited):
    tensors = {number: torch.randn(256) for number in range(7)}
    room_bytes = 3 * tensors[0].nbytes
    assert measure_peak_bytes(lambda: Checksums(tensors, room_bytes)) < room_bytes + 512
    checksums = Checksums(tensors, room_bytes)
    assert checksums.changed() == set()
    tensors[edited].data[100] += 1
    assert checksums.changed() == {number for number in tensors if number // 3 == edited // 3}


class Aliasing(nn.Module):
    """Beside its loss, it returns two views of one tensor or updates a buffer."""

    def __init__(self, updates):
        super().__init__()
        self.blocks, self.updates = network(), updates
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        loss, mean = self.blocks(x).square().mean(), x.mean(0)
        if self.updates:
            self.total.add_(mean)
            return loss, None, None
        return loss, mean[:8], mean[4:]


@pytest.mark.parametrize("updates", [False, True])
def test_autograd_notices_a_write_to_what_the_caller_saved(updates):
    planned, x = autoremat.optimize(Aliasing(updates), "min"), torch.randn(512, WIDTH)
    _, first, second = planned(x)
    outside = (torch.ones((), requires_grad=True) * (planned.total if updates else first)).sum()
    planned(x) if updates else second.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outside.backward()
    assert autoremat.get_plan(planned).capture == "traced"

"""Subclasses, higher-order operators and the caller's saved-tensor hooks save memory too."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from recorded.stepping import peak, share_of_eager
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import flex_attention as flex
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import autoremat

ROWS, WIDTH = 1024, 32


class Net(nn.Module):
    def __init__(self, run=lambda block, x: block(x), end=lambda x: x, depth=8):
        super().__init__()
        self.run, self.end = run, end
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + self.run(block, x)
        return self.end(x).square().mean()


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def rows():
    return torch.randn(ROWS, WIDTH)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.device_mesh.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.cpu
@pytest.mark.parametrize(("model", "most"), [(Net, 0.4), (lambda: Net(checkpointed), 1.02)])
def test_tensor_parallel(mesh, model, most):
    model, styles = model(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh, styles, src_data_rank=None)
    assert share_of_eager(model, "min", rows()) < most


def jagged(*offsets):
    return torch.nested.nested_tensor_from_jagged(rows(), torch.tensor([0, *offsets, ROWS]))


def test_jagged_batches():
    model = Net(end=lambda x: x.values())
    assert share_of_eager(model, "40%", jagged(100, 700)) < 0.4
    assert peak(model, jagged(5, 6, 900)) <= autoremat.get_plan(model).budget_bytes


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_on_a_jagged_batch():
    """A CPU computes it on nested tensors of the strided layout."""

    def attend(block, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return block(mixed.transpose(1, 2).flatten(2))

    model = Net(attend, lambda x: x.values(), depth=5)
    assert share_of_eager(model, "min", jagged(200, 400, 600, 800), steps=2) < 0.9


def test_an_edit_of_a_saved_subclass_is_an_error_as_in_eager():
    def edited(block, x):
        y = block(x)
        z = y.sin()
        y.mul_(2)
        return z

    model = autoremat.optimize(Net(edited, lambda x: x.values(), depth=2), "min")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(jagged(100)).backward()


def attention(block, x):
    heads = x.view(16, -1, 2, WIDTH // 2).transpose(1, 2)
    bias = block[0].bias
    with warnings.catch_warnings(action="ignore"):  # it asks for torch.compile
        mixed = flex.flex_attention(heads, heads, heads, lambda s, b, h, q, k: s + bias[k])
    return block(mixed.transpose(1, 2).reshape(x.shape))


def branch(block, x):
    """The weight is in a closure, where only Dynamo finds it."""
    weight = block[2].weight[:, :WIDTH]
    return block(torch.cond(x.sum() > 0, lambda x: x @ weight, lambda x: x.sin() @ weight, (x,)))


def loop(block, x):
    start = torch.zeros((), dtype=torch.int64), x
    return block(while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.tanh()), start)[1])


def running_sum(block, x):
    def add(total, part):
        return (total + part).tanh(), total * part

    parts = x.view(2, -1, WIDTH)
    return block(scan(add, torch.zeros_like(parts[0]), parts)[1].view(x.shape))


@pytest.mark.parametrize("run", [attention, branch, loop, running_sum])
def test_higher_order_operators(run, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # a CPU has no fused backward

    def in_two_blocks(block, x):
        return run(block, x) if block in model.blocks[2:4] else block(x)

    model = Net(in_two_blocks)
    assert share_of_eager(model, "55%", rows(), steps=2) < 0.56


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_runs_as_written_under_the_tape(fullgraph):
    """Code that was compiled earlier would allocate and write behind the tape's back."""
    compiled_calls = []

    def backend(graph, _):
        return lambda *args: compiled_calls.append(None) or graph(*args)

    model = Net(torch.compile(lambda block, x: block(x), backend=backend, fullgraph=fullgraph))
    assert share_of_eager(model, "min", rows()) < 0.3
    assert len(compiled_calls) == len(model.blocks)


HOOKS = {
    "offloading": (lambda x: x.detach().cpu().numpy().copy(), torch.tensor),
    "lossy": (lambda x: (x.dtype, x.detach().bfloat16()), lambda pair: pair[1].to(pair[0])),
    "own object": (lambda x: SimpleNamespace(held=x.detach()), lambda box: box.held),
    "identity": (torch.Tensor.detach, lambda x: x),
}


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize(
    ("name", "run", "most"),
    [
        ("offloading", nn.Module.__call__, 1),
        ("offloading", checkpointed, 1),
        ("lossy", nn.Module.__call__, 0.6),
        ("own object", nn.Module.__call__, 1),
        ("identity", nn.Module.__call__, 0.4),
    ],
)
def test_the_callers_hooks_see_what_they_see_in_eager(name, run, most):
    (pack, unpack), seen = HOOKS[name], []

    def step(model, x):
        seen.append(calls := [])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: calls.append(x.shape) or pack(x), lambda x: calls.append(None) or unpack(x)
        ):
            loss = model(x)
        loss.backward()

    model = Net(run)
    assert share_of_eager(model, "min", rows(), step=step) <= most
    plan = autoremat.get_plan(model)
    assert plan.peak_bytes <= 1.02 * most * plan.baseline_peak_bytes
    assert seen[1:] == seen[:1] * 3


@pytest.mark.cpu
@pytest.mark.parametrize("compile", [False, True])
def test_tensor_parallel_with_frozen_weights(mesh, compile):
    """A `DTensor` may list its mesh among its inner tensors."""
    model, styles = Net(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh, styles, src_data_rank=None)
    model.requires_grad_(False)
    x = rows().requires_grad_()
    budget = int(0.8 * peak(model, x))
    expected = x.grad
    autoremat.optimize(model, budget, compile=compile)
    for _ in range(4):
        x.grad = None
        assert peak(model, x) <= budget
        torch.testing.assert_close(x.grad, expected)

"""`compile=True` on CUDA: what is fused, the launches, and the first step's peak."""

import functools
import re

import mockgpu
import pytest
import torch
from against_eager import assert_same, observe
from torch import nn

import autoremat
from autoremat.compat import _inductor
from autoremat.passes.fuse import kernel
from autoremat.peak import measure_peak_bytes

autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().sin().mean()


def convolutions(training=True):
    def block():
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU())

    return Net(*(block() for _ in range(6))).train(training), torch.randn(8, 16, 32, 32)


def perceptron(rows=2048):
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.RMSNorm(64)) for _ in range(6))
    return Net(*blocks), torch.randn(rows, 64)


def embedding():
    layers = nn.Embedding(100, 64, padding_idx=0), nn.LayerNorm(64), nn.Linear(64, 64)
    return Net(*layers), torch.randint(100, (32, 128))


MODELS = {
    "embedding": embedding,
    "batch norm": convolutions,
    "frozen batch norm": functools.partial(convolutions, training=False),
    "rms norm": perceptron,
}


def uncompiled(graph, *_):
    return lambda _sizes: True, lambda args: graph(*args)


@pytest.fixture
def values(monkeypatch):
    """The mock runs no Triton kernel, so there each fused graph runs call by call."""
    if mockgpu.ACTIVE:
        monkeypatch.setattr(kernel, "_kernels", {})
        monkeypatch.setattr(_inductor, "compile_for", uncompiled)


@pytest.mark.usefixtures("values")
@pytest.mark.parametrize("name", MODELS)
def test_cudas_own_kernels_are_fused_and_match_eager(name):
    (planned, x), (plain, _) = MODELS[name](), MODELS[name]()
    plain.load_state_dict(planned.state_dict())
    autoremat.optimize(planned, "1GiB", compile=True)
    assert_same(observe(planned, x), observe(plain, x), rounding=2e-3)
    names = {op.name for op in autoremat.get_plan(planned).problem.ops}
    unfused = [name for name in names if not name.startswith("fused")]
    assert not [name for name in unfused if re.search("(batch|rms)_norm|embedding_dense", name)]


@pytest.mark.usefixtures("values")
def test_casts_of_weights_and_gradients_share_launches():
    (planned, x), (plain, _) = perceptron(), perceptron()
    plain.load_state_dict(planned.state_dict())
    autoremat.optimize(planned, "1GiB", compile=True)
    ours, eager = (observe(model, x, context=autocast) for model in (planned, plain))
    assert_same(ours, eager, rounding=2e-2)
    names = [op.name for op in autoremat.get_plan(planned).problem.ops]
    assert names.count("fused_to_copy") == 2
    assert sum(name.strip("_").startswith("to_copy") for name in names) <= 2


@pytest.mark.usefixtures("values")
def test_activations_stay_matrices_between_products():
    def network():
        blocks = ((nn.Linear(64, 64), nn.GELU(), nn.Dropout(), nn.LayerNorm(64)) for _ in range(4))
        return Net(*(nn.Sequential(*block) for block in blocks), nn.Linear(64, 64))

    planned, plain = network(), network()
    plain.load_state_dict(planned.state_dict())
    autoremat.optimize(planned, "min", compile=True, exact=True)
    for x in torch.randn(8, 64, 64), torch.randn(6, 50, 64):
        assert_same(observe(planned, x), observe(plain, x), rounding=1e-4)
        views = re.findall(r"\.view\([^,()]*,[^,()]*,[^,()]*\)", autoremat.get_plan(planned).code)
        assert len(views) <= 2  # for the loss


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 64) for _ in "qkv")

    def forward(self, x):
        heads = (layer(x).unflatten(2, (2, 32)).transpose(1, 2) for layer in self.projections)
        return nn.functional.scaled_dot_product_attention(*heads).float().sin().mean()


@pytest.mark.usefixtures("values")
def test_the_bias_gradients_of_query_key_and_value_share_one_kernel():
    planned, plain, x = Attention(), Attention(), torch.randn(8, 64, 64)
    plain.load_state_dict(planned.state_dict())
    autoremat.optimize(planned, "1GiB", compile=True)
    ours, eager = (observe(model, x, context=autocast) for model in (planned, plain))
    assert_same(ours, eager, rounding=2e-2)
    names = [op.name for op in autoremat.get_plan(planned).problem.ops]
    assert [name for name in names if "sum" in name] == ["fused_sum_to_copy"]


@pytest.mark.usefixtures("values")
def test_an_activation_that_several_products_read_is_cast_once():
    layers, x = (
        [nn.Linear(64, 64).requires_grad_(False).bfloat16() for _ in range(3)],
        torch.randn(512, 64),
    )

    def loss(x):
        with autocast():
            return sum(layer(x.detach()) * x for layer in layers).mean()

    planned = autoremat.optimize(loss, "1GiB", compile=True)
    ours, eager = (torch.autograd.grad(f(x.requires_grad_()), x) for f in (planned, loss))
    torch.testing.assert_close(ours, eager)
    assert [op.name for op in autoremat.get_plan(planned).problem.ops].count(
        "_to_copy.default"
    ) == 1


@pytest.mark.parametrize("name", ["batch norm", "frozen batch norm", "rms norm"])
def test_first_step_keeps_the_budget_while_it_compiles(name, monkeypatch):
    """Inductor's tuning would allocate a buffer the size of the L2 cache."""
    monkeypatch.setattr(kernel, "_kernels", {})
    model, x = perceptron(rows=1 << 15) if name == "rms norm" else MODELS[name]()
    with mockgpu.shapes_only():
        model(x).backward()
        model.zero_grad()
        autoremat.optimize(model, "60%", compile=True)
        peak_bytes = measure_peak_bytes(lambda: model(x).backward(), "cuda")
    plan = autoremat.get_plan(model)
    assert any(op.name.startswith("fused") for op in plan.problem.ops)
    assert peak_bytes <= plan.budget_bytes


def test_measuring_a_fused_loss_keeps_the_budget():
    """Inductor stores the gradient of the log-probabilities, as workspace."""
    head = nn.Linear(16, 4096, bias=False)
    x, labels = torch.randn(2048, 16), torch.randint(4096, (2048,))

    def loss():
        with autocast():
            return nn.functional.cross_entropy(head(x).float(), labels)

    with mockgpu.shapes_only():
        loss().backward()
        step = autoremat.optimize(loss, "64MiB", compile=True)
        assert measure_peak_bytes(lambda: step().backward(), "cuda") <= 64 << 20

"""Message passing runs on some edges at a time, from the gather to the scatter."""

import functools

import pytest
import torch
from against_eager import assert_same, check, observe
from torch import nn

import autoremat

NODES, EDGES, WIDTH = 128, 8192, 32
EDGE_BYTES = 4 * EDGES * WIDTH


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("autoremat.passes.grains._SMALLEST_CHUNK", 4096)


def wide(index):
    return index[:, None].expand(-1, WIDTH)


def reducing(how, include_self):
    return lambda x, at, y: x.scatter_reduce(0, wide(at), y, how, include_self=include_self)


def picked(x, at):
    return x[at]


def summed(x, at, y):
    return torch.zeros_like(x).index_add(0, at, y.to(x.dtype))


SPELLINGS = {
    "index": (picked, summed),
    "into the nodes": (lambda x, at: x.index_select(0, at), lambda x, at, y: x.index_add(0, at, y)),
    "gather": (
        lambda x, at: x.gather(0, wide(at)),
        lambda x, at, y: y.new_zeros(x.shape).scatter_add_(0, wide(at), y),
    ),
    "embedding": (
        lambda x, at: nn.functional.embedding(at, x),
        lambda x, at, y: x.index_put((at,), y, accumulate=True),
    ),
    "maximum": (picked, reducing("amax", False)),
    "mean": (picked, reducing("mean", False)),
    "mean with the nodes": (picked, reducing("mean", True)),
}


class Network(nn.Module):
    """Its layers share features of the edges, which come from the nodes' positions."""

    def __init__(self, gather=picked, scatter=summed, depth=2, updates_edges=False):
        super().__init__()
        self.gather, self.scatter, self.updates_edges = gather, scatter, updates_edges
        self.embed, self.describe = nn.Linear(3, WIDTH), nn.Linear(3, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, positions, edges):
        nodes = self.embed(positions)
        features = self.describe(positions[edges[0]] - positions[edges[1]]).sin()
        for layer in self.layers:
            messages = (layer(features) * self.gather(nodes, edges[0])).tanh()
            nodes = nodes + self.scatter(nodes, edges[1], messages) / 64
            features = features + messages if self.updates_edges else features
        return nodes.square().mean()


def graph(nodes=NODES, edges=EDGES):
    return torch.randn(nodes, 3), torch.randint(nodes - 1, (2, edges))  # one node has no edge


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_tensor_of_the_edges_is_ever_whole(name):
    _, ours, _ = check(Network(*SPELLINGS[name]), "min", *graph(), rounding=1e-4)
    assert ours < EDGE_BYTES


def test_messages_in_half_precision():
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    model = Network(scatter=lambda x, at, y: torch.zeros_like(x).index_add(0, at, y.to(x.dtype)))
    _, ours, eager = check(model, "min", *graph(), rounding=0.1, context=autocast)
    assert ours < eager / 4


def test_layers_that_update_the_edges_do_not_repeat_all_before_them():
    plans = [
        autoremat.analyze(Network(depth=depth, updates_edges=True), "min", graph(), device="cpu")
        for depth in (8, 16)
    ]
    shallow, deep = (sum(op.flops for op in plan.problem.ops) for plan in plans)
    assert deep < 2.5 * shallow
    check(Network(depth=8, updates_edges=True), "25%", *graph(), rounding=1e-4)


class Forces(Network):
    def forward(self, positions, edges):
        moving = positions.detach().requires_grad_()
        (force,) = torch.autograd.grad(super().forward(moving, edges), moving, create_graph=True)
        return force.square().sum()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo stops at `requires_grad_()`")
def test_a_loss_on_forces_holds_less_than_two_tensors_of_the_edges():
    _, ours, _ = check(Forces(), "min", *graph(), rounding=1e-4)
    assert ours < 2 * EDGE_BYTES


def test_graphs_of_changing_size():
    model, plain = Network(), Network()
    plain.load_state_dict(model.state_dict())
    autoremat.optimize(model, 2 * EDGE_BYTES)
    for sizes in [(NODES, EDGES), (100, 7001), (150, 9000), (20, 50)]:
        inputs = graph(*sizes)
        model(*inputs).backward()
        ours = observe(model, *inputs)
        assert_same(ours, observe(plain, *inputs), rounding=1e-4)
        assert ours.peak_bytes <= 2 * EDGE_BYTES

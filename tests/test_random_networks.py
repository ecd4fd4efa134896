"""Property tests: whatever the wiring, a plan gives eager's results inside its budget."""

import torch
import torch.nn.functional as F
from against_eager import check
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import autoremat

WIDTH = 32


def slice_assignment(net, x, y):
    z = x.clone()
    z[:, : WIDTH // 2] = y[:, WIDTH // 2 :] * 2
    return z


def write_through_view(net, x, y):
    z = net.linears[1](x)
    z.view(-1, 2, WIDTH // 2)[:, 0].mul_(0.5)
    return z


def attention(net, x, y):
    queries, keys = x.view(-1, 256, WIDTH), y.view(-1, 256, WIDTH)
    return ((queries @ keys.mT / WIDTH).softmax(-1) @ keys).reshape(x.shape)


LAYERS = {
    "linear": lambda net, x, y: net.linears[0](x),
    "shared weight": lambda net, x, y: F.linear(x, net.linears[0].weight.t()),
    "mlp": lambda net, x, y: net.down(F.gelu(net.up(x))),
    "gated": lambda net, x, y: net.down(F.silu(net.up(x)) * net.up(y)),
    "skip": lambda net, x, y: x + y,
    "product": lambda net, x, y: x * y.sigmoid(),
    "tanh": lambda net, x, y: x.tanh(),
    "in-place relu": lambda net, x, y: net.linears[1](x).relu_(),
    "in-place add": lambda net, x, y: (x * 2).add_(y),
    "slice assignment": slice_assignment,
    "write through a view": write_through_view,
    "dropout": lambda net, x, y: F.dropout(x, 0.3),
    "noise": lambda net, x, y: x * torch.randn_like(x),
    "batch norm": lambda net, x, y: net.batch_norm(x),
    "layer norm": lambda net, x, y: net.layer_norm(x),
    "shuffle": lambda net, x, y: x.view(-1, 4, WIDTH // 4).transpose(1, 2).reshape(x.shape),
    "split and join": lambda net, x, y: torch.cat([x.chunk(2, 1)[1], y.chunk(2, 1)[0]], 1),
    "centre": lambda net, x, y: x - y.mean(0),
    "detach": lambda net, x, y: x + y.detach().square(),
    "attention": attention,
}


class Network(nn.Module):
    """Each layer reads the latest activation and an earlier one."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)
        self.batch_norm, self.layer_norm = nn.BatchNorm1d(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        seen = [self.linears[0](x)]
        for name, back in self.wiring:
            seen.append(LAYERS[name](self, seen[-1], seen[-1 - back % len(seen)]))
        return seen[-1].square().mean()


wirings = st.lists(
    st.tuples(st.sampled_from(list(LAYERS)), st.integers(0, 5)), min_size=4, max_size=12
)


@settings(max_examples=25)
@given(wirings, st.sampled_from([0.0, 1e-4]), st.floats(0, 1))
def test_any_budget_from_the_floor_up_holds(wiring, rounding, position):
    torch.manual_seed(0)
    network, x = Network(wiring), torch.randn(2048, WIDTH)
    floor, lowest_bytes, eager_bytes = check(network, "min", x, rounding=rounding)
    assert floor.capture == "traced"
    assert lowest_bytes <= eager_bytes + (16 << 10)
    room = max(0, eager_bytes - floor.budget_bytes)
    check(network, floor.budget_bytes + int(position * room), x, rounding=rounding)


def test_every_layer_together_saves_most_of_the_memory():
    network = Network([(name, back) for back, name in enumerate(2 * list(LAYERS))])
    x = torch.randn(2048, WIDTH)
    _, lowest_bytes, eager_bytes = check(network, "min", x)
    assert lowest_bytes < 0.4 * eager_bytes
    autoremat.optimize(network, "min")(x).backward()
    assert autoremat.get_stats(network).ops_recomputed > 0

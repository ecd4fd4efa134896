"""Random convolutional networks, forced into slabs. `IMAGE_SEEDS=400` runs that many."""

import copy
import os
import random

import pytest
import torch
from against_eager import assert_same, observe
from test_slabs import BATCH, LINEAR, SPATIAL, Slabbing, layer, only, random_norm
from torch import nn

import autoremat

# `x` is the latest activation, and `y` an earlier one. After the bar comes the module `{m}`.
LAYERS = """
    {m}(x) | Conv(4, 4, 3, padding=1)
    {m}(x) | norm()
    {m}(x) + {m}(y) | norm()
    {m}(x) + {m}(y) | Conv(4, 4, 3, padding=1)
    {m}({m}(x).tanh()) | Conv(4, 4, 5, padding=2, groups=4)
    {m}(x) | Conv(4, 4, 3, padding=1, padding_mode="reflect")
    {m}(x) | Conv(4, 4, 3, padding=1, padding_mode="circular")
    {m}(x) | Conv(4, 4, 3, padding=1).requires_grad_(False)
    {m}(x) | nn.utils.parametrizations.weight_norm(Conv(4, 4, 3, padding=1))
    {m}(F.pad(x, (2, 0) * rank, value=2.0)) | Conv(4, 4, 3)
    {m}(torch.cat([x, y], 1)) | Conv(8, 4, 3, padding=1)
    {m}(torch.cat([x, x.sin(), y], 1)) | Conv(12, 4, 1, groups=2)
    {m}(F.interpolate(x, scale_factor=2)) | Conv(4, 4, 3, 2, 1)
    F.interpolate({m}(x), size=x.shape[2:], mode=linear) | Conv(4, 4, 3, 2, 1)
    {m}(x) | layer("AvgPool", rank)(3, 1, 1, count_include_pad=False)
    {m}(x) | layer("MaxPool", rank)(3, 1, 1)
    {m}(x.movedim(1, -1)).movedim(-1, 1) | nn.Linear(4, 4)
    F.layer_norm(x.movedim(1, -1), (4,)).movedim(-1, 1)
    F.normalize(x)
    F.glu(torch.cat([x, y], 1), 1)
    F.relu(x + 1, inplace=True)
    F.dropout(x, 0.2)
    x * x.mean(sides, keepdim=True).sigmoid()
    x / x.std(sides, keepdim=True)
    x * x.max(1, keepdim=True).values
    x.softmax(1)
    x.softmax(2)
    x.cumsum(2)
    x.flip(2)
    x.roll(1, 2) + y
    x + x[:, :, :1]
    x + x.mean(0)
    (x + 0).add_(y)
    torch.cat(x.chunk(2, 1)[::-1], 1)
    torch.where(x > 0, x, y)
"""
LOSSES = """
    (x - 1).square().mean()
    (x[:, :, 1:] - x[:, :, :-1]).square().mean()
    x.mean(sides).logsumexp(1).sum()
    (x.sigmoid() * image).sum(sides).div(x.sigmoid().sum(sides)).mean()
    F.cross_entropy(x, (image[:, 0] > 0).long())
    F.cross_entropy(x, (2 * image[:, 0]).long().clamp(0, 3), ignore_index=1, label_smoothing=0.1)
    F.binary_cross_entropy_with_logits(x, image.sigmoid().expand_as(x))
"""


def network(draw, rank):
    """The module, and the source of its `forward`."""
    scope = {"torch": torch, "nn": nn, "F": nn.functional, "layer": layer, "rank": rank}
    scope |= {"Conv": layer("Conv", rank), "norm": lambda: random_norm(draw, rank)}
    scope |= {"sides": tuple(range(2, 2 + rank)), "linear": LINEAR[rank]}
    modules, lines = [scope["Conv"](1, 4, 3, padding=1)], ["x = y = self[0](image)"]
    first, *_ = layers = LAYERS.strip().splitlines()
    for text in (*draw.choices(layers, k=draw.randint(2, 5)), first):
        expression, _, module = text.strip().partition(" | ")
        lines.append(f"x, y = {expression.format(m=f'self[{len(modules)}]')}, {draw.choice('xy')}")
        modules += [eval(module, scope)] if module else []
    lines.append(f"return {draw.choice(LOSSES.strip().splitlines()).strip()}")
    exec(source := "\n    ".join(["def forward(self, image):", *lines]), scope)
    return type("Network", (nn.ModuleList,), {"forward": scope["forward"]})(modules), source


@pytest.mark.parametrize("seed", range(int(os.environ.get("IMAGE_SEEDS", "12"))))
def test_a_random_network_in_slabs_matches_eager_within_its_budget(seed):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2, 3))
    dim, batch = draw.choice(((SPATIAL, 1), (SPATIAL, 2), (BATCH, 5)))
    model, source = network(draw, rank)
    print(source)
    sides = draw.randint(17, 33), *(draw.randint(5, 8) for _ in range(rank - 1))
    image, planned = torch.randn(batch, 1, *sides).double(), copy.deepcopy(model.double())
    with only(Slabbing(dim, 50, image.numel() // 2, draw.random() < 0.7)):
        ours = observe(autoremat.optimize(planned, "min"), image)
    assert_same(ours, observe(model, image), rounding=1e-8)
    assert ours.peak_bytes <= autoremat.get_plan(planned).budget_bytes

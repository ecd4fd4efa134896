"""Convolutions, and the calls around them, run a slab at a time."""

import contextlib
import copy
import functools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, observe
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import Bottleneck

import autoremat
from autoremat.passes.slabs import Slabbing, in_slabs
from autoremat.passes.slabs.cuts import BATCH, SPATIAL
from autoremat.passes.tidy import tidy

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@contextlib.contextmanager
def only(slabbing):
    """Offers the planner that variant alone, however small the tensors are."""

    def variants(joint, evaluate, _options):
        yield in_slabs(tidy(joint.step, evaluate), slabbing, evaluate)

    with mock.patch("autoremat.planning.choose.variants", variants):
        yield


def agree(model, slabbing, *batches, rounding=1e-10):
    planned = copy.deepcopy(model)
    with only(slabbing):
        autoremat.optimize(planned, "min")
        for inputs in batches:
            ours, eager = observe(planned, *inputs), observe(model, *inputs)
            assert_same(ours, eager, rounding)
            plan = autoremat.get_plan(planned)
            assert plan.capture == "traced", plan.notes
            assert "Convolutions run in" in "".join(plan.notes)
    return plan


def layer(name, rank):
    return getattr(nn, f"{name}{rank}d")


def random_convolution(draw, rank):
    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(rank))

    kernels, strides, dilations = each(1, 2, 3, 4), each(1, 1, 2, 3), each(1, 1, 2)
    paddings = tuple(draw.randint(0, d * (k - 1)) for k, d in zip(kernels, dilations, strict=True))
    options = {"dilation": dilations, "groups": draw.choice((1, 1, 2)), "bias": draw.random() < 0.5}
    if draw.random() < 0.6:
        return layer("Conv", rank)(4, 4, kernels, strides, paddings, **options)
    extras = tuple(map(draw.randrange, strides))
    return layer("ConvTranspose", rank)(4, 4, kernels, strides, paddings, extras, **options)


def random_resampling(draw, rank):
    if rank == 1 or draw.random() < 0.5:
        mode = draw.choice(("nearest", "nearest-exact", "bicubic" if rank == 2 else LINEAR[rank]))
        mode = draw.choice((mode, LINEAR[rank]))
        factor = 2 if rank == 3 or "nearest" not in mode else draw.choice((2, 3))
        return nn.Upsample(scale_factor=factor, mode=mode)
    kernel = draw.choice((2, 3))
    shape = kernel, draw.choice((1, 2)), draw.randint(0, kernel // 2)
    return layer(draw.choice(("MaxPool", "AvgPool")), rank)(*shape, ceil_mode=draw.random() < 0.5)


def random_norm(draw, rank):
    return draw.choice(
        (
            layer("BatchNorm", rank)(4),
            layer("BatchNorm", rank)(4, affine=False, momentum=0.3),
            layer("BatchNorm", rank)(4).eval(),
            layer("InstanceNorm", rank)(4, affine=True),
            layer("InstanceNorm", rank)(4),
            nn.GroupNorm(2, 4),
            nn.GroupNorm(1, 4, affine=False),
        )
    )


class Squared(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) - 1).square().mean()


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry(seed):
    draw, rank = random.Random(seed), 1 + seed % 3
    torch.manual_seed(seed)
    model = Squared(
        layer("Conv", rank)(1, 4, 3, padding=1),
        random_norm(draw, rank),
        draw.choice((nn.ReLU(inplace=True), nn.PReLU(4), nn.SiLU())),
        random_resampling(draw, rank),
        random_convolution(draw, rank),
        nn.Tanh(),
    ).double()
    for parameter in model[1].parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    dim, batch = draw.choice(((SPATIAL, 1), (SPATIAL, 1), (SPATIAL, 2), (BATCH, 5)))
    x = torch.randn(
        batch, 1, draw.randint(23, 41), *(draw.randint(16, 19) for _ in range(rank - 1))
    )
    if rank == 2 and draw.random() < 0.5:
        model = model.to(memory_format=torch.channels_last)
    agree(model, Slabbing(dim, 50, x.numel() // 2, draw.random() < 0.8), (x.double(),))


class UNet(nn.Module):
    def __init__(self, rank, width, norm="InstanceNorm"):
        super().__init__()
        convolution = layer("Conv", rank)

        def block(*widths):
            units = (
                (convolution(n, m, 3, padding=1), layer(norm, rank)(m, affine=True), nn.LeakyReLU())
                for n, m in zip(widths, widths[1:], strict=False)  # noqa: RUF007
            )
            return nn.Sequential(*(part for unit in units for part in unit))

        self.down, self.low = block(1, width, width), block(width, 2 * width)
        self.up, self.head = block(3 * width, width), convolution(width, 3, 1)
        self.pool, self.run = layer("MaxPool", rank)(2), lambda block, x: block(x)

    def forward(self, x, labels):
        skip = self.run(self.down, x)
        low = F.interpolate(self.run(self.low, self.pool(skip)), scale_factor=2)
        return F.cross_entropy(self.head(self.run(self.up, torch.cat([skip, low], 1))), labels)


def scan(batch, *sides, dtype=torch.float64):
    return torch.randn(batch, 1, *sides, dtype=dtype), torch.randint(3, (batch, *sides))


@pytest.mark.parametrize(("dim", "batch"), [(SPATIAL, 1), (BATCH, 3)])
def test_a_concatenation_and_an_upsampling_are_never_whole(dim, batch):
    plan = agree(UNet(3, 4).double(), Slabbing(dim, 700, 700, True), scan(batch, 14, 8, 6))
    assert not {"cat.default", "upsample_nearest3d.default"} & {op.name for op in plan.problem.ops}


@pytest.mark.parametrize(("dim", "batch"), [(SPATIAL, 2), (BATCH, 4)])
def test_residual_blocks_write_a_gradient_over_the_one_before(dim, batch):
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2), nn.BatchNorm2d(16))
    model = Squared(nn.Conv2d(1, 8, 1), Bottleneck(8, 2), Bottleneck(8, 4, 2, shortcut)).double()
    x = torch.randn(batch, 1, 16, 6, dtype=torch.float64)
    plan = agree(model, Slabbing(dim, 100, 2 * x.numel(), True), (x,))
    assert any(op.overwrites for op in plan.problem.ops if op.name == "chunked loop")


@pytest.mark.parametrize("dim", [SPATIAL, BATCH])
def test_changing_sizes(dim):
    batches = [scan(*shape) for shape in ((4, 20, 8), (5, 26, 10), (2, 6, 30))]
    agree(UNet(2, 4, "BatchNorm").double(), Slabbing(dim, 400, 400, dim == SPATIAL), *batches)


def test_bfloat16_is_as_near_the_truth_as_eager():
    model, (x, labels) = UNet(2, 8, "BatchNorm").bfloat16(), scan(2, 30, 16, dtype=torch.bfloat16)
    truth = observe(copy.deepcopy(model).double(), x.double(), labels).gradients

    def error():
        found = observe(model, x, labels).gradients
        return sum((found[name] - truth[name]).square().sum() for name in truth).sqrt()

    eagers = error()
    with only(Slabbing(SPATIAL, 1000, 1000, True)):
        autoremat.optimize(model, "min")
        assert error() < 2 * eagers
    assert autoremat.get_plan(model).capture == "traced"


def test_one_volume_trains_in_half_the_peak_of_checkpoints():
    model, inputs = UNet(3, 16), scan(1, 32, 32, 32, dtype=torch.float32)
    _, ours, _ = check(model, "min", *inputs, rounding=1e-3)
    model.run = functools.partial(checkpoint, use_reentrant=False)
    assert ours < observe(model, *inputs).peak_bytes / 2


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(1, 8, 1), nn.Conv2d(8, 64, 1)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(x).relu()), labels)


def test_the_logits_of_one_image_are_never_whole():
    inputs = scan(1, 250, 128, dtype=torch.float32)
    _, ours, _ = check(Head(), "min", *inputs, rounding=1e-4)
    assert ours < 64 * inputs[0].nbytes / 2


def test_large_weights_get_their_gradients_after_the_wide_layers():
    wide = nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()
    narrow = nn.AvgPool2d(64), nn.Conv2d(8, 256, 1), nn.Conv2d(256, 512, 3), nn.Flatten()
    model, x = Squared(*wide, *narrow, nn.Linear(512, 512)), torch.randn(1, 8, 192, 192)
    _, ours, _ = check(model, "min", x, rounding=1e-4)
    gradient_bytes = sum(weight.nbytes for weight in model.parameters())
    assert ours < gradient_bytes + x.nbytes


def test_a_volume_whose_channels_come_last():
    """The whole convolution would give its weight's gradient in another layout than a slab's."""
    x = torch.randn(1, 8, 8, 8, 4).permute(0, 4, 1, 2, 3)
    model = Squared(nn.Conv3d(4, 4, 3, padding=1))
    agree(model, Slabbing(SPATIAL, 200, 500, True), (x,), rounding=1e-5)


class Dice(nn.Conv2d):
    def forward(self, x):
        scores = super().forward(x).sigmoid()
        sides = torch.arange(2, scores.dim()).tolist()  # as MONAI's losses do
        return (scores * x).sum(sides).div(scores.sum(sides)).mean()


def test_a_dice_loss_is_cut_too():
    x = torch.randn(1, 1, 21, 8, dtype=torch.float64)
    plan = agree(Dice(1, 4, 3, padding=1).double(), Slabbing(SPATIAL, 200, 200, True), (x,))
    assert "sigmoid.default" not in {op.name for op in plan.problem.ops}


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def test_a_layer_norm_over_the_channels_of_two_images():
    """Its backward kernel ignores the strides of the means, and a slab of those has gaps."""
    norm = ChannelNorm(4, elementwise_affine=False)
    model = Squared(nn.Conv2d(1, 4, 1), norm, nn.Conv2d(4, 4, 3, padding=1)).double()
    x = torch.randn(2, 1, 27, 7, dtype=torch.float64)
    for thorough in False, True:
        agree(model, Slabbing(SPATIAL, 50, 200, thorough), (x,))

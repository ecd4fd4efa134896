"""What generated networks call besides PyTorch: custom backwards, an extension, and helpers."""

import torch
from torch import nn


class Clip(torch.autograd.Function):
    """Its backward is not linear in the gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


class Penalize(torch.autograd.Function):
    """Its backward adds a term that does not scale with the loss."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1e-3 * ctx.saved_tensors[0]


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (8 * x).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("fuzz::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """An extension that is random, and has no tag to say so."""
    return x.contiguous() + torch.rand(x.shape, dtype=x.dtype)


jitter.register_fake(lambda x: x.new_empty(x.shape))
jitter.register_autograd(lambda ctx, gradient: gradient)


def vector(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def chosen(scores, labels):
    return scores.gather(-1, labels[..., None]).squeeze(-1)


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def edited(x, edit):
    """A copy of `x`, after `edit` has written to it or to a view of it."""
    x = x * 1
    edit(x)
    return x


def noted(average, x):
    """Updates a buffer, as a running statistic does."""
    average.lerp_(x.detach().mean((0, 1)), 0.1)
    return x

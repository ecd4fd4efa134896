"""The blocks of a transformer, run in chunks between the values of its residual stream."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, observe
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import autoremat

BATCH, LENGTH, WIDTH, HEADS = 16, 64, 32, 4
STREAM_BYTES = 4 * BATCH * LENGTH * WIDTH


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("autoremat.passes.grains._SMALLEST_CHUNK", 1024)


class Block(nn.Module):
    def __init__(self, attend, width):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(*qkv.unbind(0)).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Sequential):
    def __init__(self, attend=F.scaled_dot_product_attention, width=WIDTH):
        super().__init__(nn.Linear(4, width), Block(attend, width), Block(attend, width))

    def forward(self, x):
        return super().forward(x).float().square().mean()


def shared_mask(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, q.new_ones(LENGTH, LENGTH).tril() > 0)


def padding_mask(q, k, v):
    lengths = LENGTH - torch.arange(len(q)).view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, torch.arange(LENGTH) < lengths)


def grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def floor_in_streams(model, batch=BATCH):
    _, peak_bytes, _ = check(model, "min", torch.randn(batch, LENGTH, 4), rounding=1e-5)
    return (peak_bytes - sum(weight.nbytes for weight in model.parameters())) / STREAM_BYTES


@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, shared_mask, padding_mask, grouped]
)
def test_the_floor_is_less_than_the_operands_of_one_attention(attend):
    """Its backward kernel reads five tensors as large as the stream, and makes three."""
    assert floor_in_streams(Transformer(attend)) < 6


def test_blocks_are_not_chunked_for_a_budget_that_costs_little_time(monkeypatch):
    monkeypatch.setattr("autoremat.planning.variants.chunk_blocks", None)
    plan, ours, eager = check(Transformer(), "80%", torch.randn(BATCH, LENGTH, 4), rounding=1e-5)
    assert ours <= 0.8 * eager and plan.extra_seconds < 0.04 * plan.baseline_seconds


def test_dropout_keeps_its_random_stream():
    """On a CPU it unfolds attention. The scores are eight streams, and their mask is two."""
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=0.1)
    assert floor_in_streams(Transformer(attend)) < 10


def test_the_stream_is_found_beside_a_large_vocabulary():
    class LanguageModel(Transformer):
        def forward(self, x):
            return nn.Sequential.forward(self, x).logsumexp(-1).mean()

    model = LanguageModel().append(nn.Linear(WIDTH, 160 * WIDTH))
    plan = autoremat.analyze(model, "min", (torch.randn(BATCH, LENGTH, 4),))
    assert not any("attention" in op.name for op in plan.problem.ops)


def test_other_batch_sizes():
    plain = Transformer()
    planned = autoremat.optimize(copy.deepcopy(plain), "min")
    for batch in (16, 13, 5, 1):
        x = torch.randn(batch, LENGTH, 4)
        assert_same(observe(planned, x), observe(plain, x), rounding=1e-5)
        assert observe(planned, x).peak_bytes <= autoremat.get_plan(planned).budget_bytes


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dropout", [0.0, 0.125])
def test_cudas_kernels_are_split_unless_they_draw(kernel, dropout):
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout)
    model, x = Transformer(attend, 64).bfloat16(), torch.randn(BATCH, LENGTH, 4).bfloat16()
    backend = functools.partial(sdpa_kernel, getattr(SDPBackend, kernel))
    plan, _, _ = check(model, "min", x, rounding=3e-2, context=backend)
    assert any(kernel.lower() in op.name for op in plan.problem.ops) == bool(dropout)

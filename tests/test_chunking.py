"""Chains that run in chunks of rows, and the smaller forms of saved tensors."""

import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same, check, observe
from torch import nn

import autoremat
from autoremat.passes.compact import compact, narrow_noise
from autoremat.passes.tidy import tidy

VOCABULARY, WIDTH, BATCH, LENGTH = 8192, 16, 2, 256
LOGITS_BYTES = 4 * VOCABULARY * BATCH * LENGTH
CLASS_WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)


class LanguageModel(nn.Module):
    def __init__(self, loss, tied=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, VOCABULARY, bias=not tied), loss
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.mix(self.embed(ids)).tanh()), labels)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked_mean(logits, labels):
    losses, counted = flat(logits, labels, reduction="none"), labels.flatten() >= 0
    return (losses * counted).sum() / counted.sum()


LOSSES = {
    "mean": flat,
    "sum": functools.partial(flat, reduction="sum"),
    "none": masked_mean,
    "smoothing": functools.partial(flat, label_smoothing=0.1),
    "class weights": functools.partial(flat, weight=CLASS_WEIGHTS),
    "shifted": lambda logits, labels: flat(logits[:, :-1], labels[:, 1:]),
    "shifted with a view": lambda logits, labels: F.cross_entropy(
        logits[..., :-1, :].contiguous().view(-1, VOCABULARY), labels[..., 1:].reshape(-1)
    ),
    "classes first": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "soft cap": lambda logits, labels: flat(30 * (logits / 30).tanh(), labels),
    "z-loss": lambda logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean(),
    "gather": lambda logits, labels: (
        -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).mean()
    ),
    "squares": lambda logits, labels: logits.square().mean(),
}


def tokens(batch=BATCH, length=LENGTH):
    ids = torch.randint(VOCABULARY, (batch, length))
    return ids, ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)


@pytest.mark.parametrize("name", LOSSES)
def test_a_wide_head_trains_in_under_half_its_logits(name):
    _, ours, _ = check(LanguageModel(LOSSES[name]), LOGITS_BYTES // 2, *tokens(), rounding=1e-5)
    assert ours < LOGITS_BYTES / 2


def test_tied_weights():
    check(LanguageModel(flat, tied=True), LOGITS_BYTES // 2, *tokens(), rounding=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    autocast = functools.partial(torch.autocast, "cpu", dtype)
    check(LanguageModel(flat), LOGITS_BYTES // 2, *tokens(), rounding=2e-2, context=autocast)


def test_a_scalar_loss_passes_through_the_head_once():
    model, inputs = LanguageModel(flat), tokens()
    loose, tight = (autoremat.analyze(model, b, inputs) for b in ("1GiB", LOGITS_BYTES // 2))
    flops = [sum(p.problem.ops[i].flops for i in p.schedule) for p in (loose, tight)]
    assert flops[1] == pytest.approx(flops[0], rel=0.05)


def test_the_loss_may_be_scaled_outside():
    model, inputs = LanguageModel(flat), tokens()
    expected = torch.autograd.grad(model(*inputs) * 0.25, [*model.parameters()])
    autoremat.optimize(model, "min")
    found = torch.autograd.grad(model(*inputs) * 0.25, [*model.parameters()])
    torch.testing.assert_close(found, expected)


def test_exact_forbids_chunks():
    with pytest.raises(autoremat.BudgetError, match="Cannot fit"):
        autoremat.analyze(LanguageModel(flat), LOGITS_BYTES // 2, tokens(), exact=True)


def test_chunks_follow_changing_shapes():
    model = LanguageModel(LOSSES["shifted"])
    plain = LanguageModel(model.loss)
    plain.load_state_dict(model.state_dict())
    autoremat.optimize(model, LOGITS_BYTES // 2)
    for shape in [(2, 256), (3, 101), (2, 77), (5, 200), (2, 3), (1, 300), (8, 256)]:
        inputs = tokens(*shape)
        model(*inputs).backward()
        ours = observe(model, *inputs)
        assert_same(ours, observe(plain, *inputs), rounding=1e-5)
        assert ours.peak_bytes <= LOGITS_BYTES // 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return ((q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v).square().mean()


def test_attention_by_hand_never_holds_its_scores():
    _, ours, _ = check(Attention(), "min", torch.randn(8, 256, WIDTH), rounding=1e-5)
    assert ours < 4 * 8 * 4 * 256 * 256


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def test_an_mlp_never_holds_its_hidden_layer():
    mlp = Mean(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH))
    _, ours, _ = check(mlp, "min", torch.randn(4096, WIDTH), rounding=1e-5)
    assert ours < 4 * 4096 * 1024 / 2


class Bag(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).sum(1).tanh().mean()


def test_a_bag_of_embeddings_never_holds_its_tokens():
    _, ours, _ = check(
        Bag(100, 64, padding_idx=0), "min", torch.randint(100, (512, 64)), rounding=1e-5
    )
    assert ours < 4 * 512 * 64 * 64 / 4


def test_masks_and_indices_come_back_bit_for_bit(monkeypatch):
    def compacted_only(joint, evaluate, options):
        yield compact(narrow_noise(tidy(joint.step, evaluate)), evaluate)

    def stage():
        return nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 1, 1), nn.Dropout()

    monkeypatch.setattr("autoremat.planning.choose.variants", compacted_only)
    model = Mean(*stage(), *stage(), *stage(), *stage())
    plan, ours, eager = check(model, "1GiB", torch.randn(8, 8, 64, 64))
    assert len(plan.schedule) == len(plan.problem.ops)
    assert ours < 0.8 * eager


class TwoTowers(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale, self.loss = nn.Parameter(torch.tensor(1.0)), loss

    def forward(self, x):
        left, right = F.normalize(self.left(x)), F.normalize(self.right(x))
        return self.loss(left, right, self.scale.exp(), torch.arange(len(x)))


def both_ways(scores, transposed, labels):
    return F.cross_entropy(scores, labels) + F.cross_entropy(transposed, labels)


def scaled_before(left, right, scale, labels):
    scores = scale * left @ right.T
    return both_ways(scores, scores.T, labels)


def scaled_after(left, right, scale, labels):
    scores = torch.mm(left, right.t()) * scale / 0.5
    return both_ways(scores, scores.transpose(0, 1), labels)


def edited_in_place(left, right, scale, labels):
    scores = left @ right.T * scale
    transposed = scores.t()
    scores[0].add_(labels / 100)
    return both_ways(scores, transposed, labels)


@pytest.mark.parametrize("loss", [scaled_before, scaled_after])
def test_a_contrastive_loss_in_both_directions_never_holds_its_scores(loss):
    _, ours, _ = check(TwoTowers(loss), "min", torch.randn(1024, WIDTH), rounding=1e-5)
    assert ours < 4 * 1024 * 1024 / 2


def test_an_edit_of_the_scores_reaches_their_transpose():
    check(TwoTowers(edited_in_place), "min", torch.randn(512, WIDTH), rounding=1e-5)

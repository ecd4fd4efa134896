"""Steps that are only an output head and row-wise work on it split into tokens."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes

VOCABULARY, WIDTH, BATCH, LENGTH = 4096, 128, 2, 256
WEIGHT_BYTES, LOGITS_BYTES = 4 * VOCABULARY * WIDTH, 4 * VOCABULARY * BATCH * LENGTH
STORED = torch.randn(BATCH, LENGTH, VOCABULARY)


def chosen(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids[..., None]).squeeze(-1)


def policy(head, teacher, ids):
    logits = (head().float() / 0.7)[:, :-1][:, -200:]
    return [(chosen(logits, ids[:, -200:]) * (ids[:, -200:] > 99)).sum()]


def preference(head, teacher, ids):
    logits = head()[:, :-1]
    better, worse = chosen(logits, ids[:, 1:]).sum(-1)
    return [-F.logsigmoid(0.01 * (better - worse)), logits[:1].detach().abs().mean()]


def mixture(head, teacher, ids):
    ours, theirs = (each().log_softmax(-1)[:, 10:-1] for each in (head, teacher))
    both = torch.stack([ours - 0.7, theirs - 0.7]).logsumexp(0)
    return [F.kl_div(both, theirs, reduction="none", log_target=True).sum()]


def metrics(head, teacher, ids):
    logits = head()
    shifted = logits[..., :-1, :].detach()
    entropy = -(shifted.softmax(-1) * shifted.log_softmax(-1)).sum(-1)
    return [F.cross_entropy(logits.flatten(0, 1), ids.flatten()), shifted.argmax(-1), entropy]


def sample_by_sample(head, teacher, ids):
    logits = head()[:, :-1]
    totals = torch.stack([sample.logsumexp(-1) for sample in logits])
    return [(logits.gather(-1, ids[:, 1:, None]).squeeze(-1) - totals).sum()]


def indexed(head, teacher, ids):
    scores = head().flatten(0, 1).log_softmax(-1)
    return [scores[torch.arange(len(scores)), ids.flatten() - 100].mean()]


def from_stored_logits(head, teacher, ids):
    """They are an input, whose chosen rows do not follow one another."""
    ours, theirs = head()[:, 3:-1].log_softmax(-1), STORED[:, 3:-1].softmax(-1)
    return [F.kl_div(ours, theirs, reduction="sum")]


def edits_the_slice(head, teacher, ids):
    return [chosen(head()[:, :-1].div_(0.7), ids[:, 1:]).sum()]


def rounds_a_sum(head, teacher, ids):
    return [head().softmax(-1).sum((0, 1)).bfloat16().float().square().sum()]


def edits_a_copy(head, teacher, ids):
    """Of a head that is sliced beforehand, `contiguous` would return no copy."""
    logits = head()[:, :-1]
    halved = logits.contiguous().mul_(0.5)
    return [halved.logsumexp(-1).sum() + logits.square().mean()]


def edits_the_whole(head, teacher, ids):
    logits = head()
    shifted = logits[:, :-1]
    logits.mul_(0.5)
    return [chosen(shifted, ids[:, 1:]).sum()]


def slices_without_gradient(head, teacher, ids):
    logits = head()
    with torch.no_grad():
        baseline = logits[:, 1:].logsumexp(-1)
    return [(chosen(logits[:, :-1], ids[:, 1:]) * baseline).sum()]


class Heads(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.weight = nn.Parameter(torch.randn(VOCABULARY, WIDTH) / 8)
        self.register_buffer("taught", torch.randn(VOCABULARY, WIDTH) / 8)

    def forward(self, hidden, ids):
        return self.work(lambda: hidden @ self.weight.T, lambda: F.linear(hidden, self.taught), ids)


def compared(work, context=torch.enable_grad, tolerance=1e-5, earlier_shape=None):
    """The peak at "min", once the results have proved to be eager's."""
    model, found = Heads(work), []
    hidden = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH))

    def step():
        with context():
            results = model(hidden, ids)
        if results[0].requires_grad:
            results += torch.autograd.grad(results[0] / 4, [hidden, model.weight])
        found.append(results)

    step()
    autoremat.optimize(model, "min")
    if earlier_shape:
        other = torch.randn(*earlier_shape, WIDTH, requires_grad=True)
        model(other, torch.randint(VOCABULARY, earlier_shape))[0].backward()
    step()
    peak_bytes = measure_peak_bytes(step)
    for ours, eager in zip(found[-1], found[0], strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance * eager.abs().max().item())
    return peak_bytes


@pytest.mark.parametrize(
    "work",
    [
        policy,
        preference,
        mixture,
        metrics,
        sample_by_sample,
        indexed,
        from_stored_logits,
        edits_the_slice,
        slices_without_gradient,
    ],
)
def test_a_head_needs_neither_a_sample_of_its_logits_nor_a_second_gradient(work):
    allowed = 1.5 * WEIGHT_BYTES if work is mixture else WEIGHT_BYTES
    assert compared(work) < WEIGHT_BYTES + allowed < LOGITS_BYTES


@pytest.mark.parametrize("work", [preference, indexed])
def test_a_head_still_splits_into_tokens_once_its_length_is_a_symbol(work):
    assert compared(work, earlier_shape=(2, 240)) < 2 * WEIGHT_BYTES


@pytest.mark.parametrize("work", [edits_a_copy, edits_the_whole])
def test_a_slice_stays_behind_the_head_where_an_edit_would_notice(work):
    compared(work)


def test_the_models_own_rounding_of_a_sum_stays():
    compared(rounds_a_sum)


def test_under_autocast_the_gradient_has_one_buffer_beside_the_cast_weight():
    autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    assert compared(policy, autocast, tolerance=2e-2) < 2 * WEIGHT_BYTES

"""A small language model whose logits dwarf the rest, and a way to hold its steps to eager's."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import autoremat
from autoremat.peak import measure_peak_bytes

WIDTH, CLASSES, BATCH, LENGTH = 16, 2048, 2, 512
LOGITS_BYTES = 4 * BATCH * LENGTH * CLASSES


class Language(nn.Module):
    """Returns its logits, and before them a loss if it is given labels."""

    def __init__(self, tied=False, cap=None):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.head = None if tied else nn.Linear(WIDTH, CLASSES)
        self.cap = cap

    def forward(self, ids, labels=None):
        hidden = self.mlp(self.embed(ids))
        logits = self.head(hidden) if self.head else hidden @ self.embed.weight.T
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits if labels is None else (cross_entropy(logits, labels), logits)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def tokens(batch=BATCH, length=LENGTH):
    return torch.randint(CLASSES, (batch, length), generator=torch.Generator().manual_seed(length))


def observed(model, step, ids):
    """What `step` returns, the gradients that it leaves, and its peak."""
    found = []
    model.zero_grad()
    torch.manual_seed(1)
    peak_bytes = measure_peak_bytes(lambda: found.append(step(model, ids)))
    return (found[0], [p.grad for p in model.parameters()]), peak_bytes


def against_eager(step, budget="min", model=None, tolerance=1e-4, batches=(None, None)):
    """Runs `step(model, ids)` with and without a plan. Returns the highest planned peak."""
    plain = model or Language()
    planned, peaks = autoremat.optimize(copy.deepcopy(plain), budget), []
    for ids in batches:
        ids = tokens() if ids is None else ids
        (ours, peak_bytes), (eager, _) = observed(planned, step, ids), observed(plain, step, ids)
        assert_close(ours, eager, tolerance)
        assert peak_bytes <= autoremat.get_plan(planned).budget_bytes
        peaks.append(peak_bytes)
    return max(peaks)


def assert_close(ours, eager, tolerance=1e-4):
    """To within a share of each tensor's largest element."""
    if isinstance(eager, list | tuple):
        for pair in zip(ours, eager, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(eager, torch.Tensor) and eager.is_floating_point():
        margin = tolerance * eager.detach().abs().max().item()
        torch.testing.assert_close(ours, eager, rtol=0, atol=margin)
    elif isinstance(eager, torch.Tensor | float):
        torch.testing.assert_close(ours, eager, rtol=tolerance, atol=0)
    else:
        assert ours == eager

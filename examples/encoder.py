"""A bag-of-tokens encoder: optimized in Python, then exported and trained in C++."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
from steps import build, compare_with_eager, train_in_cpp
from torch import Tensor, nn

import autoremat

BUDGET = "80%"
VOCABULARY = 1000


class Encoder(nn.Module):
    def __init__(self, width: int = 64, hidden: int = 96, out: int = 16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=0)
        self.first = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(0.1))
        self.hidden = nn.Linear(width, hidden)
        self.second = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(hidden), nn.Dropout(0.1))
        self.out = nn.Linear(hidden, out)
        with torch.no_grad():
            self.embedding.weight.uniform_(-0.1, 0.1)[0].zero_()
            for linear in (self.hidden, self.out):
                nn.init.xavier_uniform_(linear.weight)
                linear.bias.zero_()

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.first(self.embedding(tokens).sum(dim=1))
        return self.out(self.second(self.hidden(x)))


def batch(size: int = 2048, length: int = 4) -> Tensor:
    """Sequences of tokens, padded with zeros."""
    tokens = torch.randint(1, VOCABULARY, (size, length))
    return tokens * (torch.arange(length) < torch.randint(1, length + 1, (size, 1)))


def main() -> None:
    tokens = batch()
    model = autoremat.optimize(Encoder(), BUDGET, (tokens,))
    print("Python:", compare_with_eager(model, lambda each: each(tokens).square().mean()))

    with tempfile.TemporaryDirectory() as scratch:
        folder = autoremat.export(model, Path(scratch), (tokens,), format="libtorch")
        print("C++:", train_in_cpp(model, folder, build(folder, "train")), sep="\n", end="")
    print(f"Python again: loss {model(tokens).square().mean().item():.4f}")


if __name__ == "__main__":
    main()

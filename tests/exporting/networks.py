"""Small models with what an export must get right."""

import torch
from torch import nn
from torch.nn import functional


class TwoHeads(nn.Module):
    """Several inputs and outputs, tied and frozen weights, every kind of buffer, and dropout."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(16, 32).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.25))
            for _ in range(3)
        )
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.head, self.risky = nn.Linear(32, 4), nn.Linear(32, 1)
        self.head.weight = nn.Parameter(self.head.weight.detach().t().contiguous().t())
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("shift", torch.rand(1).expand(32), persistent=False)
        self.gain = torch.rand(32)

    def forward(self, x, extra, scale=1.0):
        self.calls += 1
        x = self.frozen(x * scale + extra["offset"]) * self.gain + self.shift
        for block in self.blocks:
            x = x + block(x)
        scores = self.head(x)
        root = (self.risky(x) * 0).sqrt()  # its backward turns zeros into NaN
        return {"scores": scores, "root": root, "more": (scores.argmax(1), x.mean(), len(x), None)}

    @staticmethod
    def inputs(batch_size):
        x = torch.randn(batch_size, 16)
        return x, {"offset": torch.randn(batch_size, 1, requires_grad=True)}


class TinyLanguageModel(nn.Module):
    """The model of the stored export in version_1/. Do not change it."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(512, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 512, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        if (tokens < 0).any():
            raise ValueError("negative token")
        x = functional.dropout(self.mix(self.embedding(tokens)).tanh(), 0.1, self.training)
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(-1, 1).flatten())
        return x.mean(dim=1), loss


class Around(nn.Module):
    """`function(self, *inputs)`, with some layers for it to use."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in (layers or {"linear": nn.Linear(4, 4)}).items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)

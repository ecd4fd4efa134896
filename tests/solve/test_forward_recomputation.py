"""Long skips need not be held through the forward pass of a traced step."""

import torch
from against_eager import check
from torch import nn

from autoremat.solve.simulate import simulate

ROWS, WIDTH, DEPTH = 1024, 64, 12
SKIP_BYTES = ROWS * WIDTH * 4


class Skips(nn.Module):
    """It makes every skip first. Each draws random numbers and updates running statistics."""

    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(WIDTH, affine=False), nn.Dropout(0.1))
            for _ in range(DEPTH)
        )
        self.decoders = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        skips = [encoder(x) for encoder in self.encoders]
        for decoder in self.decoders:
            x = torch.tanh(decoder(x) + skips.pop())
        return x.square().mean()


def test_the_floor_is_below_the_skips_and_results_are_eagers():
    plan, peak_bytes, _ = check(Skips(), "min", torch.randn(ROWS, WIDTH))
    forward = plan.schedule[: simulate(plan.problem, plan.schedule).turn]
    assert plan.capture == "traced"
    assert len(forward) > len(set(forward))
    assert peak_bytes < 0.6 * DEPTH * SKIP_BYTES

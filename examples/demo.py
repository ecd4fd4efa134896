"""Trains a small Llama for a few steps, with and without a plan, and compares the two."""

from __future__ import annotations

import copy
import time

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import autoremat
from autoremat.budget import format_bytes
from autoremat.peak import measure_peak_bytes

STEPS, BUDGET = 5, "25%"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Training:
    def __init__(self, model: nn.Module, budget: str | None = None) -> None:
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.1)

        def loss(ids: Tensor) -> Tensor:
            return model(input_ids=ids, labels=ids).loss

        self.loss = autoremat.optimize(loss, budget) if budget else loss  # the one added call

    def step(self, ids: Tensor) -> tuple[float, float]:
        """The loss, and the seconds that the step took."""
        self.optimizer.zero_grad()
        start = time.perf_counter()
        loss = self.loss(ids)
        loss.backward()
        self.optimizer.step()
        return loss.item(), time.perf_counter() - start

    def peak_bytes(self, ids: Tensor) -> int:
        self.optimizer.zero_grad()
        return measure_peak_bytes(lambda: self.loss(ids).backward(), DEVICE)

    def gradients(self) -> Tensor:
        return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=128, intermediate_size=352, num_hidden_layers=8, vocab_size=8192,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    model, ids = LlamaForCausalLM(config).to(DEVICE), torch.randint(8192, (8, 256), device=DEVICE)
    runs = {"eager": Training(copy.deepcopy(model)), "planned": Training(model, BUDGET)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for step in range(STEPS):
        losses = []
        for name, run in runs.items():
            loss, took = run.step(ids)
            seconds[name].append(took)
            losses.append(f"{name} {loss:.5f}")
        print(f"step {step}: loss", ", ".join(losses))
    print(f"\n{autoremat.get_plan(runs['planned'].loss).summary()}\n")
    for name, run in runs.items():
        peak = format_bytes(run.peak_bytes(ids))
        print(f"{name:8} measured peak {peak:>10}, step {min(seconds[name]):.2f} s")
    eager, planned = (run.gradients() for run in runs.values())
    print(f"largest gradient difference {(eager - planned).abs().max():.1e}")


if __name__ == "__main__":
    main()

"""Fine-tunes the pretrained DistilGPT2 with and without a budget, and compares the loss curves.

python examples/finetune_distilgpt2.py [--text FILE] [--budget 50%]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import autoremat
from autoremat.peak import measure_peak_bytes

NAME = "distilbert/distilgpt2"
PYTHON_MANUAL = "\n".join(topics.values())


def tokenize(text: str, steps: int, rows: int, length: int) -> Tensor:
    count = steps * rows * length
    ids = AutoTokenizer.from_pretrained(NAME)(text, truncation=True, max_length=count).input_ids
    if len(ids) < count:
        raise SystemExit(f"The text has {len(ids):,} tokens, and these batches need {count:,}.")
    return torch.tensor(ids).view(steps, rows, length)


def finetune(batches: Tensor, budget: str | int | None = None) -> tuple[list[float], int]:
    """Each step's loss, and the highest peak."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def loss_of(ids: Tensor) -> Tensor:
        return model(ids, labels=ids).loss  # with no logits returned, the head can be chunked

    forward: Callable[[Tensor], Tensor] = autoremat.optimize(loss_of, budget) if budget else loss_of
    losses, peaks = [], []

    def step() -> None:
        loss = forward(batches[len(losses)])
        loss.backward()
        losses.append(loss.item())

    for _ in batches:
        peaks.append(measure_peak_bytes(step))
        optimizer.step()
        optimizer.zero_grad()
    return losses, max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's own manual")
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8", errors="replace") if args.text else PYTHON_MANUAL
    batches = tokenize(text, args.steps, args.rows, args.length)

    eager_losses, eager_bytes = finetune(batches)
    losses, peak_bytes = finetune(batches, args.budget)
    print("step  eager loss  planned loss")
    for number, (eager_loss, loss) in enumerate(zip(eager_losses, losses, strict=True), 1):
        print(f"{number:4}  {eager_loss:10.5f}  {loss:12.5f}")
    print(f"peak  {eager_bytes / 2**20:6.0f} MiB  {peak_bytes / 2**20:8.0f} MiB")


if __name__ == "__main__":
    main()

"""Trains the pretrained DistilGPT2 for an epoch under Accelerate, with and without a budget.

python examples/finetune_distilgpt2.py [--text FILE] [--budget 700MiB] [--precision bf16]

Gradients accumulate over two batches, the last batch is partial, and the loss has a penalty on the
logits whose weight falls at every step.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import autoremat
from autoremat.peak import measure_peak_bytes

NAME = "distilbert/distilgpt2"
PYTHON_MANUAL = "\n".join(topics.values())


def tokenize(name: str, text: str, rows: int, length: int) -> Tensor:
    count = rows * length
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=count).input_ids
    if len(ids) < count:
        raise SystemExit(f"The text has {len(ids):,} tokens, and these batches need {count:,}.")
    return torch.tensor(ids).view(rows, length)


def finetune(
    batches: tuple[Tensor, ...], precision: str, budget: str | int | None = None
) -> tuple[list[float], int, int | None]:
    """Each batch's loss, the highest peak, and the budget in bytes."""
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    if budget:
        autoremat.optimize(model, budget)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-5))
    losses, peaks = [], []

    def step() -> None:
        ids = batches[len(losses)].to(accelerator.device)
        weight = 1e-5 * (1 - len(losses) / len(batches))
        output = model(ids, labels=ids, use_cache=False)
        loss = output.loss + weight * output.logits.logsumexp(-1).square().mean()
        del output
        accelerator.backward(loss)
        losses.append(loss.item())

    for _ in batches:
        with accelerator.accumulate(model):
            peaks.append(measure_peak_bytes(step, accelerator.device))
            optimizer.step()
            optimizer.zero_grad()
    return losses, max(peaks), autoremat.get_plan(model).budget_bytes if budget else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's own manual")
    parser.add_argument("--budget", help="by default, half of eager's measured peak")
    parser.add_argument("--precision", default="bf16", choices=("bf16", "no"))
    parser.add_argument("--rows", type=int, default=75, help="in the epoch")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8", errors="replace") if args.text else PYTHON_MANUAL
    batches = tokenize(NAME, text, args.rows, args.length).split(args.batch_size)

    eager_losses, eager_bytes, _ = finetune(batches, args.precision)
    budget = args.budget or eager_bytes // 2
    losses, peak_bytes, budget_bytes = finetune(batches, args.precision, budget)
    print("  rows  eager loss  planned loss")
    for batch, eager_loss, loss in zip(batches, eager_losses, losses, strict=True):
        print(f"{len(batch):6}  {eager_loss:10.4f}  {loss:12.4f}")
    print(f"  peak  {eager_bytes / 2**20:6.0f} MiB  {peak_bytes / 2**20:8.0f} MiB")
    print(f"budget  {budget_bytes / 2**20:20.0f} MiB")


if __name__ == "__main__":
    main()

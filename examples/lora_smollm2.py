"""LoRA on SmolLM2-135M-Instruct under Trainer: eager, checkpointed, and with the one line.

python examples/lora_smollm2.py [--share 0.2] [--steps 3]

The budget is a share of the peak that gradient checkpointing was measured to need.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from finetune_distilgpt2 import PYTHON_MANUAL, tokenize
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

import autoremat
from autoremat.peak import measure_peak_bytes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class MeasuredTrainer(Trainer):
    peak_bytes = 0

    def training_step(self, *args: Any) -> Tensor:
        step, losses = super().training_step, []
        peak_bytes = measure_peak_bytes(lambda: losses.append(step(*args)), self.args.device)
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        return losses[0]


def finetune(
    batches: Tensor, checkpointing: bool = False, budget_bytes: int | None = None
) -> tuple[list[float], int]:
    """The losses that Trainer logs, and the highest peak."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_dropout=0.05))
    if budget_bytes:
        autoremat.optimize(model, budget_bytes)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batches.shape[1],
            learning_rate=1e-3,
            gradient_checkpointing=checkpointing,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
        trainer = MeasuredTrainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [x["loss"] for x in trainer.state.log_history if "loss" in x], trainer.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    rows = tokenize(NAME, PYTHON_MANUAL, args.steps * args.batch_size, args.length)
    batches = rows.view(args.steps, args.batch_size, args.length)

    runs = {"eager": finetune(batches), "checkpointing": finetune(batches, checkpointing=True)}
    budget_bytes = int(args.share * runs["checkpointing"][1])
    runs["autoremat"] = finetune(batches, budget_bytes=budget_bytes)
    for name, (losses, peak_bytes) in runs.items():
        print(f"{name:13} {peak_bytes / 2**20:5.0f} MiB  losses", *(f"{x:.5f}" for x in losses))
    print(f"{'budget':13} {budget_bytes / 2**20:5.0f} MiB")


if __name__ == "__main__":
    main()

"""What a recorded step costs beside eager's, at lengths not seen before and with a loose budget.

python examples/benchmarks/overhead.py [WIDTH ...]
"""

from __future__ import annotations

import copy
import random
import sys
import time
from statistics import median

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import autoremat

BATCH, LONGEST, WARM_UP = 4, 256, 3


def step_seconds(model: nn.Module, length: int) -> float:
    ids = torch.randint(256, (BATCH, length))
    model.zero_grad()
    start = time.process_time()
    model(input_ids=ids, labels=ids).loss.backward()
    return time.process_time() - start


def ratios(width: int, budget: str, lengths: list[int]) -> list[float]:
    """Each step's time over that of an eager step just before it."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    eager = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes))
    eager.model.norm.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    planned = autoremat.optimize(copy.deepcopy(eager), budget)
    times = [(step_seconds(eager, n), step_seconds(planned, n)) for n in lengths]
    return [ours / theirs for theirs, ours in times[WARM_UP:]]


if __name__ == "__main__":
    torch.set_num_threads(1)
    lengths = [LONGEST, *random.Random(0).sample(range(LONGEST // 2, LONGEST), 19)]
    print(
        "| Width | New lengths at 50%, median | Worst | Loose budget, median |\n|---|---|---|---|"
    )
    for width in map(int, sys.argv[1:] or (64, 256)):
        new, loose = ratios(width, "50%", lengths), ratios(width, "1TiB", [LONGEST] * 20)
        print(f"| {width} | {median(new):.2f}x | {max(new):.2f}x | {median(loose):.3f}x |")

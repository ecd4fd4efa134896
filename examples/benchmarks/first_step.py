"""The first step of a deep Llama, each contender in a new process with empty caches.

python examples/benchmarks/first_step.py [--layers N] [CONTENDER ...]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time

import torch
from workloads import WithLoss

import autoremat

CONTENDERS = {
    "eager": lambda model: model,
    "dynamo": lambda model: torch.compile(model, backend="eager"),
    "aot_eager": lambda model: torch.compile(model, backend="aot_eager"),
    "autoremat": lambda model: autoremat.optimize(model, "50%"),
    "inductor": torch.compile,
    "autoremat-compile": lambda model: autoremat.optimize(model, "50%", compile=True),
}


def first_step(name: str, layers: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=128, intermediate_size=352, num_hidden_layers=layers, vocab_size=2048,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    model, ids = WithLoss(LlamaForCausalLM(config)), torch.randint(2048, (4, 128))
    before_kib, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    CONTENDERS[name](model)(ids, ids).backward()
    seconds = time.perf_counter() - start
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
    print(f"{name}, {layers} layers: {seconds:.1f} s, process grew by {grown_kib >> 10:,} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("contenders", nargs="*", default=CONTENDERS, help=", ".join(CONTENDERS))
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    for name in options.contenders:
        with tempfile.TemporaryDirectory() as empty:  # Inductor also caches headers under TMPDIR
            caches = "AUTOREMAT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"
            os.environ.update(dict.fromkeys(caches, empty))
            process = multiprocessing.get_context("spawn").Process(
                target=first_step, args=(name, options.layers)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()

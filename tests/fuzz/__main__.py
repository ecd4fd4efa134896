"""`python -m fuzz [FIRST] [STOP]` checks the networks of those seeds, and prints each fault."""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace

import torch

from fuzz import layers
from fuzz.compare import Unusable, check
from fuzz.forcing import small_scale
from fuzz.networks import draw

COLLECT_EVERY, REPORT_EVERY = 25, 50


def simpler(case):
    for field in "body", "head":
        kept = getattr(case, field)
        yield from (replace(case, **{field: kept[:n] + kept[n + 1 :]}) for n in range(len(kept)))
    plainest = {"sizes": case.sizes[:1], "result": layers.RESULTS[0], "loss": "{x}.square().mean()"}
    yield from (replace(case, **{k: v}) for k, v in plainest.items() if getattr(case, k) != v)


def shrunk(case, fault):
    """The simplest case found that still has a fault, and that fault."""
    for candidate in simpler(case):
        try:
            if found := check(candidate):
                return shrunk(candidate, found)
        except Unusable:
            continue
    return case, fault


def run(seed, tally, shrink):
    case = draw(seed)
    try:
        fault = check(case, tally)
    except Unusable:
        tally["unusable"] += 1
        return
    tally["faulty" if fault else "clean"] += 1
    if fault:
        case, fault = shrunk(case, fault) if shrink else (case, fault)
        print(f"SEED {seed}: {fault}\n{case.source()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=5000)
    parser.add_argument("--shrink", action="store_true", help="simplify each faulty network")
    options, tally, start = parser.parse_args(), Counter(), time.process_time()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache, small_scale():
        os.environ["AUTOREMAT_CACHE_DIR"] = cache
        for count, seed in enumerate(range(options.first, options.stop), 1):
            run(seed, tally, options.shrink)
            if count % COLLECT_EVERY == 0:
                gc.collect()  # planning makes its garbage old, where the collector seldom looks
            if count % REPORT_EVERY == 0 or seed + 1 == options.stop:
                counts = ", ".join(f"{n} {what}" for what, n in sorted(tally.items()))
                seconds = (time.process_time() - start) / count
                print(f"{options.first} to {seed + 1}: {counts}; {seconds:.2f} s each", flush=True)
    sys.exit(bool(tally["faulty"]))


if __name__ == "__main__":
    main()

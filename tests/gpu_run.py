"""`make gpu`: checks what the mock GPU cannot, and then prints the benchmarks' tables.

Each part has a time limit, and one that fails does not stop the others. Without a card the same
commands are rehearsed on the mock.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import psutil
import torch
from mockgpu import build

ROOT = Path(__file__).parent.parent
JOBS = "stock_call experts with_metrics preferences distillation"

# The minutes that each part may take on a card, and its command.
PARTS = {
    "checks": (3, "-m pytest --cuda -m card -n 2"),
    "blocks": (6, "--shapes-only examples/benchmarks/compare.py --rounds 3"),
    "steps": (5, f"--shapes-only examples/benchmarks/whole_steps.py --rounds 3 {JOBS}"),
    "compiled": (5, "--shapes-only examples/benchmarks/compare.py --rounds 3 --compile gpt2"),
}


def run(command, seconds):
    """How the part ended, in words."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "HF_HUB_OFFLINE": "1"}
    arguments = [sys.executable, "-u", "-m", "mockgpu", *command.split()]
    process = psutil.Popen(arguments, cwd=ROOT, env=environment)
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        for each in (*process.children(recursive=True), process):
            each.kill()
        return "OUT OF TIME"


def main():
    parser = argparse.ArgumentParser("make gpu ARGS=", description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=[*PARTS], help=", ".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    real = torch.cuda.is_available()
    if not real and (missing := build.missing()):
        sys.exit(f"There is no GPU, and the mock one needs {missing}.")
    device = torch.cuda.get_device_name() if real else "the MOCK GPU, where times mean nothing"
    outcomes = {}
    for name in parts:
        print(f"\n## {name}, on {device}, with torch {torch.__version__}\n", flush=True)
        (minutes, command), start = PARTS[name], time.monotonic()
        outcomes[name] = run(command, 60 * minutes if real else None), time.monotonic() - start
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name}: {outcome} after {seconds:.0f} s")
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()

"""Runs a Python script or module on a GPU if there is one, and on the mock if not.

PYTHONPATH=tests python -m mockgpu [OPTION ...] (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

import argparse
import contextlib
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch

import mockgpu
from mockgpu import build


def parse():
    parser = argparse.ArgumentParser("mockgpu", description=__doc__.partition("\n")[0])
    parser.add_argument("--force", action="store_true", help="use the mock beside a real GPU too")
    parser.add_argument("--or-skip", action="store_true", help="succeed if the mock cannot run")
    parser.add_argument("--shapes-only", action="store_true", help="compute no large tensor")
    parser.add_argument(
        "--no-values", action="store_true", help="compute nothing, to time the host"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.PARSER)
    return parser.parse_args()


def run(options):
    """Returns the exit status."""
    target = (command := options.command)[0]
    sys.argv = command
    try:
        if options.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(target).parent)
            runpy.run_path(target, run_name="__main__")
    except SystemExit as stop:
        return stop.code
    return 0


def run_on_mock(options):
    if not options.no_values:
        mockgpu.install()
    plain = not (options.shapes_only or options.no_values)
    try:
        with contextlib.nullcontext() if plain else mockgpu.shapes_only():
            status = run(options) or 0
    except Exception:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    os._exit(status if isinstance(status, int) else 1)  # the mock can abort in Python's shutdown


def main():
    options = parse()
    if mockgpu.ACTIVE:
        run_on_mock(options)
    elif torch.cuda.is_available() and not options.force:
        sys.exit(run(options))
    elif missing := build.missing():
        print(f"SKIPPED all work on CUDA: there is no GPU, and the mock one needs {missing}.")
        sys.exit(not options.or_skip)
    else:
        os.execve(sys.executable, sys.orig_argv, os.environ | build.environment())


if __name__ == "__main__":
    main()

"""A stand-in for a GPU, on which PyTorch's real CUDA host code runs. docs/gpu.md has its limits.

A preloaded library (`runtime.cpp`, `libraries.cpp`) takes the place of the CUDA runtime, cuBLAS and
cuDNN, so "device" memory is host memory and no kernel runs. `install` then has the CPU's kernels
fill in the values (`values.cpp`, `twins.py`). `python -m mockgpu` starts a process in that state.
"""

import contextlib
import ctypes
import functools
import os
import warnings
from pathlib import Path

ACTIVE = "MOCK_LIB" in os.environ
"""Whether this process runs on the mock."""

_LARGEST_COPY_WITHOUT_VALUES = 1 << 20


@functools.cache
def install():
    """Give CUDA tensors values. Until then they hold garbage, and kernels cost only host time."""
    import torch

    from mockgpu import twins  # noqa: F401 (it registers them)

    torch.cuda.init()
    with warnings.catch_warnings(action="ignore"):  # about overriding every CUDA kernel
        _library("values.so").mock_install()


@contextlib.contextmanager
def shapes_only():
    """On the mock, large tensors get no values, so that any model costs only its host time."""
    if not ACTIVE:
        yield
        return
    computes, limit = _variable("computes_large", "values.so"), _variable("largest_copy")
    before = computes.value, limit.value
    computes.value, limit.value = 0, _LARGEST_COPY_WITHOUT_VALUES
    try:
        yield
    finally:
        computes.value, limit.value = before


def launches():
    """How many kernels and copies have been launched."""
    return _variable("launches").value


def syncs():
    """How often the host has waited for the device."""
    return _variable("syncs").value


def asserts():
    """How often a kernel got data that the CPU's rejects: on a card, a device-side assert."""
    return _variable("asserts", "values.so").value


def rnn_masks(direction):
    """Ids of the dropout masks in cuDNN's "forward" or "backward" RNN calls, since last asked."""
    masks = (ctypes.c_long * 256)()
    count = _library("libcuda.so.1").mock_take_rnn_masks(direction == "backward", masks, len(masks))
    return masks[:count]


def _variable(name, library="libcuda.so.1"):
    return ctypes.c_long.in_dll(_library(library), f"mock_{name}")


@functools.cache
def _library(name):
    return ctypes.CDLL(str(Path(os.environ["MOCK_LIB"], name)))

"""Puts a model's buffers back when a recorded step is refused, after its forward pass has run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoremat.compat.reachable import weights_of
from autoremat.compat.stacks import trained_module
from autoremat.errors import BudgetError

_LARGEST_BYTES = 1 << 20  # statistics are far smaller. Larger buffers are masks and tables


@contextlib.contextmanager
def restored_on_refusal(model: object) -> Iterator[None]:
    """Restore the buffers after a `BudgetError`, from NumPy copies that take no budget."""
    saved = [
        (module, name, x, x.shape, _contents(x))
        for module in (trained_module(model) or weights_of(model)).modules()
        for name, x in module.named_buffers(recurse=False)
        if _is_small(x)
    ]
    try:
        yield
    except BudgetError:
        for module, name, x, shape, data in saved:
            setattr(module, name, x)
            if x.shape == shape:  # through `.data`, as an earlier pass may have saved the buffer
                x.data.copy_(torch.from_numpy(data).view(x.dtype).view(shape))
        raise


def _contents(x: Tensor) -> Any:
    return x.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8).numpy().copy()


def _is_small(x: Tensor) -> bool:
    is_dense = type(x) is Tensor and x.layout is torch.strided and not (x.is_meta or x.is_quantized)
    return is_dense and not x.is_nested and 0 < x.nbytes <= _LARGEST_BYTES

"""Keeps the batch size a symbol through PyTorch functions that would fix it.

These are written in C++ in terms of other operators. They read all of their input's sizes as
numbers, although only the sizes named here decide which operators they call, and with what.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from autoremat.exporting import _tracing
from autoremat.ir.calls import plain


def keep_batch_symbolic(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _STAND_INS:
            node.target = _STAND_INS[node.target]
    module.recompile()


def _deciding(sizes: Sequence[Any]) -> Any:
    """A context in which reading sizes fixes no symbol, provided that these sizes are numbers."""
    fixed = all(isinstance(plain(size), int) for size in sizes)
    return _tracing.assuming_nothing() if fixed else contextlib.nullcontext()


def _interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with _deciding(input.shape[2:]):
        return functional.interpolate(input, *args, **kwargs)


def _recurrence(func: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for an RNN's function. It runs cell by cell, as the fused kernels do not trace."""

    def cell_by_cell(input: Tensor, *args: Any) -> Any:
        steps = input.shape[1 if input.dim() == 3 and args[-1] else 0]  # the last is batch_first
        no_mkldnn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with no_mkldnn, torch.backends.cudnn.flags(enabled=False), _deciding([steps]):
            return func(input, *args)

    cell_by_cell.__name__ = func.__name__
    return cell_by_cell


def _cell(func: Callable[..., Any]) -> Callable[..., Any]:
    def one_step(input: Tensor, *args: Any) -> Any:
        with _deciding(input.shape[1:]):
            return func(input, *args)

    one_step.__name__ = func.__name__
    return one_step


_RECURRENCES = torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh
_CELLS = torch.gru_cell, torch.lstm_cell, torch.rnn_relu_cell, torch.rnn_tanh_cell
_STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    **{func: _recurrence(func) for func in _RECURRENCES},
    **{func: _cell(func) for func in _CELLS},
}

"""Runs a long sequence through `nn.LSTM`, `nn.GRU` or `nn.RNN` in chunks of time.

A fused RNN saves the gates of every time step in one buffer, so recomputing the call as a whole
frees nothing. Calls on consecutive chunks, each starting from the state that the last one ended
in, give the same results, and the plan can recompute them one at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from autoremat.compat import _torch
from autoremat.compat.intercept import intercepted
from autoremat.planning.planner import Planner

NOTE = "Recurrent layers run in chunks of time, which changes rounding (exact=True forbids it)."

_MOST_CHUNKS = 32
_FEWEST_STEPS = 16  # in a chunk; the states between shorter ones outweigh what they save
_FEWEST_STATES = 1 << 17  # elements over all steps and layers; fewer are not worth chunking

# About how many elements an LSTM's backward pass needs for each element of its hidden states.
_ONEDNN_WIDTH, _CUDNN_WIDTH = 24, 12


def may_recur(model: object) -> bool:
    """Whether a model has a recurrent layer. A function may call any."""
    if not isinstance(model, nn.Module):
        return True
    return any(isinstance(module, nn.RNNBase) for module in model.modules())


class TimeChunks:
    """Diverts the calls of recurrent layers during one forward pass."""

    def __init__(self, planner: Planner, wanted: bool) -> None:
        # A share is of the peak with whole calls, which a pass in chunks would not reveal.
        self._planner, self._off = planner, not wanted or planner.budget.kind == "share"
        self._hooks: object = None
        self.notes: tuple[str, ...] = ()

    @contextlib.contextmanager
    def diverting(self) -> Iterator[None]:
        if self._off:
            yield
            return
        self._hooks = _torch.innermost_hooks()
        with (
            intercepted(nn.LSTM, "forward", self._forward),
            intercepted(nn.GRU, "forward", self._forward),
            intercepted(nn.RNN, "forward", self._forward),
        ):
            yield

    def _forward(
        self, whole: Callable[..., Any], layer: nn.RNNBase, input: Any, hx: Any = None
    ) -> Any:
        if not self._can_chunk(layer, input):
            return whole(layer, input, hx)
        time = int(layer.batch_first and input.dim() == 3)
        if (chunks := self._count(layer, input, input.shape[time])) < 2:
            return whole(layer, input, hx)
        self.notes, outputs = (NOTE,), []
        for part in input.chunk(chunks, time):
            output, hx = whole(layer, part, hx)
            outputs.append(output)
        if time and outputs[0].stride(1) > outputs[0].stride(0):  # keep the kernel's own layout
            return torch.cat([x.transpose(0, 1) for x in outputs]).transpose(0, 1), hx
        return torch.cat(outputs, time), hx

    def _can_chunk(self, layer: nn.RNNBase, sequence: object) -> bool:
        """Dropout would draw other masks, and a parametrization would run once for each chunk.

        Other hooks mean a checkpoint of the model's own, which runs the layer whole in backward.
        """
        drops = layer.training and layer.dropout > 0 and layer.num_layers > 1
        return (
            isinstance(sequence, Tensor)
            and sequence.dim() in (2, 3)
            and torch.is_grad_enabled()
            and not (layer.bidirectional or drops or is_parametrized(layer))
            and _torch.innermost_hooks() == self._hooks
        )

    def _count(self, layer: nn.RNNBase, sequence: Tensor, steps: int) -> int:
        """One if the call fits in the budget, and else enough for a chunk to take a quarter."""
        states = math.prod(sequence.shape[:-1]) * layer.hidden_size * layer.num_layers
        most = min(_MOST_CHUNKS, steps // _FEWEST_STEPS) if states >= _FEWEST_STATES else 1
        if (budget_bytes := self._planner.budget_bytes) is None:
            return most if self._planner.budget.kind == "min" else 1
        width = _ONEDNN_WIDTH if sequence.is_cpu else _CUDNN_WIDTH
        budgets = width * states * sequence.itemsize / max(budget_bytes, 1)
        return min(most, 1 << math.ceil(math.log2(4 * budgets))) if budgets > 1 else 1

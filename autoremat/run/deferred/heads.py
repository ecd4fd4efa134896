"""Which matrix products are output heads, and how much memory to leave for the work on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autoremat.cost.reserve import Reserve
from autoremat.run.deferred import _subclass

PRODUCTS = {_subclass.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm}
"""Each takes the hidden states and then the weight."""

SMALLEST_BYTES = 1 << 20
_FEWEST_ROWS = 32

_SMALLEST_CHUNK_BYTES = 1 << 19
_CHUNKS_ALIVE = 4  # the logits, their log-softmax, and the gradients of both
_FINEST, _COARSEST = 128, 16  # numbers of chunks
_HIDDEN_COPIES = 4  # the chosen rows and their gradient, that gradient in full, and a sum


@dataclass(frozen=True)
class Head:
    """The sizes of one output head."""

    rows: int
    width: int
    classes: int
    itemsize: int
    weight_itemsize: int
    trains: bool
    device: torch.device

    @classmethod
    def of(cls, hidden_shape: Sequence[int], weight: Tensor, product: Tensor) -> Head:
        return cls(
            rows=math.prod(hidden_shape[:-1]),
            width=hidden_shape[-1],
            classes=_subclass.traced_size(product.shape[-1]),
            itemsize=product.element_size(),
            weight_itemsize=weight.element_size(),
            trains=weight.requires_grad and product.requires_grad,
            device=product.device,
        )

    @property
    def logits_bytes(self) -> int:
        return self.rows * self.classes * self.itemsize

    @property
    def float_bytes(self) -> int:
        """The logits in at least single precision, in which losses take them."""
        return self.rows * self.classes * max(self.itemsize, 4)

    @property
    def gradient_bytes(self) -> int:
        return self.width * self.classes * self.weight_itemsize * self.trains

    @property
    def hidden_bytes(self) -> int:
        return self.rows * self.width * max(self.weight_itemsize, 4)

    def work_bytes(self, chunks: int) -> int:
        """About what a loss over the head needs in so many chunks, beside `gradient_bytes`."""
        smallest_bytes = min(self.float_bytes, _SMALLEST_CHUNK_BYTES)
        chunk_bytes, half = max(self.float_bytes // chunks, smallest_bytes), self.itemsize == 2
        cast = 2 if half and self.weight_itemsize > 2 else 0
        sums = 6 if half and self.trains else 0  # in float32, and one chunk's part of them
        weight_bytes = (cast + sums) * self.width * self.classes
        return _CHUNKS_ALIVE * chunk_bytes + _HIDDEN_COPIES * self.hidden_bytes + weight_bytes


def is_worth_deferring(rows: int, classes: int) -> bool:
    """Whether logits are large enough to gain from chunks."""
    return rows >= _FEWEST_ROWS and 4 * rows * classes >= SMALLEST_BYTES


def may_be_head(width: int, classes: int) -> bool:
    """Whether a product that the model is known to return widens enough to be a head."""
    return classes >= max(256, 3 * width)


def must_be_head(width: int, classes: int) -> bool:
    """Whether a product of unknown use is a head. No MLP widens as much as this."""
    return classes >= max(1000, 12 * width) or classes >= max(30_000, 3 * width)


def reserve_for(heads: Sequence[Head], budget_bytes: int | None) -> Reserve:
    """The memory to leave for a loss that the caller computes from the heads.

    Larger chunks run faster, so they get up to a third of the budget.
    """
    gradient_bytes = sum(head.gradient_bytes for head in heads)
    least, most = (max(head.work_bytes(n) for head in heads) for n in (_FINEST, _COARSEST))
    share = 0 if budget_bytes is None else (budget_bytes - gradient_bytes) // 3
    logits_bytes = sum(head.logits_bytes for head in heads)
    unplanned_bytes = logits_bytes * (2 if torch.is_grad_enabled() else 1)  # with their gradient
    return Reserve(max(least, min(share, most)), gradient_bytes, unplanned_bytes)

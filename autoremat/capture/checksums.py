"""Notices the edits that a version counter misses: through `.data`, NumPy or a raw pointer.

Eager's backward pass would pair an edited weight with the activations of the old one. A
recomputation would make them from the new one, and silently give other gradients.

A checksum adds up a tensor's bytes as integers, in a few separate runs. That is exact, and takes
one kernel and no copy. Small tensors can be stacked, to share that kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from autoremat.compat import _torch
from autoremat.compat.accelerator import is_capturing
from autoremat.ir.calls import Layout
from autoremat.ir.externals import SMALL_BYTES

CHECKSUM_BYTES = 128
"""The memory for one input's checksums: one from each pass."""

_RUNS = 8
_PERIOD = 11  # a prime, which the length of few rows is a multiple of
_WORDS = torch.int64, torch.int32, torch.int16, torch.int8


def checksum(storage: UntypedStorage) -> Tensor:
    """A few integers on the storage's device, found without a copy or a wait."""
    runs = _runs(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
    sums = [each.sum(1, dtype=each.dtype) for each in runs]
    return torch.cat(sums) if len(sums) > 1 else sums[0]


class _Part(NamedTuple):
    """One row of sums: over the runs of one tensor, or over several small tensors together."""

    numbers: tuple[int, ...]
    tensors: tuple[Tensor, ...]

    def runs(self) -> Tensor:
        return self.tensors[0] if len(self.tensors) == 1 else _runs(torch.stack(self.tensors))[0]


class Checksums:
    """The checksums of some numbered tensors, as they are now.

    Small tensors of one shape are stacked, up to `room_bytes` at a time, which spares a kernel for
    each. If one of them changes, they all count as changed.
    """

    def __init__(self, tensors: Mapping[int, Tensor], room_bytes: int = 0) -> None:
        groups: dict[object, list[_Part]] = defaultdict(list)
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            for numbers in _batches(tensors, room_bytes):
                first = tensors[numbers[0]]
                if len(numbers) > 1:
                    stacked = tuple(tensors[number] for number in numbers)
                    groups[first.device, torch.int64].append(_Part(numbers, stacked))
                    continue
                for runs in _runs(first):
                    groups[runs.device, runs.dtype].append(_Part(numbers, (runs,)))
            self._groups = [(x, _held(_add_up(x, _empty_sums(x)))) for x in groups.values()]

    def changed(self) -> set[int]:
        """The numbers of the tensors that have changed since. This waits for the device."""
        found = set[int]()
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            for group, sums in self._groups:
                if is_capturing(group[0].tensors[0].device):
                    continue
                # Into a copy, so that a device which only simulates finds no change.
                again = _add_up(group, torch.asarray(sums, copy=True))
                for part, now, before in zip(group, again.tolist(), sums.tolist(), strict=True):
                    found.update(part.numbers if now != before else ())
        return found


def edited(shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"A weight or input of shape {list(shape)} has been modified since the forward pass, "
        "through `.data` or through memory that it shares with NumPy. Recomputation reads it, so "
        "change it only after the backward pass."
    )


def _held(sums: Tensor) -> Tensor | np.ndarray:
    """The sums in the form in which they are kept. On a CPU that is outside PyTorch's allocator, as
    a budget may have not one byte to spare."""
    return sums.numpy().copy() if sums.is_cpu else sums


def _batches(tensors: Mapping[int, Tensor], room_bytes: int) -> Iterator[tuple[int, ...]]:
    """The numbers of the tensors that are added up together."""
    alike: dict[object, list[int]] = defaultdict(list)
    for number, x in tensors.items():
        small = 0 < x.nbytes <= min(room_bytes, SMALL_BYTES) and x.nbytes % 8 == 0
        if small and x.untyped_storage().resizable():
            alike[x.shape, x.dtype, x.device].append(number)
        else:
            yield (number,)
    for numbers in alike.values():
        count = room_bytes // tensors[numbers[0]].nbytes
        yield from (tuple(numbers[at : at + count]) for at in range(0, len(numbers), count))


def _empty_sums(group: list[_Part]) -> Tensor:
    first, *others = group[0].tensors
    return first.new_empty((len(group), _RUNS), dtype=torch.int64 if others else first.dtype)


def _add_up(group: list[_Part], sums: Tensor) -> Tensor:
    for part, row in zip(group, sums.unbind(), strict=True):
        if all(x.untyped_storage().nbytes() for x in part.tensors):  # FSDP may have freed it since
            torch.sum(part.runs(), 1, out=row)
    return sums


def _runs(tensor: Tensor) -> list[Tensor]:
    """Integer views of the tensor's memory, with one run in each row.

    Consecutive runs cover it. Memory that is not PyTorch's alone also gets interleaved ones, which
    show that nearby rows have changed places, as when NumPy shuffles a batch.
    """
    start = int(tensor.storage_offset()) * tensor.itemsize
    nbytes = tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).span_bytes
    dtype = next(dtype for dtype in _WORDS if (start | nbytes) % dtype.itemsize == 0)
    storage, offset, count = (
        tensor.untyped_storage(),
        start // dtype.itemsize,
        nbytes // dtype.itemsize,
    )

    def view(length: int, strides: tuple[int, int]) -> Tensor:
        return tensor.new_empty(0, dtype=dtype).set_(storage, offset, (_RUNS, length), strides)

    step = count // _RUNS
    if step and (count - step) % 2 == 0:  # in a run of even length, flips of the top bit cancel
        step -= 1
    consecutive = view(count - (_RUNS - 1) * step, (step, 1))
    if storage.resizable():
        return [consecutive]
    return [consecutive, view(count // _PERIOD, (1, _PERIOD))]

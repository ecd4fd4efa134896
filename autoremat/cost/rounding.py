"""How much more than it was asked for an allocator hands out.

PyTorch's caching allocator first rounds a request up, which is predictable. It then takes the
smallest cached block that is large enough, and leaves the block whole if at most 1 MiB would be
left over. That depends on all that the process has allocated so far, so a plan is made to fit with
every block at its largest. The constants are those of c10/core/AllocatorConfig.h.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import torch

from autoremat.compat._allocator import cuda_settings
from autoremat.solve.problem import Problem

_MIB = 1 << 20
_WORKSPACE_BLOCKS = 8  # a workspace is taken to be in at most so many large blocks


@dataclass(frozen=True)
class Rounding:
    """How an allocator rounds requests up. The defaults are those of CUDA's caching allocator."""

    multiple: int = 512
    divisions: tuple[int, ...] = ()
    """`roundup_power2_divisions`, for each power of two from 1 MiB up."""
    leftover_bytes: int = _MIB
    """The most by which the block for a request above 1 MiB is too large."""
    max_split_bytes: int | None = None
    unsplit_leftover_bytes: int = 20 * _MIB
    """The same for a request of `max_split_bytes` or more."""

    def requested_bytes(self, nbytes: int) -> int:
        """The smallest block that a storage of this size can get."""
        if self.divisions and nbytes:
            power = nbytes.bit_length() - 1
            count = self.divisions[min(max(power - 20, 0), len(self.divisions) - 1)]
            if count > 1 and nbytes > self.multiple * count:
                return nbytes + -nbytes % ((1 << power) // count)
        return nbytes + -nbytes % self.multiple

    def largest_bytes(self, nbytes: int, blocks: int = 1) -> int:
        """The most that requests of `nbytes` in all can take, in up to so many blocks."""
        if nbytes <= _MIB or not self.leftover_bytes:
            return nbytes
        unsplit = min(blocks, nbytes // self.max_split_bytes) if self.max_split_bytes else 0
        split = min(blocks, nbytes // _MIB) - unsplit
        return nbytes + split * self.leftover_bytes + unsplit * self.unsplit_leftover_bytes

    def at_largest(self, problem: Problem) -> Problem:
        """The problem with every block as large as it can be. Its schedules are the same."""
        if not self.leftover_bytes:
            return problem
        ops = (
            replace(op, workspace_bytes=self.largest_bytes(op.workspace_bytes, _WORKSPACE_BLOCKS))
            if op.workspace_bytes > _MIB
            else op
            for op in problem.ops
        )
        return replace(
            problem,
            tensor_bytes=tuple(map(self.largest_bytes, problem.tensor_bytes)),
            ops=tuple(ops),
            reserved_bytes=self.largest_bytes(problem.reserved_bytes, _WORKSPACE_BLOCKS),
        )


NO_ROUNDING = Rounding(multiple=1, leftover_bytes=0)


def rounding_on(device: torch.device) -> Rounding:
    """The rounding of a device's allocator. Other accelerators are taken to be like CUDA."""
    if device.type != "cuda":
        return NO_ROUNDING if device.type in ("cpu", "meta") else Rounding()
    if torch.cuda.get_allocator_backend() != "native":  # it has no cache of blocks
        return Rounding(leftover_bytes=0)
    settings = cuda_settings()
    divisions = tuple(settings["roundup_power2_divisions"].values())
    rounding = Rounding(divisions=divisions if any(divisions) else ())
    if settings["expandable_segments"]:
        return replace(rounding, leftover_bytes=0)
    given = settings["PYTORCH_CUDA_ALLOC_CONF"].replace(" ", "")
    sizes_mib = re.findall(r"(?:max_non_split_rounding|large_segment_size)_mb:(\d+)", given)
    return replace(
        rounding,
        max_split_bytes=settings["max_split_size"] if settings["max_split_size"] > 0 else None,
        unsplit_leftover_bytes=max(map(int, sizes_mib), default=20) * _MIB,
    )

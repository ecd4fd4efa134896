"""For `compile=True`: joins memory-bound calls into kernels that Inductor compiles.

Fusion comes before the solver, which sees each fused kernel as one op with its measured time and
workspace. So a compiled plan is held to its budget just as an eager one is, Inductor cannot undo
it, and a kernel is compiled once however many blocks and schedules use it. Products, convolutions,
attention and random draws keep eager's kernels, and so dropout keeps eager's masks.
"""

from __future__ import annotations

from autoremat.ir.calls import Evaluate
from autoremat.ir.step import Step
from autoremat.passes.fuse.batch_norm import with_statistics_apart
from autoremat.passes.fuse.casts import with_casts_batched, with_casts_shared
from autoremat.passes.fuse.flatten import flattened
from autoremat.passes.fuse.groups import grouped
from autoremat.passes.fuse.rederive import rederived
from autoremat.passes.fuse.sums import with_sums_together
from autoremat.solve.manual import Manual


def fuse(step: Step, evaluate: Evaluate, manual: Manual) -> Step:
    step = rederived(with_statistics_apart(with_casts_shared(step, manual)), evaluate, manual)
    step = with_casts_batched(with_sums_together(step), evaluate, manual)
    return grouped(flattened(step), evaluate, manual)

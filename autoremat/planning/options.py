"""The options that the user gave to `optimize` or `analyze`."""

from __future__ import annotations

from dataclasses import dataclass

from autoremat.budget import Budget
from autoremat.cost.devices import Roofline
from autoremat.plan.plan import Plan
from autoremat.solve.manual import Manual


@dataclass(frozen=True)
class Options:
    """The arguments of `optimize` and `analyze`, checked and parsed."""

    budget: Budget
    exact: bool = False
    saved: Plan | None = None
    """A plan from a file, whose schedule is used if it still fits."""
    stand_in: Roofline | None = None
    """The device to estimate costs for, in place of measuring them."""
    manual: Manual | None = None
    """`keep=` and `recompute=`."""
    compile: bool = False
    offload: bool = False

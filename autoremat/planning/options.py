"""What the user asked for."""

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
    stand_in: Roofline | None = None
    manual: Manual | None = None
    compile: bool = False
    offload: bool = False

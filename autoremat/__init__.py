"""Train PyTorch models inside a memory budget: `autoremat.optimize(model, "8GiB")`."""

from __future__ import annotations

import importlib
import random
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoremat.api import analyze, clear_checkpoints, get_plan, get_stats, optimize, restore
    from autoremat.batch_size import max_batch_size
    from autoremat.errors import BudgetError
    from autoremat.exporting import export
    from autoremat.plan.plan import Plan
    from autoremat.sequential import CheckpointedSequential

__all__ = [
    "BudgetError",
    "CheckpointedSequential",
    "Plan",
    "analyze",
    "clear_checkpoints",
    "export",
    "get_plan",
    "get_stats",
    "max_batch_size",
    "optimize",
    "restore",
]

# Loaded on first use, so that the solver and the command line's help do not wait for torch.
_HOMES = {
    "BudgetError": "errors",
    "CheckpointedSequential": "sequential",
    "Plan": "plan.plan",
    "export": "exporting",
    "max_batch_size": "batch_size",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autoremat' has no attribute {name!r}")
    seeded = random.getstate()  # the program may have set its seed, and importing rich draws
    home = importlib.import_module(f"autoremat.{_HOMES.get(name, 'api')}")
    random.setstate(seeded)
    return getattr(home, name)


def __dir__() -> list[str]:
    return __all__

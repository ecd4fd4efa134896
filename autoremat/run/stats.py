"""The counters that `get_stats` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Stats:
    """What an optimized model has done so far."""

    steps: int = 0
    plans: int = 0
    held_bytes: int = 0
    """Kept now for backward passes that have not finished."""
    regions_recomputed: int = 0
    ops_recomputed: int = 0

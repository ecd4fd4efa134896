"""Parses a budget, such as `"8GiB"`, `"50%"` or `"24GiB total"`, and formats sizes."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

_FORMS = (
    'Use a byte count, a size such as "8GiB", a total such as "24GiB total", a share such as '
    '"50%", "min" or "auto".'
)
_TOTAL = re.compile(r"total[\s:=_-]*(.+)|(.+?)[\s:,_-]*[(\[]?(?:in\s+)?total[)\]]?")
_AMOUNT = re.compile(r"(?P<number>[-+]?[\d.][\d.,_]*(?:e[-+]?\d{1,2})?)\s*(?P<unit>[a-z%]*)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_UNIT_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_LARGEST_UNITLESS_SLIP = 1024  # a bare number up to this was meant in larger units


@dataclass(frozen=True)
class Budget:
    """A parsed budget. A share or "min" becomes bytes only once a step has been planned."""

    kind: Literal["bytes", "share", "min", "auto", "total"]
    amount: float = 0
    """Bytes, or a share. A total of at most 1 is a share of the device's capacity."""

    @property
    def is_total(self) -> bool:
        """Whether it bounds all that the process holds on the device."""
        return self.kind in ("total", "auto")


def parse_budget(budget: object) -> Budget:
    """Read any documented form of budget. Raises `ValueError` or `TypeError` with the cause."""
    if isinstance(budget, str):
        return _parse_text(budget)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"A budget cannot be a {type(budget).__name__}. {_FORMS}")
    return _parse_bare(float(budget), isinstance(budget, numbers.Integral), budget)


def _parse_text(budget: str) -> Budget:
    text = budget.strip().lower()
    if text in ("min", "auto"):
        return Budget("min" if text == "min" else "auto")
    if not (total := _TOTAL.fullmatch(text)):
        return _parse_amount(text, budget)
    if (text := total[1] or total[2]) == "auto":
        return Budget("auto")
    part = _parse_amount(text, budget, suffix=" total")
    if part.amount > 1 if part.kind == "share" else part.amount <= 1:
        raise ValueError(f"No device can be held to the total {budget!r}. {_FORMS}")
    return Budget("total", part.amount)


def _parse_amount(text: str, budget: str, suffix: str = "") -> Budget:
    match = _AMOUNT.fullmatch(text)
    if not match:
        raise ValueError(f"Cannot read the budget {budget!r}. {_FORMS}")
    number, unit = _parse_number(match["number"], budget), match["unit"]
    if not unit:
        return _parse_bare(float(number), "." not in text, budget, suffix)
    _require_positive(float(number), budget)
    if unit == "%":
        return Budget("share", float(number / 100))
    if unit not in _UNIT_BYTES:
        raise ValueError(
            f"The budget {budget!r} has the unknown unit {unit!r}. "
            "Use B, kB, MB, GB, TB, KiB, MiB, GiB, TiB or %."
        )
    return Budget("bytes", int(number * _UNIT_BYTES[unit]))


def _parse_number(text: str, budget: str) -> Decimal:
    if "," in text and not _THOUSANDS.fullmatch(text):
        raise ValueError(
            f"The comma in the budget {budget!r} is ambiguous. Write decimals with a point, "
            'as in "1.5GB"; a comma only separates thousands.'
        )
    try:
        return Decimal(text.replace(",", ""))
    except ArithmeticError:
        raise ValueError(f"Cannot read the number in the budget {budget!r}. {_FORMS}") from None


def _parse_bare(number: float, whole: bool, budget: object, suffix: str = "") -> Budget:
    """A number without a unit: a fraction is a share, and anything else counts bytes."""
    _require_positive(number, budget)
    if number <= 1 and not whole:
        return Budget("share", number)
    if number <= _LARGEST_UNITLESS_SLIP:
        raise ValueError(
            f"A budget of {number:g} means {number:g} bytes, which no model fits. "
            f'Did you mean "{number:g}GiB{suffix}"?'
        )
    return Budget("bytes", int(number))


def _require_positive(number: float, budget: object) -> None:
    if not 0 < number < math.inf:
        raise ValueError(f"A budget must be positive and finite, not {budget!r}.")


def format_bytes(count: float) -> str:
    """A size such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"

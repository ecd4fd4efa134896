"""Example inputs from `--input [NAME=]SHAPE[:DTYPE[:HIGH]]`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autoremat.cli.failure import InputError

_SPEC = re.compile(
    r"(?:(?P<name>[^\W\d]\w*)\s*=)?\s*"
    r"[(\[]?(?P<shape>\s*\d+(?:\s*[x\u00d7*, ]\s*\d+)*\s*,?)?\s*[)\]]?"
    r"(?:\s*:\s*(?P<dtype>[\w.]+)(?:\s*:\s*(?P<high>\d+))?)?",
    re.IGNORECASE,
)
_SHORT_NAMES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_INTEGER_NAMES = ("ids", "mask", "labels", "positions")


@dataclass(frozen=True)
class Spec:
    """One `--input`."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    high: int | None = None
    """Integers are drawn from below this."""

    def tensor(self, floats: torch.dtype) -> Tensor:
        """Random data. A mask is all ones, and integers are 0 or 1 unless `high` is given."""
        name = self.name or ""
        dtype = self.dtype or (torch.int64 if name.endswith(_INTEGER_NAMES) else floats)
        if name.endswith("mask") and self.high is None:
            return torch.ones(self.shape, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(self.shape, dtype=dtype)
        return torch.randint(self.high or 2, self.shape, dtype=dtype)


def parse_spec(text: str) -> Spec:
    match = _SPEC.fullmatch(text.strip())
    if not match or not (match["shape"] or "()" in text or "[]" in text):
        raise InputError(
            f"Cannot read the input {text!r}. Write [NAME=]SHAPE[:DTYPE[:HIGH]], such as "
            "8x3x224x224, 8x512:int64 or labels=8:int64:1000."
        )
    shape = tuple(map(int, re.findall(r"\d+", match["shape"] or "")))
    high = int(match["high"]) if match["high"] else None
    if 0 in shape or high == 0:
        raise InputError(f"The sizes in the input {text!r} must be positive.")
    return Spec(match["name"], shape, parse_dtype(match["dtype"]), high)


def parse_dtype(text: str | None) -> torch.dtype | None:
    """PyTorch's names, and short ones such as `bf16`."""
    if text is None:
        return None
    name = text.strip().lower().removeprefix("torch.")
    kind = name.rstrip("0123456789")
    full = _SHORT_NAMES.get(kind, kind) + name[len(kind) :]
    if not isinstance(dtype := vars(torch).get(full), torch.dtype):
        raise InputError(f"Unknown dtype {text!r}. Use one such as float32, bfloat16 or int64.")
    return dtype


def tensors(
    specs: Sequence[Spec], floats: torch.dtype
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """The positional inputs and the named ones."""
    names = [spec.name for spec in specs if spec.name]
    if len(set(names)) < len(names):
        raise InputError(f"The input {max(names, key=names.count)!r} is given twice.")
    args = tuple(spec.tensor(floats) for spec in specs if not spec.name)
    return args, {spec.name: spec.tensor(floats) for spec in specs if spec.name}


def describe(name: str | None, tensor: Tensor) -> str:
    """A tensor as `--input` would give it."""
    shape = "x".join(map(str, tensor.shape)) or "()"
    return f"{name + '=' if name else ''}{shape}:{str(tensor.dtype).removeprefix('torch.')}"

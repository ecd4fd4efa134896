"""Finds the user's module and source line from which an operator was called."""

from __future__ import annotations

import sys
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from autoremat.compat._torch import MODULE_CALL_CODE

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parents[1]))


class Origins:
    """Names modules as `model` does. A function's are named from the outermost module called."""

    def __init__(self, model: object) -> None:
        self._names: dict[int, str] = {}
        if isinstance(model, nn.Module):
            self._learn(model, "")

    def here(self) -> tuple[str, str]:
        """The module's path, and the line as `file:number`."""
        source, callers = "", []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code is MODULE_CALL_CODE:
                callers.append(frame.f_locals["self"])
                if source and id(callers[-1]) in self._names:
                    break
            elif not source and not code.co_filename.startswith(_LIBRARIES):
                source = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        if callers and not any(id(module) in self._names for module in callers):
            self._learn(callers[-1], "")
        known = (self._names[id(module)] for module in callers if id(module) in self._names)
        return next(known, ""), source

    def _learn(self, module: nn.Module, prefix: str) -> None:
        for name, child in module.named_modules(prefix=prefix):
            self._names.setdefault(id(child), name)

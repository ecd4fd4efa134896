"""The private PyTorch names with which a dispatch mode follows flex_attention, cond and their kin.

Such an operator takes functions as arguments. Its eager kernel is Python that calls them, so a mode
that stays on inside the kernel sees ordinary ATen calls.
"""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

import torch
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator

from autoremat._torch import ThreadMode
from autoremat.intercept import intercepted

__all__ = ["HigherOrderOperator"]

_MODE_CHECK = "_get_current_dispatch_mode"  # with which some kernels insist that no mode is on
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class InsideMode(ThreadMode):
    """A mode that hands each higher-order operator to `follow`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """These operators need Dynamo to find the tensors in their functions' closures."""
        return bool(getattr(getattr(utils, "_hop_compile_tls", None), "in_hop_compile", False))

    def follow(self, func: HigherOrderOperator, args: Any, kwargs: Any) -> Any:
        """Run the operator with this mode on, if it has a kernel that allows that."""
        kernel: Any = func.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        function = getattr(kernel, "func", kernel)  # inside a partial
        if not isinstance(function, types.FunctionType):
            return func(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if _MODE_CHECK in function.__code__.co_names:
                if not hasattr(module := sys.modules[function.__module__], _MODE_CHECK):
                    return func(*args, **kwargs)
                stack.enter_context(intercepted(module, _MODE_CHECK, lambda _: None))
            stack.enter_context(self)
            return kernel(*args, **kwargs)


def is_faking() -> bool:
    """Whether a fake mode is on, as when a library works out shapes or traces a function."""
    return torch._C._get_dispatch_mode(_FAKE) is not None

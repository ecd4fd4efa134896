"""The private PyTorch names behind a module's call."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_symbolically_traced

__all__ = ["CALL_OVERRIDE", "call_with_hooks", "is_symbolically_traced"]

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute, made for `Module.compile`, to which calling a module goes if it is set.

Copies and pickles leave it out, and Dynamo skips it for a module without hooks.
"""


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What calling a module does without that attribute."""
    return module._call_impl(*args, **kwargs)

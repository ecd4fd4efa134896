"""The private PyTorch names behind a module's call."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_symbolically_traced
from torch.jit._recursive import ignored_attributes

__all__ = ["CALL_OVERRIDE", "call_with_hooks", "is_symbolically_traced"]

CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute, made for `Module.compile`, to which calling a module goes if it is set.

Copies and pickles leave it out, and Dynamo skips it for a module without hooks.
"""
ignored_attributes.append(CALL_OVERRIDE)  # TorchScript cannot read its type, and has no use for it


def call_with_hooks(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What calling a module does without that attribute."""
    return module._call_impl(*args, **kwargs)

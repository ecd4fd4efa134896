"""The private PyTorch names behind a module's call."""

from __future__ import annotations

from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_symbolically_traced

__all__ = ["is_symbolically_traced"]

"""The private PyTorch names behind deferred outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp import _enter_autocast as enter_autocast
from torch.amp import _exit_autocast as exit_autocast
from torch.nn.parallel.distributed import _DDPSink
from torch.overrides import _get_current_function_mode as innermost_function_mode
from torch.overrides import _pop_mode_temporarily as without_function_mode
from torch.utils._python_dispatch import _disable_current_modes as no_modes

from autoremat.compat._torch import innermost_hooks
from autoremat.ir.calls import SYMBOLIC, Layout
from autoremat.support.undo import undoing

__all__ = [
    "enter_autocast",
    "exit_autocast",
    "innermost_function_mode",
    "no_modes",
    "without_function_mode",
]

_autograd: Any = torch._C._autograd

DDP_SINK_CODE = _DDPSink.forward.__code__
linear = torch._C._nn.linear
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
set_grad_enabled = torch._C._set_grad_enabled


def hollow_tensor(kind: type[Tensor], layout: Layout, refusal: str) -> Tensor:
    """A tensor without memory. Native code that asks for its pointer gets `refusal` as an error."""
    shape, strides, _, dtype, device = layout
    with torch.inference_mode(False):  # or it could not take ordinary memory later
        tensor = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, refusal)
    return tensor


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    popped: list[Any] = []

    def push_back() -> None:
        while popped:
            _autograd._push_saved_tensors_default_hooks(*popped.pop())

    with undoing(push_back):
        while (hooks := innermost_hooks()) is not None:
            _autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield


def traced_size(size: Any) -> Any:
    """The number that a symbolic size had when it was traced, read without adding a guard."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def size_at(size: Any, symbols: Mapping[Any, int]) -> int:
    """The number that a symbolic size has where its symbols have these values."""
    value = size.node.expr.xreplace(symbols) if isinstance(size, SYMBOLIC) else size
    return traced_size(size) if getattr(value, "free_symbols", ()) else int(value)


def graph_break() -> None:
    """End the graph that Dynamo is tracing."""
    torch._dynamo.graph_break()

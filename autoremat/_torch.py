"""Every private PyTorch name that autoremat uses, so that an upgrade has one file to check."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def version(tensor: torch.Tensor) -> int:
    """How often the tensor, or a view of it, has been written in place."""
    return tensor._version


@contextlib.contextmanager
def allocations(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that on exit holds the bytes this thread allocated (+) and freed (-), in order.

    The legacy profiler is local to its thread, so it works beside a profiler of the user's, and it
    leaves the CUDA allocator's peak statistics alone.
    """
    autograd = torch._C._autograd
    state = torch._C._profiler.ProfilerState.CPU
    config = torch._C._profiler.ProfilerConfig(
        state, False, True, False, False, False, _ExperimentalConfig()
    )
    changes: list[int] = []
    autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    on_host = device.type == "cpu"
    changes += [e.cpu_memory_usage() if on_host else e.cuda_memory_usage() for e in events]


def next_sequence_number() -> int:
    """The number that autograd will give to the next node made in this thread."""
    return torch._C._autograd._get_sequence_nr()


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def after_backward(callback: Callable[[bool], None]) -> None:
    """Call `callback(retain_graph)` when the running backward pass ends."""
    retained = torch._C._autograd._get_current_graph_task_keep_graph()
    torch.autograd.Variable._execution_engine.queue_callback(lambda: callback(retained))


def symbol(size: torch.SymInt) -> Any:
    """The SymPy symbol that a size began as, whatever it has since been found to equal."""
    return size.node._expr


def depends_on_data(tensor: torch.Tensor) -> bool:
    """Whether a fake tensor has a size that only running the step would tell."""
    return any(type(n) is torch.SymInt and n.node.hint is None for n in tensor.shape)


def no_autocast() -> Any:
    """A context without autocast on any device."""
    return torch._C._DisableAutocast()


def transforms_active() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or forward-mode autograd is on."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd.forward_ad._current_level >= 0
    )


def no_dispatch_modes() -> Any:
    """A context in which operators go straight to their kernels."""
    return torch._C._DisableTorchDispatch()


def no_function_modes() -> Any:
    """A context in which `__torch_function__` overrides, such as a default device, are off."""
    return torch._C.DisableTorchFunction()


def is_composite(func: OpOverload) -> bool:
    """Whether an operator is defined in terms of others."""
    return func._can_decompose()


def has_effects(func: OpOverload) -> bool:
    """Whether an operator is registered as having side effects."""
    return torch._higher_order_ops.effects.has_effects(func)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which autograd takes this one to be a view, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def set_version(tensor: torch.Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


lazy_clone = torch._lazy_clone
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
graph_task_id = torch._C._current_graph_task_id


def inside_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensor_hooks_allowed() -> bool:
    """False under `torch.func.grad` and its kin."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()


def sequence_number(node: Any) -> int:
    """Autograd runs the ready node with the highest number first."""
    return node._sequence_nr()


def expected_gradient(node: Any, position: int) -> Any:
    """The `shape`, `dtype` and `device` to which autograd brings a gradient for `node`."""
    return node._input_metadata[position]


def wrapped_node(node: Any) -> Any:
    """The node of an operator that wrote through a view, or else `node`."""
    return getattr(node, "_wrapped_node", node)


def is_builtin_node(node: Any) -> bool:
    """Whether a node's backward is one of PyTorch's own formulas."""
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)


def packed_tensors(node: Any) -> list[Any]:
    """What a node saved, each with the `data` that a hook packed and the `unpack_hook`."""
    names = (name for name in vars(type(node)) if name.startswith("_raw_saved_"))
    names = names if is_builtin_node(node) else ["_raw_saved_tensors"]  # type: ignore[assignment]
    found = [getattr(node, name, ()) for name in names]
    return [saved for saved in tree_leaves(found) if saved is not None]


MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__

_entered: list[TorchDispatchMode] = []
_entering = threading.Lock()


@contextlib.contextmanager
def entered_by_any_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode`, for a mode that threads may leave in another order than they entered it.

    Each mode restores process-wide flags from its `old_*` attributes. Out of order, that would
    leave them set for good, and `torch.compile` switched off.
    """
    with _entering:
        mode.__enter__()
        _entered.append(mode)
    try:
        yield
    finally:
        with _entering:
            for later in _entered[_entered.index(mode) + 1 :]:
                for name in [name for name in vars(mode) if name.startswith("old_")]:
                    vars(mode)[name], vars(later)[name] = vars(later)[name], vars(mode)[name]
            _entered.remove(mode)
            mode.__exit__(None, None, None)


@contextlib.contextmanager
def without_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Suspend the innermost dispatch mode, which is `mode`."""
    with torch.utils._python_dispatch._pop_mode_temporarily() as popped:
        assert popped is mode
        yield


def input_count(node: Any) -> int:
    """How many gradients a node takes."""
    return len(node._input_metadata)


_local = threading.local()
_disable_hooks = torch._C._autograd._saved_tensors_hooks_disable
_enable_hooks = torch._C._autograd._saved_tensors_hooks_enable
_hook_users = 0


@contextlib.contextmanager
def saved_tensor_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> Iterator[None]:
    """Hooks that step aside while `torch.func.grad` or its kin runs, which would reject them.

    PyTorch has no such option, so its two switches are wrapped for as long as any hooks are on.
    """
    _count_hook_users(+1)
    outer = getattr(_local, "hooks", None)
    _local.hooks, _local.aside = (pack, unpack), False
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        _local.hooks = outer
        _count_hook_users(-1)


def _count_hook_users(change: int) -> None:
    global _hook_users
    with _entering:
        _hook_users += change
        switches = (_step_aside, _step_back) if _hook_users else (_disable_hooks, _enable_hooks)
        autograd: Any = torch._C._autograd
        autograd._saved_tensors_hooks_disable, autograd._saved_tensors_hooks_enable = switches


def _step_aside(*args: Any, **kwargs: Any) -> None:
    autograd: Any = torch._C._autograd
    ours = getattr(_local, "hooks", None)
    if ours is not None and autograd._top_saved_tensors_default_hooks(True) == ours:
        autograd._pop_saved_tensors_default_hooks()
        _local.aside = True
    try:
        _disable_hooks(*args, **kwargs)
    except RuntimeError:
        _step_back()
        raise


def _step_back() -> None:
    _enable_hooks()
    if getattr(_local, "aside", False):
        torch._C._autograd._push_saved_tensors_default_hooks(*_local.hooks)
        _local.aside = False


def inside_saved_tensor_hooks() -> bool:
    """Whether this thread is within `saved_tensor_hooks`."""
    return getattr(_local, "hooks", None) is not None

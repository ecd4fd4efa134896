"""Small wrappers around the private PyTorch names that most of the package needs.

An upgrade of PyTorch can break this module, and the others whose names begin with an underscore.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.library import _scoped_library as scoped_library
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autoremat.compat.intercept import intercepted
from autoremat.support.undo import undoing

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "is_wrapper",
    "scoped_library",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]


kernel_of: Callable[[OpOverload], Callable[..., Any]] = operator.attrgetter("_op")
"""What a call of the operator calls, which spares a Python frame."""


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """False for tensors that have none, such as those inside `vmap`."""
    return has_storage(one) and has_storage(other) and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def convolution_unfolds(x: torch.Tensor, weight: torch.Tensor, **geometry: Any) -> bool:
    """Whether a convolution would go to one of PyTorch's own kernels, which are all im2col."""
    backend = torch._C._select_conv_backend(x, weight, None, **geometry)
    return str(backend.name).startswith("Slow")


def copy_all(targets: Any, sources: Any) -> None:
    """Copy between two sequences of tensors, in one launch on a GPU."""
    torch._foreach_copy_(targets, sources)


empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""`(shape, strides, dtype)` to a new CUDA tensor, in half the host time of `torch.empty`."""


def clone_all(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copies of dense floating-point tensors, made by one kernel on a GPU."""
    return torch._foreach_mul(tensors, 1) if tensors else ()


version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""How often the tensor, or a view of it, has been written in place."""


next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that autograd will give to the next node made in this thread."""


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def backward_roots() -> list[tuple[Any, int]]:
    """The edges at which the backward passes that are running now were started.

    The engine does not tell, and may be on a device's thread, so they are read from the frames of
    its callers.
    """
    roots: list[Any] = []
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                roots += frame.f_locals["t_outputs"]
    return [(x.grad_fn if isinstance(x, torch.Tensor) else x.node, x.output_nr) for x in roots]


def prehooks(node: Any) -> list[Any]:
    """The hooks that see a node's incoming gradients.

    PyTorch does not list them, but the handle of a newly registered hook refers to their table.
    """
    handle = node.register_prehook(print)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    return list(hooks.values())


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


def untracked() -> Any:
    """A context in which operators skip autograd's layers: no view or write is noted."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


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


def no_transforms() -> Any:
    """A context in which `torch.func` transforms do not see operators."""
    return torch._C._DisableFuncTorch()


def no_function_modes() -> Any:
    """A context in which `__torch_function__` overrides, such as a default device, are off."""
    return torch._C.DisableTorchFunction()


def with_torch_function() -> Any:
    """A context in which they are on, whatever the context around it."""
    return torch._C._EnableTorchFunction()


@contextlib.contextmanager
def only_subclass_functions() -> Iterator[None]:
    """A context in which tensor subclasses' `__torch_function__` is on, and no mode's is."""
    with with_torch_function(), contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def is_composite(func: OpOverload) -> bool:
    """Whether an operator is defined in terms of others. Some overloads are TorchScript's alone."""
    return torch._C._dispatch_has_kernel(func.name()) and func._can_decompose()


def has_effects(func: OpOverload) -> bool:
    """Whether an operator is registered as having side effects."""
    return torch._higher_order_ops.effects.has_effects(func)


def as_frozen_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """A plain `nn.Parameter` on the same memory. No `__torch_function__` sees it being made."""
    return torch.Tensor._make_subclass(torch.nn.Parameter, tensor, False)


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
dispatch_mode_count = torch._C._len_torch_dispatch_stack


def inside_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inside_func_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kin is running."""
    return torch._C._are_functorch_transforms_active()


def sequence_number(node: Any) -> int:
    """A node's number. Among the nodes that are ready, autograd runs the highest first."""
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


_PURE_FUNCTIONS = (
    "torch.distributed.tensor._api",
    "torch.distributed.tensor._redistribute",
    "torch.nested._internal.nested_tensor",
    "torch._higher_order_ops.flex_attention",
)


def is_pure_function(node: Any) -> bool:
    """Whether a node is that of one of PyTorch's own `Function`s that only call operators."""
    return getattr(getattr(node, "_forward_cls", None), "__module__", None) in _PURE_FUNCTIONS


def shape_propagation() -> list[tuple[type, str]]:
    """The method in which DTensor runs an operator on fake tensors of the whole size, if loaded."""
    module = sys.modules.get("torch.distributed.tensor._sharding_prop")
    return [(module.ShardingPropagator, "_propagate_tensor_meta_non_cached")] if module else []


def packed_tensors(node: Any) -> list[Any]:
    """A node's saved tensors, each with the `data` that a hook packed and its `unpack_hook`."""
    names = (name for name in vars(type(node)) if name.startswith("_raw_saved_"))
    names = names if is_builtin_node(node) else ["_raw_saved_tensors"]  # type: ignore[assignment]
    found = [getattr(node, name, ()) for name in names]
    return [saved for saved in tree_leaves(found) if saved is not None]


MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__


class ThreadMode(TorchDispatchMode):
    """A dispatch mode that leaves PyTorch's process-wide flags alone.

    Threads that set those in one order and restore them in another leave them set for good, which
    switches `torch.compile` off.
    """

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def dispatch_modes() -> list[Any]:
    """This thread's dispatch modes, outermost first."""
    return _get_current_dispatch_mode_stack()


def set_dispatch_modes(modes: list[Any]) -> None:
    while (now := dispatch_modes()) != modes[: len(now)]:
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes[len(now) :]:
        torch._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def only_modes(modes: list[Any]) -> Iterator[None]:
    """A block in which these dispatch modes replace this thread's."""
    with undoing(set_dispatch_modes, dispatch_modes()):
        set_dispatch_modes(modes)
        yield


def without_mode(mode: TorchDispatchMode) -> contextlib.AbstractContextManager[None]:
    return only_modes([each for each in dispatch_modes() if each is not mode])


def thread_state() -> Callable[[], None]:
    """A function that brings back this thread's present grad mode and function modes."""
    core: Any = torch._C
    grad, functions = torch.is_grad_enabled(), core._get_torch_function_state()

    def restore() -> None:
        core._set_grad_enabled(grad)
        core._set_torch_function_state(functions)

    return restore


def input_count(node: Any) -> int:
    """How many gradients a node takes."""
    return len(node._input_metadata)


Hooks = tuple[Callable[..., Any], Callable[..., Any]]
"""A pack hook and an unpack hook."""

_autograd: Any = torch._C._autograd


def innermost_hooks() -> Hooks | None:
    """The saved-tensor hooks that are in force in this thread."""
    return _autograd._top_saved_tensors_default_hooks(True)


def _pop_hooks_above(hooks: Hooks | None) -> None:
    while innermost_hooks() not in (hooks, None):
        _autograd._pop_saved_tensors_default_hooks()


def _ensure_innermost(hooks: Hooks) -> None:
    if innermost_hooks() != hooks:
        _autograd._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def with_hooks(hooks: Hooks) -> Iterator[None]:
    """Saved-tensor hooks that no interrupt can leave in force."""
    with undoing(_pop_hooks_above, innermost_hooks()):
        _ensure_innermost(hooks)
        yield


@contextlib.contextmanager
def saved_tensor_hooks(hooks: Hooks) -> Iterator[None]:
    """A block with these saved-tensor hooks, which are off while a `torch.func` transform runs.

    `torch.func.grad` and its kin raise if hooks are set. PyTorch has no way around that, so the two
    calls with which they disable and enable hooks are intercepted.
    """
    aside = False

    def step_aside(disable: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal aside
        if innermost_hooks() == hooks:
            _autograd._pop_saved_tensors_default_hooks()
            aside = True
        try:
            disable(*args, **kwargs)
        except RuntimeError:
            _autograd._saved_tensors_hooks_enable()
            raise

    def step_back(enable: Any) -> None:
        nonlocal aside
        enable()
        if aside:
            _ensure_innermost(hooks)
            aside = False

    with (
        intercepted(_autograd, "_saved_tensors_hooks_disable", step_aside),
        intercepted(_autograd, "_saved_tensors_hooks_enable", step_back),
        with_hooks(hooks),
    ):
        yield


@contextlib.contextmanager
def without_hooks(hooks: Hooks) -> Iterator[None]:
    """Suspend these saved-tensor hooks, if they are the ones in force."""
    if innermost_hooks() != hooks:
        yield
        return
    with undoing(_ensure_innermost, hooks):
        _autograd._pop_saved_tensors_default_hooks()
        yield


DATA_DEPENDENCE = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""What an operator raises when it would have to read a fake tensor's data."""


def has_python_kernel(func: OpOverload, device: torch.device) -> bool:
    """Whether an operator computes its results on `device` in Python."""
    keys = device.type.upper(), "CompositeExplicitAutograd"
    return any(
        f"{func.namespace}/{func.__name__.removesuffix('.default')}/{key}" in torch.library._impls
        for key in keys
    )


class StridedNested:
    """Gives a strided nested tensor the `__tensor_flatten__` protocol of wrapper subclasses."""

    def __init__(self, tensor: Any) -> None:
        with no_dispatch_modes():
            self.values = tensor.detach().values()
            self._geometry = (
                tensor._nested_tensor_size(),
                tensor._nested_tensor_strides(),
                tensor._nested_tensor_storage_offsets(),
            )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["values"], self._geometry

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], geometry: Any, *_: Any) -> Any:
        return torch._nested_view_from_buffer(inner["values"], *geometry)

    def size(self) -> torch.Size:
        return self.values.size()

    def stride(self) -> tuple[int, ...]:
        return self.values.stride()


is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
"""Whether it is one of forward-mode autograd's zero tangents, which have no memory."""


def is_batched(gradient: torch.Tensor) -> bool:
    """Whether a gradient comes from `is_grads_batched=True`, or from a `vmap` over backward."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def no_vmap() -> Any:
    """A context that allows random operators, which a backward pass on batched gradients bars."""
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


_ABOVE_KERNELS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name))  # type: ignore[arg-type]
        for name in (
            "VmapMode", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView",
            "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor",
        )
    ),
)  # fmt: skip


def below_autograd() -> Any:
    """A context in which operators run as they do inside a dispatch mode: without autocast or
    autograd. It also allows random operators, which a backward pass on batched gradients bars."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    """Whether `register_hook` or `retain_grad` watches the tensor's gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def with_accumulation_hooks(leaves: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the leaves that have `accumulation_hooks`. Each step asks this of all weights."""
    return [
        x
        for x in leaves
        if x._post_accumulate_grad_hooks or getattr(x, "_in_backward_optimizers", None)
    ]


def accumulation_hooks(leaf: torch.Tensor) -> list[Any]:
    """What runs when a leaf's `.grad` is complete. PyTorch's optimizers in backward count too."""
    hooks = list((leaf._post_accumulate_grad_hooks or {}).values())
    return hooks + [(lambda x: x.zero_grad()) for _ in getattr(leaf, "_in_backward_optimizers", ())]


def has_persistent_buffers(module: torch.nn.Module) -> bool:
    transient = module._non_persistent_buffers_set
    return any(x is not None and name not in transient for name, x in module._buffers.items())


def checkpoint_generator() -> tuple[Any, str]:
    """The module and name of the generator behind each non-reentrant checkpoint."""
    from torch.utils import checkpoint

    name = "_checkpoint_without_reentrant_generator"
    return checkpoint, f"{name}_impl" if hasattr(checkpoint, f"{name}_impl") else name  # since 2.14


FAKE_TENSOR_LOG = FakeTensor.__module__


def compiled_module(wrapper: object) -> torch.nn.Module | None:
    """The module for which `torch.compile` returned `wrapper`, if it did."""
    return wrapper._modules.get("_orig_mod") if isinstance(wrapper, torch.nn.Module) else None


def suggest_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """The format that a kernel takes the tensor to have, from its strides."""
    return torch._prims_common.suggest_memory_format(tensor)


def python_meta_kernels() -> Any:
    """A context in which fake tensors use the kernels that can take symbolic sizes."""
    return torch._C._EnablePythonDispatcher()

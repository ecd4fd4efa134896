"""The private PyTorch names with which a dispatch mode follows flex_attention, cond and their kin.

Such an operator takes functions as arguments. Its eager kernel is Python that calls them, so a mode
that stays on inside the kernel sees ordinary ATen calls.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator

from autoremat.compat._torch import OpOverload, ThreadMode, dispatch_mode_count, tree_leaves
from autoremat.compat.intercept import intercepted

__all__ = ["HigherOrderOperator"]

_MODE_CHECK = "_get_current_dispatch_mode"  # with which some kernels insist that no mode is on
_BELOW_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
_FAKE, _PROXY = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


class InsideMode(ThreadMode):
    """A dispatch mode that can also see the ATen calls inside a higher-order operator."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        """PyTorch hides `__torch_dispatch__` from Dynamo with a wrapper, which every operator pays
        for. A mark on its code does the same for nothing."""
        super().__init_subclass__()
        skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return _is_lifting()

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

    def follow_nested(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Like `follow`, for an operator on strided nested tensors, which calls dense ones."""
        tensors = (x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        keys = torch._C._dispatch_keys(next(x for x in tensors if x.is_nested))
        with self:
            return func.redispatch(keys & _BELOW_MODES, *args, **kwargs)


def uncompiled(applies: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """While it `applies`, this thread runs functions under `torch.compile` as they were written.

    Dynamo compiles nothing new under a mode. But it would run code that it had compiled before,
    whose kernels no mode sees, and with `fullgraph=True` it would raise.
    """

    def callback(original: Any, given: Any) -> Any:
        if given is None or _is_lifting() or not applies():
            return original(given)
        count_frames = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
        if count_frames is not None and count_frames(-1) >= 0:
            count_frames(1)
        return None

    return intercepted(eval_frame, "_callback_from_stance", callback)


def _is_lifting() -> bool:
    """Whether an operator has called Dynamo, to find the tensors in its functions' closures."""
    if hasattr(utils, "_in_hop_compile"):
        return utils._in_hop_compile()
    return torch._dynamo.config.allow_empty_graphs  # which older operators turn on meanwhile


def is_faking() -> bool:
    """Whether operators run only for a library to work out shapes, or to trace a function."""
    if not dispatch_mode_count():  # a quicker test, since a tape asks at every operator
        return False
    active = torch._C._get_dispatch_mode
    return active(_FAKE) is not None or active(_PROXY) is not None

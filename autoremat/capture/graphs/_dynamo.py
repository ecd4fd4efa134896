"""Runs TorchDynamo through its private entry points, which are slow to import."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._dynamo import config, exc, get_recursion_limit, set_recursion_limit
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.decorators import run as without_tracing
from torch._dynamo.eval_frame import reset_code
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch.fx.experimental import recording, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from autoremat.capture.graphs._dynamo_guards import guarding_hooks
from autoremat.capture.graphs._dynamo_logs import without_logs
from autoremat.capture.graphs._dynamo_numbers import numbers_as_inputs
from autoremat.capture.graphs._dynamo_numpy import folding_numpy
from autoremat.capture.graphs._dynamo_patches import (
    PYTHON_RANDOMNESS,
    expect,
    tracing_like_eager,
)
from autoremat.capture.graphs.thread_state import quiet
from autoremat.compat._torch import FakeTensorMode
from autoremat.errors import Untraceable
from autoremat.support.undo import undoing

__all__ = ["PYTHON_RANDOMNESS", "HigherOrderOperator", "expect", "reset_code", "without_tracing"]

# Dynamo wraps its own failures, except those of assertions and of guards on data.
TRACING_ERRORS = (
    *(exc.TorchDynamoException, exc.FailOnRecompileLimitHit),
    *(AssertionError, GuardOnDataDependentSymNode, Untraceable),
)

# Dynamo would print a warning about the backend for these.
FAKE_TENSOR_ERRORS = exc.exceptions_allowed_to_be_fallback

_REPEAT_ERRORS = fake_tensor.log, recording.log, symbolic_shapes.log

_SWITCH = re.compile(
    r"_(enter|exit|set)_|_sdpa_kernel|_backend_from_string|_saved_tensors_hooks_|set_stream"
    r"|_(maybe_)?exchange_device|_\w+_(in|de)crement_nesting"
)

_DEEPEST_STACK = 4000  # Dynamo takes about a hundred frames for each level of submodules
_DEEPEST_C_STACK = 10_000  # a separate limit, which early releases of Python 3.12 set at 1,500

_SETTINGS = {
    "allow_rnn": True,
    "enable_dynamo_decompositions": False,  # they round differently
    "optimize_ddp": False,
    "run_gc_after_compile": False,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # the plan takes the checkpoint's place
    "skip_tensor_guards_with_matching_dict_tags": False,  # a weight may be cast or frozen in place
    "specialize_float": False,
    "suppress_errors": False,
    "trace_autograd_ops": True,
    "trace_numpy": False,  # would replace NumPy's random stream and its rounding
}


@contextlib.contextmanager
def tracing(
    varies: Callable[[str, float], bool], symbolic_sizes: bool, whole: bool = True
) -> Iterator[None]:
    """Surrounds a call that may trace. Other threads' traces wait, and so see none of this.

    `varies` tells which Python numbers to make inputs, from where they are read and their values.
    Unless the step is traced `whole`, what a trace could not follow faithfully is a graph break.
    """
    with (
        compile_lock,
        config.patch({**_SETTINGS, "automatic_dynamic_shapes": symbolic_sizes}),
        quiet("torch._dynamo", _REPEAT_ERRORS),  # its warnings are advice on torch.compile
        tracing_like_eager(whole),
        guarding_hooks(),
        without_logs(),
        numbers_as_inputs(varies),
        folding_numpy() if whole else contextlib.nullcontext(),
        undoing(sys.setrecursionlimit, sys.getrecursionlimit()),
        undoing(set_recursion_limit, c_limit := get_recursion_limit()),
    ):
        set_recursion_limit(max(c_limit, _DEEPEST_C_STACK))
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_STACK))
        yield


def fake_mode() -> FakeTensorMode:
    """The mode of the trace in progress. What is assumed of its sizes becomes a guard."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def cause(error: BaseException) -> BaseException:
    """The error that Dynamo wrapped, or else its own."""
    if isinstance(error, exc.BackendCompilerFailed):
        return error.inner_exception
    wrapped = error.__cause__ or error.__context__
    return wrapped if isinstance(error, exc.InternalTorchDynamoError) and wrapped else error


def traced_frames(error: BaseException) -> Sequence[traceback.FrameSummary]:
    """The frames that Dynamo was tracing when it failed, the innermost last."""
    return getattr(error, "real_stack", None) or ()


def switches_modes(target: Any) -> bool:
    """Whether a node with this target stands for the start or the end of a `with` block."""
    return bool(_SWITCH.match(getattr(target, "__name__", "")))


def python_functions(node: Any) -> list[Any]:
    """The user's functions behind an autograd node that ran, or will run, without being traced."""
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    if backward is None or backward.__module__ != "torch._library.autograd":
        return [backward] if backward else []
    scope = inspect.getclosurevars(backward).nonlocals
    if "orig_backward" in scope:  # the operator takes or returns lists
        scope = inspect.getclosurevars(scope["orig_backward"]).nonlocals
    return [scope["info"]._backward_fn, scope["info"]._setup_context_fn]

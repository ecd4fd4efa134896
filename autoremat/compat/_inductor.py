"""Compiles a graph with Inductor's private entry points, which are slow to import."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.output_code import CompiledFxGraph
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from autoremat.compat._torch import FakeTensorMode, no_autocast
from autoremat.compat.intercept import intercepted

_OPTIONS = {
    "pattern_matcher": False,  # its patterns are about products, which stay outside
    # Tuning a Triton kernel at its first call takes memory that no plan has room for.
    "deterministic": True,
    "triton.autotune_pointwise": False,
}

_TRACKING = functools.reduce(
    operator.or_,
    (
        torch.DispatchKeySet(getattr(torch.DispatchKey, name))
        for name in (
            "ADInplaceOrView",
            "AutogradFunctionality",
            "AutogradOther",
            "AutogradNestedTensor",
        )
    ),
)


def compile_for(
    module: fx.GraphModule, examples: Callable[..., list[Any]], sizes: Sequence[int], writes: bool
) -> tuple[Callable[[Sequence[int]], bool], Callable[..., Any]]:
    """Compile `module` with symbols for `sizes`.

    Returns a function that tells whether the code is valid for other sizes, and the code, which
    takes the module's arguments as one list.
    """
    shapes = ShapeEnv()
    symbols = [_symbolic(size, f"size_{n}", shapes) for n, size in enumerate(sizes)]
    mode = FakeTensorMode(shape_env=shapes)
    with _tracked():
        with mode:
            inputs = examples(*symbols)
        with torch.no_grad(), no_autocast(), tracing(TracingContext(mode)):
            function = (_wrapped if writes else _bare)(module, inputs)
    guards = shapes.produce_guards_expression(symbols, ignore_static=False)
    code = compile(guards or "True", "<guards>", "eval")
    scope, names = dict(SYMPY_INTERP), [f"t{n}" for n in range(len(sizes))]
    return lambda sizes: eval(code, scope, {"L": dict(zip(names, sizes, strict=True))}), function


def _tracked() -> Any:
    """Undoes `_torch.untracked`, under which a region may be the first to call a kernel."""
    core: Any = torch._C
    return core._ForceDispatchKeyGuard(
        core._dispatch_tls_local_include_set(), core._dispatch_tls_local_exclude_set() - _TRACKING
    )


def _wrapped(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    function: Any = compile_fx(module, inputs, config_patches=_OPTIONS)
    return lambda args: function(*args)


def _bare(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor's own function, without AOTAutograd's wrappers and the host time that they take.

    The wrappers have nothing to do for a module that writes no input and returns new tensors.
    """
    graphs = []

    def noting(post_compile: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
        graphs.append(graph)  # whether it was compiled or came from the cache
        post_compile(graph, *args, **kwargs)

    with intercepted(CompiledFxGraph, "post_compile", noting):
        _wrapped(module, inputs)
    return graphs[-1].current_callable


def _symbolic(size: int, name: str, shapes: ShapeEnv) -> Any:
    symbol = shapes.create_symbol(size, LocalSource(name), DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=LocalSource(name))

"""Changes to how Dynamo traces, so that a trace follows the path that eager takes.

Hugging Face models ask whether they are being traced, and if so avoid branching on their masks:
they build a dense one for which eager has no need. So the answer here is no, and a branch on
integer data follows the real value and leaves an `expect` for later calls to check.
"""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import exc, output_graph, symbolic_convert, trace_rules, variables
from torch._dynamo.utils import get_real_value
from torch._dynamo.variables.higher_order_ops import (
    AutogradFunctionApplyVariable,
    CheckpointHigherOrderVariable,
)

from autoremat.capture.graphs._dynamo_numpy import NumpyResult
from autoremat.capture.graphs.purity import names_used, require_pure
from autoremat.compat._torch import version
from autoremat.compat.intercept import intercepted
from autoremat.errors import Untraceable
from autoremat.ir.operators import traits_behind
from autoremat.support.undo import undoing

PYTHON_RANDOMNESS = "it draws from Python's random module"

_ASK_IF_TRACED = {
    "transformers.utils.import_utils.is_tracing",
    "transformers.utils.import_utils.is_torchdynamo_exporting",  # yes in any trace, before 2.14
}
_CHECKS = "transformers.utils.import_utils.torch_compilable_check"
_INSTALLS_HOOKS = "transformers.utils.output_capturing.maybe_install_capturing_hooks"

# Only AOTAutograd loses a `requires_grad_()` inside the graph. Earlier releases have no such check.
_AOT_CHECKS = {"_check_requires_grad_intermediate_outputs"} & vars(output_graph.OutputGraph).keys()

_GRAD_MODE_NAMES = {
    "enable_grad",
    "inference_mode",
    "is_grad_enabled",
    "no_grad",
    "set_grad_enabled",
}

admits_tracing = ContextVar("admits_tracing", default=False)
"""Whether a model that asks if it is being traced is told the truth."""


def expect(condition: torch.Tensor, outcome: bool) -> None:
    """Stands in a graph where the trace followed one side of a branch on `condition`."""


@contextlib.contextmanager
def tracing_like_eager(whole: bool) -> Iterator[None]:
    """Applies this module's patches. Hold Dynamo's lock, since all threads share its tables.

    Only a `whole` step follows branches on data, since only there can a wrong guess be taken back.
    """
    with contextlib.ExitStack() as stack:
        for owner, name, handler in (
            (variables.UserFunctionVariable, "call_function", _call_library),
            (variables.misc.LoggingLoggerVariable, "call_method", _log),
            (variables.RandomVariable, "__init__", _refuse_randomness),
            (variables.user_defined, "call_random_fn", _refuse_randomness),
            (AutogradFunctionApplyVariable, "trace_backward_graph", _trace_backward),
            (variables.TensorVariable, "call_method", _call_tensor_method),
            (trace_rules, "is_callable_allowed", _is_opaque),
            # A trace draws nothing, and Dynamo's rewinding would repeat other threads' draws.
            (torch.random, "set_rng_state", _skip),
            (torch.cuda, "set_rng_state", _skip),
            (random, "setstate", _skip),
        ):
            stack.enter_context(intercepted(owner, name, handler if whole else _breaking(handler)))
        if not whole:
            refuse = _breaking(_refuse_checkpoint)
            stack.enter_context(
                intercepted(CheckpointHigherOrderVariable, "_call_function", refuse)
            )
        for check in _AOT_CHECKS:
            stack.enter_context(intercepted(output_graph.OutputGraph, check, _skip))
        for translator in _translators(symbolic_convert.InstructionTranslatorBase) if whole else ():
            table = translator.dispatch_table
            stack.enter_context(undoing(setattr, translator, "dispatch_table", table))
            translator.dispatch_table = list(map(_following_data, table))
        yield


def _breaking(handler: Any) -> Any:
    """The handler, with a graph break in place of each refusal."""

    def handle(*args: Any, **kwargs: Any) -> Any:
        try:
            return handler(*args, **kwargs)
        except Untraceable as refusal:
            exc.unimplemented(gb_type="autoremat", context="", explanation=str(refusal), hints=[])

    return handle


def _call_library(call: Any, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    name = f"{callee.fn.__module__}.{callee.fn.__name__}"
    if name in _ASK_IF_TRACED and not admits_tracing.get():
        return variables.ConstantVariable.create(False)
    if name == _CHECKS and not admits_tracing.get():
        return call(variables.UserFunctionVariable(_check), translator, args, kwargs)  # type: ignore[arg-type]
    if name == _INSTALLS_HOOKS and not _has_hooks(model := args[0].value):
        callee.fn(model)  # it takes a lock, and is done once for all later calls
        translator.speculation_log.clear()
        raise exc.RestartAnalysis
    return call(callee, translator, args, kwargs)


def _check(cond: Any, msg: Any, error_type: Any = ValueError) -> None:
    """Hugging Face's check as a plain branch. Where it fails, the call is recorded, and raises."""
    holds = cond() if callable(cond) else cond
    if not (holds.all() if isinstance(holds, torch.Tensor) else holds):
        raise ValueError


def _has_hooks(model: Any) -> bool:
    return getattr(model, "_output_capturing_hooks_installed", False)


def _log(call: Any, logger: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
    """What Hugging Face logs only once can be logged now, and left out of the graph."""
    constant = not kwargs and all(argument.is_python_constant() for argument in args)
    if name not in ("warning_once", "info_once") or not constant:
        return call(logger, translator, name, args, kwargs)
    getattr(logger.value, name)(*(argument.as_python_constant() for argument in args))
    return variables.ConstantVariable.create(None)


def _is_opaque(is_allowed_in_graph: Any, value: Any) -> bool:
    """Diffusers puts `allow_in_graph` on its blocks. Dynamo cannot call such a class's methods."""
    is_module_class = isinstance(value, type) and issubclass(value, nn.Module)
    return not is_module_class and is_allowed_in_graph(value)


def _refuse_randomness(*_args: Any, **_kwargs: Any) -> None:
    """Stop the trace at Python's randomness. Dynamo would draw once to trace, and again to run."""
    raise Untraceable(PYTHON_RANDOMNESS)


def _refuse_checkpoint(*_args: Any, **_kwargs: Any) -> None:
    """A segment may run unplanned, and Dynamo's form of a checkpoint then draws new masks."""
    raise Untraceable("it has a checkpoint of its own")


def _call_tensor_method(
    call: Any, tensor: Any, translator: Any, name: str, *rest: Any, **kw: Any
) -> Any:
    if name == "backward":  # a graph would fill `.grad` without running the hooks
        raise Untraceable("it calls `backward()`")
    return _list_constants(call, tensor, translator, name, *rest, **kw)


def _list_constants(
    call: Any, tensor: Any, translator: Any, name: str, *rest: Any, **kw: Any
) -> Any:
    """A list such as `torch.arange(2, x.dim()).tolist()` is known without any data."""
    node = tensor.as_proxy().node
    constant = name == "tolist" and node.target is torch.arange and not node.all_input_nodes
    if not constant or version(node.meta["example_value"]) > 0:
        return call(tensor, translator, name, *rest, **kw)
    numbers = get_real_value(node, translator.output.current_tracer).tolist()
    return variables.base.VariableTracker.build(translator, numbers)


def _skip(*_args: Any, **_kwargs: Any) -> None:
    pass


def _trace_backward(trace: Any, function: Any, translator: Any, ctx: Any, *rest: Any) -> Any:
    stored = translator.output.side_effects.store_attr_mutations.get(ctx, {})
    require_pure(function.bwd_fn, {name: list(_types(x)) for name, x in stored.items()})
    traced = trace(function, translator, ctx, *rest)
    if _GRAD_MODE_NAMES.isdisjoint(names_used(function.bwd_fn)):
        # Dynamo switches gradients off around it, which would cut it out of a second derivative.
        graph = next(part for part in traced if isinstance(part, fx.Graph))
        for switch in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            graph.erase_node(switch)
    return traced


def ignores_create_graph(module: fx.GraphModule) -> bool:
    """Whether the graph has a custom backward that was traced for gradients being off."""
    apply, switch = torch.ops.higher_order.autograd_function_apply, torch._C._set_grad_enabled
    return any(
        getattr(part, node.args[1].target).graph.find_nodes(op="call_function", target=switch)
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.find_nodes(op="call_function", target=apply)
    )


def _types(variable: Any) -> Iterator[type]:
    """The classes in what a `ctx` holds. A list that `forward` made is no one else's to change."""
    kind = variable.python_type()
    if issubclass(kind, tuple) or (kind is list and variable.source is None):
        for item in getattr(variable, "items", ()):
            yield from _types(item)
    else:
        yield kind


def _translators(base: Any) -> list[Any]:
    return [base, *(each for child in base.__subclasses__() for each in _translators(child))]


def _following_data(handler: Any) -> Any:
    if "generic_jump" not in getattr(handler, "__qualname__", ""):
        return handler

    def jump(translator: Any, instruction: Any) -> None:
        condition = translator.stack[-1].realize()
        depth, outcome = len(translator.stack), _outcome(condition, translator.output)
        if outcome is not None:
            translator.stack[-1] = variables.ConstantVariable.create(outcome)
        handler(translator, instruction)
        keeps_operand = instruction.opname.endswith("OR_POP") and len(translator.stack) == depth
        if outcome is not None and keeps_operand:
            translator.stack[-1] = condition

    return jump


def _outcome(condition: Any, output: Any) -> bool | None:
    """Which way a branch goes, if it is one that Dynamo could not follow by itself."""
    if isinstance(condition, NumpyResult):
        return bool(condition.result)
    node = condition.as_proxy().node if condition.is_tensor() else None
    if node is None or (sizes := _sizes_of_integer_data(node)) is None:
        return None
    output.current_tracer.real_value_cache.update(sizes)
    outcome = operator.truth(get_real_value(node, output.current_tracer))
    output.create_proxy("call_function", expect, (condition.as_proxy(), outcome), {})
    return outcome


def _sizes_of_integer_data(condition: fx.Node) -> dict[fx.Node, Any] | None:
    """The sizes that a node reads, if it comes from masks, ids and sizes alone, by calls that are
    safe to run now.

    Those sizes are known without computing the tensors from which they were read.
    """
    pending, seen, sizes = [condition], {condition}, {}
    while pending:
        node = pending.pop()
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt | torch.SymFloat) and example.node.hint is not None:
            sizes[node] = example.node.hint
            continue
        if node.op != "placeholder" and any(x.may_draw for x in traits_behind(node.target)):
            return None
        if isinstance(example, torch.Tensor):
            changed = node.op != "placeholder" and version(example) > 0
            if changed or example.is_floating_point():
                return None
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return sizes

"""Every private TorchDynamo name in use. Apart from `_torch`, as it is slow to load."""

from __future__ import annotations

import contextlib
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, exc, symbolic_convert, variables
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import _is_in_optimized_module as is_tracing
from torch._dynamo.eval_frame import reset_code
from torch._dynamo.exc import RecompileError
from torch._dynamo.utils import get_real_value
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor

from autoremat._torch import FakeTensorMode, version
from autoremat.errors import Untraceable

__all__ = ["HigherOrderOperator", "RecompileError", "is_tracing", "reset_code"]

# Dynamo wraps its own failures, except those of assertions.
TRACING_ERRORS = exc.TorchDynamoException, exc.FailOnRecompileLimitHit, AssertionError, Untraceable

_ASKS_IF_TRACED = "transformers.utils.import_utils.is_tracing"

_admits_tracing = ContextVar("admits_tracing", default=False)

_SETTINGS = {
    "allow_rnn": True,
    "enable_dynamo_decompositions": False,  # they round differently
    "optimize_ddp": False,
    "recompile_limit": 64,  # the caller has a lower limit of its own
    "run_gc_after_compile": False,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # the plan takes the checkpoint's place
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # a weight may be cast or frozen in place
    "specialize_float": True,
    "suppress_errors": False,
    "trace_numpy": False,  # would replace NumPy's random stream and its rounding
}


def settings(may_trace: bool) -> Any:
    """Dynamo's configuration around one call."""
    return config.patch({**_SETTINGS, "error_on_recompile": not may_trace})


def fake_mode() -> FakeTensorMode:
    """The mode of the trace in progress. What is assumed of its sizes becomes a guard."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode


def refuse_python_randomness() -> None:
    """For a backend to call. Dynamo draws ahead of the graph, and on a failed trace draws twice."""
    if symbolic_convert.InstructionTranslator.current_tx().output.random_calls:
        _no_random()


def cause(error: Exception) -> BaseException:
    """The error that a backend raised, or else Dynamo's own."""
    return error.inner_exception if isinstance(error, exc.BackendCompilerFailed) else error


def user_line(error: BaseException) -> str:
    """Where in the user's code a trace failed, if Dynamo knows."""
    stack = getattr(error, "real_stack", None)
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else ""


def expect(condition: torch.Tensor, outcome: bool) -> None:
    """Stands in a graph where the trace followed one side of a branch on `condition`."""


@contextlib.contextmanager
def tracing_like_eager() -> Iterator[None]:
    """Make Dynamo follow the path that eager takes. Other threads' traces wait meanwhile.

    Hugging Face models ask whether they are being traced, and if so avoid branching on their masks:
    they build a dense one for which eager has no need. So the answer here is no, and a branch on
    integer data follows the real value and leaves an `expect` for later calls to check.
    """
    function = variables.UserFunctionVariable
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")  # advice on torch.compile
        stack.enter_context(mock.patch.object(fake_tensor.log, "disabled", True))  # bad input
        denying = _denying_the_trace(function.call_function)
        stack.enter_context(mock.patch.object(function, "call_function", denying))
        logger = variables.misc.LoggingLoggerVariable
        stack.enter_context(mock.patch.object(logger, "call_method", _logging(logger.call_method)))
        stack.enter_context(mock.patch.object(variables.RandomVariable, "__init__", _no_random))
        for translator in _translators(symbolic_convert.InstructionTranslatorBase):
            table = [_following_data(handler) for handler in translator.dispatch_table]
            stack.enter_context(mock.patch.object(translator, "dispatch_table", table))
        yield


def _denying_the_trace(call_function: Any) -> Any:
    admitted = _admits_tracing.get()

    def call(callee: Any, *args: Any, **kwargs: Any) -> Any:
        function = callee.fn
        if f"{function.__module__}.{function.__name__}" == _ASKS_IF_TRACED and not admitted:
            return variables.ConstantVariable.create(False)
        return call_function(callee, *args, **kwargs)

    return call


def _logging(call_method: Any) -> Any:
    """What Hugging Face logs only once can be logged now, and left out of the graph."""

    def call(logger: Any, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
        constant = not kwargs and all(argument.is_python_constant() for argument in args)
        if name not in ("warning_once", "info_once") or not constant:
            return call_method(logger, translator, name, args, kwargs)
        getattr(logger.value, name)(*(argument.as_python_constant() for argument in args))
        return variables.ConstantVariable.create(None)

    return call


def _no_random(*_args: Any, **_kwargs: Any) -> None:
    raise Untraceable("it draws from Python's random module")


def _translators(base: Any) -> list[Any]:
    return [base, *(each for child in base.__subclasses__() for each in _translators(child))]


def _following_data(handler: Any) -> Any:
    if "generic_jump" not in getattr(handler, "__qualname__", ""):
        return handler

    def jump(translator: Any, instruction: Any) -> None:
        condition = translator.stack[-1].realize()
        keeps_operand = instruction.opname.endswith("OR_POP")
        node = condition.as_proxy().node if condition.is_tensor() else None
        if node is not None and (sizes := _sizes_of_integer_data(node)) is not None:
            output = translator.output
            output.current_tracer.real_value_cache.update(sizes)
            outcome = operator.truth(get_real_value(node, output.current_tracer))
            output.create_proxy("call_function", expect, (condition.as_proxy(), outcome), {})
            depth = len(translator.stack)
            translator.stack[-1] = variables.ConstantVariable.create(outcome)
            handler(translator, instruction)
            if keeps_operand and len(translator.stack) == depth:
                translator.stack[-1] = condition
        else:
            handler(translator, instruction)

    return jump


def _sizes_of_integer_data(condition: fx.Node) -> dict[fx.Node, int] | None:
    """If a node comes from masks, ids and sizes alone, by steps that can safely run now, the sizes.

    Those are known without computing the tensors from which they were read.
    """
    pending, seen, sizes = [condition], {condition}, {}
    while pending:
        node = pending.pop()
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt) and example.node.hint is not None:
            sizes[node] = int(example.node.hint)
            continue
        if "rand" in node.name:
            return None
        if isinstance(example, torch.Tensor):
            changed = node.op != "placeholder" and version(example) > 0
            if changed or example.is_floating_point():
                return None
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return sizes


@contextlib.contextmanager
def exporting(any_data: bool) -> Iterator[None]:
    """Leave messages out of the traces made here. With `any_data`, a model that asks whether it is
    traced is told the truth, and so takes the path that suits any mask."""
    messages = {print, warnings.warn, *filter(callable, vars(logging.Logger).values())}
    admitted = _admits_tracing.set(any_data)
    try:
        with config.patch(ignore_logger_methods=messages):
            yield
    finally:
        _admits_tracing.reset(admitted)


def model_error(error: BaseException) -> BaseException | None:
    """What an operator raised to fail a trace, if it is no error of Dynamo's own."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return error if type(error) in (IndexError, RuntimeError, TypeError, ValueError) else None


def mark_varying(tensor: torch.Tensor, dim: int) -> None:
    """Trace this size as a symbol, unless the model turns out to need a number."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def assuming_nothing() -> Any:
    """A context in which reading a symbolic size as a number does not fix it for the trace."""
    shapes: Any = fake_mode().shape_env
    return shapes.suppress_guards()


def size_guard(sizes: Sequence[torch.SymInt]) -> Callable[[int], bool]:
    """For a backend to call last. Tells whether its trace holds if all `sizes` are some number."""
    shapes: Any = fake_mode().shape_env
    guard = shapes.produce_guards_expression(sizes, guards=shapes.get_pruned_guards(sizes))
    code = compile(guard or "True", "<guard>", "eval")
    return lambda number: shapes.evaluate_guards_expression(code, [number] * len(sizes))


def assignments() -> Iterator[tuple[str, Any, Any]]:
    """For a backend to call. Each attribute and item that the traced code rebinds, as its name, its
    old value, and its new one: a constant, a tensor's node, or else an object of Dynamo's."""
    effects = symbolic_convert.InstructionTranslator.current_tx().output.side_effects
    for owner in effects.keepalive:
        variable: Any = effects.id_to_variable.get(id(owner))
        if variable is None or variable.source is None or not effects.is_modified(variable):
            continue
        stores: Any = effects.store_attr_mutations.get(variable, {})
        before = {name: getattr(owner, name, None) for name in stores}
        if isinstance(owner, dict) and isinstance(variable, variables.ConstDictVariable):
            items = variable.items.items()
            stores = {k.vt.as_python_constant(): v for k, v in items if v.source is None}
            before = owner
        for name, new in stores.items():
            known = new.as_python_constant() if new.is_python_constant() else new
            yield str(name), before.get(name), new.as_proxy().node if new.is_tensor() else known


def was_read(attribute: str) -> bool:
    """For a backend to call. Whether the trace depends on an attribute of this name."""
    guards = symbolic_convert.InstructionTranslator.current_tx().output.guards
    return any(guard.name.endswith(f".{attribute}") for guard in guards)

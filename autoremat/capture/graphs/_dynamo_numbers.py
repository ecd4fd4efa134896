"""Makes a Python number that changes between calls an input of Dynamo's graph.

Left to itself, Dynamo fixes the integers of modules and globals, passes floats as tensors, and lets
SymPy rearrange arithmetic on them, so that `x * 0.1 * 3` would round as `x * 0.3` does. Here every
number that has been seen with two values is a symbol, and arithmetic on floats stays as written.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import GraphArg, VariableBuilder
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, TrackedFake

from autoremat.compat._torch import symbol
from autoremat.compat.intercept import intercepted

_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}

# The functions from floats to a float that PyTorch has no symbolic form of.
_MATH = {
    *(math.acosh, math.asinh, math.atan2, math.atanh, math.copysign, math.erf, math.erfc),
    *(math.exp, math.expm1, math.fabs, math.fmod, math.lgamma, math.log, math.log10, math.log1p),
    math.pow,
}


@contextlib.contextmanager
def numbers_as_inputs(varies: Callable[[str, float], bool]) -> Iterator[None]:
    """`varies` is asked about each number that the trace reads, and where it reads it from."""
    handler: Any
    with contextlib.ExitStack() as stack:
        for owner, name, handler in (
            (VariableBuilder, "_wrap", functools.partial(_wrap, varies)),
            (OutputGraph, "remove_unused_graphargs", _keeping_symbols),
            (variables.TorchInGraphFunctionVariable, "call_function", _call_math),
            *((SymNode, name, functools.partial(_arithmetic, name)) for name in _OPERATORS),
        ):
            stack.enter_context(intercepted(owner, name, handler))
        yield


def _wrap(varies: Callable[[str, float], bool], wrap: Any, builder: Any, value: Any) -> Any:
    if type(value) not in (int, float):
        return wrap(builder, value)
    name, inputs = builder.source.name, builder.tx.output.unspec_variable_map
    if not varies(name, value) or not abs(value) < math.inf:
        builder.install_guards(GuardBuilder.CONSTANT_MATCH)
        return variables.ConstantVariable.create(value, source=builder.source)
    if name not in inputs:
        inputs[name] = _new_input(builder, value)
    return inputs[name]


def _new_input(builder: Any, value: float) -> Any:
    output, source = builder.tx.output, builder.source
    shapes = output.shape_env
    create = shapes.create_symintnode if type(value) is int else shapes.create_symfloatnode
    name = shapes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
    number = create(name, hint=value, source=source)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    output.tracked_fakes.append(TrackedFake(number, source, None))
    identifier = re.sub(r"\W+", "_", source.name)
    proxy = output.root_tracer.create_graph_input(identifier, type(number), number, source=source)
    output.root_tracer.bound_symbols[name] = proxy
    proxy.node.meta["grapharg"] = GraphArg(source, number, False, None, False, number)
    return variables.SymNodeVariable(proxy, number, source=source)


def _keeping_symbols(remove_unused: Any, output: Any) -> None:
    """Keeps every size an input of the graph. Where sizes prove equal, Dynamo may drop the one that
    the others are now named after."""
    examples = ((node, node.meta["example_value"]) for node in output.placeholders)
    named = [n for n, x in examples if isinstance(x, torch.SymInt) and symbol(x) == x.node.expr]
    user = output.graph.call_function(tuple, (named,))
    remove_unused(output)
    output.graph.erase_node(user)


class PythonCall(sympy.Function):
    """A call of `function` on numbers, which SymPy can evaluate and cannot rearrange."""

    function: Callable[..., float]
    template: str
    is_real = True

    @classmethod
    def eval(cls, *args: sympy.Expr) -> sympy.Float | None:
        known = all(each.is_Number for each in args)
        return sympy.Float(cls.function(*map(float, args))) if known else None

    def _sympystr(self, printer: Any) -> str:
        """The source of a guard."""
        return self.template.format(*(f"({printer.doprint(each)})" for each in self.args))

    _torch_sympystr = _sympystr


@functools.cache
def _python_call(function: Callable[..., float], arity: int) -> type[PythonCall]:
    name = function.__name__
    if name in _OPERATORS:
        template = f"({{}} {_OPERATORS[name]} {{}})"
    else:
        template = f"math.{name}({', '.join(['{}'] * arity)})"
    # The rule by which PyTorch bounds the result. For a tangent or a power it assumes nothing.
    bounds = name if name in ("add", "mul") else ("tan", "pow")[arity - 1]
    fields = {"function": function, "template": template, "_torch_handler_name": bounds}
    return type(f"python_{name}", (PythonCall,), fields)


def _symbolic(function: Callable[..., float], *operands: SymNode) -> SymNode:
    hints: list[Any] = [each.hint for each in operands]
    expression = _python_call(function, len(operands))(*(each.expr for each in operands))
    hint = None if None in hints else function(*hints)
    return SymNode(expression, operands[0].shape_env, float, hint)


def _arithmetic(name: str, original: Any, left: SymNode, right: SymNode) -> SymNode:
    if float not in (left.pytype, right.pytype):
        return original(left, right)
    return _symbolic(getattr(operator, name), left, right)


def _call_math(call: Any, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    symbolic = any(isinstance(each, variables.SymNodeVariable) for each in args)
    if not symbolic or kwargs or callee.value not in _MATH:
        return call(callee, translator, args, kwargs)
    operands = callee.value.__name__, *(each.as_proxy() for each in args)
    proxy = translator.output.create_proxy("call_function", _math, operands, {})
    return variables.SymNodeVariable.create(translator, proxy)


def _math(name: str, *operands: Any) -> Any:
    """`math.<name>` of numbers, which may be symbols."""
    floats = list(map(torch.sym_float, operands))
    known = next((each.node for each in floats if isinstance(each, torch.SymFloat)), None)
    if known is None:
        return getattr(math, name)(*operands)
    nodes = (known.wrap_float(each) if type(each) is float else each.node for each in floats)
    return torch.SymFloat(_symbolic(getattr(math, name), *nodes))

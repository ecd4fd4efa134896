"""Lets a trace follow NumPy's arithmetic on plain numbers, as in `x / np.sqrt(width)`.

Dynamo's own support would run it as PyTorch operators, which round differently. Here NumPy itself
runs while the step is traced, and the result is a constant. Any other use of NumPy, such as drawing
random numbers or reading a tensor, still stops the trace.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch._dynamo import variables
from torch._dynamo.utils import guard_if_dyn

from autoremat.compat.intercept import intercepted
from autoremat.errors import Untraceable

_REFUSAL = "it computes with NumPy"

# These depend on their arguments alone, as every ufunc does.
_REDUCTIONS = "all any clip cumprod cumsum max mean min prod round sum"
_FUNCTIONS = [getattr(np, x) for x in f"{_REDUCTIONS} arange array asarray linspace where".split()]
_METHODS = {*_REDUCTIONS.split(), "astype", "item", "tolist"}
_ARITHMETIC = "add", "and", "floordiv", "mod", "mul", "or", "pow", "sub", "truediv"
_BUILTINS = {
    *(getattr(operator, f"__{form}{name}__") for name in _ARITHMETIC for form in ("", "i")),
    *(getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")),
    *(operator.getitem, operator.invert, operator.neg),
    *(abs, isinstance, len, tuple),
}


class _Computed:
    """What Dynamo holds in place of a value that NumPy has computed."""

    result: Any

    def call_method(self, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _METHODS:
            return super().call_method(translator, name, args, kwargs)  # type: ignore[misc]
        return _folded(getattr(self.result, name), translator, args, kwargs)


class _Scalar(_Computed, variables.ConstantVariable):
    """To PyTorch's operators it is a Python number."""

    def __init__(self, result: np.generic, value: Any = None, **options: Any) -> None:
        super().__init__(result.item(), **options)
        self.result = result


class _Array(_Computed, variables.VariableTracker):
    def __init__(self, result: Any, **options: Any) -> None:
        super().__init__(**options)
        self.result = result


@contextlib.contextmanager
def folding_numpy() -> Iterator[None]:
    with (
        intercepted(variables.NumpyVariable, "call_function", _call_numpy),
        intercepted(variables.BuiltinVariable, "_make_handler", _builtin_handler),
    ):
        yield


def _call_numpy(call: Any, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(callee.value, np.ufunc) or any(callee.value is x for x in _FUNCTIONS):
        return _folded(callee.value, translator, args, kwargs)
    return call(callee, translator, args, kwargs)


def _builtin_handler(make: Any, *request: Any) -> Any:
    """Dynamo asks once for each builtin and each combination of its arguments' classes."""
    function, kinds, has_kwargs = request[-3:]  # it may be called as a method
    usual = make(function, kinds, has_kwargs)
    if function not in _BUILTINS or not any(issubclass(kind, _Computed) for kind in kinds):
        return usual

    def handle(translator: Any, args: Any, kwargs: Any) -> Any:
        is_traced = any(x.is_tensor() or isinstance(x, variables.SymNodeVariable) for x in args)
        if is_traced or not isinstance(args[0], _Computed | variables.ConstantVariable):
            return usual(translator, args, kwargs)
        return _folded(function, translator, args, kwargs)

    return handle


def _folded(function: Callable[..., Any], translator: Any, args: Any, kwargs: Any) -> Any:
    values, named = list(map(_value, args)), {name: _value(x) for name, x in kwargs.items()}
    try:
        result = function(*values, **named)
    except Exception as error:  # the recorded step raises it again, where the user can catch it
        raise Untraceable(_REFUSAL) from error
    return _tracked(result, translator)


def _tracked(result: Any, translator: Any) -> Any:
    if type(result) is tuple:
        return variables.TupleVariable([_tracked(item, translator) for item in result])
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # Dynamo could not undo a write
        return _Array(result)
    if isinstance(result, np.generic):
        return _Scalar(result)
    return variables.VariableTracker.build(translator, result)


def _value(tracked: Any) -> Any:
    """A symbolic size becomes a constant, which Dynamo then guards."""
    tracked = tracked.realize()
    if isinstance(tracked, _Computed):
        return tracked.result
    if isinstance(tracked, variables.ListVariable | variables.TupleVariable):
        return tracked.python_type()(map(_value, tracked.items))
    if not (tracked.is_python_constant() or isinstance(tracked, variables.SymNodeVariable)):
        raise Untraceable(_REFUSAL)
    return guard_if_dyn(tracked)

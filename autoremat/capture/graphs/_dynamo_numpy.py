"""Lets a trace follow NumPy's arithmetic on plain numbers, as in `x / np.sqrt(width)`.

Dynamo's own support would run it as PyTorch operators, which round differently. Here NumPy itself
runs while the step is traced. Its results are opaque to Dynamo, and so any use of them that is not
listed here stops the trace. So does drawing random numbers, or reading a tensor.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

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
_IN_PLACE = {getattr(operator, f"__i{name}__") for name in _ARITHMETIC}
_OPERATORS = _IN_PLACE | {
    *(getattr(operator, f"__{name}__") for name in _ARITHMETIC),
    *(getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne", "getitem")),
}
_BUILTINS = {
    *(operator.invert, operator.neg, operator.not_),
    *(abs, bool, float, int, isinstance, len, max, min, range, round, tuple),
}

_LIKE_PYTHONS = np.float64, np.int64
"""The scalars that a tensor's operators treat exactly as they do Python's numbers."""


class NumpyResult(variables.VariableTracker):
    """What Dynamo holds in place of a scalar or an array that NumPy has computed."""

    def __init__(self, result: Any, **options: Any) -> None:
        super().__init__(**options)
        self.result = result

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _METHODS:
            raise Untraceable(_REFUSAL)
        return _folded(getattr(self.result, name), tx, args, kwargs)

    def hash_impl(self, tx: Any) -> NoReturn:
        """Dynamo would look it up in a dict by its identity."""
        raise Untraceable(_REFUSAL)

    def as_proxy(self) -> int:
        """As an argument of a torch function. `torch.tensor` would tell any other type apart."""
        if type(self.result) is not np.int64:
            raise Untraceable(_REFUSAL)
        return int(self.result)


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
    if NumpyResult not in kinds:
        return make(function, kinds, has_kwargs)

    def handle(translator: Any, args: Any, kwargs: Any) -> Any:
        changes_list = function in _IN_PLACE and isinstance(args[0], variables.ListVariable)
        if changes_list or function not in _BUILTINS | _OPERATORS:
            raise Untraceable(_REFUSAL)
        takes_index = function is operator.getitem and not isinstance(args[0], NumpyResult)
        if function in _BUILTINS or not (takes_index or any(x.is_tensor() for x in args)):
            return _folded(function, translator, args, kwargs)
        builtin = variables.BuiltinVariable(function)
        return builtin.call_function(translator, list(map(_as_number, args)), kwargs)

    return handle


def _as_number(tracked: Any) -> Any:
    if not isinstance(tracked, NumpyResult):
        return tracked
    if type(tracked.result) not in _LIKE_PYTHONS:
        raise Untraceable(_REFUSAL)
    return variables.ConstantVariable.create(tracked.result.item())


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
    if isinstance(result, np.ndarray | np.generic):
        return NumpyResult(result)
    return variables.VariableTracker.build(translator, result)


def _value(tracked: Any) -> Any:
    """A symbolic size becomes a constant, which Dynamo then guards."""
    tracked = tracked.realize()
    if isinstance(tracked, NumpyResult):
        return tracked.result
    if isinstance(tracked, variables.ListVariable | variables.TupleVariable):
        return tracked.python_type()(map(_value, tracked.items))
    if not (tracked.is_python_constant() or isinstance(tracked, variables.SymNodeVariable)):
        raise Untraceable(_REFUSAL)
    return guard_if_dyn(tracked)

"""Says why a step does not trace, in terms of the user's code."""

from __future__ import annotations

import inspect
import logging
import re
import sys
from typing import Any

from autoremat.capture.graphs import _dynamo
from autoremat.errors import Untraceable

READS_VALUES = "it reads a tensor's values as Python numbers, as `.item()` does"

_NOT_THE_USERS = "torch", "autoremat", *sys.stdlib_module_names

# By words in the first line of Dynamo's message. The first match counts.
_REASONS = {
    r"data.dependent (branch|jump|assert)": "it branches on the values in a tensor",
    r"\bitem\b|tolist|data.dependent|could not guard": READS_VALUES,
    r"dynamic shape operator": "the size of a tensor depends on the data",
    r"numpy": "it computes with NumPy",
    r"graph_break": "it asks for a graph break",
    r"disable": "it calls a function for which `torch.compile` is disabled",
    r"logg": "it logs a message",
    r"hook": "it registers a hook",
    r"subclass|torch_function|sparse|nested": "it computes with a special kind of tensor",
    r"autograd\.function|higherorder|\bhop\b": (
        "a custom autograd function, or a function given to an operator, has side effects"
    ),
    r"backward|autograd\.grad": "it runs a backward pass of its own",
    r"context manager": "it enters a `with` block that cannot be traced",
    r"observed exception|fake tensors": "it raises an error when run without data",
}

# By words anywhere in the message, which names the function that was called.
_CALLS = {
    r"qualname: Random\.": _dynamo.PYTHON_RANDOMNESS,
    r"builtin operator `print`|builtin print": "it prints",
    r"no fake impl|not support running with fake|Cannot access data pointer": (
        "it calls an extension operator that has no fake kernel"
    ),
    r"C/C\+\+ .*extension|Python builtin": "it calls a function that is not written in Python",
}

_DEFAULT = "it runs Python that cannot be traced"


def reason(error: BaseException) -> str:
    """A clause such as "it prints (train.py:12)"."""
    cause = _dynamo.cause(error)
    if isinstance(cause, Untraceable):
        clause = str(cause).partition("\n")[0]  # Dynamo appends a traceback
    elif any(frame.filename == logging.__file__ for frame in _dynamo.traced_frames(cause)):
        clause = _REASONS["logg"]
    else:
        clause = _in_plain_words(str(cause))
    place = _place(cause) or _place(error)
    return clause if not place or clause.endswith(")") else f"{clause} ({place})"


def needs_data(error: Exception) -> str:
    """The reason for an error from running the graph, or its backward, on fake tensors."""
    func = getattr(error, "func", None)
    return f"{operator_name(func) if func else 'an operator'} cannot run without real data"


def operator_name(func: Any) -> str:
    return f"`{func.name().removeprefix('aten::').partition('.')[0]}`"


def _in_plain_words(message: str) -> str:
    headline = message.strip().partition("\n")[0]
    for table, text in ((_CALLS, message), (_REASONS, headline)):
        for pattern, clause in table.items():
            if re.search(pattern, text, re.IGNORECASE):
                return clause
    return _DEFAULT


def _place(error: BaseException) -> str:
    frames = _dynamo.traced_frames(error)
    own = (frame for frame in reversed(frames) if _package(frame.filename) not in _NOT_THE_USERS)
    return next((f"{frame.filename}:{frame.lineno}" for frame in own), "")


def _package(filename: str) -> str:
    modules = (vars(each) for each in list(sys.modules.values()) if inspect.ismodule(each))
    name = next((each["__name__"] for each in modules if each.get("__file__") == filename), "")
    return name.partition(".")[0]

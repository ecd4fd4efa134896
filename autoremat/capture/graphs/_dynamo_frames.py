"""Runs a function under TorchDynamo with graph breaks allowed, and hands over each graph's calls.

Dynamo keeps these graphs on the code of the user's functions, where all models share them. So a
`Segment` refers to no model, and finds the listener of the running call through a context variable.
"""

from __future__ import annotations

import contextlib
import logging
import os
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, convert_frame, symbolic_convert
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from autoremat.capture.graphs import _dynamo
from autoremat.capture.graphs.frozen_weights import FrozenWeights
from autoremat.capture.graphs.thread_state import quiet
from autoremat.compat import _torch
from autoremat.support.undo import undoing

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[2]
_CALL_SUBMODULES = {str(_PACKAGE / x) for x in ("run/forward.py", "compat/_modules.py")}

# A layer that reads its own index, as one with a cache does, has a graph of its own.
_LIMITS = {"recompile_limit": 256, "accumulated_recompile_limit": 1024}
_ADVISERS = convert_frame.log, logging.getLogger("torch._dynamo.variables.tensor")


@dataclass(frozen=True, eq=False)
class Segment:
    """The graph of the code between two graph breaks."""

    module: fx.GraphModule
    place: types.CodeType
    """Where it starts. The graphs for other sizes of the same code share this."""


class Listener(Protocol):
    """What `call_in_segments` asks whether to trace, and hands each graph's calls to."""

    def may_trace(self) -> bool:
        """Whether code that has no graph yet should get one now."""

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each trace."""

    def run(self, segment: Segment, inputs: Sequence[Any]) -> Sequence[Any]:
        """Called in place of the graph."""


_listener: ContextVar[Listener] = ContextVar("listener")
_failed: ContextVar[set[types.CodeType]] = ContextVar("failed")
"""The code whose trace has raised an error during the running call."""


def call_in_segments(
    listener: Listener, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """`function(*args, **kwargs)`. The Python between its graphs runs once, as it is written."""
    failed: set[types.CodeType] = set()
    with (
        undoing(_listener.reset, _listener.set(listener)),
        undoing(_failed.reset, _failed.set(failed)),
    ):
        output = _call(function, args, kwargs)
    for code in failed:  # the call was valid, so the fault was the trace's and would come again
        skip_code(code)
    return output


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """No other Python function may be called while Dynamo watches, or it would be traced."""
    before = set_eval_frame(None)
    try:
        set_eval_frame(_converter)
        return function(*args, **kwargs)
    finally:
        set_eval_frame(before)


def _backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    weights = FrozenWeights(module, examples)
    segment = Segment(weights.module, symbolic_convert.InstructionTranslator.current_tx().f_code)
    return lambda *inputs: _listener.get().run(segment, weights.plain(inputs))


class _Converter(convert_frame.CatchErrorsWrapper):
    """Dynamo calls it with each frame for which it has no graph."""

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code, listener = frame.f_code, _listener.get()
        if code.co_filename.startswith(f"{_PACKAGE}{os.sep}"):
            if code.co_qualname.startswith("Site."):
                return ConvertFrameReturn()
            if code.co_filename not in _CALL_SUBMODULES:
                return _with_all_that_it_calls(always=True)
        if not listener.may_trace():
            return _with_all_that_it_calls(always=False)
        if code in _failed.get():
            return ConvertFrameReturn(apply_to_code=False)
        with (
            listener.tracing(),
            _torch.only_modes([]),
            _dynamo.tracing(lambda *_: False, symbolic_sizes=True, whole=False),
            config.patch(_LIMITS),
            quiet("torch._dynamo", _ADVISERS),
        ):
            try:
                return super().__call__(frame, cache_entry, frame_state)
            except _dynamo.TRACING_ERRORS:  # if the code itself is at fault, it now raises
                log.debug("%s runs as it is written", code.co_qualname, exc_info=True)
                _failed.get().add(code)
                return ConvertFrameReturn(apply_to_code=False)


def _with_all_that_it_calls(always: bool) -> ConvertFrameReturn:
    """Tells Dynamo to skip a frame and its callees, this once or `always`."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(strategy, apply_to_code=always)


_converter: Any = _Converter(convert_frame.convert_frame(_backend, Hooks()), Hooks())

"""A whole training step as one list of calls."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from autoremat.errors import Untraceable
from autoremat.ir.calls import Call, Evaluate, Ref, Size, Value, free_symbols, map_operands


@dataclass(frozen=True)
class Marker:
    """The `func` of a call that marks a point in the step, and runs no kernel."""

    name: str


INCOMING = Marker("incoming gradient")
"""Makes the gradient of the output whose index is its first argument.

Any further arguments are the gradients that the step itself sends to that output. The backward pass
stops here, for autograd to add them up and call the output's hooks."""

EXPECT = Marker("expected branch")
"""States that its first argument has the truth value of its second, as it had when traced."""


@dataclass(eq=False)
class Stretch:
    """The `func` of a call that stands for code which runs as a whole, such as an autograd node.

    The call's arguments are what the code needs, and its outputs are what the code leaves behind.
    """

    name: str
    _: KW_ONLY
    calls: list[tuple[Call, int]] = field(default_factory=list)
    """The operators inside, each with the new bytes that exist while it runs."""
    guessed_bytes: int = 0
    """Temporaries that no call accounts for."""


@dataclass(frozen=True)
class Observed:
    """What is known of a step whose calls the user's Python and autograd make, on a tape.

    Its values have the sizes of real storages. A plan can recompute during the backward pass, and
    cannot change how a call runs the first time.
    """

    pinned: frozenset[Call]
    """The forward calls that must not run again."""
    beside_bytes: Mapping[Call, int]
    """Memory that is held while a call runs, and is none of the step's values."""
    standing_bytes: int
    """The same for the whole step."""


@dataclass(frozen=True, eq=False)
class Step:
    """Forward calls and then backward calls. Passes take one step and return another."""

    inputs: tuple[Value | sympy.Symbol | None, ...]
    """One for each placeholder of the graph: a tensor, a size, or a size that became constant."""
    input_names: tuple[str, ...]
    """Distinct identifiers, for generated code."""
    calls: tuple[Call, ...]
    outputs: tuple[Any, ...] = ()
    gradients: Mapping[int, Ref] = field(default_factory=dict)
    """The gradient of each input that gets one, by its index in `inputs`."""
    released: frozenset[int] = frozenset()
    """The inputs whose gradients a hook frees as soon as it gets them."""
    unheld: frozenset[int] = frozenset()
    """The outputs that the caller drops before backward, as `model(...).loss` drops a cache."""
    bystanders: tuple[int, ...] = ()
    """Differentiable outputs from which no gradient is expected, such as logits beside a loss."""
    constants: Mapping[Value, Tensor] = field(default_factory=dict)
    parameters: frozenset[Value] = frozenset()
    saved: frozenset[Value] = frozenset()
    """What eager's backward pass reads."""
    rederived_from: frozenset[Value] = frozenset()
    """The inputs from which backward calls compute values of the forward pass once more."""
    notes: tuple[str, ...] = ()
    assumptions: tuple[sympy.Basic, ...] = ()
    """Relations between sizes on which a pass relied. The step is right only where they hold."""
    observed: Observed | None = None
    """None if generated code runs the step."""

    @property
    def results(self) -> list[Value]:
        """The storages that outlive the step."""
        refs = [x for x in (*self.outputs, *self.gradients.values()) if type(x) is Ref]
        return list(dict.fromkeys(ref.value for ref in refs if not ref.value.external))

    @property
    def let_go(self) -> list[Value]:
        """The results that only `unheld` outputs use, and that can be freed after forward."""
        held = [x for at, x in enumerate(self.outputs) if at not in self.unheld]
        lasting = set(replace(self, outputs=tuple(held)).results)
        return [value for value in self.results if value not in lasting]

    @property
    def branches(self) -> list[tuple[Ref, bool]]:
        """For each branch on data, its condition and the outcome that the trace followed."""
        return [(call.args[0], call.args[1]) for call in self.calls if call.func is EXPECT]

    @property
    def device(self) -> torch.device:
        """Where the step computes. A few scalars on the host do not count."""
        devices = {value.layout.device for call in self.calls for value in call.makes}
        accelerators = {device for device in devices if device.type != "cpu"}
        if len(accelerators) > 1:
            raise Untraceable("it computes on several devices")
        return accelerators.pop() if accelerators else torch.device("cpu")

    @property
    def size_symbols(self) -> set[sympy.Symbol]:
        """The symbols on which the layout of some tensor depends."""
        layouts = {ref.layout for call in self.calls for ref in call.refs}
        layouts |= {value.layout for call in self.calls for value in call.makes}
        return free_symbols(list(layouts))

    def with_calls(self, calls: Iterable[Call]) -> Step:
        return replace(self, calls=tuple(calls))


@dataclass(frozen=True, eq=False)
class Loop:
    """The `func` of a call that runs `body` on one chunk of rows after another.

    The body's inputs are START, ROWS, the call's arguments, and the call's outputs to be filled.
    """

    body: Step
    rows: Size
    chunks: int
    sums: frozenset[int]
    """The outputs that add up over the chunks: from zero, or onto a value that the call writes."""
    resizable: bool = False
    """Whether the body is right for any number of chunks."""
    name = "chunked loop"


class Fused(abc.ABC):
    """The `func` of a call that runs `body` as one compiled kernel. Equal bodies share one."""

    def __init__(self, name: str, key: str, body: Step) -> None:
        self.__name__, self.body, self._key = name, body, key

    def __repr__(self) -> str:
        return f"{self.__name__}_{self._key}"

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Sequence[Tensor]:
        """Takes the body's sizes and then its tensors, and returns new tensors."""

    def compile(self, args: Sequence[Any]) -> None:  # noqa: B027 (not every kind needs it)
        """Get ready for these arguments, of which only the leading sizes matter."""

    def likely_workspace_bytes(self, args: Sequence[Any]) -> int:
        """What to leave room for, until the kernel has been compiled and measured."""
        return 0


START, ROWS = sympy.symbols("start rows", integer=True, nonnegative=True)


def loop_body(
    calls: Iterable[Call],
    symbols: Sequence[sympy.Symbol],
    operands: Sequence[Value],
    outputs: Sequence[Value],
) -> Step:
    """The calls of one chunk, with the inputs in the order in which a `Loop` passes them."""
    names = (
        *("start", "rows", *map(str, symbols)),
        *(f"in_{n}" for n in range(len(operands))),
        *(f"out_{n}" for n in range(len(outputs))),
    )
    return Step((START, ROWS, *symbols, *operands, *outputs), names, tuple(calls))


def evaluator(sizes: Mapping[sympy.Symbol, int]) -> Evaluate:
    """A function that puts these numbers into a size. Other symbols stay in its result."""
    if not sizes:
        return int
    known: dict[Any, Any] = {}
    numbers = {symbol: sympy.sympify(size) for symbol, size in sizes.items()}

    def evaluate(size: Any) -> Any:
        if type(size) is int:
            return size
        if size not in known:
            number = size.xreplace(numbers)
            kind = int if number.is_Integer else bool if number.is_Boolean else float
            known[size] = number if number.free_symbols else kind(number)
        return known[size]

    return evaluate


def needed_for(calls: Sequence[Call], wanted: Iterable[Value]) -> list[Call]:
    """The calls, in order, from which the `wanted` values come."""
    missing = set(wanted)
    found = []
    for call in reversed(calls):
        if not missing.isdisjoint(call.makes):
            missing.update(call.reads)
            found.append(call)
    return found[::-1]


def substituted(call: Call, values: Mapping[Value, Value]) -> Call:
    """The call with some values replaced by others of the same layout."""

    def change(operand: Any) -> Any:
        replaced = type(operand) is Ref and operand.value in values
        return Ref(values[operand.value], operand.layout) if replaced else operand

    args, kwargs = map_operands(change, (call.args, call.kwargs))
    outputs = tuple(value and values.get(value, value) for value in call.outputs)
    writes = tuple((values.get(old, old), values.get(new, new)) for old, new in call.writes)
    return replace(call, args=args, kwargs=kwargs, outputs=outputs, writes=writes)

"""Runs Dynamo's graph on fake tensors, and writes down the ATen calls that it makes."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autoremat.capture.fake_layouts import fake_result
from autoremat.capture.graphs import _dynamo
from autoremat.capture.graphs.labels import module_path
from autoremat.capture.graphs.purity import require_pure, require_pure_subclass
from autoremat.capture.graphs.reasons import READS_VALUES, operator_name
from autoremat.capture.graphs.thread_state import Modes
from autoremat.capture.recorder import Recorder
from autoremat.capture.tape.storages import has_subclass
from autoremat.compat import _torch
from autoremat.errors import Untraceable
from autoremat.ir.calls import SYMBOLIC, Call, Ref, Value, leaves
from autoremat.ir.operators import (
    ATTENTION,
    FUSED_RNNS,
    WRONGLY_FAKED,
    traits_of,
    without_running_statistics,
)
from autoremat.ir.step import EXPECT
from autoremat.support.walk import reached

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default

# Where these take an offset from the start of the storage.
_OFFSET_POSITIONS = {
    **dict.fromkeys(("as_strided", "as_strided_", "as_strided_copy"), 3),
    "as_strided_scatter": 4,
    "storage_offset": 0,
}


class FakeRecorder(Recorder):
    """Adds what only a whole trace has: constants, and labels for the backward calls."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[Value, Tensor] = {}
        self.checkpoints: list[range] = []
        self.sequence_numbers: list[int] = []
        self.labels: list[tuple[str, str]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:  # two in three of all calls, so they skip the fake mode
            return args[0].fake_device
        if has_subclass(types):  # it goes first, and its calls on its inner tensors come here
            for subclass in set(types) - {_torch.FakeTensor}:
                require_pure_subclass(subclass)
            return NotImplemented
        if func is aten.lift_fresh.default:  # torch.tensor(...), whose result may be written to
            return self._copy_of_constant(args[0])
        if not self.forward and (number := _torch.running_sequence_number()) is not None:
            position = bisect.bisect_right(self.sequence_numbers, number) - 1
            self.module, self.source = self.labels[position]
        if self.forward:
            args = without_running_statistics(func, args)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        _require_supported(func, result)
        return result

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        return fake_result(func, args, kwargs)

    def _output(self, result: Any) -> Value | None:
        if isinstance(result, Tensor) and result.layout != torch.strided:
            raise Untraceable("it makes a sparse tensor")
        return super()._output(result)

    def label(self, module: str, source: str) -> None:
        self.module, self.source = module, source
        self.sequence_numbers.append(_torch.next_sequence_number())
        self.labels.append((module, source))

    def mark(self, marker: Any, args: tuple[Any, ...], outputs: tuple[Value, ...] = ()) -> None:
        self.calls.append(Call(marker, args, {}, outputs, (), self.forward, self.module))

    def _copy_of_constant(self, constant: Tensor) -> Tensor:
        if isinstance(constant, _torch.FakeTensor):
            raise Untraceable("it builds a tensor from sizes that vary")
        result = torch.empty(constant.shape, dtype=constant.dtype, device=constant.device)
        source = self.admit(constant, external=True)
        self.constants[source] = constant
        self.mark(aten.clone.default, (Ref.whole(source),), (self.admit(result, external=False),))
        return result


def _require_supported(func: Any, result: Any) -> None:
    if func.namespace == "prim":
        return
    if traits_of(func).extension and _has_side_effects(func, result):
        raise Untraceable(f"it calls {operator_name(func)}, which has side effects")
    if func in FUSED_RNNS:
        raise Untraceable(
            f"the size of the workspace of {operator_name(func)} is known only when it runs"
        )
    if func is aten._local_scalar_dense.default:
        raise Untraceable(READS_VALUES)
    if func is aten.view.dtype:
        raise Untraceable("it views a tensor's data as another type")
    if isinstance(result, tuple) and any(isinstance(part, list) for part in result):
        raise Untraceable(f"{operator_name(func)} returns nested lists")
    for tensor in leaves(result):
        is_length = isinstance(tensor, int | torch.SymInt) and func.overloadpacket in ATTENTION
        if tensor is None or is_length:
            continue
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise Untraceable(f"{operator_name(func)} does not return real tensors")
        if _torch.depends_on_data(tensor) or func.overloadpacket in WRONGLY_FAKED:
            raise Untraceable(
                f"the size of the result of {operator_name(func)} depends on the data"
            )


def _has_side_effects(extension: Any, result: Any) -> bool:
    """Whether an operator has side effects, so that a step which calls it cannot run twice."""
    traits = traits_of(extension)
    return traits.effects or traits.silent or (result is None and not traits.writes)


def stand_in(example: Any, real: Any) -> Any:
    """A fake input with a storage of its own, so that later calls may alias theirs otherwise."""
    if isinstance(example, SYMBOLIC):
        return example
    plain_tensor = type(real) in (Tensor, nn.Parameter, _torch.FakeTensor)
    if not plain_tensor or real.layout != torch.strided or real.is_complex():
        raise Untraceable(f"it computes with {_described(real)}")
    fake = torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=example.device
    )
    fake.requires_grad_(example.requires_grad)
    # Autocast shares one cast among the uses of a leaf, and only of a leaf.
    return fake if real.is_leaf else fake.view_as(fake)


def _described(real: Any) -> str:
    if not isinstance(real, Tensor):
        return f"an object of class `{type(real).__name__}`"
    if type(real) not in (Tensor, nn.Parameter):
        return f"the tensor subclass `{type(real).__name__}`"
    return "a complex tensor" if real.is_complex() else "a sparse tensor"


def handle_of(fake: Any, recorder: Recorder) -> Any:
    if isinstance(fake, Tensor):
        return recorder.admit(fake, external=True)
    symbol = _torch.symbol(fake)
    return symbol if symbol.is_Symbol else None


def run_forward(module: fx.GraphModule, fakes: list[Any], recorder: FakeRecorder) -> Sequence[Any]:
    modes = Modes.now()
    with torch.autograd.set_multithreading_enabled(False):  # for `torch.autograd.grad` inside it
        outputs = _Interpreter(module, recorder).run(*fakes)
    torch.clear_autocast_cache()
    if Modes.now() != modes:
        raise Untraceable("it leaves gradients or autocast switched otherwise than it found them")
    for output in outputs:
        if isinstance(output, Tensor) and has_subclass([type(output)]):
            raise Untraceable(f"it returns {_described(output)}")
    _require_pure_backward(outputs)
    return outputs


def _require_pure_backward(outputs: Sequence[Any]) -> None:
    """Refuse an impure backward among the autograd functions that Dynamo did not look into, such as
    an extension's."""
    roots: list[Any] = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
    for node in reached(roots, lambda node: (x for x, _ in node.next_functions if x)):
        for function in _dynamo.python_functions(node):
            held = {name: list(map(type, _torch.tree_leaves(x))) for name, x in vars(node).items()}
            require_pure(function, held)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: FakeRecorder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.recorder = recorder

    def run_node(self, node: fx.Node) -> Any:
        self.recorder.label(module_path(node), line := node.meta.get("source", ""))
        try:
            if self._counts_from_storage(node):
                raise Untraceable("it addresses the storage of an input by an offset")
            if _torch.is_wrapper(result := super().run_node(node)):
                require_pure_subclass(type(result))
            return result
        except BaseException as error:
            self._leave_blocks(node)
            if isinstance(error, Untraceable) and line and not str(error).endswith(")"):
                error.args = (f"{error} ({line})",)
            raise

    def _leave_blocks(self, failed: fx.Node) -> None:
        """Run the later nodes that only switch modes, which ends the `with` blocks now open."""
        node = failed.next
        while node.op not in ("output", "root"):
            if node.op == "call_function" and _dynamo.switches_modes(node.target):
                with contextlib.suppress(Exception):
                    self.env[node] = super().run_node(node)
            node = node.next

    def _counts_from_storage(self, node: fx.Node) -> bool:
        """Whether a call gives an absolute offset into an input's storage. Where the input lies in
        it can change between calls, and nothing guards that."""
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op not in ("call_function", "call_method") or name not in _OFFSET_POSITIONS:
            return False
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        given = (*args[_OFFSET_POSITIONS[name] :], kwargs.get("storage_offset"))
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        external = any(self.recorder.ref(x).value.external for x in tensors)
        return external and given[0] is not None

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if not isinstance(found, fx.GraphModule):
            raise Untraceable(f"it uses a {type(found).__name__} from outside as a constant")
        return found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _dynamo.expect:
            return self.recorder.mark(EXPECT, (self.recorder.ref(args[0]), args[1]))
        if isinstance(target, _dynamo.HigherOrderOperator):
            if target.name() == "tag_activation_checkpoint":
                return self._without_checkpoint(*args)
            if target.name() != "autograd_function_apply":
                raise Untraceable(f"it uses the higher-order operator {target.name()}")
        return target(*args, **kwargs)

    def _without_checkpoint(self, body: fx.GraphModule, *args: Any) -> Any:
        """Run a checkpointed function as a plain one, since the plan takes the checkpoint's
        place."""
        start = len(self.recorder.calls)
        result = _Interpreter(body, self.recorder).run(*args)
        if any(old.external for call in self.recorder.calls[start:] for old, _ in call.writes):
            raise Untraceable("its own checkpoint updates a buffer, which eager does twice")
        self.recorder.checkpoints.append(range(start, len(self.recorder.calls)))
        return result

"""Runs Dynamo's graph on fake tensors, and writes down the ATen calls that it makes."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autoremat import _dynamo, _torch
from autoremat.capture.fake_layouts import fake_result
from autoremat.capture.ir import Call, Ref, Value, leaves
from autoremat.capture.labels import module_path, source_line
from autoremat.capture.operators import FUSED_RNNS
from autoremat.capture.recorder import Recorder
from autoremat.capture.step import EXPECT
from autoremat.errors import Untraceable

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default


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
        if func is aten.lift_fresh.default:  # torch.tensor(...), whose result may be written to
            return self._copy_of_constant(args[0])
        if not self.forward and (number := _torch.running_sequence_number()) is not None:
            position = bisect.bisect_right(self.sequence_numbers, number) - 1
            self.module, self.source = self.labels[position]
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
    if func.namespace in ("c10d", "_c10d_functional", "profiler"):
        raise Untraceable(f"it calls {func}, which has side effects")
    if func in FUSED_RNNS:
        raise Untraceable(f"the size of the workspace of {func} is known only when it runs")
    if func is aten._local_scalar_dense.default or func is aten.view.dtype:
        raise Untraceable("it reads a tensor's data as a number or as another type")
    if isinstance(result, tuple) and any(isinstance(part, list) for part in result):
        raise Untraceable(f"{func} returns nested lists")
    for tensor in leaves(result):
        # CUDA's fused attention also returns its sequence lengths, which the sizes decide.
        if tensor is None or (isinstance(tensor, int | torch.SymInt) and "attention" in str(func)):
            continue
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise Untraceable(f"{func} does not return real tensors")
        if _torch.depends_on_data(tensor):
            raise Untraceable(f"the size of the result of {func} depends on the data")


def stand_in(example: Any, real: Any) -> Any:
    """A fake input with a storage of its own, so that later calls may alias theirs otherwise."""
    if isinstance(example, torch.SymInt):
        return example
    plain_tensor = type(real) in (Tensor, nn.Parameter, _torch.FakeTensor)
    if not plain_tensor or real.layout != torch.strided or real.is_complex():
        raise Untraceable(f"it takes a {type(real).__name__} that is not a dense real tensor")
    fake = torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=example.device
    )
    fake.requires_grad_(example.requires_grad)
    # Autocast shares one cast among the uses of a leaf, and only of a leaf.
    return fake if real.is_leaf else fake.view_as(fake)


def handle_of(fake: Any, recorder: Recorder) -> Any:
    if isinstance(fake, Tensor):
        return recorder.admit(fake, external=True)
    symbol = _torch.symbol(fake)
    return symbol if symbol.is_Symbol else None


def run_forward(module: fx.GraphModule, fakes: list[Any], recorder: FakeRecorder) -> Sequence[Any]:
    grad_enabled = torch.is_grad_enabled()
    outputs = _Interpreter(module, recorder).run(*fakes)
    torch.clear_autocast_cache()
    if torch.is_grad_enabled() != grad_enabled:
        torch.set_grad_enabled(grad_enabled)
        raise Untraceable(f"it leaves gradients switched {'off' if grad_enabled else 'on'}")
    return outputs


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: FakeRecorder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.recorder = recorder

    def run_node(self, node: fx.Node) -> Any:
        self.recorder.label(module_path(node), source_line(node))
        return super().run_node(node)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if not isinstance(found, fx.GraphModule):
            raise Untraceable(f"it uses a {type(found).__name__} that Dynamo treats as constant")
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
        """The plan takes the place of the model's own checkpoints."""
        start = len(self.recorder.calls)
        result = _Interpreter(body, self.recorder).run(*args)
        if any(old.external for call in self.recorder.calls[start:] for old, _ in call.writes):
            raise Untraceable("its own checkpoint updates a buffer, which eager does twice")
        self.recorder.checkpoints.append(range(start, len(self.recorder.calls)))
        return result

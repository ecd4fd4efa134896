"""From Dynamo's graph to the ATen calls of its forward and backward, on fake tensors.

The backward is eager autograd's own, so kernels, and the order in which gradients add up, are
eager's too.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from autoremat import _dynamo, _torch
from autoremat.capture.channels_last import channels_last, means_the_same
from autoremat.capture.fake_layouts import fake_result
from autoremat.capture.ir import Call, Ref, Value, leaves, plain
from autoremat.capture.labels import input_names, module_path, source_line
from autoremat.capture.lifetimes import Lifetimes
from autoremat.capture.operators import FUSED_RNNS
from autoremat.capture.recorder import Recorder
from autoremat.capture.step import EXPECT, INCOMING, Step
from autoremat.capture.tokens import by_token
from autoremat.errors import Untraceable
from autoremat.planner import require_plannable

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default


@dataclass(frozen=True)
class Joint:
    """A step as traced, with the lifetimes that eager gives its storages."""

    step: Step
    lifetimes: Lifetimes
    rearranged: Step
    """The same step, or one that differs from it by rounding, and splits or runs better."""


def trace_joint(
    module: fx.GraphModule, inputs: Sequence[Any], loss_only: bool = False, relayout: bool = False
) -> Joint:
    """For a Dynamo backend to call. Raises `Untraceable`.

    With `loss_only`, a scalar output is taken to be the only one from which gradients will flow.
    With `relayout`, the rearranged step may keep its images channels-last.
    """
    require_plannable(len(module.graph.nodes))
    step, lifetimes = _trace(module, inputs, loss_only)
    tokenwise = by_token(module)
    rearranged = _trace(tokenwise, inputs, loss_only)[0] if tokenwise else step
    if relayout and (relaid := channels_last(tokenwise or module)):
        with contextlib.suppress(RuntimeError, ValueError):  # a view that needs eager's strides
            changed, _ = _trace(relaid, inputs, loss_only)
            rearranged = changed if means_the_same(changed, rearranged) else rearranged
    return Joint(step, lifetimes, rearranged)


def _trace(
    module: fx.GraphModule, inputs: Sequence[Any], loss_only: bool
) -> tuple[Step, Lifetimes]:
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta["example_value"] for node in placeholders]
    recorder = _Recorder()
    with _dynamo.fake_mode():
        fakes = [_stand_in(example, real) for example, real in zip(examples, inputs, strict=True)]
        handles = tuple(_handle(fake, recorder) for fake in fakes)
        with recorder:
            outputs = _forward(module, fakes, recorder)
            refs = tuple(recorder.ref(x) if isinstance(x, Tensor) else plain(x) for x in outputs)
            turn = len(recorder.calls)
            differentiable = _differentiable(outputs, recorder)
            scalars = {i: x for i, x in differentiable.items() if x.dim() == 0}
            roots = scalars if loss_only and len(scalars) == 1 else differentiable
            gradients = _backward(roots, fakes, recorder)
            freed_at = dict(recorder.freed_at)
    pairs = zip(handles, inputs, strict=True)
    step = Step(
        inputs=handles,
        input_names=input_names(placeholders),
        calls=tuple(recorder.calls),
        outputs=refs,
        gradients=gradients,
        bystanders=tuple(index for index in differentiable if index not in roots),
        constants=recorder.constants,
        parameters=frozenset(value for value, real in pairs if isinstance(real, nn.Parameter)),
        saved=frozenset(value for call in recorder.calls[turn:] for value in call.reads),
    )
    _require_known_externals(step)
    return step, Lifetimes.of(step, freed_at, recorder.checkpoints)


def _require_known_externals(step: Step) -> None:
    known = {*step.inputs, *step.constants}
    for call in step.calls:
        if any(value.external and value not in known for value in call.reads):
            raise Untraceable(f"{call.func} reads a tensor that is no input of the graph")
        if any(isinstance(x, torch.Generator) for x in (*call.args, *call.kwargs.values())):
            raise Untraceable("it draws from a generator of its own")
        known.update(call.makes)


class _Recorder(Recorder):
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


def _stand_in(example: Any, real: Any) -> Any:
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


def _handle(fake: Any, recorder: Recorder) -> Any:
    if isinstance(fake, Tensor):
        return recorder.admit(fake, external=True)
    symbol = _torch.symbol(fake)
    return symbol if symbol.is_Symbol else None


def _forward(module: fx.GraphModule, fakes: list[Any], recorder: _Recorder) -> Sequence[Any]:
    outputs = _Interpreter(module, recorder).run(*fakes)
    torch.clear_autocast_cache()
    if not torch.is_grad_enabled():
        torch.set_grad_enabled(True)
        raise Untraceable("it leaves gradients switched off")
    return outputs


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: _Recorder) -> None:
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


def _differentiable(outputs: Sequence[Any], recorder: _Recorder) -> dict[int, Tensor]:
    found = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad}
    if any(recorder.ref(output).value.external for output in found.values()):
        raise Untraceable("it returns a differentiable input, or a view of one")
    return found


def _backward(roots: dict[int, Tensor], fakes: list[Any], recorder: _Recorder) -> dict[int, Ref]:
    wanted = {i: x for i, x in enumerate(fakes) if isinstance(x, Tensor) and x.requires_grad}
    if not roots:
        return {}
    recorder.forward = False
    incoming = []
    for index, root in roots.items():
        incoming.append(torch.empty_like(root))
        recorder.calls[-1] = replace(recorder.calls[-1], func=INCOMING, args=(index,), kwargs={})
    with _torch.no_autocast(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(
            list(roots.values()), list(wanted.values()), incoming, allow_unused=True
        )
    pairs = zip(wanted, gradients, strict=True)
    return {index: recorder.ref(gradient) for index, gradient in pairs if gradient is not None}

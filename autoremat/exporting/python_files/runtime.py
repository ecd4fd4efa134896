"""Runs the plans in program.json as an `nn.Module`.

Each backward region is one autograd node, whose edges lead to the weights and inputs that it
delivers gradients to and, through an empty token, to the next region. So gradients reach `.grad` as
they are completed. Regions refer to their operands by place in one list: the batch size, the
inputs, the weights.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

VERSION = 1

Json = dict[str, Any]


def require_supported(program: Json) -> None:
    if program["version"] > VERSION:
        raise ValueError(f"program.json has version {program['version']}, and this code {VERSION}.")
    for name in program["operators"]:
        namespace, operator = name.split("::")
        if not hasattr(getattr(torch.ops, namespace), operator):
            raise ImportError(f"This model calls {name}. First load the library that defines it.")


class Module(nn.Module):
    """Has the model's own parameters and buffers, and is called as the model was."""

    def __init__(self, program: Json, stored: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.__program = program
        self.__homes = [self.__register(spec, stored[spec["name"]]) for spec in program["weights"]]
        for spec, home in zip(program["weights"], self.__homes, strict=True):
            for alias in spec["aliases"]:  # last, so that parameters() keeps the model's order
                self.__add(alias, getattr(*home), spec["kind"])

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self.__program
        inputs = _inputs(program, args, kwargs)
        batch_size = _batch_size(program, inputs)
        plan = _plan(program, "train" if self.training else "eval", batch_size)
        weights = [getattr(owner, name) for owner, name in self.__homes]
        laid_out = []
        for spec, tensor in zip(program["inputs"], inputs, strict=True):
            _require_like("input", spec, tensor, batch_size)
            strides = dense_strides(tensor.shape, spec["order"])
            laid_out.append(_with_strides(tensor.detach(), strides))
        for spec, tensor in zip(program["weights"], weights, strict=True):
            _require_like("weight", spec, tensor, batch_size)
        step = _Step(plan, [batch_size, *laid_out, *weights])
        return build_result(plan["result"], step.forward([batch_size, *inputs, *weights]))

    def extra_repr(self) -> str:
        return f"{self.__program['model']}, budget_bytes={self.__program['budget_bytes']}"

    def __register(self, spec: Json, stored: Tensor) -> tuple[nn.Module, str]:
        weight = _copy(stored, spec["strides"], spec["device"])
        if spec["kind"] == "parameter":
            weight = nn.Parameter(weight, spec["trainable"])
        return self.__add(spec["name"], weight, spec["kind"])

    def __add(self, path: str, weight: Tensor, kind: str) -> tuple[nn.Module, str]:
        owner, name = self.__home(path)
        if isinstance(weight, nn.Parameter):
            owner.register_parameter(name, weight)
        else:
            owner.register_buffer(name, weight, persistent=kind == "buffer")
        return owner, name

    def __home(self, path: str) -> tuple[nn.Module, str]:
        *parents, name = path.split(".")
        if parents == [""]:  # a tensor that had no name in the model
            return self, f"_constant_{name}"
        owner: nn.Module = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        return owner, name


class Record(dict[str, Any]):
    """Stands in for a result of one of the model's own classes. Index it by name or by number."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_number = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if by_number else super().__getitem__(key)


def build_result(outline: Json, outputs: Sequence[Any]) -> Any:
    kind = outline["kind"]
    if kind == "constant":
        return outline["value"]
    if kind == "output":
        return outputs[outline["index"]]
    parts = [build_result(part, outputs) for part in outline["parts"]]
    if kind == "namedtuple":
        return _namedtuple(*outline["keys"])(*parts)
    if kind in ("dict", "record"):
        return (dict if kind == "dict" else Record)(zip(outline["keys"], parts, strict=True))
    return parts if kind == "list" else tuple(parts)


@functools.cache
def _namedtuple(*fields: str) -> Any:
    return collections.namedtuple("Result", fields)


def named_arguments(
    positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The leaves of a call's arguments, under names such as `x` and `batch['ids']`."""
    names = [*positional, *(f"args[{n}]" for n in range(len(args) - len(positional)))]
    arguments = dict(**dict(zip(names, args, strict=False)), **kwargs)
    return dict(leaf for name, value in arguments.items() for leaf in _leaves(name, value))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield name, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(f"{name}[{key!r}]", part)


def _inputs(program: Json, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The call's tensors. Its other arguments must be the example's, or be left out."""
    given = named_arguments(program["positional"], args, kwargs)
    inputs = []
    for spec in program["inputs"]:
        inputs.append(given.pop(spec["name"], None))
        if not isinstance(inputs[-1], Tensor):
            raise TypeError(f"{program['model']} needs a tensor for `{spec['name']}`.")
    for name, value in given.items():
        fixed = program["fixed"].get(name)
        if isinstance(value, Tensor) or value != fixed:
            how = f"with {name}={fixed!r}" if name in program["fixed"] else f"without `{name}`"
            raise TypeError(f"{program['model']} was exported {how}. Export again to change that.")
    return inputs


def _batch_size(program: Json, inputs: Sequence[Tensor]) -> int:
    for spec, tensor in zip(program["inputs"], inputs, strict=True):
        if None in spec["shape"] and tensor.dim() == len(spec["shape"]):
            return tensor.shape[spec["shape"].index(None)]
    return program["batch_size"]


def _plan(program: Json, mode: str, batch_size: int) -> Json:
    for scope in (*program["plans"], *program["gaps"]):
        if mode in scope["modes"] and any(a <= batch_size <= b for a, b in scope["batches"]):
            if "reason" not in scope:
                return scope
            raise ValueError(
                f"A batch of {batch_size} could not be exported in {mode} mode: {scope['reason']}"
            )
    raise ValueError(
        f"The batch has {batch_size} samples, and this export was planned for 1 to "
        f"{program['batch_size']}. Split the batch, or export again with a larger example."
    )


def _require_like(role: str, spec: Json, tensor: Tensor, batch_size: int) -> None:
    shape = [batch_size if size is None else size for size in spec["shape"]]
    dtype, device = getattr(torch, spec["dtype"]), spec["device"]
    if list(tensor.shape) != shape:
        problem = f"has shape {list(tensor.shape)}, and must have shape {shape}"
    elif tensor.dtype != dtype or str(tensor.device) != device:
        problem = f"is {tensor.dtype} on {tensor.device}, and must be {dtype} on {device}"
    elif tensor.requires_grad and not spec["trainable"] and torch.is_grad_enabled():
        problem = "requires a gradient, and was exported without one"
    elif "strides" in spec and not _lies_at(tensor, spec["strides"]):
        problem = "has another memory format than it was exported with"
    else:
        return
    raise ValueError(f"The {role} `{spec['name']}` {problem}.")


class _Step:
    """One forward pass and what it keeps. Afterwards only its autograd nodes refer to it."""

    def __init__(self, plan: Json, operands: list[Any]) -> None:
        self.plan, self.operands = plan, operands
        self.kept: dict[str, Any] = {}
        self.spent = False

    def forward(self, live: Sequence[Any]) -> list[Any]:
        """Run the forward pass. `live` has the caller's own tensors, with their history."""
        plan = self.plan
        if plan["forward_only"] and torch.is_grad_enabled():
            raise ValueError(
                "In eval mode, only the forward pass fits this export's budget. "
                "Call it under torch.no_grad(), or export again with a larger budget."
            )
        if any(bool(*self.run(branch)) != branch["outcome"] for branch in plan["branches"]):
            raise ValueError(
                "These inputs take another branch through the model than the example did. "
                "Export again with an example that takes this one."
            )
        outputs = [x.detach() if isinstance(x, Tensor) else x for x in self.run(plan["forward"])]
        for index in plan["written"]:
            if live[index].data_ptr() != self.operands[index].data_ptr():
                live[index].copy_(self.operands[index])
        if torch.is_grad_enabled() and plan["backward"]:
            self._join_to_autograd(live, outputs)
        return outputs

    def run(self, region: Json) -> list[Any]:
        no_autocast = torch.autocast(self.plan["device"].partition(":")[0], enabled=False)
        try:
            with torch.no_grad(), no_autocast, _at_most(self.plan["threads"]):
                return region["function"](self.kept, *[self.operands[i] for i in region["reads"]])
        except BaseException:
            self.finish()
            raise

    def finish(self) -> None:
        self.kept, self.operands = {}, []

    def _join_to_autograd(self, live: Sequence[Any], outputs: list[Any]) -> None:
        for index in self.plan["copied"]:
            tensor = self.operands[index].detach()
            self.operands[index] = _copy(tensor, tensor.stride(), tensor.device)
        places = [incoming["output"] for incoming in self.plan["incoming"]]
        places += self.plan["bystanders"]
        token = outputs[places[0]].new_empty(0)
        for region in reversed(self.plan["backward"]):
            delivered = [live[delivery["operand"]] for delivery in region["delivers"]]
            token = _RegionNode.apply(self, region, token, *delivered)
        joined = _OutputNode.apply(self, outputs, token)
        for place, output in zip(places, joined, strict=True):
            outputs[place] = output


@contextlib.contextmanager
def _at_most(threads: int) -> Iterator[None]:
    """Limit the CPU's threads. Kernels take workspace for each, which the plan must cover."""
    own = torch.get_num_threads()
    if not 0 < threads < own:
        yield
        return
    message = f"This export was planned for {threads} threads, and uses no more than that."
    warnings.warn(message, stacklevel=1)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(own)


class _OutputNode(torch.autograd.Function):
    """Gives the outputs their history, and stores their gradients for the regions."""

    @staticmethod
    def forward(ctx: Any, step: _Step, outputs: list[Any], token: Tensor) -> tuple[Tensor, ...]:
        differentiable = [outputs[incoming["output"]] for incoming in step.plan["incoming"]]
        ctx.step, ctx.types = step, [(x.shape, x.dtype, x.device) for x in differentiable]
        ctx.save_for_backward(token, *(outputs[index] for index in step.plan["kept_outputs"]))
        ctx.set_materialize_grads(False)
        bystanders = [outputs[index] for index in step.plan["bystanders"]]
        return tuple(output.detach() for output in (*differentiable, *bystanders))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, Tensor]:
        step = ctx.step
        if step.spent or torch.is_grad_enabled():
            raise RuntimeError(
                "An export runs one backward pass for each forward pass, without create_graph. "
                "Add the losses up, and call backward() once."
            )
        if any(gradient is not None for gradient in gradients[len(ctx.types) :]):
            raise RuntimeError(
                "To fit its budget, this export takes gradients only from its scalar output. "
                "Export again with a larger budget, or compute the whole loss in the model."
            )
        token, *_ = ctx.saved_tensors  # raises if one of them has been changed in place
        step.spent, step.kept["given"] = True, set()
        for incoming, gradient, (shape, dtype, device) in zip(
            step.plan["incoming"], gradients, ctx.types, strict=False
        ):
            strides = dense_strides(shape, incoming["order"])
            if gradient is None:
                gradient = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
            else:
                step.kept["given"].add(incoming["output"])
            step.kept[incoming["key"]] = _with_strides(gradient, strides)
        return None, None, token.detach()


class _RegionNode(torch.autograd.Function):
    """Runs one backward region, and returns the gradients that it completes."""

    @staticmethod
    def forward(ctx: Any, step: _Step, region: Json, token: Tensor, *_delivered: Tensor) -> Tensor:
        ctx.step, ctx.region, ctx.last = step, region, not token.requires_grad
        ctx.save_for_backward(*(step.operands[index] for index in region["reads"] if index > 0))
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one of them has been changed in place
        given = ctx.step.kept["given"]
        found = zip(ctx.step.run(ctx.region), ctx.region["delivers"], strict=True)
        if ctx.last:
            ctx.step.finish()
        return None, None, token, *(None if given.isdisjoint(d["outputs"]) else x for x, d in found)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides with no gaps, with the dimensions in `order` from the outermost to the innermost."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return tuple(strides)


def _lies_at(tensor: Tensor, strides: Sequence[int]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size <= 1 or own == wanted for size, own, wanted in dims)


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor laid out as when it was planned, since regions address it by its strides."""
    if _lies_at(tensor, strides):
        return tensor.as_strided(tensor.shape, strides)
    return _copy(tensor, strides, tensor.device)


def _copy(tensor: Tensor, strides: Sequence[int], device: torch.device | str) -> Tensor:
    """A copy with these strides. Along a stride of zero, `tensor` must repeat itself."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy

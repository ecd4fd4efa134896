"""The private names of autograd's engine, with which a running backward pass is inspected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd

Result = TypeVar("Result")


def is_partial_backward() -> bool:
    """Whether the running backward pass names its targets, as `torch.autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Any) -> bool:
    """Whether the running backward pass includes this node."""
    return torch._C._will_engine_execute_node(node)


def needs_gradient(tensor: Tensor) -> bool:
    """Whether the running backward pass has a use for this tensor's gradient."""
    try:
        return will_run(torch.autograd.graph.get_gradient_edge(tensor).node)
    except RuntimeError:  # the engine's answer for a leaf that `torch.autograd.grad` names
        return True


def in_full_backward(action: Callable[[], Result]) -> Result:
    """`action()` with gradients enabled, inside a backward pass that names no targets.

    While `torch.autograd.grad` runs, a node that is called directly computes only the gradients
    which that pass needs. A survey of another graph would find no work at all.
    """
    results: list[Result] = []
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(torch.enable_grad()(lambda _: results.append(action())))
    leaf.backward(leaf.detach())
    return results.pop()


def renumbering(nodes: Iterable[Any]) -> Callable[[], None]:
    """A function that makes these nodes count as made now, in this thread, in their present order.

    Of the nodes that are ready the engine runs the newest, but each thread numbers its own.
    """
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    ordered = sorted(nodes, key=lambda node: node._sequence_nr())
    with torch.enable_grad():
        numbers = [leaf.view_as(leaf).grad_fn._sequence_nr() for _ in ordered]  # type: ignore[union-attr]

    def renumber() -> None:
        for node, number in zip(ordered, numbers, strict=True):
            node._set_sequence_nr(number)

    return renumber


@functools.cache
def allow_missing_gradients() -> None:
    """Lets compiled autograd add a gradient of None to another, as the engine does.

    Its graph is made before any node runs, so this cannot be confined to a block.
    """
    compiler: Any = compiled_autograd.AutogradCompilerInstance
    original = compiler.accumulate

    def accumulate(self: Any, old: Tensor, new: Tensor) -> Tensor:
        total: Tensor = original(self, old, new)
        self.to_proxy(total).node.target = _add
        return total

    compiler.accumulate = accumulate


def _add(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    return new if old is None else old if new is None else old + new


def late_guards(mode: Any) -> tuple[Any, ...]:
    """All of a fake mode's guards on sizes, if the backward pass added any that Dynamo lacks."""
    shapes = mode.shape_env
    is_late = shapes is not None and shapes.counter["ignored_backward_guard"]
    return tuple(guard.expr for guard in shapes.guards) if is_late else ()

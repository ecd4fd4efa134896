"""Joins a forward pass to autograd, with edges only where eager's graph has paths.

An output's node takes its gradient. A delivery's node hands over the gradients of some weights and
inputs, so that they reach `.grad` and hooks as they are completed. An output that others are
computed from has a second node, which can send it the gradient from inside the step.

Empty tokens tie these nodes together. All other tensors pass through `Backward`, because the engine
would hold a node's incoming tensors until the node returned.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoremat.capture.tape.roots import dependencies
from autoremat.compat import _autograd, _fsdp, _torch

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


def join(state: TracedPass, results: list[Any]) -> list[Any]:
    """Gives the differentiable `results` their history.

    Of the nodes that are ready, the engine runs the newest. So they are made in reverse.
    """
    outputs, live = state.graph.outputs, state.inputs.live
    start = results[outputs.order[-1]].new_empty(0)
    chains: dict[frozenset[int], Tensor] = {}
    for trainers, indices in reversed(state.prepared.runnable.deliveries):
        inputs = [live[index] for index in indices]
        chains[trainers] = _DeliveryNode.apply(state, indices, chains.get(trainers, start), *inputs)
    tokens: dict[int, list[Tensor]] = {position: [] for position in outputs.order}
    for trainers, token in chains.items():
        for position in trainers:
            tokens[position].append(token)
    inner: dict[int, Tensor] = {}
    for position in outputs.order:
        links = [*tokens[position], *(inner[source] for source in outputs.sources[position])]
        with _torch.with_hooks((_without_data, _expanded)):
            result = results[position] = _OutputNode.apply(state, position, results, *links)
        if uses := outputs.uses[position]:
            _autograd.allow_missing_gradients()
            inner[position] = _InnerNode.apply(
                state, position, OutputHooks(result), *[result] * uses
            )
    for position, first in outputs.repeats.items():
        results[position] = results[first]
    return results


def make_older_than_next(state: TracedPass) -> None:
    """Make the next backward pass run the nodes that this thread now creates before `state`'s.

    The engine runs the highest sequence number first. But each thread counts for itself, and on a
    GPU a pass with `create_graph=True` creates its nodes in the device's thread.
    """
    if state.thread == threading.get_ident():
        return

    def is_own(node: Any) -> bool:
        return bool(getattr(node, "state", None) == state)  # which may be a weak proxy

    outputs = filter(None, (reference() for reference in state.nodes.values()))
    renumber = _autograd.renumbering(filter(is_own, dependencies(outputs, is_own)))
    _torch.after_backward(lambda _: renumber())  # some of them are in the engine's queue now
    state.thread = threading.get_ident()


class OutputHooks:
    """Tells whether anything looks at an output's gradient, also after the output has died."""

    def __init__(self, output: Tensor) -> None:
        assert output.grad_fn is not None
        self._output = weakref.ref(output)
        self._tables = []
        for handle in (output.register_hook(id), output.grad_fn.register_prehook(id)):
            self._tables.append(handle.hooks_dict_ref())
            handle.remove()

    def may_look(self, counts: Callable[[Any], bool] = lambda _: True) -> bool:
        """Of the hooks, only those that `counts` accepts are considered."""
        output = self._output()
        retained = output is not None and output.retains_grad
        hooks = (hook for table in self._tables if table for hook in table.values())
        hooked = any(counts(hook) and not _fsdp.is_fsdp_signal(hook) for hook in hooks)
        return retained or hooked or _autograd.is_partial_backward()


def _without_data(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _expanded(saved: tuple[torch.Size, torch.dtype, torch.device]) -> Tensor:
    shape, dtype, device = saved
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class _OutputNode(torch.autograd.Function):
    """It saves its output without the data. That is the only way to get a tensor with the output's
    place in the graph after the caller has dropped or edited it, and `tied_outputs` needs one."""

    @staticmethod
    def forward(
        ctx: Any, state: TracedPass, position: int, results: list[Any], *links: Tensor
    ) -> Tensor:
        ctx.state, ctx.position = state, position
        state.nodes[position] = weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        output: Tensor = results[position].detach()
        ctx.save_for_backward(output, *links)
        return output

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *links = ctx.saved_tensors  # raises autograd's own error if the graph has been freed
        ctx.state.backward().arrive(ctx.position, gradient)
        return None, None, None, *(link.detach() for link in links)


class _InnerNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: TracedPass, position: int, hooks: OutputHooks, *copies: Tensor
    ) -> Tensor:
        ctx.state, ctx.position, ctx.hooks, ctx.uses = state, position, hooks, len(copies)
        return copies[0].new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _token: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.state.backward().toward(ctx.position, ctx.hooks.may_look())
        return (
            None,
            None,
            None,
            *parts,
            *[None] * (ctx.uses - len(parts)),
        )


class _DeliveryNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: TracedPass, indices: tuple[int, ...], token: Tensor, *_inputs: Tensor
    ) -> Tensor:
        ctx.state, ctx.indices = state, indices
        return token.new_empty(0)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.state.backward().deliver(ctx.indices, token)
        return None, None, token.new_empty(0), *gradients

"""What autoremat knows about particular operators, beyond what their schemas say."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from autoremat.compat._torch import OpOverload, schema
from autoremat.ir.calls import Call, leaves
from autoremat.ir.primitives import default_generator

aten = torch.ops.aten

# In training mode these update the running statistics, which their schemas do not declare. Their
# results do not depend on the statistics, so a recomputation leaves them out.
_BATCH_NORMS = {
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
}
_STATISTICS, _TRAINING = slice(3, 5), 5

# Declared as in-place, but they change a tensor's layout and leave its storage alone.
_RELAYOUTS = {
    aten.as_strided_,
    aten.detach_,
    aten.squeeze_,
    aten.t_,
    aten.transpose_,
    aten.unsqueeze_,
}

# These read only the layout of their first argument, so they need not keep it alive.
ALLOCATES_LIKE = {
    aten.empty_like.default,
    aten.full_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_full.default,
    aten.new_ones.default,
    aten.new_zeros.default,
    aten.ones_like.default,
    aten.zeros_like.default,
}


# These pass their backward a buffer whose size the fake kernels do not know.
FUSED_RNNS = {aten.mkldnn_rnn_layer.default, aten._cudnn_rnn.default, aten.miopen_rnn.default}


@functools.cache
def _declared_writes(func: OpOverload) -> tuple[tuple[int, str], ...]:
    if func.overloadpacket in _RELAYOUTS:
        return ()
    arguments = enumerate(schema(func).arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


def may_write(func: OpOverload) -> bool:
    return func in _BATCH_NORMS or bool(_declared_writes(func))


def written(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensor arguments that a call writes to."""
    if func in _BATCH_NORMS:
        targets = list(args[_STATISTICS]) if args[_TRAINING] else []
    else:
        declared = _declared_writes(func)
        targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in declared]
    return [target for target in leaves(targets) if target is not None]


@functools.cache
def is_view(func: OpOverload) -> bool:
    """Whether an operator only gives another window on its argument's storage."""
    return func.is_view or func.overloadpacket in _RELAYOUTS or func is aten._unsafe_view.default


def argument(call: Call, name: str) -> Any:
    """The argument called `name`, given or default, or None if the operator has none."""
    for position, declared in enumerate(schema(call.func).arguments):
        if declared.name == name:
            given = position < len(call.args)
            return call.args[position] if given else call.kwargs.get(name, declared.default_value)
    return None


def is_extension(func: Any) -> bool:
    """Whether this is an operator from outside PyTorch's own set, which declares little."""
    return isinstance(func, OpOverload) and func.namespace not in ("aten", "prim", "prims")


def is_random(call: Call) -> bool:
    """Whether a call may draw from a generator. Attention does so only for its dropout."""
    if is_extension(call.func):
        return True
    seeded = (
        isinstance(call.func, OpOverload) and torch.Tag.nondeterministic_seeded in call.func.tags
    )
    return seeded and argument(call, "dropout_p") != 0


def replayed(call: Call) -> Call | None:
    """What to run to get this call's results again, or None if that would repeat a side effect."""
    if not any(before.external for before, _ in call.writes):
        return call
    if call.func not in _BATCH_NORMS:
        return None
    args = list(call.args)
    args[_STATISTICS] = None, None
    return Call(
        call.func, tuple(args), call.kwargs, call.outputs, (), True, call.module, call.source
    )


def without_running_statistics(func: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A training batch norm's backward is handed the running statistics, and does not read them."""
    is_training = func is aten.native_batch_norm_backward.default and args[7]
    if is_training or func is aten.cudnn_batch_norm_backward.default:
        return (*args[:3], None, None, *args[5:])
    return args


def generator(call: Call) -> torch.Generator:
    """The generator from which a random call draws."""
    if (private := argument(call, "generator")) is not None:
        return private
    return default_generator(call.makes[0].layout.device)

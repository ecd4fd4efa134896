"""The size and the identity of a model's weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from autoremat.plan.plan import Plan
from autoremat.support.cache import digest


@dataclass(frozen=True)
class Weights:
    """The parameters and buffers behind a step."""

    total_bytes: int
    trainable_bytes: int
    fingerprint: str

    @classmethod
    def of(cls, model: object, read: Sequence[Tensor] = ()) -> Weights:
        """A module's own weights, or for a function the parameters among those it `read`."""
        if isinstance(model, nn.Module):
            named = dict(model.named_parameters()) | dict(model.named_buffers())
            named = {name: x for name, x in named.items() if not nn.parameter.is_lazy(x)}
            tensors = list(named.values())
            classes = [type(module).__name__ for module in model.modules()]
            identity: object = classes, [(name, tuple(x.shape)) for name, x in named.items()]
        else:
            tensors = [x for x in read if isinstance(x, nn.Parameter)]
            identity = sorted(tuple(x.shape) for x in tensors)
        tensors = [x.to_local() if hasattr(x, "to_local") else x for x in tensors]  # shards
        return cls(
            sum(x.numel() * x.element_size() for x in tensors),
            sum(x.numel() * x.element_size() for x in tensors if x.requires_grad),
            digest(identity),
        )


def require_same_model(saved: Plan | None, weights: Weights) -> None:
    if saved is not None and saved.fingerprint != weights.fingerprint:
        raise ValueError(
            f"This plan was made for another model ({saved.model}), with other layers or weight "
            "shapes. Pass a budget instead, to plan anew."
        )

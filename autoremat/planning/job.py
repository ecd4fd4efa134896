"""The training loop around a step, as it is described to `analyze` or on the command line."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn, optim

from autoremat.compat._optimizers import Appetite, appetite
from autoremat.compat.held import stored_bytes
from autoremat.plan.footprint import Footprint

_EIGHT_BIT = "adamw-8bit"
_EIGHT_BIT_BYTES = 2 * (1 + 4 / 256)  # two moments, with a float32 scale for each block
_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adamw-fused": optim.AdamW,
    "sgd": optim.SGD,
    "sgd-momentum": functools.partial(optim.SGD, momentum=0.9),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
}


@dataclass(frozen=True)
class Job:
    optimizer: str | optim.Optimizer = "adamw"
    accumulation: int = 1
    """Backward passes for each optimizer step."""

    def __post_init__(self) -> None:
        if type(self.accumulation) is not int or self.accumulation < 1:
            raise ValueError(
                f"accumulation counts the batches of one optimizer step, so it is a whole number "
                f"from 1 up, not {self.accumulation!r}."
            )
        if not isinstance(self.optimizer, optim.Optimizer):
            object.__setattr__(self, "optimizer", _known_name(self.optimizer))

    def footprint(self, model: nn.Module, gpu: bool) -> Footprint:
        """The weights, gradients and optimizer state once the first optimizer step is over."""
        weights = [x for x in (*model.parameters(), *model.buffers()) if not _is_lazy(x)]
        trainable = [x for x in weights if x.requires_grad]
        gradient_bytes, found = sum(map(stored_bytes, trainable)), self._appetite(trainable, gpu)
        named = isinstance(self.optimizer, str)
        return Footprint(
            weight_bytes=sum(map(stored_bytes, weights)),
            gradient_bytes=gradient_bytes,
            held_gradient_bytes=gradient_bytes if self.accumulation > 1 else 0,
            optimizer=str(self.optimizer) if named else type(self.optimizer).__name__,
            state_bytes=found.state_bytes,
            update_bytes=found.update_bytes,
        )

    def _appetite(self, trainable: list[Tensor], gpu: bool) -> Appetite:
        given = self.optimizer
        if given == _EIGHT_BIT or not trainable:
            return Appetite(int(_EIGHT_BIT_BYTES * sum(x.numel() for x in trainable)), 0)
        if isinstance(given, str):
            like = [nn.Parameter(x.new_empty(x.shape, device="meta")) for x in trainable]
            optimizer = _OPTIMIZERS[given](like)
        else:
            optimizer = given
        found = appetite(optimizer, lambda x: x.requires_grad, gpu)
        if found is None:
            raise ValueError(
                f"The memory of {type(optimizer).__name__} cannot be told without running it. "
                f"Name the optimizer that is most like it: {', '.join(_names())}."
            )
        return found._replace(update_bytes=0) if given == "adamw-fused" else found


_is_lazy = nn.parameter.is_lazy


def _names() -> list[str]:
    return sorted([*_OPTIMIZERS, _EIGHT_BIT])


def _known_name(given: object) -> str:
    """Also reads transformers' spellings, such as `adamw_torch_fused` and `paged_adamw_8bit`."""
    if not isinstance(given, str):
        raise TypeError(f"optimizer is a name or a torch.optim.Optimizer, not {given!r}.")
    words = re.findall(r"8bit|[a-z]+|\d+", given.lower())
    words = ["adamw" if x == "adam" else x for x in words if x not in ("torch", "bnb", "paged")]
    for name in _names():
        if sorted(name.split("-")) == sorted(words):
            return name
    close = difflib.get_close_matches("-".join(words), _names(), n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise ValueError(f"Unknown optimizer {given!r}.{hint} Use one of {', '.join(_names())}.")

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
_GATHERED = 3  # copies of a block's weights: its own, the next block's, and the backend's buffer
_REDUCED = 2  # copies of a unit's gradients: whole, and in the buffer of the reduce-scatter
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
    """The optimizer, accumulation and sharding, which decide what is held beside a step."""

    optimizer: str | optim.Optimizer = "adamw"
    accumulation: int = 1
    """Backward passes for each optimizer step."""
    fsdp_ranks: int = 1

    def __post_init__(self) -> None:
        for name in "accumulation", "fsdp_ranks":
            if type(count := getattr(self, name)) is not int or count < 1:
                raise ValueError(f"{name} is a whole number from 1 up, not {count!r}.")
        if not isinstance(self.optimizer, optim.Optimizer):
            object.__setattr__(self, "optimizer", _known_name(self.optimizer))

    @property
    def holds_gradients(self) -> bool:
        """Whether a new gradient is added to an earlier one or to a shard, and then freed."""
        return self.accumulation > 1 or self.fsdp_ranks > 1

    def sharded_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        """What `fully_shard` is usually applied to: the layers of the outermost lists."""
        blocks: dict[str, nn.Module] = {}
        for name, module in model.named_modules() if self.fsdp_ranks > 1 else ():
            is_inner = any(f"{name}.".startswith(f"{block}.") for block in blocks)
            if isinstance(module, nn.ModuleList | nn.Sequential) and not is_inner:
                blocks |= {f"{name}.{key}".lstrip("."): x for key, x in module.named_children()}
        return blocks

    def _gathered_bytes(self, model: nn.Module) -> int:
        """What FSDP2 holds whole: the root's weights, and those of the blocks in flight."""
        if self.fsdp_ranks == 1:
            return 0
        blocks = [set(block.parameters()) for block in self.sharded_blocks(model).values()]

        def copies(weights: set[nn.Parameter], gathered: int) -> int:
            return sum(stored_bytes(x) * (gathered + _REDUCED * x.requires_grad) for x in weights)

        root_bytes = copies(set(model.parameters()).difference(*blocks), 1)
        return root_bytes + max((copies(block, _GATHERED) for block in blocks), default=0)

    def footprint(self, model: nn.Module, gpu: bool) -> Footprint:
        """The weights, gradients and optimizer state once the first optimizer step is over."""
        weights = [x for x in (*model.parameters(), *model.buffers()) if not _is_lazy(x)]
        trainable = [x for x in weights if x.requires_grad]
        gradient_bytes, found = sum(map(stored_bytes, trainable)), self._appetite(trainable, gpu)
        named, ranks = isinstance(self.optimizer, str), self.fsdp_ranks
        return Footprint(
            weight_bytes=sum(map(stored_bytes, weights)) // ranks,
            gradient_bytes=gradient_bytes // ranks,
            held_gradient_bytes=gradient_bytes // ranks if self.holds_gradients else 0,
            optimizer=str(self.optimizer) if named else type(self.optimizer).__name__,
            state_bytes=found.state_bytes // ranks,
            update_bytes=found.update_bytes // ranks,
            other_bytes=self._gathered_bytes(model),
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

"""The memory that a device holds beside a training step, such as weights and optimizer state."""

from __future__ import annotations

from dataclasses import dataclass

ADAM_COPIES = 2
"""Adam's state, as a multiple of the trainable weights."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The memory that no plan can change. With a step's peak, it is the whole device's."""

    weight_bytes: int
    """Parameters and buffers."""
    gradient_bytes: int
    """The gradients of all the trainable weights, whether or not they exist yet."""
    held_gradient_bytes: int = 0
    """The gradients that exist when the step starts, as they do under accumulation."""
    optimizer: str = ""
    """The optimizer's name, or "" if none has stepped yet."""
    state_bytes: int = 0
    update_bytes: int = 0
    """The temporaries of the optimizer's step."""
    other_bytes: int = 0
    """Inputs, other models, communication buffers and the libraries' own workspace."""
    total_bytes: int | None = None
    """The most that the device may hold, if the budget is a total or "auto"."""

    @property
    def held_bytes(self) -> int:
        """What is held when the forward pass starts."""
        return self.weight_bytes + self.held_gradient_bytes + self.state_bytes + self.other_bytes

    @property
    def updating_bytes(self) -> int:
        """The peak during the optimizer's step, when every gradient exists and no activation."""
        return self.held_bytes - self.held_gradient_bytes + self.gradient_bytes + self.update_bytes

    def peak_bytes(self, step_bytes: int) -> int:
        """The device's peak, if the forward and backward passes take `step_bytes`."""
        return max(self.held_bytes + step_bytes, self.updating_bytes if self.optimizer else 0)

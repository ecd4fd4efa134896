"""`Work`: one op of a recorded step's backward pass, usually one autograd node."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoremat.capture.tape.opaque import Kind
from autoremat.ir.calls import Layout, Value
from autoremat.ir.step import Stretch


@dataclass(eq=False)
class Work(Stretch):
    """A stretch of the backward pass during which nothing that it reads can be freed."""

    module: str
    reads: list[Value]
    makes: list[Value] = field(default_factory=list)
    handles: list[int] = field(default_factory=list)
    copied_bytes: int = 0
    """Copies of what it saved, which a node gets if it may write to them."""
    trusted: bool = True
    """Whether the node is known not to write to the tensors that it saved."""
    kind: Kind | None = None
    """For a node that could not be called, the key of its measured `Usage`."""
    gradients: tuple[Layout | None, ...] | None = None
    """Those that the node was called with, if it can be called again by itself."""
    node: int = 0
    """The sequence number of the latest autograd node."""

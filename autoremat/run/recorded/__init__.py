"""Runs a step that does not trace: its own Python, under a recorder that can replay any part.

`tape` writes down the forward pass, and `handles` stand in for what autograd saves. `survey` finds
what the backward pass will need, `lower` makes the solver's problem, and `program` turns a schedule
into the orders that `replay` carries out. `known` remembers steps, and `guide` follows one of them
through the next forward pass. `checkpoints` and `sharding` fit the model's own checkpoints and FSDP
into the same plan. `review` checks the plan's assumptions when the backward pass starts, and
`opaque` measures the nodes that a survey cannot call.
"""

from autoremat.capture.tape.roots import Reach
from autoremat.run.recorded.runner import Recorded
from autoremat.run.recorded.running import aside, running_bytes, shed_running

__all__ = ["Reach", "Recorded", "aside", "running_bytes", "shed_running"]

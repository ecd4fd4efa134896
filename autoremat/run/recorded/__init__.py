"""Runs a step that does not trace: its own Python, under a recorder that can replay any part.

`capture/tape` writes down the forward pass, and gives autograd handles in place of what it saves.
Here `survey` finds what the backward pass will need, `lower` makes the solver's problem, `outline`
keeps both for other sizes, and `fitting` finds a schedule. `program` turns that into orders, which
`playback` and `replay` carry out during backward. `review` checks the plan's assumptions then.

`known` caches plans, and `guide` follows one through the next forward pass to decide what to keep.
`alignment` and `shorter` let a pass with calls left out use the plan of a longer one.
"""

from autoremat.capture.tape.roots import Reach
from autoremat.run.recorded.runner import Recorded
from autoremat.run.recorded.running import aside

__all__ = ["Reach", "Recorded", "aside"]

"""Runs a step that does not trace: its own Python, under a recorder that can replay any part.

`capture/tape` writes down the forward pass, and gives autograd handles in place of what it saves.
`runner` takes each call through the stages below, and `passes` holds its state.

Forward pass   `keep_policy` keeps what a plan from `plan_cache` keeps, and `outbox` offloads it.
               `untaped` leaves the tape off if the step fits as it is.
Planning       `survey` finds what the backward pass will need, and `transcript` writes both as a
               `Step`. `outline` keeps its costs for other sizes, where `workspace` measures again.
               `plan_search` finds a `fit` that the `runtime` can carry out, and `catch_up` makes
               what that keeps and the pass lacks.
               `alignment` and `borrowing` let a shorter pass use the plan of a longer one instead.
Backward pass  `playback` follows the plan's `orders`, and `replay` runs their generated code.
               `backward_checks` plans again if the pass is not as assumed.
"""

from autoremat.capture.tape.roots import Reach
from autoremat.run.recorded.runner import Recorded
from autoremat.run.recorded.running import aside

__all__ = ["Reach", "Recorded", "aside"]

"""One budget over all the forward passes of a model that await their backward pass.

Each pass is planned by itself, within what the others leave. In the first step, earlier passes drop
their saved tensors when a new one needs room, and run again when their backward pass comes. Later
steps expect the same calls, so each pass keeps only its part of the budget from the start.

    ledger     which passes are waiting, and what they hold
    claim      one pass: the room that it gets, and what is tried when it has no plan there
    forecast   divides the budget among the calls that recent steps have made
    share      turns a budget such as "50%" into bytes for the whole step
    tally      counts inputs and outputs for as long as they live
    threads    gives each thread that trains the model a ledger of its own
"""

from autoremat.run.ledger.claim import Claim, Costing
from autoremat.run.ledger.threads import Ledgers

__all__ = ["Claim", "Costing", "Ledgers"]

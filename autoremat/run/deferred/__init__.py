"""Deferred outputs: logits that are returned without being computed.

An output head's result is replaced by a tensor with no memory, which writes down the torch
functions that are called on it. When a real value is needed, those calls run as a small traced step
of their own, in chunks, inside what the model's step has left of the budget.

In the order in which a call meets them:

    heads      which products count as output heads, and the room that their work needs
    graphs     defers the heads of a traced step, which `split` takes out of Dynamo's graph
    watch      defers those of code that runs as written
    tensor     the stand-in for a result. `outcome` and `functions` say which calls can wait
    terms      the calls written down. `memory` ties them to tensors, and `edits` changes them
    filling    gives tensors their values
    recipe     terms as a function, with `rows` chosen before the head
    steps      runs such a function within the `room` that the model's call has left
    node       a deferred result's place in the autograd graph
    deferral   what one model's calls learn from each other
"""

from autoremat.run.deferred.deferral import Deferral
from autoremat.run.deferred.filling import flush
from autoremat.run.deferred.graphs import DeferringGraph, FitsAnyway
from autoremat.run.deferred.steps import HeadSteps
from autoremat.run.deferred.watch import (
    DeferringRecorded,
    Watched,
    break_graphs_at_heads,
    has_deferred,
)

__all__ = [
    "Deferral",
    "DeferringGraph",
    "DeferringRecorded",
    "FitsAnyway",
    "HeadSteps",
    "Watched",
    "break_graphs_at_heads",
    "flush",
    "has_deferred",
]

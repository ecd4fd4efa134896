"""Deferred logits: an output head's result is returned without being computed.

The result is replaced by a tensor with no memory, which writes down the torch functions that are
called on it. When a real value is needed, those calls run as a small traced step of their own, in
chunks, inside what the model's step has left of the budget.

A *head* is the matrix product that makes logits, and a *term* is one call that was written down. A
term is *wide* if it is larger than the head's input, as logits are, and otherwise *narrow*, as an
accuracy is. A deferred tensor is *hollow* until it is *filled* with its values.

The modules, in the order in which a call meets them:

    heads      which products count as heads, and the memory that their work needs
    graphs     defers the heads of a traced step, which `split` takes out of Dynamo's graph
    watch      defers the heads of a recorded step, or of a call without gradients
    tensor     the deferred tensor. `outcome` and `functions` say which calls on it can wait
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

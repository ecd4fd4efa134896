"""Deferred outputs: logits that are returned without being computed.

An output head's result is replaced by a tensor with no memory, which writes down the torch
functions that are called on it. When a real value is needed, those calls run as a small traced step
of their own, in chunks, inside what the model's step has left of the budget.

    heads      which products count as output heads, and the room that their work needs
    graphs     defers the heads of a traced step        watch   those of code that runs as written
    tensor     the stand-in for a result                node    its place in the autograd graph
    terms      the calls written down                   recipe  those calls as a function
    steps      runs such a function within a `room`
"""

from autoremat.deferred.deferral import Deferral
from autoremat.deferred.graphs import DeferringGraph, FitsAnyway
from autoremat.deferred.steps import HeadSteps
from autoremat.deferred.tensor import flush
from autoremat.deferred.watch import DeferringRecorded, Watched

__all__ = [
    "Deferral",
    "DeferringGraph",
    "DeferringRecorded",
    "FitsAnyway",
    "HeadSteps",
    "Watched",
    "flush",
]

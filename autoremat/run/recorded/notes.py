"""Sentences for the user about what limits a recorded step's plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autoremat.budget import format_bytes
from autoremat.capture.tape.entries import UNSEEN
from autoremat.errors import module_phrase
from autoremat.run.recorded.transcript import Transcript

_MOST_NAMES = 3


def notes_about(transcript: Transcript, offloads: bool) -> Iterator[str]:
    yield from _unseen(transcript)
    if offloads and transcript.ending.units:
        yield "Under FSDP, `offload=True` applies only to the graphs of a step in segments."
    if guessed := transcript.survey.guessed:
        yield f"The memory of {_listed(guessed)} is estimated until it has run once."


def _unseen(transcript: Transcript) -> Iterator[str]:
    tape = transcript.tape
    if modules := [call.module for call in tape.calls if call.func is UNSEEN]:
        nbytes = sum(tape.slots[index].nbytes for index in transcript.sources.pins)
        yield (
            f"In {_listed(modules)}, code that PyTorch cannot see (an extension, Triton or NumPy) "
            f"reaches into tensors, so {format_bytes(nbytes)} around it is never recomputed."
        )


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(module_phrase, dict.fromkeys(names)))
    others = len(quoted) - _MOST_NAMES
    return ", ".join(quoted[:_MOST_NAMES]) + (f" and {others} more" if others > 0 else "")

"""Shows a spinner on the terminal while planning takes long."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from autoremat.support.undo import undoing

QUIET_SECONDS = 1.0


@contextlib.contextmanager
def spinner(text: str) -> Iterator[None]:
    """Show `text` and the time spent, from the first second on, if standard error is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    progress.add_task(text)
    delay = threading.Timer(QUIET_SECONDS, progress.start)
    with undoing(_stop, delay, progress):
        delay.start()
        yield


def _stop(delay: threading.Timer, progress: Progress) -> None:
    delay.cancel()
    if delay.is_alive():
        delay.join()
    progress.stop()

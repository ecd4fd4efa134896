"""Makes a folder appear whole or not at all, and never over a user's files."""

from __future__ import annotations

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def require_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} already exists and is not an empty folder. An export replaces nothing: "
            "name another folder, or remove this one."
        )


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft to fill, whose contents then become those of `folder`."""
    require_vacant(folder)
    folder = folder.resolve()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    draft = nearest / f".export-{uuid.uuid4().hex}"
    draft.mkdir()
    try:
        yield draft
        if nearest == folder:  # it may be a mount point, or somebody's working directory
            for entry in list(draft.iterdir()):
                entry.rename(folder / entry.name)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""A disk cache of schedules and kernel measurements.

Each entry is one JSON file, named by a digest of everything it depends on and replaced atomically.
Concurrent writers therefore need no lock, and a damaged entry reads as a miss.
"""

from __future__ import annotations

import hashlib
import logging
import os
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs
from pydantic import TypeAdapter

from autoremat.support.files import write_atomically

log = logging.getLogger(__name__)
Entry = TypeVar("Entry")


def digest(*parts: object) -> str:
    """A name for `parts` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache(Generic[Entry]):
    """The entries of one type, in a folder of their own."""

    def __init__(self, name: str, entry_type: type[Entry]) -> None:
        self._name = name
        self._codec = TypeAdapter(entry_type)

    def get(self, key: str) -> Entry | None:
        try:
            checksum, _, body = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return self._codec.validate_json(body) if checksum == digest(body).encode() else None

    def put(self, key: str, entry: Entry) -> None:
        path, body = self._path(key), self._codec.dump_json(entry)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, digest(body).encode() + b"\n" + body)
        except OSError as error:  # a full or read-only disk must not stop training
            log.debug("not cached: %s", error)

    def _path(self, key: str) -> Path:
        root = os.environ.get("AUTOREMAT_CACHE_DIR") or platformdirs.user_cache_dir("autoremat")
        return Path(root, self._name, key)


def source_digest(folder: Path) -> str:
    """A digest of the code in `folder`, for entries that this code computes."""
    return digest([path.read_bytes() for path in sorted(folder.glob("*.py"))])

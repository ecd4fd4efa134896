"""Writes files atomically, and reads them up to a limit on their size."""

from __future__ import annotations

import gzip
import io
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 256 << 20
"""For plan and graph files, before and after decompression."""

_GZIP_MAGIC = b"\x1f\x8b"
_BLOCK_BYTES = 1 << 20


class TooLarge(ValueError):
    """A plan or graph file is over the limit."""


def require_within_limit(path: str | os.PathLike[str], nbytes: int, when: str = "") -> None:
    if nbytes > MAX_FILE_BYTES:
        raise TooLarge(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB{when}, "
            "which is the limit for plan and graph files."
        )


def read_json_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, which may be gzipped. Raises `TooLarge` before it fills the memory."""
    with Path(path).open("rb") as file:
        require_within_limit(path, os.fstat(file.fileno()).st_size)
        data = b"".join(_blocks(path, file))  # a pipe does not tell its size
    if data.startswith(_GZIP_MAGIC):
        try:
            data = _decompressed(path, data)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"damaged gzip data ({error})") from error
    return data.decode(json.detect_encoding(data))


def _decompressed(path: str | os.PathLike[str], data: bytes) -> bytes:
    """The size in gzip's trailer may lie, so the data is counted before any of it is kept."""
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        for _ in _blocks(path, stream, " once decompressed"):
            pass
    return gzip.decompress(data)


def _blocks(
    path: str | os.PathLike[str], file: io.BufferedIOBase, when: str = ""
) -> Iterator[bytes]:
    nbytes = 0
    while block := file.read(_BLOCK_BYTES):
        nbytes += len(block)
        require_within_limit(path, nbytes, when)
        yield block


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` with `data` in one step."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

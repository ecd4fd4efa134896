"""Plan and graph files over the size limit are refused without being held in memory."""

import gzip
import tracemalloc
from pathlib import Path

import pytest

from autoremat import Plan
from autoremat.solve.graphfile import read_graph, write_graph
from autoremat.support.files import MAX_FILE_BYTES

VERSION_1 = Path(__file__).parent / "data" / "plan-v1.json"
READERS = pytest.mark.parametrize("read", [Plan.load, read_graph])


def refused_with_peak_bytes(read, path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            read(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@READERS
def test_a_large_file_is_refused_unread(tmp_path, read):
    with (path := tmp_path / "large.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert refused_with_peak_bytes(read, path, "large.json is larger than 256 MiB, ") < 8 << 20


@READERS
def test_the_limit_holds_after_decompression(tmp_path, read):
    """The trailer gives the size of the last member alone, which is 1 MiB."""
    (path := tmp_path / "small.json.gz").write_bytes(257 * gzip.compress(b" " * (1 << 20)))
    assert refused_with_peak_bytes(read, path, "256 MiB once decompressed") < 8 << 20


def test_a_file_of_just_the_limit_opens(monkeypatch):
    monkeypatch.setattr("autoremat.support.files.MAX_FILE_BYTES", VERSION_1.stat().st_size)
    assert Plan.load(VERSION_1).schedule


def test_a_file_that_could_not_be_read_back_does_not_replace_one(tmp_path, monkeypatch):
    plan = Plan.load(VERSION_1)
    (path := tmp_path / "kept.json").write_text("earlier")
    monkeypatch.setattr("autoremat.support.files.MAX_FILE_BYTES", 100)
    for write in plan.save, lambda path: write_graph(plan.problem, path):
        with pytest.raises(ValueError, match="as it would be written"):
            write(path)
    assert path.read_text() == "earlier"

import pytest
import torch

from autoremat.compat import free_memory

VERSIONS = {
    "0::/pod/job": ("pod", "memory.max", "memory.current", "inactive_file"),
    "9:cpu:/x\n4:memory:/seen/from/outside": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("membership", VERSIONS)
def test_a_containers_limit_counts_and_its_page_cache_does_not(membership, tmp_path, monkeypatch):
    name, limit, use, cache = VERSIONS[membership]
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / name / "job").mkdir(parents=True)
    (tmp_path / name / "job" / limit).write_text("max\n")
    (tmp_path / name / limit).write_text("1000\n")
    (tmp_path / name / use).write_text("700\n")
    (tmp_path / name / "memory.stat").write_text(f"anon 5\n{cache} 200\n")
    monkeypatch.setattr(free_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    assert free_memory.free_bytes(torch.device("cpu")) == 500

"""DDP and FSDP2 on two gloo ranks. One job runs all the scenarios of `ranks`."""

import json
import os
import socket
import subprocess
import sys

import pytest
from integrations import ranks


def torchrun(*args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", ranks.__file__, *args]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    job = torchrun(folder)
    assert job.returncode == 0, job.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ranks.SCENARIOS)
def test_scenario(failures, name):
    for on_rank in failures:
        assert on_rank[name] is None, on_rank[name]


def test_a_rank_with_no_plan_stops_the_job_with_its_message():
    job = torchrun()
    assert job.returncode != 0
    assert "[rank1]: autoremat.errors.BudgetError: Cannot fit 2.0 MiB" in job.stderr

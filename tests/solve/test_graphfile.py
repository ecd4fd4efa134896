import gzip
import json
from dataclasses import replace

import pytest
from solve.small_graphs import random_problem

from autoremat.solve.graphfile import read_graph, write_graph

FORWARD = {"op": "exp", "forward": True, "inputs": [], "outputs": [0], "seconds": 1}
BACKWARD = {"op": "mul", "forward": False, "inputs": [0], "outputs": [1], "seconds": 1}
GRAPH = {"tensor_bytes": [4, 4], "ops": [FORWARD, BACKWARD], "results": [1]}


@pytest.mark.parametrize("name", ["graph.json", "graph.json.gz"])
def test_round_trip(tmp_path, name):
    problem = replace(random_problem(0, forward_ops=30), dropped=(1, 2), reruns_from=9)
    write_graph(problem, tmp_path / name)
    assert read_graph(tmp_path / name) == problem


@pytest.mark.parametrize(
    ("keys", "movable"),
    [
        ({}, True),
        ({"random": True}, False),
        ({"recomputable": False}, False),
        ({"movable": False}, False),
        ({"recomputable": False, "movable": True}, True),
    ],
)
def test_an_op_may_move_unless_the_file_says_otherwise(tmp_path, keys, movable):
    graph = GRAPH | {"ops": [FORWARD | keys, BACKWARD]}
    (path := tmp_path / "graph.json").write_text(json.dumps(graph))
    assert read_graph(path).ops[0].movable == movable


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tensor_bytes": [4, -4]}, "tensor_bytes.1"),
        ({"tensor_bytes": [4]}, "not in tensor_bytes"),
        ({"ops": [BACKWARD]}, "which no earlier op makes"),
        ({"ops": [FORWARD, FORWARD]}, "already made"),
        ({"ops": [FORWARD, BACKWARD, FORWARD]}, "forward op after a backward op"),
        ({"ops": [FORWARD | {"overwrites": [0]}]}, "not its input"),
        ({"results": [7]}, "results lists tensor 7"),
        ({"dropped": [7]}, "dropped lists tensor 7"),
        ({"reruns_from": 2}, "reruns_from is more"),
    ],
)
def test_a_bad_graph_is_refused_with_the_cause(tmp_path, change, cause):
    (path := tmp_path / "graph.json").write_text(json.dumps(GRAPH | change))
    with pytest.raises(ValueError, match=f"not a graph file.*{cause}"):
        read_graph(path)


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff\xfe\xfd", gzip.compress(b"{}", mtime=0)[:-6]])
def test_a_damaged_file_is_refused(tmp_path, data):
    (path := tmp_path / "graph.json").write_bytes(data)
    with pytest.raises(ValueError, match="not a graph file"):
        read_graph(path)

"""The table of operator rules."""

import ast
import inspect

import pytest
import torch

from autoremat.ir import operators


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older versions lack some operators")
def test_every_name_in_the_table_is_an_operator():
    """The table passes over the names that PyTorch lacks, which would hide a misspelt one."""
    calls = (x for x in ast.walk(ast.parse(inspect.getsource(operators))) if type(x) is ast.Call)
    lines = (line.value for x in calls if ast.unparse(x.func) == "_named" for line in x.args)
    names = " ".join(lines).split()
    assert len(names) > 50
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(
    ("target", "draws"),
    [
        (torch.randint, True),
        (torch.randperm, True),
        ("geometric_", True),
        (torch.ops.aten.multinomial, True),
        (torch.ops.aten.rand.default, True),
        (torch.add, False),
        ("to", False),
        ("strand", False),
    ],
)
def test_a_function_is_random_by_its_operator_and_not_by_its_name(target, draws):
    assert any(traits.may_draw for traits in operators.traits_behind(target)) == draws

"""A recorded step recomputes with generated modules, which `Plan.code` shows."""

import ast
import copy
import re

import pytest
import torch
from against_eager import check
from torch import nn

import autoremat
from autoremat.codegen import replays

WIDTH = 32


class Net(nn.Module):
    def __init__(self, middle=torch.sin, depth=8):
        super().__init__()
        self.middle = middle
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 4 * WIDTH) for _ in range(depth))
        self.downs = nn.ModuleList(nn.Linear(4 * WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(self.middle(up(x)))
        return x.square().mean()


def test_the_code_of_the_plan_is_what_runs(recorded, monkeypatch):
    model, x, ran = autoremat.optimize(Net(), "50%"), torch.randn(256, WIDTH), set()
    for _ in range(2):
        model(x).backward()
    of = replays.Replay.of

    def noting(*args):
        ran.add((replay := of(*args)).module)
        return replay

    monkeypatch.setattr(replays.Replay, "of", noting)
    model(x).backward()
    shown = ast.parse(autoremat.get_plan(model).code).body
    bodies = {ast.dump(ast.Module(function.body, [])) for function in shown}
    assert ran and all(isinstance(module, torch.fx.GraphModule) for module in ran)
    assert {ast.dump(ast.Module(ast.parse(m.code).body[0].body, [])) for m in ran} == bodies


def test_layers_and_sizes_share_their_modules(recorded):
    model = autoremat.optimize(Net(depth=24), "1GiB", recompute="ups.*")
    for rows in (256, 256, 200):
        model(torch.randn(rows, WIDTH)).backward()
    count = replays._module.cache_info().misses
    for rows in (190, 101, 7):
        model(torch.randn(rows, WIDTH)).backward()
    assert replays._module.cache_info().misses == count
    code = autoremat.get_plan(model).code
    assert len(re.findall(r"`ups\.\d+`", code)) == 24
    assert code.count("def recompute") <= 2


def test_a_modules_name_stays_in_its_comment(recorded):
    layers = {f"{n}\nraise SystemExit": nn.Sequential(nn.Linear(64, 64), nn.GELU()) for n in "abcd"}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    code = autoremat.analyze(model, "min", (torch.randn(512, 64),)).code
    assert "SystemExit" in code
    assert all(isinstance(node, ast.FunctionDef) for node in ast.parse(code).body)


@torch.library.custom_op("replay_tests::pieces", mutates_args=())
def pieces(x: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    return [x.sin(), x.cos()], x.tanh()


pieces.register_fake(lambda x: ([torch.empty_like(x), torch.empty_like(x)], torch.empty_like(x)))


def with_a_list_among_results(x):
    (a, b), c = pieces(x.detach())
    return x * a + x * b * c


def with_an_overload_named_from(x):
    return x * torch.empty_like(x).random_(1, 4)


def with_a_resized_result(x):
    out = x.new_empty(0)
    torch.sin(x.detach(), out=out)
    return x * out * out[:1]


def with_bits_read_as_integers(x):
    return x * (x.detach().cos().view(torch.int32) & 7)


def with_one_tensor_twice(x):
    y = x.sin()
    return torch.where(x > 0, y, y * y) * torch.cat([y, x, y], 1)[:, WIDTH : 5 * WIDTH]


def with_a_number_for_a_tensor(x):
    return (x * torch.ops.aten._to_copy(2.0, dtype=x.dtype)).sin()


def with_writes_to_parts(x):
    a, b = (x * 2).unsafe_chunk(2, 1)
    return torch.cat([a.sigmoid_(), b.tanh_()], 1) * x


@pytest.mark.parametrize(
    "middle",
    [
        with_a_list_among_results,
        with_an_overload_named_from,
        with_a_resized_result,
        with_bits_read_as_integers,
        with_one_tensor_twice,
        with_a_number_for_a_tensor,
        with_writes_to_parts,
    ],
)
def test_awkward_calls_are_recomputed(middle, capture):
    _, ours, eager = check(Net(middle), "min", torch.randn(256, WIDTH))
    assert ours < 0.5 * eager


def test_numbers_may_change_between_passes_that_share_a_module(recorded):
    plain = Net()
    planned = autoremat.optimize(copy.deepcopy(plain), "min")
    x = torch.randn(256, WIDTH)
    for factor in (2, 2, 3.5, True, 1, -0.0):
        for model in (plain, planned):
            model.middle = lambda x, factor=factor: (x * factor).sin()
            model.zero_grad()
            model(x).backward()
        assert torch.equal(planned.ups[0].weight.grad, plain.ups[0].weight.grad)

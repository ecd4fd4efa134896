"""Random operators give the same result again, and leave the shared generator to other threads."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import autoremat
from autoremat.ir.draws import draw, redraw

aten, CPU = torch.ops.aten, torch.device("cpu")

CALLS = {
    "takes a generator": lambda: (aten.bernoulli_.float, torch.empty(99), 0.5),
    "has an overload that does": lambda: (aten.randint.low, 3, 50, [99]),
    "has it among positional arguments": lambda: (aten.poisson.default, torch.ones(99)),
    "has to borrow": lambda: (aten.native_dropout.default, torch.ones(99), 0.5, True),
}


@contextlib.contextmanager
def beside(work):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0005):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("name", CALLS)
def test_beside_an_idle_thread_results_and_the_stream_are_eagers(name):
    func, *args = CALLS[name]()
    wanted, stream = func(*args), torch.get_rng_state()
    torch.manual_seed(0)
    with beside(lambda: None):
        result, drawn = draw(func, CPU, *CALLS[name]()[1:])
        again = redraw(drawn, *CALLS[name]())
    torch.testing.assert_close((result, again, torch.get_rng_state()), (wanted, wanted, stream))


@torch.library.custom_op("draw_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor, intruders: int) -> torch.Tensor:
    torch.rand(intruders)  # stands for another thread
    return x + torch.rand_like(x)


def test_a_borrowed_generator_that_was_disturbed_is_an_error():
    func, x = torch.ops.draw_tests.noisy.default, torch.zeros(9)
    result, drawn = draw(func, CPU, x, 1)
    assert torch.equal(redraw(drawn, func, x, 1), result)
    with pytest.raises(RuntimeError, match="Another thread drew"):
        redraw(drawn, func, x, 0)


class Linear(nn.ModuleList):
    """Linear in its first weight, so that the product with its gradient is the loss."""

    def forward(self, x):
        for layer in self:
            x = nn.functional.dropout(layer(x))
        return x.sum()


@pytest.mark.usefixtures("recorded")
def test_a_thread_that_draws_changes_no_mask_and_gets_no_number_twice():
    model = Linear(nn.Linear(48, 48, bias=False) for _ in range(8)).double()
    x, numbers = torch.randn(512, 48).double(), []
    autoremat.optimize(model, "min")(x)
    with beside(lambda: numbers.append(int(torch.randint(1 << 62, ())))):
        for _ in range(20):
            loss = model(x)
            (gradient,) = torch.autograd.grad(loss, model[0].weight)
            torch.testing.assert_close((gradient * model[0].weight).sum(), loss)
    assert autoremat.get_stats(model).ops_recomputed > 0
    assert len(set(numbers)) == len(numbers) > 0

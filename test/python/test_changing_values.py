"""A float, a number read from a tensor, or a size from the data is an input once it changes."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import husk
from support import quantized_linear, retraces

pytestmark = pytest.mark.filterwarnings("error::husk.HuskWarning")


def count_traces(function, calls):
    fast = husk.jit(function)
    with retraces() as messages:
        for arguments in calls:
            torch.testing.assert_close(fast(*arguments), function(*arguments), equal_nan=True)
    return 1 + len(messages)


def draw(count, *sizes):
    return list(torch.randn(count, *sizes, generator=torch.Generator().manual_seed(0)))


FLOATS = {
    "temperature": lambda x, t: (x / t).softmax(-1),
    "reflected": lambda x, t: t / (1 + x.abs()) - t * x + (t - x),
    "scalars": lambda x, t: x.add(x, alpha=t).clamp(-t, t).masked_fill(x > t, t).lerp(x, t),
    "addmm": lambda x, t: torch.addmm(x, x, x, beta=t, alpha=1 - t),
    "branch": lambda x, t: x / max(t, 1e-5) if t and isinstance(t, float) else x,
    "arithmetic": lambda x, t: x * (abs(-t) * x.size(0) / 3 + 2),
    "factory": lambda x, t: torch.full((4,), t) + torch.where(x > 0, x, t),
}


@pytest.mark.parametrize("name", FLOATS)
def test_a_changing_float_takes_two_traces(name):
    calls = [(x, 0.1 + n / 7) for n, x in enumerate(draw(20, 4, 4))]
    assert count_traces(FLOATS[name], calls) == 2


def test_floats_round_as_in_python():
    def function(t, u):
        return (t + 1e17) - 1e17, t * 0.0, (t * u) / u, -t, 1 / (u + 3), t < u, t == t

    numbers = [0.1, 0.3, 17.0, -0.0, 0.0, math.inf, math.nan, -1e-320, 0.7]
    fast = husk.jit(function)
    for t in numbers:
        assert repr(fast(t, t / 3 + 1)) == repr(function(t, t / 3 + 1))
    with pytest.raises(ZeroDivisionError):
        fast(0.5, -3.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: torch.arange(0, 3, t),
        lambda x, t: F.layer_norm(x, (4,), eps=t) * math.sqrt(t),
        lambda x, t: x * torch.tensor([t, 1, 2, 3]) + int(t * 4),
        lambda x, t: F.interpolate(x[None], scale_factor=1 + t),
    ],
)
def test_a_float_that_must_be_known_is_fixed(function):
    count_traces(function, [(x, 0.25 + n / 4) for n, x in enumerate(draw(5, 4, 4))])


def test_an_attribute_decays_beside_a_fused_product():
    class Annealed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.gain = quantized_linear().requires_grad_(False), 1.0

        def forward(self, x):
            self.gain *= 0.9
            return self.layer(x) * self.gain

    torch.manual_seed(0)
    model, twin = Annealed(), Annealed()
    twin.layer, fast = model.layer, husk.jit(model)
    for x in draw(20, 2, 256):
        torch.testing.assert_close(fast(x), twin(x), atol=1e-3, rtol=1e-3)
        assert type(model.gain) is float and model.gain == twin.gain


READS = {
    "scale": (lambda x: x / x.abs().max().item(), 2),
    "returned": (lambda x: (x * 2, x.sum().item() + 1), 2),
    "slice": (lambda x: x[: int((x > 0).sum().item() > -1) + x.argmax().item() % 5 + 2].sum(), 3),
    "mask": (lambda x: x[x > 0].cumsum(0), 2),
    "nonzero": (lambda x: ((x.view(8, 8) > 0).nonzero() * 2, len(x)), 2),
    "rows": (lambda x: x.view(32, 2)[x[::2] > 0] @ x[:4].view(2, 2), 2),
    "unique": (lambda x: torch.unique((x * 9).round(), return_counts=True), 2),
    "count": (lambda x: x.sum() / x.masked_select(x > 0).numel(), 2),
}


@pytest.mark.parametrize("name", READS)
def test_what_is_read_from_a_tensor_becomes_an_input(name):
    function, most = READS[name]
    assert count_traces(function, [(x,) for x in draw(20, 64)]) <= most


def test_results_may_be_empty_and_inputs_of_any_size():
    def function(x):
        kept = x[x > 1]
        return kept.mean() if kept.numel() else x.min(), kept

    calls = [(x[: 3 + n],) for n, x in enumerate(draw(40, 64))]
    assert count_traces(function, calls) <= 6


def test_a_failed_guard_undoes_the_writes_before_it():
    def function(total, x):
        total += 1
        return x[x > 0].sum() * total / x.max().clamp(min=0).item()

    fast, mine, theirs = husk.jit(function), torch.zeros(()), torch.zeros(())
    for x in [*draw(4, 8), -torch.ones(8), torch.eye(8)[0], *draw(4, 8)]:
        torch.testing.assert_close(fast(mine, x), function(theirs, x), equal_nan=True)
        assert mine == theirs


@torch.enable_grad()
def test_gradients_follow_the_values():
    def function(x, t):
        return (x[x > 0] * t).square().sum() / x.detach().abs().max().item()

    fast = husk.jit(function)
    for n, x in enumerate(draw(6, 32)):
        x.requires_grad_()
        actual, expected = (torch.autograd.grad(f(x, 1 + n / 3), x) for f in (fast, function))
        torch.testing.assert_close(actual, expected)


def test_the_class_of_a_symbol_is_never_returned():
    def function(x, t):
        return x + 1, type(x.size(0)) is int, type(t).__name__, type(x)

    fast = husk.jit(function)
    for n in range(2, 6):
        assert fast(torch.ones(n), n / 2)[1:] == (True, "float", torch.Tensor)


def divide(a, b):
    try:
        return a / b
    except ZeroDivisionError:
        return 0.0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * divide(1.5 * n, n * 0.5),
        lambda x, n: x * divide(3, n),
        lambda x, n: x * divide(x.sum().item(), (x * n).sum().item()),
        lambda x, n: x.clamp(-5, n if type(n) is int else None),
        lambda x, n: (x if type((x * n).sum().item()) is float else -x) * 2,
        lambda x, n: (x, repr(np.float32(3) * (x * n).sum().item())),
    ],
)
def test_a_symbol_takes_the_way_that_its_number_would(function):
    fast, x = husk.jit(function), torch.tensor([1.0, -2.1, 7.0])
    for n in (1, 0, 0, 2, 3, 0, 4):
        assert str(fast(x, n)) == str(function(x, n))

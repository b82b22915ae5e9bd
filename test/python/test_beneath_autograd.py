"""What PyTorch's C++ does where the dispatcher or autograd does not show it."""

import pytest
import torch
import torch.nn.functional as F

import husk

CODES = torch.ones(3, dtype=torch.int8)
LSTM = torch.nn.LSTM(3, 2)


def fill_a_slice(x):
    padded = torch.zeros(6, 3)
    padded[1:5] = x
    return padded


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.hfft,
        lambda x: torch.complex(x, x * x).conj().exp().imag + x,
        lambda x: (x * CODES)[:0, None].expand(0, 2, 3)[:, :0] * 2,
        lambda x: F.pad(x[None], (1, 1), mode="circular"),
        fill_a_slice,
        lambda x: LSTM(x * CODES)[0],
    ],
)
@torch.enable_grad()
def test_a_replay_has_eagers_gradient(function):
    fast = husk.jit(function)
    for _ in range(3):
        x = torch.randn(4, 3, requires_grad=True)
        actual, expected = (torch.autograd.grad(f(x).square().sum(), x) for f in (fast, function))
        torch.testing.assert_close(actual, expected)


@torch.enable_grad()
def test_a_gradient_that_eager_refuses():
    fast = husk.jit(lambda x: torch.linalg.eig(x * CODES).eigenvectors.imag.sum())
    with pytest.raises(RuntimeError, match="ill-defined"):
        fast(torch.tensor([[0.0, 1, 0], [-2, 0, 0], [0, 1, 3]], requires_grad=True)).backward()


def test_a_tensor_that_is_filled_through_its_pointer():
    def loss(logits, targets):
        return F.ctc_loss(logits, targets, (9, 9), (3, 4))

    fast, inputs = (
        husk.jit(loss),
        (torch.randn(9, 2, 5).log_softmax(2), torch.randint(1, 5, (2, 4))),
    )
    with pytest.warns(husk.HuskWarning, match="fills a tensor without an operator"):
        assert fast(*inputs) == fast(*inputs) == loss(*inputs)

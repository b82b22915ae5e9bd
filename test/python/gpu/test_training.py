"""Gradients through quantized weights."""

import pytest
import torch
from torch import nn

import husk
from cuda_formats import BF16, F32, LAYOUTS, Coded
from device import IS_REAL, make, randint, randn
from libraries import LIBRARIES, quantized
from support import BOUNDS, assert_close, error_in_norm, tiny_llama


@pytest.mark.parametrize("name", LAYOUTS)
def test_transposed_products(name):
    model = make(Coded, (165, 141), *LAYOUTS[name])
    fast = husk.jit(model)
    for rows in (3, 70, 130):
        x = randn(rows, 141, dtype=model.dtype, requires_grad=True)
        tangent = randn(rows, 165, dtype=model.dtype)
        with torch.enable_grad():
            (actual,) = torch.autograd.grad(fast(x), x, tangent)
        exact = tangent.double() @ model.dequantize().double()
        assert error_in_norm(actual, exact) <= BOUNDS[model.dtype]


@pytest.mark.parametrize(
    "name", ["nf4_bfloat16", "int8", "quanto_int8" if IS_REAL else "quanto_int4"]
)
def test_gradients_of_libraries(name):
    quantize, dtype, _ = LIBRARIES[name]
    model = make(quantized, quantize, dtype).requires_grad_(False)
    x = randn(5, 256, dtype=dtype, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(function(x).square().sum(), x)[0]
            for function in (husk.jit(model), model)
        )
    assert_close(actual, expected)


class Adapted(nn.Module):
    def __init__(self, base, dtype):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False, dtype=dtype)
        self.up = nn.Linear(4, base.out_features, bias=False, dtype=dtype)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("front_end", ["jit", "backend"])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_lora_on_a_llama(dtype, front_end):
    model = make(tiny_llama, layers=1, dtype=dtype).requires_grad_(False).train()
    if not IS_REAL:  # A GPU has no twin of the backward pass of the CPU's attention.
        model.set_attn_implementation("eager")
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.layers.set_submodule(name, make(Adapted, layer, dtype))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fast = husk.jit(model) if front_end == "jit" else torch.compile(model, backend="husk")

    def find_gradients(function, tokens):
        with torch.enable_grad():
            loss = function(tokens, labels=tokens, use_cache=False).loss
            return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])

    for length in (8, 8, 11, 20):
        tokens = randint(200, (2, length))
        error = error_in_norm(find_gradients(fast, tokens), find_gradients(model, tokens))
        assert error <= 3 * BOUNDS[dtype]

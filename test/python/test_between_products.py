"""The kernels for what lies between the products."""

import pytest
import torch
import torch.nn.functional as F

import husk
from support import BOUNDS, PROCESSORS, assert_close, error_in_norm, host_has, quantized_linear

DTYPES = list(BOUNDS)
INF, NAN = float("inf"), float("nan")
CHAINS = {
    "norm": lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * y[0],
    "gate": lambda x, y: F.silu(x) * y,
    "rotary": lambda x, y: x * y + torch.cat((-x[..., 20:], x[..., :20]), -1) * y[:1],
    "gelu": lambda x, y: F.gelu(x) - F.gelu(y, approximate="tanh"),
    "functions": lambda x, y: (x.tanh() + y.sigmoid()).exp() / (y.relu().sqrt() + 1),
    "transposed": lambda x, y: (x.transpose(0, 1) + 1) * y.transpose(0, 1),
    "softmax": lambda x, y: (x * 3 + y).softmax(-1),
    "layer_norm": lambda x, y: F.layer_norm(x, (43,), y[0, 0], y[1, 0]),
    "maximum": lambda x, y: (1 - x) / y.abs().amax(-1, keepdim=True),
    "casts": lambda x, y: (x.float() * 3).to(y.dtype) + y.sum(-1, keepdim=True),
}


def kernels(program, prefix):
    return [name for name in program.assembly() if name.startswith(prefix)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CHAINS)
def test_chains_match_eager(name, dtype):
    chain, (x, y) = CHAINS[name], torch.randn(2, 3, 5, 43).to(dtype).unbind()
    program = husk.export(
        chain, (x.clone(), y.clone()), dynamic_shapes=[{1: torch.export.Dim("n")}] * 2
    )
    assert kernels(program, "map")
    for rows in (5, 300):
        x, y = (torch.randn(3, rows, 43).to(dtype) for _ in range(2))
        actual, expected = program(x, y), chain(x, y)
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert error_in_norm(actual, expected) <= 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("cpu", [name for name, needs in PROCESSORS.items() if host_has(*needs)])
def test_functions_hold_over_the_whole_range(cpu):
    def functions(x):
        gelu = F.gelu(x, approximate="tanh")
        return [
            y * 2 for y in (x.exp(), x.tanh(), x.sigmoid(), F.silu(x), x.relu(), x.rsqrt(), gelu)
        ]

    sizes = torch.logspace(-30, 3, 2000)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -0.0, INF, -INF, NAN])])
    program = husk.export(functions, (x,), options={"cpu": cpu})
    assert len(kernels(program, "map")) == 7
    for position, (actual, expected) in enumerate(zip(program(x), functions(x), strict=True)):
        absolute = 1e-6 if position == 6 else 1e-37
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=absolute, equal_nan=True)


@pytest.mark.parametrize("function", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (40,))])
def test_rows_with_extreme_values(function):
    x = torch.randn(7, 40)
    x[0], x[1, 3], x[2, 5], x[3, 1:], x[4] = -INF, NAN, INF, -INF, 2.0
    x[5] *= 1e4
    program = husk.export(function, (x,))
    assert kernels(program, "map")
    torch.testing.assert_close(program(x), function(x), equal_nan=True)


def test_results_outlive_later_calls_and_constants_are_not_shared():
    layer, (x, y) = quantized_linear(outputs=256), torch.randn(2, 2, 256)
    fast = husk.jit(lambda x: (layer(layer(x)), torch.arange(4) * 2))
    fast(x)[1].zero_()
    first, (_, constant) = fast(x)[0], fast(y)
    assert_close(first, layer(layer(x)))
    assert constant.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("after", [F.relu, F.gelu, F.silu, None])
def test_epilogues(after, dtype):
    layer = quantized_linear(outputs=70, dtype=dtype, bias=bool(after))

    def block(x, residual):
        return after(layer(x)) if after else residual + layer(x)

    x, residual = torch.randn(9, 256).to(dtype), torch.randn(9, 70).to(dtype)
    program = husk.export(block, (x, residual), dynamic_shapes=[{0: torch.export.Dim("n")}] * 2)
    assert "husk.op" not in program.mlir("fused").partition("@main")[2].partition("return")[
        0
    ].replace('husk.op "aten::reshape', "")
    assert_close(program(x, residual), block(x, residual))
    assert_close(program(x[:5], residual[:5]), block(x[:5], residual[:5]))


@pytest.mark.parametrize("rows", [1, 7])
def test_products_of_one_input_run_in_one_launch(rows):
    layers = [quantized_linear(outputs=outputs) for outputs in (700, 20, 333)]

    def project(x):
        first = layers[0](x)
        return first, layers[1](x) + first[:, :20], layers[2](x)

    x = torch.randn(rows, 256)
    program = husk.export(project, (x,))
    assert program.mlir("kernels").count("with_next") == 2
    for actual, expected in zip(program(x), project(x), strict=True):
        assert_close(actual, expected)


MASKS = {
    "none": lambda keys: None,
    "filled": lambda keys: (torch.arange(keys) < 11).view(1, 1, 1, keys),
    "each": lambda keys: torch.rand(2, 6, 2, keys) < 0.5,
    "nothing": lambda keys: torch.arange(keys) < torch.tensor([0, 3]).view(2, 1, 1, 1),
    "queries": lambda keys: torch.arange(keys) < torch.tensor([[2], [keys]]),
    "broadcast": lambda keys: torch.tensor([[False], [True]]),
}


def attend(query, keys, values, mask):
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_few_queries(mask, dtype):
    def make(keys):
        tensors = (
            torch.randn(2, 6, 2, 32) * 3,
            torch.randn(2, 2, keys, 32),
            torch.randn(2, 2, keys, 32),
        )
        return *(tensor.to(dtype) for tensor in tensors), MASKS[mask](keys)

    example, length = make(20), torch.export.Dim("keys")
    varies = {example[3].dim() - 1: length} if mask not in ("none", "broadcast") else None
    program = husk.export(attend, example, dynamic_shapes=(None, {2: length}, {2: length}, varies))
    assert kernels(program, "attend")
    for keys in (3, 16, 45, 600):
        arguments = make(keys)
        assert_close(program(*arguments), attend(*arguments))


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_leaves_the_empty_part_of_a_cache_unread(queries):
    def repeating(query, keys, values, mask):
        keys, values = (
            t[:, :, None].expand(1, 2, 3, 256, 32).reshape(1, 6, 256, 32) for t in (keys, values)
        )
        return F.scaled_dot_product_attention(query, keys, values, mask)

    query, keys, values = torch.randn(1, 6, queries, 32), *torch.randn(2, 1, 2, 256, 32)
    mask = torch.arange(256) < torch.arange(queries)[:, None] + 9
    expected, program = (
        repeating(query, keys, values, mask),
        husk.export(repeating, (query, keys, values, mask)),
    )
    assert "aten::clone" not in program.mlir("fused")
    keys[:, :, 64:] = values[:, :, 64:] = NAN
    assert_close(program(query, keys, values, mask), expected)
    keys[0, 0, 0, 0] = NAN
    assert (
        program(query, keys, values, mask).isnan().all(-1)[0, :, 0].tolist()
        == [True] * 3 + [False] * 3
    )


def test_a_tensor_that_becomes_anothers_data_is_its_own():
    def update(targets, inputs, counter):
        for target, x in zip(targets, inputs, strict=True):
            target.data = target.data * 0.5 + x
        counter.data = torch.zeros(4)

    fast, inputs = husk.jit(update), [torch.ones(4, 16), torch.full((4, 16), 10.0)]
    targets, counter = [torch.zeros(4, 16), torch.zeros(4, 16)], torch.zeros(4)
    for _ in range(4):
        fast(targets, inputs, counter)
        assert not counter.any()
        counter += 1
    assert [target.unique().item() for target in targets] == [1.875, 18.75]


def test_a_scalar_tensor_is_rounded_as_in_eager():
    def scale(x, s):
        return (x - s) * 100, (s * x - 1) * 100, (x * 3 * s) * 100

    x, s = torch.ones(16, dtype=torch.bfloat16), torch.tensor(1.003)
    assert all(map(torch.equal, husk.export(scale, (x, s))(x, s), scale(x, s)))

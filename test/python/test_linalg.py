"""What leaves for upstream MLIR computes what eager does."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers

import husk
import upstream
from support import ANY_ROWS, CACHE, FORMATS, husk_opt, quantized_linear, tiny_llama

INDICES = torch.tensor([2, 0, -1])


def arithmetic(x):
    y = x.abs() + 0.5
    return [
        *(x.add(y, alpha=2), 1 - x, x / y, 2 / y, y**1.5, x**3, y.rsqrt(), y.log(), x.exp()),
        *(x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.relu(), F.silu(x), F.gelu(x), x.round()),
        *(F.gelu(x, approximate="tanh"), x.floor(), x.clamp(-0.5, 0.5), x.maximum(x[0])),
        *(x.where(x > 0, y), x.masked_fill(x <= 0.25, 3), x.bfloat16() * y.half(), x.half() + 0.1),
    ]


def integers(x):
    signed, unsigned = (x * 50).to(torch.int8), (x.abs() * 80).to(torch.uint8)
    return [
        *(signed >> 2, unsigned >> 2, unsigned << 5, unsigned >> 9, signed >> 9, ~unsigned),
        *(signed // 7, signed % -7, unsigned // 7, unsigned + signed, 3 - unsigned, -signed),
        *(signed ^ 5, signed | 8, signed.abs(), unsigned.float(), unsigned > signed, x.bool()),
        *(unsigned.clamp(20, 200), unsigned.view(torch.int8), x.view(torch.int32), signed / 3),
    ]


def reductions(x):
    return [
        *(x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.amax(-1), x.cumsum(1)),
        *((x > 0).sum(0), (x > -1).all(), (x > 1).any(1), x.softmax(1), x.bfloat16().softmax(-1)),
        *(F.layer_norm(x, (4, 8)), F.layer_norm(x, (8,), x[0, 0], x[0, 1])),
    ]


def movement(x):
    parts = [
        *(x.permute(2, 0, 1), x.mT.reshape(-1, 2), x[1:, ::3, -5:-1], x[-1], x[:, None, 2]),
        *(x[:1].expand(2, 5, -1, -1), *x.split([3, 5], -1), torch.stack([x, x], 1)),
        *(torch.cat([x, x.int()], 1), x[0, 0, 0].reshape(1, 1), x.repeat(2, 1, 1, 2)),
        *(x[:, INDICES], x[INDICES, INDICES], x.index_select(2, INDICES.abs()), x.tril(1)),
        *(x.gather(1, x.gt(0).long()), F.embedding(INDICES.abs(), x[0]), x.triu()),
    ]
    return [part * 1 for part in parts]


def creation(x):
    rows = x.shape[0]
    return [
        *(torch.arange(1, 3 * rows, 2), torch.arange(0, 1, 0.25), torch.full((rows, 2), 1.5)),
        *(x.new_ones(rows), torch.zeros_like(x) + 1, torch.full_like(x, 2)),
    ]


def products(x):
    q, matrix = x[None], x[0]
    return [
        *(x @ x.mT, matrix @ matrix[0], torch.addmm(matrix[:, 0], matrix, matrix.T, alpha=2)),
        F.scaled_dot_product_attention(q, q, q, is_causal=True),
        F.scaled_dot_product_attention(q, q, q, matrix[:, :4] > 0, scale=0.3),
    ]


def writes(x):
    y = torch.zeros_like(x)
    row = y[1]
    y[..., ::2] = x[..., :4]
    y.permute(2, 0, 1)[3] += 2
    y.view(-1, 8)[1:3].mul_(x[0, 0])
    y.mT[0, 1].fill_(7)
    y.index_copy_(1, INDICES[:2], x[:, :2] * 3)
    return [y, row + 0]


@pytest.mark.parametrize(
    "function", [arithmetic, integers, reductions, movement, creation, products, writes]
)
def test_operators(function):
    upstream.check(function, torch.randn(3, 4, 8))


@pytest.mark.parametrize("function", [reductions, movement, creation, writes])
def test_free_sizes(function):
    text, tensors = upstream.trace(
        function, (torch.randn(3, 4, 8),), "desugared", dynamic_shapes=ANY_ROWS
    )
    assert "?x4x8" in text
    x = torch.randn(5, 4, 8)
    upstream.compare(upstream.run(text, tensors | {"argument": x}), function(x))


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("torchao")])
def test_torchao(name):
    upstream.check(quantized_linear(name), torch.randn(3, 256), stage="fused")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_llama_with_free_length(dtype):
    model = tiny_llama(1, dtype)
    upstream.check(
        lambda ids: model(ids, use_cache=False).logits,
        torch.randint(200, (1, 5)),
        stage="fused",
        dynamic_shapes=({1: torch.export.Dim.AUTO},),
    )


def test_a_cache_comes_back_as_results():
    model, ids = tiny_llama(1), torch.randint(200, (1, 3))
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)

    def step(ids):
        return model(ids, **{CACHE: cache}).logits

    step(ids)
    text, tensors = upstream.trace(step, (ids[:, :1],), "fused")
    printed = upstream.run(text, tensors)
    signature = husk_opt(text, "--convert-husk-to-linalg").stdout.partition("@main")[2]
    written = signature.partition("\n")[0].partition(") -> (")[2].split('"')[1::2]
    assert {"keys", "values"} <= set(written)
    upstream.compare(printed, [step(ids[:, :1]), *(tensors[name] for name in written)])


def test_an_index_out_of_range_stops_the_run():
    text, tensors = upstream.trace(lambda at: INDICES[at], (torch.tensor([1]),), "desugared")
    with pytest.raises(AssertionError):
        upstream.run(text, tensors | {"argument": torch.tensor([3])})
    upstream.compare(upstream.run(text, tensors), [INDICES[1:2]])


def test_another_operator_is_an_error_at_the_users_line():
    line = inspect.currentframe().f_lineno + 1
    program = husk.export(lambda x: x.sort().values + 1, (torch.ones(3),))
    done = husk_opt(program.mlir("traced"), "--husk-desugar", "--convert-husk-to-linalg")
    assert done.returncode == 1
    assert f"{__file__}:{line}:" in done.stderr
    assert "aten::sort can't be converted to linalg" in done.stderr

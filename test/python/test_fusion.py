"""Which products are fused, and what is reported about the others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import quantize_

import formats
import husk
from support import (
    BOUNDS,
    FORMATS,
    INT4,
    Affine,
    assert_accurate,
    assert_close,
    linear,
    quantized_linear,
    retraces,
)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("name", FORMATS)
def test_formats_with_symbolic_rows(name, dtype):
    layer = quantized_linear(name, dtype=dtype)
    example = torch.randn(4, 256, dtype=dtype)
    program = husk.export(layer, (example,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert [product.name for product in program.report().fused] == ["weight"]
    with retraces() as messages:
        for rows in (3, 16, 37):
            x = torch.randn(rows, 256, dtype=dtype)
            assert_accurate(program(x), layer, x)
    assert not messages


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(256,), (1, 256), (2, 3, 256), (2, 1, 3, 256)])
@pytest.mark.parametrize("name", ["torchao_int4", "torchao_int8", "gptq_int4", "int8_function"])
def test_any_rank_through_the_backend(name, shape, mode):
    layer, x = quantized_linear(name), torch.randn(shape)
    assert len(husk.explain(layer, x).fused) == 1
    with mode():
        assert_accurate(torch.compile(layer, backend="husk", fullgraph=True)(x), layer, x)


def assign_halves(q, s):
    weight = torch.empty(q.shape)
    weight[:, 0::2] = q[:, :20] * s
    weight[:, 1::2] = q[:, 20:] * s
    return weight


def scale_halves(q, s):
    weight = q.float()
    weight[:, :20] *= s
    weight[:, 20:] -= 2
    weight[:, 20:] /= s
    return weight


def scatter_columns(source):
    weight = torch.zeros_like(source)
    weight[:, torch.arange(40) * 7 % 40] = source
    return weight


SPELLINGS = {
    "linear": lambda x, q, s: F.linear(x, q.float() * s),
    "scale_after": lambda x, q, s: (x @ q.float().T) * s.T,
    "scale_first": lambda x, q, s: x @ (s * q).T,
    "division": lambda x, q, s: F.linear(x, q / (1 / s)),
    "in_place": lambda x, q, s: F.linear(x, q.float().sub_(3).mul_(s)),
    "addcmul": lambda x, q, s: F.linear(x, torch.addcmul(s, q.float(), s)),
    "addmm": lambda x, q, s: torch.addmm(x[:, :1], x, (q * s).t()),
    "on_the_left": lambda x, q, s: (q * s) @ x.T,
    "batched": lambda x, q, s: torch.bmm(x[None], (q * s).T[None]),
    "einsum": lambda x, q, s: torch.einsum("mk,nk->mn", x, q * s),
    "concatenated": lambda x, q, s: F.linear(x, torch.cat([q[:8] * s[:8], q[8:] * s[8:] * 2])),
    "alpha_and_beta": lambda x, q, s: torch.addmm(s.T, x, (q * s).T, beta=2, alpha=-0.5),
    "vector": lambda x, q, s: torch.mv(q * s, x[0]),
    "lerp": lambda x, q, s: F.linear(x, torch.lerp(-s, 2 * s, q / 15)),
    "ldexp": lambda x, q, s: F.linear(x, torch.ldexp(q.float(), (s * 8).int())),
    "where_sign": lambda x, q, s: F.linear(x, torch.where(q > 0, s, -s)),
    "where_negated": lambda x, q, s: F.linear(x, torch.where(q < 0, -(q % 8 * s), q * s)),
    "where_zero": lambda x, q, s: F.linear(x, torch.where(q > 2, (q - 1.0) * s, 0)),
    "where_rows": lambda x, q, s: F.linear(x, torch.where(s > 1, q * s, q / s + 1)),
    "masked_fill": lambda x, q, s: F.linear(x, (q * s).masked_fill(q == 3, 0)),
    "masked_fill_": lambda x, q, s: F.linear(x, (q * s).masked_fill_(q == 3, 0)),
    "sign_last": lambda x, q, s: F.linear(x, (q & 7) * s * (1 - 2 * (q < 0).float())),
    "scaled_pieces": lambda x, q, s: F.linear(x, (q & 3) * s + (q >> 2) * (4 * s)),
    "nonlinear_codes": lambda x, q, s: F.linear(x, q.float().div(4).sinh() * s),
    "column_factors": lambda x, q, s: F.linear(x, q * torch.linspace(1, 2, 40) * s),
    "reordered": lambda x, q, s: F.linear(x, (q * s)[:, torch.arange(40) * 7 % 40].flip(0)),
    "assigned": lambda x, q, s: F.linear(x, assign_halves(q, s)),
    "scaled_in_parts": lambda x, q, s: F.linear(x, scale_halves(q, s)),
    "scattered": lambda x, q, s: F.linear(x, scatter_columns(q * s)),
    "int8_operator": lambda x, q, s: torch._weight_int8pack_mm(x, q, s.flatten()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_on_plain_tensors(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(-8, 8, (24, 40), dtype=torch.int8))
            self.register_buffer("scale", torch.rand(24, 1) + 0.5)

        def forward(self, x):
            return SPELLINGS[name](x, self.codes, self.scale)

    model, x = Model(), torch.randn(5, 40)
    program = husk.export(model, (x,))
    assert len(program.report().fused) == 1, program.report()
    assert_close(program(x), model(x))


class Blocks(formats.QuantizedWeight):
    """GGUF's Q4_0: one tensor of bytes has each block's float16 scale and then its codes."""

    fields = ("blocks", "scale")

    def dequantize(self):
        scales = self.blocks[..., :2].view(torch.float16).float().repeat_interleave(32, -1)
        nibbles = torch.cat([self.blocks[..., 2:] & 15, self.blocks[..., 2:] >> 4], -1)
        return (scales * (nibbles.float() - 8)).flatten(1)


def test_scales_and_codes_in_one_tensor():
    scales = torch.rand(24, 3, 1).half().view(torch.uint8)
    blocks = torch.cat([scales, torch.randint(256, (24, 3, 16), dtype=torch.uint8)], -1)
    layer = linear(Blocks((24, 96), blocks=blocks, scale=torch.ones(())))
    x = torch.randn(3, 96)
    program = husk.export(layer, (x,))
    assert program.report().fused[0].format == "int4, f16 scale per group of 32"
    assert_accurate(program(x), layer, x)


def test_a_batch_of_experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(torch.randint(-8, 8, (3, 24, 40), dtype=torch.int8))
            self.scale = nn.Buffer(torch.rand(3, 24, 1))
            self.bias = nn.Buffer(torch.rand(3, 1, 24))

        def forward(self, x):
            return torch.baddbmm(self.bias, x, (self.codes * self.scale).mT, alpha=2)

    model, x = Experts(), torch.randn(3, 5, 40)
    program = husk.export(model, (x,))
    assert (len(program.report().fused), program.report().unfused) == (3, [])
    assert_close(program(x), model(x))


LOOKUPS = {
    "embedding": lambda indices, weight: F.embedding(indices, weight),
    "int32": lambda indices, weight: F.embedding(indices.int().T, weight),
    "index": lambda indices, weight: weight[indices - 50],
    "index_select": lambda indices, weight: weight.index_select(0, indices[0]),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("name", ["awq_int4", "codebook4"])
def test_lookups(name, lookup):
    def model(indices, layer):
        return LOOKUPS[lookup](indices, layer.weight)

    layer, indices = quantized_linear(name), torch.randint(64, (2, 5))
    program = husk.export(model, (indices, layer))
    assert [product.kind for product in program.report().fused] == ["embedding"]
    torch.testing.assert_close(program(indices, layer), model(indices, layer))
    with pytest.raises(IndexError):
        program(indices + 120, layer)


def test_a_tied_embedding_is_packed_once():
    table = nn.Embedding(100, 64)
    quantize_(table, INT4, lambda module, name: True)
    model = nn.Sequential(table, linear(table.weight))
    model[1].weight = table.weight
    indices = torch.randint(100, (2, 3))
    report = husk.explain(model, indices)
    assert sorted(product.kind for product in report.fused) == ["embedding", "product"]
    assert report.packed_bytes == husk.explain(table, indices).packed_bytes
    assert_close(torch.compile(model, backend="husk")(indices), model(indices))


def test_a_dense_product_is_not_listed():
    report = husk.explain(nn.Linear(8, 8), torch.randn(2, 8))
    assert (report.fused, report.unfused) == ([], [])


def test_report():
    model = nn.Sequential(quantized_linear("gptq_int4", 256), quantized_linear("torchao_int8"))
    report = husk.explain(model, torch.randn(2, 256))
    assert [(product.name, product.shape, product.format) for product in report.fused] == [
        ("0.weight", (256, 256), "int4, f32 scale and i8 zero per group of 128"),
        ("1.weight", (64, 256), "int8, f32 scale per row"),
    ]
    assert [product.bits for product in report.fused] == [4 + 40 / 128, 8 + 32 / 256]
    assert all(product.kernel in str(report) for product in report.fused)
    assert report.packed_bytes == 256 * (128 + 2 * 5) + 64 * (256 + 4) + 2 * 256 + 16 * 32 + 4 * 64
    assert "2 of 2 quantized products fused" in str(report)


class Unfit(formats.QuantizedWeight):
    fields = ("codes", "scale", "extra")


class Wavy(Unfit):
    def dequantize(self):
        return (self.codes * self.scale).sin()


class FinelyScaled(Unfit):
    def dequantize(self):
        return self.codes * self.extra


class Corrected(Unfit):
    def dequantize(self):
        return self.codes * self.scale + self.extra


@pytest.mark.parametrize(
    ("cls", "op", "problem"),
    [
        (Wavy, "aten::sin", "its codes take more than 256 values"),
        (FinelyScaled, "aten::mul.Tensor", "its scale is not constant over groups"),
        (Corrected, "aten::add.Tensor", "its offset is not constant over groups"),
    ],
)
def test_the_op_that_stops_packing_is_named(cls, op, problem):
    codes = torch.randint(-128, 128, (32, 64), dtype=torch.int8)
    layer = linear(cls(codes.shape, codes=codes, scale=torch.rand(32, 1), extra=torch.rand(32, 64)))
    x = torch.randn(3, 64)
    program = husk.export(layer, (x,))
    (product,) = program.report().fused
    line = f"{__file__}:{cls.dequantize.__code__.co_firstlineno + 1}"
    assert (product.op, product.op_source) == (op, line)
    assert product.reason.startswith(problem)
    assert f"{op} ({line}); " in str(program.report())
    assert_accurate(program(x), layer, x)


class Sorted(Unfit):
    def dequantize(self):
        return (self.codes * self.extra).sort().values


@pytest.mark.parametrize("reason", ["no kernel can compute aten::sort", "activations are not"])
def test_other_weights_run_unfused_with_a_reason(reason):
    codes = torch.randint(-128, 128, (32, 64), dtype=torch.int8)
    layer = linear(Sorted(codes.shape, scale=torch.ones(1), codes=codes, extra=torch.rand(32, 64)))
    if "activations" in reason:
        layer = linear(Affine.random((32, 64), -8, 7, dtype=torch.float64))
    x = torch.randn(3, 64, dtype=layer.weight.dtype)
    program = husk.export(layer, (x,))
    (product,) = program.report().unfused
    assert reason in product.reason
    assert torch.equal(program(x), layer(x))


def test_a_weight_that_the_program_writes_to():
    def step(x, layer):
        layer.weight.scale.mul_(2)
        return layer(x)

    layer, x = quantized_linear("gptq_int4"), torch.randn(2, 256)
    program = husk.export(step, (x, layer))
    assert "writes to the weight" in program.report().unfused[0].reason
    for _ in range(2):
        assert torch.equal(program(x, layer), layer(x))


def test_an_input_that_changes_between_two_products():
    def twice(x, layer):
        y = x.clone()
        first = layer(y)
        y[0] += 1
        return torch.cat([first, layer(y)])

    layer, x = quantized_linear(), torch.randn(2, 256)
    assert_close(husk.export(twice, (x, layer))(x, layer), twice(x, layer))

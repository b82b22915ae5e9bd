"""The formats of other libraries, and random ones, are fused and meet the accuracy contract."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao
from torchao.kernel import intmm
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import husk
from libraries import F32, FLOAT4, LIBRARIES, configured, quantized
from random_formats import RandomFormat
from support import ANY_ROWS, BOUNDS, assert_close, error_in_norm, linear


@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries(name):
    quantize, dtype, expected = LIBRARIES[name]
    model = quantized(quantize, dtype)
    program = husk.export(model, (torch.randn(2, 256, dtype=dtype),), dynamic_shapes=ANY_ROWS)
    report = program.report()
    assert [product.format[: len(expected)] for product in report.fused] == [expected], report
    for rows in (1, 3, 16, 37, 256):
        x = torch.randn(rows, 256, dtype=dtype)
        assert_close(program(x), model(x))
    # These refuse such an input in eager too.
    if not name.startswith(("mx", "int4_opaque", "quanto_int4")):
        x = torch.randn(3, 512, dtype=dtype)[:, ::2]
        assert_close(program(x), model(x))


@pytest.mark.parametrize("name", ["int8_dynamic", "nf4", "float8", "int4_opaque", "quanto_int4"])
def test_libraries_through_the_backend(name):
    quantize, dtype, _ = LIBRARIES[name]
    model, x = quantized(quantize, dtype), torch.randn(2, 3, 256, dtype=dtype)
    assert len(husk.explain(model, x).fused) == 1
    assert_close(torch.compile(model, backend="husk")(x), model(x))


@pytest.mark.parametrize("element", [FLOAT4, torch.float8_e5m2, "fp6_e2m3", "fp6_e3m2"])
def test_mx_weights_alone(element):
    class Model(nn.Module):
        weight = MXTensor.to_mx(torch.randn(40, 128), element, 32)

        def forward(self, x):
            return F.linear(x, self.weight.dequantize(F32))

    model, x = Model(), torch.randn(3, 128)
    model.weight = Model.weight
    program = husk.export(model, (x,))
    assert len(program.report().fused) == 1, program.report()
    assert_close(program(x), model(x))


def test_integer_products_are_exact():
    codes = torch.randint(-128, 128, (1100, 37), dtype=torch.int8)
    codes[:, 0] = -128

    def product(x, layer):
        return torch._int_mm(x, layer.weight)

    layer, example = linear(codes), torch.zeros(2, 1100, dtype=torch.int8)
    program = husk.export(product, (example, layer), dynamic_shapes=(*ANY_ROWS, None))
    assert len(program.report().fused) == 1
    for rows in (1, 3, 37):
        x = torch.randint(-128, 128, (rows, 1100), dtype=torch.int8)
        x[0] = -128
        assert torch.equal(program(x, layer), x.int() @ codes.int())


def sum_i32(weight, *arguments):
    return weight.sum(*arguments, dtype=torch.int32)


#: What follows a product of unsigned activations, and how many fused products that makes.
CORRECTIONS = {
    "none": (lambda y, w: y, 2),
    "in place": (lambda y, w: y.sub_(sum_i32(w, 0, True) * 128), 1),
    "transposed": (lambda y, w: y - 128 * sum_i32(w.T, -1), 1),
    "seen before": (lambda y, w: y.clone() + y.sub_(sum_i32(w, 0) * 128), 3),
    "another zero point": (lambda y, w: y - 100 * w.sum(0), 3),
    "sums of rows": (lambda y, w: y - 128 * sum_i32(w, 1), 2),
    "as a column": (lambda y, w: y - 128 * sum_i32(w.T, 1, True), 3),
    "changed sums": (lambda y, w: y - 128 * sum_i32(w, 0).add_(1), 3),
}


@pytest.mark.parametrize("name", CORRECTIONS)
def test_unsigned_activations(name):
    correct, products = CORRECTIONS[name]
    codes = torch.randint(-128, 128, (40, 40), dtype=torch.int8)
    layer, x = linear(codes), torch.randint(0, 256, (40, 40), dtype=torch.uint8)

    def product(x, layer):
        return correct(torch._int_mm(x, layer.weight), layer.weight)

    program = husk.export(product, (x, layer))
    report = program.report()
    assert len(report.fused) == products and not report.unfused
    assert report.packed_bytes <= 48 * 64 + 64 + 3 * 64  # One copy, with its padding.
    assert torch.equal(program(x, layer), correct(x.int() @ codes.int(), codes))


@pytest.mark.parametrize("has_vnni", [False, True])
@pytest.mark.parametrize(("mapping", "products"), [("SYMMETRIC", 1), ("ASYMMETRIC", 2)])
def test_dynamic_int8_on_either_kind_of_processor(monkeypatch, has_vnni, mapping, products):
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: has_vnni)
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: False)
    config = ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType[mapping])
    model, x = quantized(configured(config), F32), torch.randn(3, 256)
    program = husk.export(model, (x,))
    assert len(program.report().fused) == products
    assert "aten::sum" not in program.mlir("fused")
    assert_close(program(x), model(x))


@pytest.mark.parametrize("seed", range(48))
def test_random_formats(seed):
    model = RandomFormat(seed)
    example = torch.randn(2, model.in_features, dtype=model.dtype)
    program = husk.export(model, (example,), dynamic_shapes=ANY_ROWS)
    report = program.report()
    assert len(report.fused) == 1, (report, model)
    if model.bits < 5 or model.meaning != "table":
        kinds = (f"int{model.bits}", f"{model.bits}-bit table")
        assert report.fused[0].format.startswith(kinds), (report, model)
    for rows in (2, 3, 16, 37):
        x = torch.randn(rows, model.in_features, dtype=model.dtype)
        assert error_in_norm(program(x), model(x, torch.float64)) <= BOUNDS[model.dtype], model
    x = example[:1]
    assert error_in_norm(program(x), model(x, torch.float64)) <= BOUNDS[model.dtype], model

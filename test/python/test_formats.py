"""The formats of other libraries, and random ones, are fused and meet the accuracy contract."""

import pytest
import torch
import torch.nn.functional as F
from optimum import quanto
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats import inference_workflow as mx
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.quantize_.common import KernelPreference

import formats
import husk
from random_formats import RandomFormat
from support import BOUNDS, assert_close, error_in_norm, linear

F32, BF16 = torch.float32, torch.bfloat16
FLOAT4 = torch.float4_e2m1fn_x2
ANY_ROWS = ({0: torch.export.Dim.AUTO},)


def configured(config):
    return lambda model: ao.quantize_(model, config)


def converted(convert):
    def quantize(model):
        model[0].weight = nn.Parameter(convert(model[0].weight.detach()), requires_grad=False)

    return quantize


def with_quanto(qtype):
    def quantize(model):
        quanto.quantize(model, weights=qtype)
        quanto.freeze(model)

    return quantize


def intx(bits, **options):
    dtype = getattr(torch, f"int{bits}")
    return configured(ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32), **options))


def emulated_mx(dtype):
    return configured(
        mx.MXDynamicActivationMXWeightConfig(
            activation_dtype=dtype, weight_dtype=dtype, kernel_preference=KernelPreference.EMULATED
        )
    )


INT8_DYNAMIC = configured(ao.Int8DynamicActivationInt8WeightConfig())
INT4_OPAQUE = configured(PrototypeInt4WeightOnlyConfig(group_size=32))

#: How to quantize a model, its dtype, and the start of the format that Husk should find.
LIBRARIES = {
    **{f"intx{bits}": (intx(bits), F32, f"int{bits},") for bits in range(1, 9)},
    "intx3_asymmetric": (intx(3, mapping_type=ao.MappingType.ASYMMETRIC), BF16, "int3,"),
    "intx_dynamic": (configured(ao.Int8DynamicActivationIntxWeightConfig()), F32, "int8,"),
    "int8": (configured(ao.Int8WeightOnlyConfig()), BF16, "int8, bf16 scale per row"),
    "int8_dynamic": (INT8_DYNAMIC, F32, "int8"),
    "float8": (configured(ao.Float8WeightOnlyConfig()), F32, "float8 e4m3"),
    "float8_e5m2": (configured(ao.Float8WeightOnlyConfig(torch.float8_e5m2)), BF16, "float8"),
    "nf4": (converted(lambda w: ao.to_nf4(w, 64, 4)), F32, "4-bit table, f32 scale per group"),
    "nf4_bfloat16": (converted(lambda w: ao.to_nf4(w, 64, 4)), BF16, "4-bit table, bf16 scale"),
    "nvfp4": (configured(mx.NVFP4WeightOnlyConfig()), BF16, "4-bit table"),
    "mxfp4": (emulated_mx(FLOAT4), BF16, "4-bit table, bf16 scale per group of 32"),
    "mxfp8": (emulated_mx(torch.float8_e4m3fn), BF16, "float8 e4m3, bf16 scale per group of 32"),
    "int4_opaque": (INT4_OPAQUE, BF16, "int4, bf16 scale and bf16 offset per group of 32"),
    "int4_opaque_float32": (INT4_OPAQUE, F32, "int4,"),
    "quanto_int8": (with_quanto(quanto.qint8), F32, "int8, f32 scale per row"),
    "quanto_float8": (with_quanto(quanto.qfloat8), BF16, "float8 e4m3"),
    "quanto_int4": (with_quanto(quanto.qint4), F32, "int4,"),
    "quanto_int4_bfloat16": (with_quanto(quanto.qint4), BF16, "int4,"),
    "quanto_int2": (with_quanto(quanto.qint2), F32, "int2,"),
    "ternary": (converted(formats.FORMATS["ternary"]), F32, "int2, f32 scale per row"),
    "codebook4": (converted(formats.FORMATS["codebook4"]), F32, "4-bit table, f32 scale per row"),
}


def quantized(quantize, dtype, outputs=80):
    model = nn.Sequential(nn.Linear(256, outputs, dtype=dtype))
    model[0].weight.normal_(std=0.05)
    quantize(model)
    return model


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

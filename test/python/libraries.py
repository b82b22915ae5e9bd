"""The formats of other libraries."""

import torch
from optimum import quanto
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats import inference_workflow as mx
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.quantize_.common import KernelPreference

import formats

F32, BF16 = torch.float32, torch.bfloat16
FLOAT4 = torch.float4_e2m1fn_x2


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
    "nf4": (converted(lambda w: ao.to_nf4(w, 64, 4)), F32, "4-bit table, int8 scale per group"),
    "nf4_bfloat16": (converted(lambda w: ao.to_nf4(w, 64, 4)), BF16, "4-bit table, bf16 scale"),
    "nvfp4": (configured(mx.NVFP4WeightOnlyConfig()), BF16, "4-bit table"),
    "mxfp4": (emulated_mx(FLOAT4), BF16, "4-bit table, e8m0 scale per group of 32"),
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

"""Weights that reach each path of the CUDA generator, and torchao's formats that need a GPU."""

import contextlib
import dataclasses
import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import Int4Tensor, Int4TilePackedTo4dTensor

from husk._base import schema
from husk._base.native import native
from husk._driver import builds
from support import linear

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


class Coded(nn.Module):
    """`(levels[codes] - zero) * scale + offset`, with planes of the given types.

    If `is_exact`, the planes are powers of two and small integers, so no sum with small integers
    has to be rounded.
    """

    def __init__(
        self, shape, dtype, levels, group=0, planes=(None, None, None), along=(), is_exact=False
    ):
        super().__init__()
        (outputs, inputs), self.dtype = shape, dtype
        self.in_features, self.width = inputs, group or inputs
        levels = torch.as_tensor(levels, dtype=F32)
        codes = torch.randint(len(levels), shape, dtype=torch.uint8)
        codes.view(-1)[: len(levels)] = torch.arange(len(levels))[: codes.numel()]
        size, peak = (outputs, -(-inputs // self.width)), float(levels.abs().max())
        if is_exact:
            values = 2.0 ** torch.randint(-3, 0, size), *torch.randint(-2, 3, (2, *size))
        else:
            values = (torch.rand(size) + 0.5) / peak, torch.rand(size) * peak, torch.randn(size)
        buffers = {"levels": levels, "codes": codes}
        for name, plane, kind in zip(("scale", "zero", "offset"), values, planes, strict=True):
            buffers[name] = kind and plane.to(kind)
        groups = torch.arange(inputs) // self.width
        buffers["groups"] = groups[torch.randperm(inputs)] if "order" in along else groups
        buffers["factors"] = torch.rand(inputs) + 0.1 if "factors" in along else None
        buffers["bias"] = torch.randint(-4, 5, (outputs,)).to(dtype)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def dequantize(self):
        weight = self.levels[self.codes.long()]
        if self.zero is not None:
            weight = weight - self.zero.float()[:, self.groups]
        if self.scale is not None:
            weight = weight * self.scale.float()[:, self.groups]
        if self.offset is not None:
            weight = weight + self.offset.float()[:, self.groups]
        return (weight if self.factors is None else weight * self.factors).to(self.dtype)

    def forward(self, x):
        if not x.is_floating_point():
            return F.embedding(x, self.dequantize())
        return F.linear(x, self.dequantize(), self.bias)

    def exact(self, x):
        return x.double() @ self.dequantize().double().T + self.bias.double()


def finite(dtype, limit):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    return values[values.abs() <= limit].unique()


I8, U8 = torch.int8, torch.uint8
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6]
#: The arguments of `Coded` after the shape, and the name that the layout gives its kernels.
LAYOUTS = {
    "f16_int1x2m1_g64_scale_f16": (F16, [-1, 1], 64, (F16, None, None)),
    "bf16_int2m2_scale_f32": (BF16, range(-2, 2), 0, (F32, None, None)),
    "f16_int3_g20_scale_f32_zero_i8_offset_bf16": (F16, range(8), 20, (F32, I8, BF16)),
    "bf16_int4m8_g128_scale_bf16": (BF16, range(-8, 8), 128, (BF16, None, None)),
    "f16_int4_g32_scale_f16_offset_f16": (F16, range(16), 32, (F16, None, F16)),
    "bf16_int4_g128_scale_bf16_zero_i8": (BF16, range(-8, 8), 128, (BF16, I8, None)),
    "bf16_int4_g16_scale_f32_order": (BF16, range(16), 16, (F32, None, None), ["order"]),
    "f16_int4_g64_scale_f32_factors": (F16, range(16), 64, (F32, None, None), ["factors"]),
    "bf16_int5_g48_scale_bf16_zero_bf16": (BF16, range(32), 48, (BF16, BF16, None)),
    "bf16_int6m201_zero_bf16": (BF16, range(-201, -137), 0, (None, BF16, None)),
    "f32_int7_g100_scale_f32_zero_i8": (F32, range(128), 100, (F32, I8, None)),
    "bf16_int8_g256_scale_f32_zero_ui8": (BF16, range(256), 256, (F32, U8, None)),
    "f16_int8m128_scale_f16": (F16, range(-128, 128), 0, (F16, None, None)),
    "bf16_int8_g16_scale_f32_zero_f32_offset_f32": (BF16, range(256), 16, (F32, F32, F32)),
    "f16_table2_g32_scale_f16": (F16, [-1, -0.25, 0.5, 1], 32, (F16, None, None)),
    "bf16_table3_scale_bf16": (BF16, FP4[:7], 0, (BF16, None, None)),
    "bf16_table4_g16_scale_f32": (BF16, FP4, 16, (F32, None, None)),
    "f32_table4_g64_scale_f32_offset_f32": (F32, FP4, 64, (F32, None, F32)),
    "f16_exact_table5_g32_scale_f16": (F16, torch.arange(-16, 16) * 1.0625, 32, (F16, None, None)),
    "bf16_e4m3_g32_scale_bf16": (BF16, finite(torch.float8_e4m3fn, 448), 32, (BF16, None, None)),
    "f16_e4m3_scale_f32": (F16, finite(torch.float8_e4m3fn, 448), 0, (F32, None, None)),
    "bf16_e5m2_scale_f32": (BF16, finite(torch.float8_e5m2, 57344), 0, (F32, None, None)),
    "f16_e5m2_g128_scale_f32": (F16, finite(torch.float8_e5m2, 57344), 128, (F32, None, None)),
}


def tile_packed(outputs, inputs, group, words=4):
    """A layer with an `Int4TilePackedTo4dTensor` of random bits, and the matrix that it means."""
    rows, columns = -(-outputs // 8) * 8, -(-inputs // 1024) * 1024
    shape = rows // 8, columns // (32 * words), 32, words
    data = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    planes = (torch.rand(columns // group, rows, 2) / 16).to(BF16)
    n, k = torch.arange(rows)[:, None], torch.arange(columns)
    word = data[n // 8, k // (32 * words), 4 * (n % 8) + k % 8 // 2, k // 32 % words]
    codes = word >> 4 * (k % 32 // 8 + 4 * (k % 2)) & 15
    scale, offset = planes.double()[k // group, n].unbind(-1)
    weight = Int4TilePackedTo4dTensor(data, planes, [1, group], torch.Size([outputs, inputs]))
    dense = (codes - 8) * scale + offset
    return linear(weight, torch.randn(outputs, dtype=BF16)), dense[:outputs, :inputs]


def rowwise(outputs, inputs, group):
    """The same for an `Int4Tensor`."""
    codes = torch.randint(-8, 8, (outputs, inputs), dtype=I8)
    scale, offset = (torch.rand(2, inputs // group, outputs) / 16).to(BF16).unbind()
    data = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    weight = Int4Tensor(data, scale, offset, [1, group], torch.Size([outputs, inputs]))
    scale, offset = (plane.T.double().repeat_interleave(group, 1) for plane in (scale, offset))
    return linear(weight, torch.randn(outputs, dtype=BF16)), codes * scale + offset


@contextlib.contextmanager
def edited_ptx(pattern, replacement, count=0, kind="multiply"):
    """Applies `re.sub` to the kernels of a `kind`, of what is compiled meanwhile."""
    original, edits = builds.compile_program, []

    def edit(kernel):
        if not kernel.name.startswith(kind):
            return kernel
        ptx, made = re.subn(pattern, replacement, kernel.ptx, count=count)
        edits.append(made)
        return dataclasses.replace(kernel, ptx=ptx)

    def compile_program(*arguments):
        program = original(*arguments)
        code = native.decode(schema.Executable, program.executable)
        code = dataclasses.replace(code, gpu_kernels=tuple(map(edit, code.gpu_kernels)))
        return dataclasses.replace(program, executable=native.encode(code))

    with mock.patch.object(builds, "compile_program", compile_program):
        yield
    assert edits and all(edits)

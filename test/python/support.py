"""Models, oracles and probes that several test files share."""

import contextlib
import inspect
import logging
import subprocess
from pathlib import Path

import torch
import transformers
from torch import nn
from torchao.quantization import (
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    quantize_,
)

import formats
from husk._driver.tools import find_tool

#: The accuracy contract: the greatest error in norm for each type of activation.
BOUNDS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

#: The features that the host needs to run each processor's code.
PROCESSORS = {
    "x86-64": ["sse2"],
    "nehalem": ["sse4_2"],
    "haswell": ["avx2", "fma", "f16c"],
    "alderlake": ["avx_vnni"],
    "skylake-avx512": ["avx512bw", "avx512vl", "avx512dq"],
    "cascadelake": ["avx512bw", "avx512_vnni"],
}

ANY_ROWS = ({0: torch.export.Dim.AUTO},)

#: The keyword of a model's cache, which depends on the release of transformers.
CACHE = "cache"
if CACHE not in inspect.signature(transformers.LlamaForCausalLM.forward).parameters:
    CACHE = "past_key_values"

INT4 = IntxWeightOnlyConfig(torch.int4, PerGroup(32))


def from_config(config):
    def quantize(weight):
        layer = linear(weight)
        quantize_(nn.Sequential(layer), config)
        return layer.weight

    return quantize


#: From a dense matrix to a subclass.
FORMATS = {
    "torchao_int4": from_config(INT4),
    "torchao_int4_asymmetric": from_config(
        IntxWeightOnlyConfig(torch.int4, PerGroup(64), mapping_type=MappingType.ASYMMETRIC)
    ),
    "torchao_int4_per_row": from_config(IntxWeightOnlyConfig(torch.int4, PerAxis(0))),
    "torchao_int8": from_config(Int8WeightOnlyConfig()),
    "torchao_int8_groups": from_config(IntxWeightOnlyConfig(torch.int8, PerGroup(128))),
    **formats.FORMATS,
}


def linear(weight, bias=None):
    layer = nn.Linear(1, 1, bias=False)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def quantized_linear(name="torchao_int4", outputs=64, inputs=256, dtype=torch.float32, bias=True):
    weight = FORMATS[name](torch.randn(outputs, inputs, dtype=dtype))
    return linear(weight, torch.randn(outputs, dtype=dtype) if bias else None)


class Affine(formats.QuantizedWeight):
    """Unpacked codes with planes for each group. It takes any shape and any group size."""

    fields = ("codes", "scale", "zero", "offset")

    @classmethod
    def random(cls, shape, low, high, group=None, zero=False, offset=False, dtype=torch.float32):
        rows, columns = shape
        group = group or columns
        planes = rows, -(-columns // group)
        weight = cls(
            torch.Size(shape),
            codes=torch.randint(low, high + 1, shape, dtype=torch.int16),
            scale=(torch.rand(planes) + 0.5).div(high - low).to(dtype),
            zero=torch.randint(low, high + 1, planes, dtype=torch.int16) * zero,
            offset=torch.randn(planes, dtype=dtype) * offset,
        )
        weight.group = group
        return weight

    def detach(self):
        copy = super().detach()
        copy.group = self.group
        return copy

    def dequantize(self):
        scale, zero, offset = (
            plane.repeat_interleave(self.group, 1)[:, : self.shape[1]]
            for plane in (self.scale, self.zero, self.offset)
        )
        return (self.codes - zero).to(scale.dtype) * scale + offset


def tiny_llama(layers=2, dtype=torch.float32):
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval().to(dtype)
    quantize_(model, INT4)
    return model


def exact_product(layer, x):
    """The oracle of the accuracy contract: a float64 product with eager's dequantized weight."""
    result = x.double() @ layer.weight.dequantize().double().T
    return result if layer.bias is None else result + layer.bias.double()


def error_in_norm(actual, expected):
    assert actual.shape == expected.shape
    difference = (actual.double() - expected.double()).norm()
    return float(difference and difference / expected.double().norm())


def assert_accurate(actual, layer, x):
    assert actual.dtype == x.dtype
    assert error_in_norm(actual, exact_product(layer, x)) <= BOUNDS[x.dtype]


def assert_close(actual, expected):
    assert error_in_norm(actual, expected) <= BOUNDS[expected.dtype]


def host_has(*features):
    flags = Path("/proc/cpuinfo").read_text().split()
    return all(feature in flags for feature in features)


def husk_opt(text, *flags):
    command = [find_tool("husk-opt"), *flags]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@contextlib.contextmanager
def retraces():
    """Collects the message that Husk logs each time it traces a function again."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("husk")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)

"""Makes packed weights of a checkpoint of compressed-tensors."""

import dataclasses
import re
from collections.abc import Callable

import torch
from torch import Tensor

from husk import formats
from husk._checkpoints.methods import Weights, take_block, take_scale
from husk._checkpoints.settings import FLOATS, Layer, RefusalError, Settings, divide_up, find_layers

#: The types of numbers and the widths that each format has.
_FORMATS = {
    "pack-quantized": (("int",), range(1, 9)),
    "int-quantized": (("int",), range(1, 9)),
    "float-quantized": (("float",), (8,)),
    "naive-quantized": (("int", "float"), (8,)),
    "mxfp8-quantized": (("float",), (8,)),
    "mxfp4-pack-quantized": (("float",), (4,)),
    "nvfp4-pack-quantized": (("float",), (4,)),
}
_CALIBRATION = "observer observer_kwargs zp_dtype "


@dataclasses.dataclass
class _Inputs:
    """As the fields of `QuantizedInputs`."""

    kind: str
    group: int | None
    is_dynamic: bool

    @classmethod
    def read(cls, settings: Settings) -> "_Inputs":
        settings.choose("num_bits", (8,), 8)
        settings.choose("symmetric", (True,), True)
        kind = "int8" if settings.choose("type", ("int", "float"), "int") == "int" else "fp8"
        is_dynamic = settings.choose("dynamic", (False, True), False)
        strategy = settings.choose("strategy", ("tensor", *("token", "group") * is_dynamic))
        group = settings.take_size("group_size") if strategy == "group" else 0
        settings.finish(_CALIBRATION)
        return cls(kind, None if strategy == "tensor" else group, is_dynamic)

    def attach(self, weight: Tensor, layer: Layer) -> Tensor:
        scale = None if self.is_dynamic else layer.take("input_scale", FLOATS).reshape(1)
        _drop_zeros(layer, "input_zero_point")
        return formats.QuantizedInputs(
            weight.shape, weight.dtype, weight=weight, scale=scale, kind=self.kind, group=self.group
        )


class _Scheme:
    def __init__(self, settings: Settings, usual: str) -> None:
        self.targets: list[str] = settings.take("targets", list)
        self.format = settings.choose("format", _FORMATS, usual)
        inputs = settings.enter("input_activations")
        self.inputs = inputs and _Inputs.read(inputs)
        weights = settings.enter("weights")
        if not weights:
            raise settings.refuse("weights", "missing", "Husk runs only quantized weights")
        settings.finish()

        kinds, widths = _FORMATS[self.format]
        self.is_float = weights.choose("type", kinds, "int") == "float"
        self.bits = weights.choose("num_bits", widths, 8)
        has_zeros = self.format == "pack-quantized"
        self.is_symmetric = weights.choose("symmetric", (True, *(False,) * has_zeros), True)
        strategies = "channel", "group", "tensor_group", *("tensor", "block") * self.is_symmetric
        self.strategy = weights.choose("strategy", strategies)
        self.group = weights.take_size("group_size") if "group" in self.strategy else 0
        self.block = take_block(weights, "block_structure")
        self.is_ordered = weights.take("actorder", object, None) not in ("group", "dynamic", True)
        weights.finish(_CALIBRATION + "scale_dtype group_size")

    def read(self, layer: Layer) -> Tensor:
        if self.is_symmetric:
            _drop_zeros(layer, "weight_zero_point")
        if self.format == "pack-quantized":
            weight = self._read_words(layer)
        elif "pack" in self.format:
            weight = self._read_nibbles(layer)
        else:
            dtype = torch.float8_e4m3fn if self.is_float else torch.int8
            codes = layer.take("weight", (dtype,), None, None)
            block = self._get_block(*codes.shape)
            scale = take_scale(layer, "weight_scale", codes.shape, block)
            weight = formats.BlockScaledTensor(
                codes.shape, torch.float32, codes=codes, scale=scale, block=block
            )
        return self.inputs.attach(weight, layer) if self.inputs else weight

    def _get_block(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block or (rows if self.strategy == "tensor" else 1, self.group or columns)

    def _read_words(self, layer: Layer) -> Tensor:
        shape = rows, columns = tuple(
            layer.take("weight_shape", (torch.int64, torch.int32), 2).tolist()
        )
        codes = layer.take(
            "weight_packed", (torch.int32,), rows, divide_up(columns * self.bits, 32)
        )
        height, group = block = self._get_block(rows, columns)
        scale, zero = take_scale(layer, "weight_scale", shape, block), None
        if not self.is_symmetric:
            words = divide_up(rows * self.bits, 32)
            zero = layer.take("weight_zero_point", (torch.int32,), words, scale.size(1))
        if not (self.is_ordered or layer.has("weight_g_idx")):
            raise RefusalError(f"it lacks the tensor {layer.prefix}weight_g_idx")
        return formats.PackQuantizedTensor(
            shape,
            torch.float32,
            codes=codes,
            scale=scale.repeat_interleave(height, 0)[:rows] if height > 1 else scale,
            zero=zero,
            g_idx=layer.take_groups("weight_g_idx", columns, group),
            bits=self.bits,
            group=group,
        )

    def _read_nibbles(self, layer: Layer) -> Tensor:
        codes, divisor = layer.take("weight_packed", (torch.uint8,), None, None), None
        rows, columns = len(codes), 2 * codes.size(1)
        if has_divisor := self.format == "nvfp4-pack-quantized":
            divisor = layer.take("weight_global_scale", FLOATS).reshape(1, 1)
        dtype = torch.float8_e4m3fn if has_divisor else torch.uint8
        scale = layer.take("weight_scale", (dtype,), rows, columns // (self.group or columns))
        return formats.FP4Tensor(
            (rows, columns), torch.float32, codes=codes, scale=scale, divisor=divisor
        )


def _drop_zeros(layer: Layer, name: str) -> None:
    dtypes = *FLOATS, torch.int8, torch.uint8, torch.float8_e4m3fn
    if layer.has(name) and layer.take(name, dtypes).float().any():
        raise RefusalError(f"{layer.prefix}{name} is not zero, and its settings say symmetric")


def read_compressed(
    settings: Settings, tensors: dict[str, Tensor], list_classes: Callable[[str], list[str]]
) -> Weights:
    """`list_classes` gives the names of a layer's class and of its bases."""
    settings.choose("quantization_status", ("compressed",), "compressed")
    usual = settings.choose("format", (*_FORMATS, "mixed-precision"))
    if sparsity := settings.enter("sparsity_config"):
        sparsity.choose("format", ("dense",))
    groups = settings.enter("config_groups") or Settings({}, "")
    schemes = [_Scheme(own, usual) for own in map(groups.enter, groups.list_keys()) if own]
    settings.finish("ignore global_compression_ratio version")

    # A name goes before a pattern, and a pattern before a class.
    targets = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = sorted(target for target in targets if target.startswith("re:"))
    for layer in find_layers(tensors, "weight_scale"):
        matching = [own for own in patterns if re.match(own[3:], layer.name)]
        names = [layer.name, *matching, *sorted(list_classes(layer.name))]
        if not (scheme := next(filter(None, map(targets.get, names)), None)):
            raise RefusalError(f"{layer.name} is quantized, and no group of its settings names it")
        yield layer.prefix + "weight", scheme.read(layer)

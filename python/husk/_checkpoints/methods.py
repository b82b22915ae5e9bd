"""For each method of quantization, makes packed weights of the tensors in safetensors files.

Each function takes a layer's tensors out of `tensors`, and yields its weight with a name.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from husk import formats
from husk._checkpoints.settings import FLOATS, Layer, RefusalError, Settings, divide_up, find_layers

Weights = Iterator[tuple[str, Tensor]]
_WORDS, _BYTES, _SINGLE = (torch.int32,), (torch.uint8,), (torch.float32,)
_SKIPPED = "modules_to_not_convert modules_to_convert ignored_layers "
#: transformers writes these for GPTQ and AWQ alike.
_CALIBRATION = (
    _SKIPPED
    + """act_group_aware backend batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset desc_act disable_exllama do_fuse exllama_config
    fuse_max_seq_len lm_head max_input_length meta model_file_base_name model_name_or_path
    model_seqlen module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse mse
    pad_token_id static_groups sym tokenizer true_sequential use_cuda_fp16 use_exllama"""
)


def _take_layout(settings: Settings, keys: str, allowed: tuple[str, ...]) -> str:
    """Writers have spelled this setting in several ways."""
    given = {
        settings.choose(key, allowed): key for key in keys.split() if key in settings.list_keys()
    }
    if len(given) > 1:
        raise RefusalError(f"its settings {' and '.join(given.values())} disagree")
    return next(iter(given), allowed[0])


def _take_group(settings: Settings, default: int) -> int:
    """0 for a whole row."""
    group = settings.take("group_size", int, default)
    if group <= 0 and group not in (-1, default):
        raise settings.refuse("group_size", group, "a positive number or -1 is needed")
    return max(group, 0)


def read_gptq(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    layout = _take_layout(settings, "checkpoint_format format", ("gptq", "gptq_v2", "gptq_p"))
    widths = tuple(range(2, 9)) if layout == "gptq_p" else (2, 3, 4, 8)
    usual = settings.choose("bits", widths), _take_group(settings, -1)
    is_ordered = not settings.take("desc_act", bool, False)
    settings.choose("pack_dtype", ("int32",), "int32")
    settings.choose("method", ("gptq",), "gptq")
    exceptions = {}
    if dynamic := settings.enter("dynamic"):
        for pattern in dynamic.list_keys():
            if own := dynamic.enter(pattern):
                bits = own.choose("bits", widths, usual[0])
                exceptions[pattern.removeprefix("+:")] = bits, _take_group(own, usual[1])
                own.finish(_CALIBRATION)
    settings.finish(_CALIBRATION)

    for layer in find_layers(tensors, "qweight"):
        bits, group = next((v for k, v in exceptions.items() if re.match(k, layer.name)), usual)
        qweight = layer.take("qweight", _WORDS, None, None)
        if not (is_ordered or layer.has("g_idx")):
            raise RefusalError(f"it lacks the tensor {layer.prefix}g_idx, which desc_act needs")
        rows, columns = qweight.size(1), len(qweight) * 32 // bits
        groups = divide_up(columns, group := group or columns)
        yield (
            layer.prefix + "weight",
            formats.GPTQTensor(
                (rows, columns),
                torch.float32,
                qweight=qweight,
                qzeros=layer.take("qzeros", _WORDS, groups, divide_up(rows * bits, 32)),
                scales=layer.take("scales", FLOATS, groups, rows),
                g_idx=layer.take_groups("g_idx", columns, group),
                bits=bits,
                group=group,
                version=1 if layout == "gptq" else 2,
                is_planar=layout == "gptq_p" and 32 % bits > 0,
            ),
        )


def read_awq(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    settings.choose("bits", (4,), 4)
    settings.choose("zero_point", (True,), True)
    settings.choose("backend", ("auto", "autoawq", "auto_trainable"), "auto")
    settings.choose("pack_dtype", ("int32",), "int32")
    settings.choose("method", ("awq",), "awq")
    _take_layout(settings, "version format checkpoint_format", ("gemm",))
    size = _take_group(settings, 128)
    settings.finish(_CALIBRATION)
    for layer in find_layers(tensors, "qweight"):
        qweight = layer.take("qweight", _WORDS, None, None)
        columns, words = qweight.shape
        groups = divide_up(columns, group := size or columns)
        yield (
            layer.prefix + "weight",
            formats.AWQTensor(
                (8 * words, columns),
                torch.float32,
                qweight=qweight,
                qzeros=layer.take("qzeros", _WORDS, groups, words),
                scales=layer.take("scales", FLOATS, groups, 8 * words),
                group=group,
            ),
        )


def read_bitsandbytes(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    for key in ("load_in_8bit", "_load_in_8bit"):
        settings.choose(key, (False,), False)
    kind = settings.choose("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
    settings.finish(
        """load_in_4bit _load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        llm_int8_skip_modules llm_int8_threshold"""
    )
    for layer in find_layers(tensors, "quant_map"):
        if layer.prefix.endswith("."):
            yield layer.name, _read_nibbles(layer, kind, Layer(tensors, layer.name))


def _read_nibbles(layer: Layer, kind: str, weight: Layer) -> Tensor:
    text = bytes(layer.take(f"quant_state.bitsandbytes__{kind}", _BYTES, None).tolist())
    state = Settings(json.loads(text), layer.prefix + "quant_state")
    shape, block = torch.Size(state.take("shape", list)), state.take_size("blocksize")
    codes = weight.take("", (*_BYTES, *FLOATS)).view(torch.uint8).flatten()
    if len(shape) != 2 or len(codes) != divide_up(shape.numel(), 2):
        raise RefusalError(f"{layer.name} has {len(codes)} bytes, and claims {list(shape)} weights")
    blocks = divide_up(shape.numel(), block)
    nested: dict[str, Any] = {"nested_absmax": None}
    if is_nested := layer.has("nested_absmax"):
        size = state.take_size("nested_blocksize")
        nested = {
            "nested_absmax": layer.take("nested_absmax", _SINGLE, divide_up(blocks, size)),
            "nested_table": layer.take("nested_quant_map", _SINGLE, 256),
            "nested_offset": torch.tensor(
                [state.take("nested_offset", float)], dtype=torch.float32
            ),
            "nested_block": size,
        }
    state.finish("quant_type dtype nested_dtype")
    return formats.BitsAndBytesTensor(
        shape,
        torch.float32,
        codes=codes,
        table=layer.take("quant_map", _SINGLE, 16),
        absmax=layer.take("absmax", _BYTES if is_nested else _SINGLE, blocks),
        block=block,
        **nested,
    )


def take_block(settings: Settings, key: str) -> tuple[int, int] | None:
    block = settings.take(key, list, None)
    if block is not None and not (len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise settings.refuse(key, block, "two positive numbers are needed")
    return (block[0], block[1]) if block else None


def take_scale(layer: Layer, name: str, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """One for each block of a weight of `shape`. Exponents come as bytes."""
    dtypes, sizes = (*FLOATS, *_BYTES, torch.float8_e8m0fnu), list(map(divide_up, shape, block))
    scale = layer.take(name, dtypes, *(sizes if sizes != [1, 1] else ())).reshape(sizes)
    return scale.view(torch.uint8) if scale.itemsize == 1 else scale


def read_fp8(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    # The weights alone are the model: dynamic scales for inputs only let a GPU multiply in fp8.
    settings.choose("activation_scheme", ("dynamic",), "dynamic")
    settings.choose("fmt", ("e4m3",), "e4m3")
    settings.choose("scale_fmt", ("float", "ue8m0"), "float")
    settings.choose("expert_dtype", ("fp8",), "fp8")
    size = take_block(settings, "weight_block_size")
    settings.finish(_SKIPPED + "dequantize")
    for name in ("weight_scale_inv", "weight_scale"):
        for layer in find_layers(tensors, name):
            codes = layer.take("weight", (torch.float8_e4m3fn,), None, None)
            block = size or (codes.size(0), codes.size(1))
            scale = take_scale(layer, name, codes.shape, block)
            yield (
                layer.prefix + "weight",
                formats.BlockScaledTensor(
                    codes.shape, torch.float32, codes=codes, scale=scale, block=block
                ),
            )


def read_mxfp4(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    settings.finish(_SKIPPED + "dequantize")
    for layer in find_layers(tensors, "_blocks"):
        blocks = layer.take("_blocks", _BYTES, None, None, None, 16)
        experts, rows, groups, _ = blocks.shape
        yield (
            layer.prefix,
            formats.FP4Tensor(
                (experts, rows, 32 * groups),
                torch.float32,
                is_transposed=True,
                codes=blocks.flatten(-2),
                scale=layer.take("_scales", _BYTES, experts, rows, groups),
                divisor=None,
            ),
        )


#: The bits and the group that each of MLX's modes has, unless it says otherwise.
_MLX_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}


def _take_mlx_layout(settings: Settings) -> tuple[str, int, int]:
    mode = settings.choose("mode", _MLX_MODES, "affine")
    bits, group = _MLX_MODES[mode]
    bits = settings.choose("bits", (2, 3, 4, 5, 6, 8) if mode == "affine" else (bits,), bits)
    return mode, bits, settings.take_size("group_size", group)


def read_mlx(settings: Settings, tensors: dict[str, Tensor]) -> Weights:
    usual, layouts = _take_mlx_layout(settings), {}
    for name in settings.list_keys():
        # A layer's entry is its own settings, or says whether it is quantized.
        if f"{name}.weight" in tensors and isinstance(values := settings.take(name, object), dict):
            layouts[name] = _take_mlx_layout(own := Settings(values, name))
            own.finish()
    settings.finish()
    for layer in find_layers(tensors, "scales"):
        mode, bits, group = layouts.get(layer.name, usual)
        codes = layer.take("weight", (torch.uint32,), None, None).view(torch.uint8)
        shape = rows, columns = len(codes), codes.size(1) * 8 // bits
        planes = FLOATS if mode == "affine" else _BYTES, rows, divide_up(columns, group)
        scale = layer.take("scales", *planes)
        if mode == "affine":
            fields = {"scales": scale, "biases": layer.take("biases", *planes)}
            weight: Tensor = formats.MLXTensor(
                shape, torch.float32, False, codes=codes, **fields, bits=bits, group=group
            )
        elif mode == "mxfp8":
            codes = codes.view(torch.float8_e4m3fn)
            weight = formats.BlockScaledTensor(
                shape, torch.float32, codes=codes, scale=scale, block=(1, group)
            )
        else:
            scale = scale.view(torch.float8_e4m3fn) if mode == "nvfp4" else scale
            weight = formats.FP4Tensor(shape, torch.float32, codes=codes, scale=scale, divisor=None)
        yield layer.prefix + "weight", weight

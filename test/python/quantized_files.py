"""Quantized checkpoints, each with the weights that its own library decodes from it.

A writer takes a matrix, and gives its tensors by the ends of their names and the decoded matrix.
"""

import json

import bitsandbytes.functional as bnb
import mlx.core as mx
import numpy as np
import safetensors.torch
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.06}


def to_words(codes, bits):
    """Rows of fields as a stream of bits, lowest first, in int32."""
    stream = (codes[..., None].numpy() >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, 1, "little").copy().view(np.int32))


def to_planes(codes, bits):
    blocks, planes, low = codes.reshape(-1, 32), [], 0
    for width in (own for own in (8, 4, 2, 1) if bits & own):
        planes.append(to_words(blocks >> low, width))
        low += width
    return torch.cat(planes, 1).view(len(codes), -1)


def _round(weight, bits, groups):
    """Random zeros, with the scales and the codes that suit them."""
    planes = len(weight), int(groups.max()) + 1
    scale = ((torch.rand(planes) + 0.5) * weight.std() * 4 / 2**bits).half()
    zero = (2 ** (bits - 1) + torch.randint(-1, 2, planes)).clamp(1, 2**bits - 1)
    codes = (weight / scale[:, groups] + zero[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scale, zero, (codes - zero[:, groups]) * scale[:, groups].float()


def gptq(bits, group=128, layout="gptq", desc_act=False):
    """GPTQModel needs a compiler and a GPU's packages, so this and `awq` follow its layout."""

    def write(weight):
        order = (torch.randperm if desc_act else torch.arange)(weight.size(1))
        groups = order // (group if group > 0 else len(order))
        codes, scale, zero, dense = _round(weight, bits, groups)
        pack = to_planes if layout == "gptq_p" else to_words
        tensors = {"qweight": pack(codes, bits).T, "scales": scale.T, "g_idx": groups.int()}
        return tensors | {"qzeros": pack(zero.T - (layout == "gptq") * 1, bits)}, dense

    settings = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    return write, {"quant_method": "gptq", "checkpoint_format": layout, **settings}


def awq():
    def write(weight):
        codes, scale, zero, dense = _round(weight, 4, torch.arange(weight.size(1)) // 128)
        order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": to_words(codes[order].T, 4), "qzeros": to_words(zero[order].T, 4)}
        return tensors | {"scales": scale.T}, dense

    return write, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}


def bitsandbytes(kind, is_nested):
    def write(weight):
        codes, state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=is_nested)
        tensors = {f"weight.{name}": own for name, own in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, bnb.dequantize_4bit(codes, state)

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    return write, json.loads(json.dumps(config.to_dict()))


def compressed(form, preset, keeps_inputs=False, **changes):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    scheme.input_activations = scheme.input_activations if keeps_inputs else None
    arguments, compressor = scheme.weights, BaseCompressor.get_value_from_registry(form)

    def write(weight):
        rows, columns = weight.shape
        whole = (rows if arguments.strategy == "tensor" else 1, arguments.group_size or columns)
        height, width = arguments.block_structure or whole
        blocks = weight.view(-1, height, columns // width, width)
        low, high, state = blocks.amin((1, 3)), blocks.amax((1, 3)), {"weight": weight}
        if arguments.strategy == "tensor":
            low, high = low.flatten(), high.flatten()
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            low, high, arguments, state.get("weight_global_scale")
        )
        if keeps_inputs and not scheme.input_activations.dynamic:
            state["input_scale"] = torch.tensor([0.02])
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(dict(tensors), scheme)["weight"]

    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=form,
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return write, config.model_dump(mode="json")


def fp8():
    def write(weight):
        blocks = weight.view(-1, 128, weight.size(1) // 128, 128)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scale).to(torch.float8_e4m3fn)
        tensors = {"weight": codes.view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}
        return tensors, (codes.float() * scale).view(weight.shape)

    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return write, {"quant_method": "fp8", **settings}


def mlx(bits, group=64, mode="affine"):
    settings = {"group_size": group, "bits": bits, "mode": mode}

    def write(weight):
        parts = mx.quantize(mx.array(weight.numpy()), **settings)
        dense = mx.dequantize(*parts, **settings, dtype=mx.float32)
        *parts, dense = (torch.from_numpy(np.array(own)) for own in (*parts, dense))
        return dict(zip(("weight", "scales", "biases"), parts, strict=False)), dense

    return write, settings


WRITERS = {
    **{f"gptq{bits}": gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq4_v2": gptq(4, 32, "gptq_v2"),
    "gptq4_rows": gptq(4, -1),
    "gptq4_desc_act": gptq(4, 64, desc_act=True),
    **{f"gptq{bits}_planar": gptq(bits, layout="gptq_p") for bits in (3, 5, 6, 7)},
    "awq": awq(),
    "nf4_double": bitsandbytes("nf4", True),
    "nf4": bitsandbytes("nf4", False),
    "fp4_double": bitsandbytes("fp4", True),
    "ct_w4": compressed("pack-quantized", "W4A16"),
    "ct_w4_asymmetric": compressed("pack-quantized", "W4A16_ASYM"),
    "ct_w3": compressed("pack-quantized", "W4A16", num_bits=3),
    "ct_w8": compressed("pack-quantized", "W8A16"),
    "ct_int8": compressed("int-quantized", "W8A8"),
    "ct_fp8": compressed("float-quantized", "FP8"),
    "ct_fp8_blocks": compressed("float-quantized", "FP8_BLOCK"),
    "ct_nvfp4": compressed("nvfp4-pack-quantized", "NVFP4A16"),
    "ct_mxfp4": compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "fp8": fp8(),
    **{f"mlx{bits}": mlx(bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx_mxfp4": mlx(4, 32, "mxfp4"),
    "mlx_nvfp4": mlx(4, 16, "nvfp4"),
    "mlx_mxfp8": mlx(8, 32, "mxfp8"),
}


def write_checkpoint(folder, writer, model=None):
    """Gives the model with the decoded weights, and the bits that each of those has in the file."""
    torch.manual_seed(0)
    model = model or transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    model.save_pretrained(folder)
    (write, settings), bits = writer, {}
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [n for n, own in tensors.items() if n.endswith("_proj.weight") and own.dim() == 2]:
        parts, dense = write(tensors[name].clone())
        tensors[name] = dense.to(model.dtype)
        bits[name] = 8 * sum(part.nbytes for part in parts.values()) / dense.numel(), parts
    model = type(model).from_pretrained(None, config=model.config, state_dict=dict(tensors))
    for name, (_, parts) in bits.items():
        del tensors[name]
        tensors |= {name.removesuffix("weight") + end: own for end, own in parts.items()}
    save_tensors(folder, tensors)
    edit_config(folder, **{"quantization" + "_config" * ("mode" not in settings): settings})
    return model, {name: count for name, (count, _) in bits.items()}


def save_tensors(folder, tensors, name="model.safetensors"):
    copies = {key: own.clone(memory_format=torch.contiguous_format) for key, own in tensors.items()}
    (folder / name).unlink(missing_ok=True)  # It may be mapped.
    safetensors.torch.save_file(copies, folder / name)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))

"""Seeded weights in the shapes of known models, and GGUF files of them."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
import transformers

_POOL = 1 << 24
_Q4_0 = gguf.GGMLQuantizationType.Q4_0


def describe_1b() -> Any:
    """Llama 3.2 1B."""
    config = describe_8b(16, hidden_size=2048, intermediate_size=8192)
    config.tie_word_embeddings = True
    return config


def describe_8b(layers: int, hidden_size: int = 4096, intermediate_size: int = 14336) -> Any:
    """Llama 3 8B, which has 32 layers."""
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=128256,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )


def describe_olmoe(experts: int) -> Any:
    """OLMoE-1B-7B, which has 64 experts."""
    return transformers.OlmoeConfig(
        vocab_size=50304,
        hidden_size=2048,
        intermediate_size=1024,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=16,
        num_experts=experts,
        num_experts_per_tok=8,
    )


def list_shapes(config: Any) -> dict[str, torch.Size]:
    """Experts have a weight for their gates, and one for what those multiply, as in GGUF."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes: dict[str, torch.Size] = {}
    for name, weight in model.named_parameters():
        if name.endswith("gate_up_proj"):
            half = weight.chunk(2, 1)[0].shape
            shapes |= {name.replace("gate_up", part): half for part in ("gate", "up")}
        else:
            shapes[name] = weight.shape
    return shapes


def _is_matrix(name: str, shape: torch.Size) -> bool:
    """Routers stay in floats."""
    return len(shape) > 1 and not name.endswith(".gate.weight")


def draw_weights(shapes: dict[str, torch.Size], is_packed: bool = False) -> Iterator[torch.Tensor]:
    """In bfloat16, or the matrices as blocks of Q4_0. Each row is a piece of one seeded pool, since
    drawing them all would take minutes."""
    generator = torch.Generator().manual_seed(0)
    floats = torch.randn(_POOL, generator=generator) * 0.02
    pool, blocks = floats.bfloat16(), gguf.quants.quantize(floats.view(-1, 32).numpy(), _Q4_0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            yield torch.ones(shape, dtype=torch.bfloat16)
            continue
        pieces = pool.unfold(0, shape[-1], 1)
        if is_packed and _is_matrix(name, shape):
            size = blocks.shape[1]
            pieces = torch.from_numpy(blocks).flatten().unfold(0, shape[-1] // 32 * size, size)
        yield pieces[torch.randint(len(pieces), shape[:-1], generator=generator)]


def write_gguf(
    config: Any, path: Path, form: str, weights: Iterable[torch.Tensor] | None = None
) -> Path:
    """`weights` are not permuted as llama.cpp's rotary embedding needs, so the file is another
    model of the same shape."""
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if hasattr(config, "num_experts"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    shapes = list_shapes(config)
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    kinds = [
        gguf.GGMLQuantizationType[form if _is_matrix(*own) else "F32"] for own in shapes.items()
    ]
    for (name, shape), kind in zip(shapes.items(), kinds, strict=True):
        sizes = gguf.quants.quant_shape_to_byte_shape(shape, kind)
        own = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        writer.add_tensor_info(own, sizes, numpy.dtype("uint8"), math.prod(sizes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for weight, kind in zip(weights or draw_weights(shapes, form == "Q4_0"), kinds, strict=True):
        if kind.name == "BF16" or weight.dtype == torch.uint8:
            writer.write_tensor_data(weight.view(torch.uint8).numpy())
        else:
            writer.write_tensor_data(gguf.quants.quantize(weight.float().numpy(), kind))
    writer.close()
    return path

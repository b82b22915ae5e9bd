"""Gives the tensors of a GGUF file the names and the order of rows that transformers has."""

import re
from typing import Any

from torch import Tensor

from husk._checkpoints.settings import RefusalError
from husk.formats import GGUFTensor, Joined

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
#: llama.cpp rotates neighbouring outputs in these, where transformers pairs the halves of a head.
_INTERLEAVED = ("llama", "granite")


def _separate_halves(weight: Tensor, size: int) -> Tensor:
    """Of heads of `size`. A packed weight stays a view of the file."""
    rows: Tensor = weight.blocks if isinstance(weight, GGUFTensor) else weight
    rows = rows.unflatten(0, (-1, size // 2, 2)).transpose(1, 2)
    if not isinstance(weight, GGUFTensor):
        return rows.flatten(0, 2)
    return GGUFTensor(weight.shape, weight.dtype, blocks=rows, table=weight.table, kind=weight.kind)


def _rename_experts(tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """Takes them out of `tensors`."""
    renamed: dict[str, Tensor] = {}
    for number in range(count):
        names = [f"blk.{number}.ffn_{part}_exps.weight" for part in ("gate", "up", "down")]
        if all(name in tensors for name in names):
            (gate, up, down), prefix = map(tensors.pop, names), f"model.layers.{number}.mlp.experts"
            shape = *gate.shape[:-2], gate.size(-2) + up.size(-2), gate.size(-1)
            renamed[f"{prefix}.gate_up_proj"] = Joined(shape, gate.dtype, first=gate, second=up)
            renamed[f"{prefix}.down_proj"] = down
    return renamed


def rename(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    is_gemma, tensors = config["model_type"].startswith("gemma"), dict(tensors)
    inner = _INNER | _GEMMA if is_gemma else _INNER
    renamed = _rename_experts(tensors, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if not match or match[2] not in (inner if match[1] else _OUTER):
            raise RefusalError(f"it has the tensor {name}, which Husk does not handle")
        number, part, kind = match.groups()
        if part in ("attn_q", "attn_k") and config["model_type"] in _INTERLEAVED:
            tensor = _separate_halves(tensor, config["head_dim"])
        if is_gemma and part.endswith("norm"):
            tensor = tensor - 1
        module = f"model.layers.{number}.{inner[part]}" if number else _OUTER[part]
        renamed[f"{module}.{kind}"] = tensor
    return renamed

"""Quantizes a transformers model with torchao, in blocks that fit its shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchao import quantization as ao
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

#: Smaller groups would cost more for their scales than they gain.
_MIN_GROUP = 8


def _apply(config: Any, weight: torch.Tensor) -> torch.Tensor:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    ao.quantize_(layer, config)
    return layer.weight


def _to_integers(weight: torch.Tensor, bits: int, group: int) -> torch.Tensor:
    granularity = ao.PerGroup(group) if group >= _MIN_GROUP else ao.PerAxis(0)
    # Scales in float16 take half the room, where their range allows.
    narrow = weight.dtype == torch.float32 and bits == 4 and 1e-2 < weight.abs().max() < 1e4
    config = ao.IntxWeightOnlyConfig(
        getattr(torch, f"int{bits}"), granularity, scale_dtype=torch.float16 if narrow else None
    )
    return _apply(config, weight)


def _to_nf4(weight: torch.Tensor) -> torch.Tensor:
    block = math.gcd(weight.shape[1], 64)
    if block < _MIN_GROUP:
        return _to_integers(weight, 4, 0)
    scalers = math.gcd(weight.numel() // block, 256)
    return ao.to_nf4(weight, block, scalers)  # type: ignore[no-any-return]


_FORMATS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "int4": lambda weight: _to_integers(weight, 4, math.gcd(weight.shape[1], 32)),
    "int8": lambda weight: _to_integers(weight, 8, 0),
    "nf4": _to_nf4,
    "fp8": lambda weight: _apply(ao.Float8WeightOnlyConfig(), weight),
}


def quantize(model: Any, name: str, embeddings: str) -> None:
    """Tied weights stay tied."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.weight.size(0), layer.weight.size(1), device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(path, linear)

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = {id(end.weight) for end in ends if isinstance(end, (nn.Embedding, nn.Linear))}
    users: dict[int, list[Any]] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear) or (
            isinstance(layer, nn.Embedding) and id(layer.weight) in tables
        ):
            users.setdefault(id(layer.weight), []).append(layer)
    for key, layers in tqdm(users.items(), "Quantizing", disable=None, leave=False):
        if convert := _FORMATS.get(embeddings if key in tables else name):
            weight = nn.Parameter(convert(layers[0].weight.detach()), requires_grad=False)
            for layer in layers:
                layer.weight = weight

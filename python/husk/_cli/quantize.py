"""Quantizes a transformers model with torchao, in blocks that fit its shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchao import quantization as ao
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

from husk._cli.weights import Weights

#: Smaller groups would cost more for their scales than they gain.
_MIN_GROUP = 8
#: The rows by which the size of a weight's values is judged.
_SAMPLE = 64
_LEAST_HALF = 2.0**-24


def _apply(config: Any, weight: torch.Tensor) -> torch.Tensor:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    ao.quantize_(layer, config)
    return layer.weight


def _to_integers(weight: torch.Tensor, bits: int, group: int, rounds: bool) -> torch.Tensor:
    """What torchao's `IntxWeightOnlyConfig` gives, in a third of the passes over the weight. If it
    `rounds`, each scale is a float16 where it can be, and so takes half the room when packed."""
    group, limit = group if group >= _MIN_GROUP else weight.size(1), 2 ** (bits - 1)
    groups = weight.unflatten(1, (-1, group))
    scale = groups.abs().amax(2).div_(limit - 0.5).clamp_(min=torch.finfo(weight.dtype).tiny)
    if rounds:
        rounded = scale.half().to(scale.dtype).clamp_(min=_LEAST_HALF)
        scale = rounded.where(rounded.isfinite(), scale)
    codes = groups.mul(scale.reciprocal().unsqueeze(2)).round_().clamp_(-limit, limit - 1)
    return ao.IntxUnpackedToInt8Tensor(  # type: ignore[no-any-return]
        codes.to(torch.int8).flatten(1),
        scale,
        torch.zeros_like(scale, dtype=torch.int8),
        getattr(torch, f"int{bits}"),
        (1, group),
        weight.dtype,
        None,
    )


def _choose(name: str, sample: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """A format in which each row stands alone, for a weight that starts with `sample`."""
    if name == "fp8":
        return functools.partial(_apply, ao.Float8WeightOnlyConfig())
    if name == "int8":
        return functools.partial(_to_integers, bits=8, group=0, rounds=False)
    rounds = sample.dtype == torch.float32 and bool(1e-2 < sample.abs().max() < 1e4)
    group = math.gcd(sample.size(1), 32)
    return functools.partial(_to_integers, bits=4, group=group, rounds=rounds)


def _convert(name: str, weight: torch.Tensor, weights: Weights) -> torch.Tensor:
    if name == "nf4" and (block := math.gcd(weight.size(1), 64)) >= _MIN_GROUP:
        (weight,) = weights.deferred.load([weight])
        scalers = math.gcd(weight.numel() // block, 256)
        return ao.to_nf4(weight.contiguous(), block, scalers)  # type: ignore[no-any-return]
    if not (rows := weights.find(weight)):
        weight = weights.deferred.load([weight])[0].contiguous()
        return _choose(name, weight[:_SAMPLE])(weight)
    encode = _choose(name, rows.convert(rows.source[:_SAMPLE]))
    return weights.defer(dataclasses.replace(rows, convert=lambda own: encode(rows.convert(own))))


def quantize(model: Any, name: str, embeddings: str, weights: Weights | None = None) -> None:
    """Tied weights stay tied, and deferred ones deferred, except in NF4."""
    weights = weights or Weights()
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.weight.size(0), layer.weight.size(1), device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T), layer.bias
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
        if (own := embeddings if key in tables else name) != "float":
            converted = _convert(own, layers[0].weight.detach(), weights)
            weight = nn.Parameter(converted, requires_grad=False)
            for layer in layers:
                layer.weight = weight
    weights.deferred.forget()

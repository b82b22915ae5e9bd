"""Quantizes a transformers model as torchao does, in blocks that fit its shapes."""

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

from husk._cli.weights import Rows, Weights
from husk.formats import BitsAndBytesTensor, BlockScaledTensor

#: Smaller groups would cost more for their scales than they gain.
_MIN_GROUP = 8
#: The rows by which the size of a weight's values is judged.
_SAMPLE = 64
_LEAST_HALF = 2.0**-24
_Encoder = Callable[[torch.Tensor], torch.Tensor]


def _wrap(weight: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """torchao's classes take only matrices, and only the operators that most models use."""
    block = 1, codes.size(-1) // scale.size(-1)
    return BlockScaledTensor(weight.shape, weight.dtype, codes=codes, scale=scale, block=block)


def _to_integers(weight: torch.Tensor, bits: int, group: int, rounds: bool) -> torch.Tensor:
    """The numbers of torchao's `IntxWeightOnlyConfig`, in a third of the passes over the weight. If
    it `rounds`, each scale is a float16 where it can be, and so takes half the room when packed."""
    group, limit = group if group >= _MIN_GROUP else weight.size(-1), 2 ** (bits - 1)
    groups = weight.unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).div_(limit - 0.5).clamp_(min=torch.finfo(weight.dtype).tiny)
    if rounds:
        rounded = scale.half().to(scale.dtype).clamp_(min=_LEAST_HALF)
        scale = rounded.where(rounded.isfinite(), scale)
    codes = groups.mul(scale.reciprocal().unsqueeze(-1)).round_().clamp_(-limit, limit - 1)
    return _wrap(weight, codes.to(torch.int8).flatten(-2), scale)


def _to_float8(weight: torch.Tensor) -> torch.Tensor:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.flatten(0, -2), requires_grad=False)
    ao.quantize_(layer, ao.Float8WeightOnlyConfig())
    own: Any = layer.weight
    return _wrap(weight, own.qdata.view(weight.shape), own.scale.view(*weight.shape[:-1], 1))


def _to_nf4(stack: torch.Tensor, block: int) -> torch.Tensor:
    table = ao.to_nf4(torch.ones(2, 2), 2, 1).nf4.float()
    blocks = stack.float().flatten(1).unflatten(1, (-1, block))
    absmax = blocks.abs().amax(2).clamp_(min=torch.finfo(torch.float32).tiny)
    codes = torch.bucketize(
        blocks / absmax[..., None], (table[1:] + table[:-1]) / 2, out_int32=True
    )
    pairs = codes.to(torch.uint8).flatten(1)
    fields = {"codes": pairs[:, ::2] << 4 | pairs[:, 1::2], "table": table.repeat(len(stack), 1)}
    return BitsAndBytesTensor(
        stack.shape, stack.dtype, False, **fields, absmax=absmax, block=block, nested_absmax=None
    )


def _choose(name: str, sample: torch.Tensor) -> _Encoder:
    """A format in which each row, or each matrix of a stack, stands alone, for a weight that starts
    with `sample`."""
    if name == "fp8":
        return _to_float8
    if name == "int8":
        return functools.partial(_to_integers, bits=8, group=0, rounds=False)
    if name == "nf4" and (block := math.gcd(sample.size(-1), 64)) >= _MIN_GROUP:
        return functools.partial(_to_nf4, block=block)
    rounds = sample.dtype == torch.float32 and bool(1e-2 < sample.abs().max() < 1e4)
    group = math.gcd(sample.size(-1), 32)
    return functools.partial(_to_integers, bits=4, group=group, rounds=rounds)


def _convert(
    name: str, weight: torch.Tensor, weights: Weights, is_transposed: bool = False
) -> torch.Tensor:
    """If it `is_transposed`, each of its matrices is inputs by outputs."""
    if (
        name == "nf4"
        and weight.dim() == 2
        and (block := math.gcd(weight.size(1), 64)) >= _MIN_GROUP
    ):
        (weight,) = weights.deferred.load([weight])
        scalers = math.gcd(weight.numel() // block, 256)
        return ao.to_nf4(weight.contiguous(), block, scalers)  # type: ignore[no-any-return]

    def turn(own: torch.Tensor) -> torch.Tensor:
        return own.transpose(1, 2) if is_transposed else own

    found = weights.find(weight)
    rows = found or Rows(weights.deferred.load([weight])[0], lambda own: own)
    encode = _choose(name, turn(rows.convert(rows.source[: _SAMPLE if weight.dim() == 2 else 1])))
    encoded = dataclasses.replace(
        rows, convert=lambda own: turn(encode(turn(rows.convert(own)).contiguous()))
    )
    return weights.defer(encoded) if found else encoded.convert(rows.source)


def _list_stacks(layer: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of a module of experts, which transformers marks with the way that they lie."""
    parameters = layer.named_parameters(recurse=False) if hasattr(layer, "is_transposed") else ()
    return {name: weight for name, weight in parameters if weight.dim() == 3}


def _find_routers(model: nn.Module) -> set[nn.Module]:
    """The linear layers beside experts that have an output for each. A slight error in one of them
    would choose other experts."""
    routers: set[nn.Module] = set()
    for block in model.modules():
        counts = {len(own) for part in block.children() for own in _list_stacks(part).values()}
        beside = block.modules() if counts else ()
        routers.update(
            own for own in beside if isinstance(own, nn.Linear) and len(own.weight) in counts
        )
    return routers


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
    routers = _find_routers(model)
    users: dict[int, list[tuple[Any, str]]] = {}
    for layer in model.modules():
        is_matrix = isinstance(layer, nn.Linear) or (
            isinstance(layer, nn.Embedding) and id(layer.weight) in tables
        )
        for field in ["weight"] if is_matrix and layer not in routers else _list_stacks(layer):
            users.setdefault(id(getattr(layer, field)), []).append((layer, field))
    for key, places in tqdm(users.items(), "Quantizing", disable=None, leave=False):
        if (own := embeddings if key in tables else name) != "float":
            is_transposed = getattr(places[0][0], "is_transposed", False)
            converted = _convert(own, getattr(*places[0]).detach(), weights, is_transposed)
            weight = nn.Parameter(converted, requires_grad=False)
            for layer, field in places:
                setattr(layer, field, weight)
    weights.deferred.forget()

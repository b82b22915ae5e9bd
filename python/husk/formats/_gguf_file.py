"""Reads a GGUF file, whose tensors stay where they are mapped."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from husk.errors import FileError
from husk.formats._gguf import GGUFTensor

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_PLAIN |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


@dataclasses.dataclass
class GGUFContents:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_gguf(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a GGUF file by their names there, with those of its other shards.

    A quantized one is a `GGUFTensor`, whose `dequantize()` gives float32. All are private mappings
    of the file, and so take no memory until they are read.
    """
    return read_contents(Path(path)).tensors


def list_shards(name: str) -> list[str]:
    """The names of all files that belong with the one called `name`."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))] or [name]


def read_contents(path: Path) -> GGUFContents:
    paths = [path.with_name(name) for name in list_shards(path.name)] if path.name else [path]
    for own in paths:
        if not own.is_file():
            raise FileError(f"{own} is missing" + f", and {path.name} needs it" * (own != path))
    whole, *others = map(_read_file, paths)
    for own, shard in zip(paths[1:], others, strict=True):
        if twice := whole.tensors.keys() & shard.tensors.keys():
            raise FileError(f"{own} has the tensor {min(twice)}, as an earlier shard does")
        whole.tensors |= shard.tensors
    count = whole.metadata.get("split.tensors.count", len(whole.tensors))
    if count != len(whole.tensors):
        raise FileError(
            f"{path} is one of {whole.metadata.get('split.count')} shards with {count} tensors, "
            f"but has {len(whole.tensors)} with those that are named like it"
        )
    return whole


def _read_file(path: Path) -> GGUFContents:
    from husk.formats._gguf_reader import Reader

    try:
        reader = Reader(path)
        metadata = reader.read_metadata()
        storage = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
    except (OSError, ValueError, KeyError, IndexError, RecursionError, RuntimeError) as error:
        raise FileError(f"{path} can't be read as a GGUF file: {error}") from None
    tensors = {}
    for own in reader.tensors:
        kind, shape = own.tensor_type.name, own.shape.tolist()[::-1]
        if kind not in _PLAIN and kind not in GGUFTensor.KINDS:
            raise FileError(f"in {path}, {own.name} has the type {kind}, which Husk can't decode")
        # A storage of its own lets Husk and PyTorch see that no two tensors overlap.
        data = torch.empty(0, dtype=torch.uint8)
        data.set_(storage[own.data_offset : own.data_offset + own.n_bytes])
        if kind in _PLAIN:
            tensors[own.name] = data.view(_PLAIN[kind]).view(shape)
        else:
            width = own.n_bytes // max(math.prod(shape[:-1]), 1)
            tensors[own.name] = GGUFTensor.from_blocks(data.view(*shape[:-1], width), kind)
    return GGUFContents(metadata, tensors)

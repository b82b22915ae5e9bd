"""Folders of safetensors files, named as transformers names them."""

import contextlib
import json
import os
import secrets
from pathlib import Path

import torch

from husk._base.native import native
from husk._files.contents import identify_storage
from husk.errors import FileError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
Tensors = dict[str, torch.Tensor]


def read(path: Path, maps: bool) -> tuple[Tensors, dict[str, str]]:
    """All of a file, or of a folder or its index."""
    if path.is_dir():
        path /= _INDEX if (path / _INDEX).exists() else _SINGLE
    if not path.name.endswith(".index.json"):
        return native.read_tensors(path, maps)
    places = _read_index(path)
    tensors: Tensors = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(places.values()):
        own, more = native.read_tensors(path.parent / shard, maps)
        if twice := own.keys() & tensors.keys():
            raise FileError(f"{path.parent / shard} has {min(twice)!r}, and so has another shard")
        tensors |= own
        metadata |= more
    if missing := places.keys() - tensors.keys():
        raise FileError(f"{path.parent / places[min(missing)]} lacks the tensor {min(missing)!r}")
    return tensors, metadata


def _read_index(path: Path) -> dict[str, str]:
    try:
        places = dict(json.loads(path.read_bytes())["weight_map"])
        if outside := [shard for shard in places.values() if Path(shard).name != shard]:
            raise FileError(f"{path} names a shard outside its folder: {outside[0]!r}")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"{path} can't be read as an index of shards: {error!r}") from None
    return places


def write(folder: Path, tensors: Tensors, metadata: dict[str, str], limit: float) -> None:
    """The old contents stay whole until the new ones are: no shard is overwritten, and one rename
    of the index makes the change."""
    folder.mkdir(parents=True, exist_ok=True)
    old = {_SINGLE}
    with contextlib.suppress(FileError):
        old |= {
            name for name in _read_index(folder / _INDEX).values() if name.endswith(".safetensors")
        }
    shards = _split(tensors, limit)
    if len(shards) == 1:
        native.write_tensors(folder / _SINGLE, tensors, metadata)
        _remove(folder, [_INDEX, *(old - {_SINGLE})])
        return

    token = secrets.token_hex(4)
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    if any((folder / name).exists() for name in names):
        names = [name.replace("model", f"model-{token}") for name in names]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {
            key: name for name, shard in zip(names, shards, strict=True) for key in shard
        },
    }
    draft = f".{_INDEX}.{token}"
    try:
        for name, shard in zip(names, shards, strict=True):
            native.write_tensors(folder / name, shard, metadata)
        (folder / draft).write_text(json.dumps(index, indent=2))
        for name in [*names, draft] if any((folder / name).exists() for name in old) else ():
            with open(folder / name, "rb") as file:
                os.fsync(file.fileno())
    except BaseException:
        _remove(folder, [*names, draft])
        raise
    (folder / draft).replace(folder / _INDEX)
    _remove(folder, list(old - set(names)))


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def _split(tensors: Tensors, limit: float) -> list[Tensors]:
    """Tensors that share a storage go into one shard."""
    groups: dict[int, Tensors] = {}
    for name, tensor in tensors.items():
        groups.setdefault(identify_storage(tensor), {})[name] = tensor
    shards: list[Tensors] = [{}]
    filled = 0
    for group in groups.values():
        views = {(t.storage_offset(), t.size(), t.stride()): t.nbytes for t in group.values()}
        size = sum(views.values())
        if shards[-1] and filled + size > limit:
            shards.append({})
            filled = 0
        shards[-1] |= group
        filled += size
    return shards

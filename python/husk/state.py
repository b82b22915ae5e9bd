"""`husk.save_state` and `husk.load_state`."""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from husk._base import internals
from husk._base.native import native
from husk._base.objects import copy_bits
from husk._files import shards, torchao_layout
from husk._files.assign import assign
from husk._files.classes import Classes
from husk._files.decoding import Decoder
from husk._files.encoding import MAX_DEPTH, Encoder, make_plain
from husk.errors import FileError, HuskError

_KEY, _VERSION = "husk.state", 1
#: What a value that is not as Husk writes it raises on its way through Python and PyTorch.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
    struct.error,
)


def save_state(
    state_dict: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes tensors of any subclass, with their attributes, as safetensors.

    If `path` is a folder, or `max_shard_bytes` is given, the files in it are named as transformers
    names them. What was at `path` stays whole if this fails.
    """
    if not isinstance(state_dict, Mapping):
        raise HuskError(f"save_state takes a state dict, not a {type(state_dict).__name__}")
    if others := [key for key in state_dict if not isinstance(key, str)]:
        raise HuskError(f"the keys of a state dict are strings, and {others[0]!r} is none")
    if max_shard_bytes is not None and (type(max_shard_bytes) is not int or max_shard_bytes < 1):
        raise HuskError(f"max_shard_bytes must be a positive integer, not {max_shard_bytes!r}")
    state, path = state_dict if isinstance(state_dict, dict) else dict(state_dict), Path(path)

    encoder = Encoder()
    metadata, encoder.renamed = torchao_layout.describe(state)
    tree = encoder.encode(state, "")
    metadata |= {"format": "pt", _KEY: json.dumps({"version": _VERSION, "tree": tree})}
    tensors = {name: make_plain(tensor) for name, tensor in encoder.tensors.items()}
    if max_shard_bytes is None and not path.is_dir():
        native.write_tensors(path, tensors, metadata)
        return
    try:
        shards.write(path, tensors, metadata, max_shard_bytes or math.inf)
    except OSError as error:
        raise FileError(f"{path} can't be written: {error}") from None


def load_state(
    path: str | os.PathLike[str],
    classes: Iterable[type] = (),
    *,
    into: torch.nn.Module | None = None,
    device: str | torch.device = "cpu",
    mmap: bool = False,
) -> dict[str, Any]:
    """Reads a safetensors file or a folder of them, and with `into` puts it into that module.

    It builds only torchao's classes, those in `classes`, and those in PyTorch's safe globals.
    With `mmap` the tensors map the file, which must then stay as it is, and their values are not
    verified. A write to them does not reach the file.
    """
    path, known, place = Path(path), Classes(classes), torch.device(device)
    tensors, metadata = shards.read(path, bool(mmap))
    if "husk.program" in metadata:
        raise FileError(f"{path} holds a program; open it with husk.load")
    if place.type != "cpu":
        tensors = _move(tensors, place)
    try:
        with torch.inference_mode(False):
            state = _build(tensors, metadata, known, place)
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
    except RecursionError:
        raise FileError(f"{path} has values that are nested more than {MAX_DEPTH} deep") from None
    except _MALFORMED as error:
        raise FileError(f"{path} is damaged: {error!r}") from error
    if into is not None:
        assign(into, state)
    return state


def _build(
    tensors: shards.Tensors, metadata: dict[str, str], classes: Classes, device: torch.device
) -> dict[str, Any]:
    if _KEY not in metadata:
        is_torchao = torchao_layout.is_described(metadata)
        return torchao_layout.build(tensors, metadata) if is_torchao else tensors
    fields = json.loads(metadata[_KEY])
    if fields["version"] != _VERSION:
        raise FileError(
            f"it has format version {fields['version']}, and this Husk reads version {_VERSION}"
        )
    decoder = Decoder(tensors, classes, device)
    state = decoder.decode(fields["tree"], "")
    if not isinstance(state, dict):
        raise FileError("it holds no dictionary")
    # Another tool may have added tensors, and kept the metadata.
    state.update((name, tensor) for name, tensor in tensors.items() if name not in decoder.used)
    return state


def _move(tensors: shards.Tensors, device: torch.device) -> shards.Tensors:
    """Whole storages move, so that views stay views."""
    storages: dict[int, torch.UntypedStorage] = {}
    moved = {}
    for name, tensor in tensors.items():
        old = tensor.untyped_storage()
        if internals.identify_storage(old) not in storages:
            storages[internals.identify_storage(old)] = (
                torch.empty(0, dtype=torch.uint8).set_(old).to(device).untyped_storage()
            )
        new = moved[name] = torch.empty(0, dtype=tensor.dtype, device=device)
        new.set_(
            storages[internals.identify_storage(old)],
            tensor.storage_offset(),
            tensor.size(),
            tensor.stride(),
        )
        copy_bits(new, tensor)
    return moved

"""torchao's own layout in safetensors, which transformers writes and reads."""

import enum
import importlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from husk._files.encoding import PLAIN
from husk._files.scalars import CONSTANTS
from husk.errors import FileError

_NAMES = "tensor_names"
_CODEC = "torchao.prototype.safetensors.safetensors_utils"


def _import_codec() -> Any:
    return importlib.import_module(_CODEC)


def _name_inner(name: str, field: str) -> str:
    module, _, parameter = name.rpartition(".")
    return f"{module}._{parameter}_{field}"


def describe(state: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """The metadata by which torchao reads `state`, and the names that its inner tensors must have
    in the place of their paths. Both are empty unless torchao knows all of its classes."""
    classes = set(map(type, state.values())) - set(PLAIN)
    # A class of the user's can be on the list only once that has been imported.
    is_torchaos = all(cls.__module__.startswith("torchao.") for cls in classes)
    if not classes or not (is_torchaos or _CODEC in sys.modules):
        return {}, {}
    codec = _import_codec()
    if not classes <= set(codec.ALLOWED_CLASSES.values()):
        return {}, {}
    metadata = {_NAMES: json.dumps(list(state))}
    renamed: dict[str, str] = {}
    for name, value in state.items():
        if type(value) in PLAIN:
            metadata[name] = json.dumps({"_type": "Tensor"})
            continue
        try:
            metadata[name] = json.dumps(value, cls=codec.TensorSubclassAttributeJSONEncoder)
        except (TypeError, ValueError):
            return {}, {}  # It has an attribute that torchao could not write either.
        fields = json.loads(metadata[name])["_tensor_data_names"]
        renamed |= {f"{name}.{field}": _name_inner(name, field) for field in fields}
    return metadata, renamed


def is_described(metadata: Mapping[str, str]) -> bool:
    """Another writer may use the same key for something else."""
    return _NAMES in metadata and any(text.startswith('{"_type"') for text in metadata.values())


def build(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    left = dict(tensors)
    for name in json.loads(metadata[_NAMES]):
        fields = json.loads(metadata[name])
        if fields["_type"] == "Tensor":
            # transformers leaves out a weight that is tied to another.
            state |= {name: left.pop(name)} if name in left else {}
            continue
        inner = {field: _name_inner(name, field) for field in fields["_tensor_data_names"]}
        if missing := [own for own in inner.values() if own not in left]:
            raise FileError(f"the tensor {missing[0]!r} is missing")
        codec = _import_codec()
        _check_names(fields, name, codec.ALLOWED_CLASSES)
        fields["_data"] |= {field: left.pop(own) for field, own in inner.items()}
        state[name] = codec.object_from_dict(fields)
    return state | left


def _check_names(node: Any, name: str, classes: Mapping[str, Any]) -> None:
    """torchao would look up any attribute of `torch` or of an enum."""
    if isinstance(node, dict) and {"_type", "_data"} <= node.keys():
        kind, data = node["_type"], node["_data"]
        if kind == "torch.dtype":
            is_known = isinstance(CONSTANTS.get(data), torch.dtype)
        elif kind not in classes:
            raise FileError(f"{name} needs the class {kind}, which torchao does not list")
        else:
            is_known = not issubclass(classes[kind], enum.Enum) or data in classes[kind].__members__
        if not is_known:
            raise FileError(f"{name} has the unknown {kind} {data!r}")
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        _check_names(child, name, classes)

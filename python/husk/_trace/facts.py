"""What a guard needs to know about each node of a snapshot, without holding its object."""

import dataclasses
from typing import Any

import torch

from husk._base.native import native
from husk._base.objects import Key, instance_dict, is_a, slots
from husk._trace.snapshot import FakeTensor, Kind, Node, Snapshot
from husk._trace.tensors import has_plain_layout

#: The name under which `collect` files the list of the arguments.
ARGUMENTS = ""
#: Husk itself sets this member of `Module`, to something that no trace notices.
_REGIONS = Key("attribute", "_compiled_call_impl")
_METHOD_ORDER = Key("slot", vars(type)["__mro__"])

#: Its literal, and the name of the node that it holds or one of the guard's constants.
Entry = tuple[Any, str | int]


@dataclasses.dataclass(slots=True)
class Facts:
    kind: Kind
    #: The class of the object, or the class that is the object.
    cls: type
    tensor: native.TensorCheck | None
    entries: dict[Key, Entry]
    #: The keys that it could have, and the first ones, which are PyTorch's own business.
    possible: list[Key]
    ignored: list[Key]
    #: How the user's code would name the object, and the outermost tensor that holds it.
    path: str
    weight: str


def collect(
    snapshot: Snapshot, checks_offsets: bool = False, is_loose: bool = False
) -> dict[str, Facts]:
    """What is symbolic in the snapshot may change. If `is_loose`, so may any size or number."""
    facts: dict[str, Facts] = {}
    for node in snapshot.nodes:
        is_tensor = is_a(node.value, torch.Tensor)
        tensor = node.check or (check_tensor(node, checks_offsets, is_loose) if is_tensor else None)
        holder = facts.get(node.origin[0].symbol) if node.origin else None
        weight = (holder and holder.weight) or (node.path if is_tensor else "")
        entries = _check_entries(node, is_loose)
        facts[node.symbol] = Facts(
            node.kind, node.cls, tensor, entries, *_list_other_keys(node), node.path, weight
        )
    return facts


def _check_entries(node: Node, is_loose: bool) -> dict[Key, Entry]:
    entries: dict[Key, Entry] = {}
    for key, value in node.entries.items():
        if child := node.children.get(key):
            entries[key] = None, child.symbol
        elif (is_loose and type(value) in (int, float)) or (
            node.value is torch.nn.Module and key == _REGIONS
        ):
            entries[key] = None, native.ANY
        else:
            entries[key] = value, native.LITERAL
    if node.is_class:
        entries[_METHOD_ORDER] = node.cls.__mro__, native.LITERAL
    return entries


def _list_other_keys(node: Node) -> tuple[list[Key], list[Key]]:
    if node.is_class:
        return [], []
    if node.cls is FakeTensor:
        return [], [Key("attribute", name) for name in instance_dict(node.value)]
    names = [Key("item", name) for name in node.names or ()]
    return names + [Key("slot", slot) for slot in slots(node.cls)], []


def check_tensor(node: Node, checks_offset: bool, is_loose: bool = False) -> native.TensorCheck:
    tensor = node.given
    if not has_plain_layout(tensor):
        return native.TensorCheck(node.value, [], [], False)
    dims = range(tensor.dim())
    if is_loose:
        return native.TensorCheck(node.value, dims, dims, False)
    sizes = [dim for dim in dims if isinstance(tensor.size(dim), torch.SymInt)]
    # No element is ever reached through the stride of a dimension of size 1.
    strides = [
        dim
        for dim in dims
        if isinstance(tensor.stride(dim), torch.SymInt)
        or (dim not in sizes and tensor.size(dim) == 1)
    ]
    return native.TensorCheck(node.value, sizes, strides, checks_offset)

"""Puts fake tensors and symbolic numbers in the place of what may change between calls."""

from typing import Any

import torch

from husk._base import internals
from husk._base.objects import make_tuple, write_entries
from husk._trace.dynamic import Dynamic, FreeDims
from husk._trace.snapshot import Node, Snapshot
from husk._trace.symbols import Symbols
from husk._trace.tensors import has_dispatch, is_wrapper
from husk.errors import UnsupportedError


def install(snapshot: Snapshot, dynamic: Dynamic, symbols: Symbols) -> None:
    """Writes the stand-ins into the objects that hold them. `snapshot.restore` takes them out."""
    for node, free in dynamic.tensors.items():
        snapshot.set_stand_in(node, _make_tensor(node, free, symbols))
    for (holder, key), label in dynamic.numbers.items():
        snapshot.add_number(holder, key, symbols.make_number(holder.entries[key], label))

    visited: set[Node] = set()

    def visit(node: Node) -> None:
        visited.add(node)
        for child in node.children.values():
            if issubclass(child.cls, tuple) and child not in visited:
                visit(child)
        changes = {k: c.stand_in for k, c in node.children.items() if c.stand_in is not None}
        if not changes and node.stand_in is None:
            return
        if node.is_class:
            raise UnsupportedError(f"an attribute of the class {node.path} changes its size")
        entries = node.given_entries = {**node.entries, **changes}
        if issubclass(node.cls, tuple):
            items = [value for key, value in entries.items() if key.kind == "item"]
            snapshot.set_stand_in(node, make_tuple(node.cls, items))
            changes = {key: value for key, value in entries.items() if key.kind != "item"}
        elif node.stand_in is not None:
            changes = entries
        if node is not snapshot.root:
            write_entries(node.given, [], changes)

    for node in snapshot.nodes:
        if node not in visited:
            visit(node)


def _make_tensor(node: Node, free: FreeDims, symbols: Symbols) -> Any:
    tensor = node.value
    sizes, strides = symbols.make_layout(tensor, free)
    if node.cls in (torch.Tensor, torch.nn.Parameter):
        return symbols.make_fake(tensor, sizes, strides).requires_grad_(tensor.requires_grad)
    if not (has_dispatch(node.cls) or tensor.requires_grad):
        return symbols.proxies.make(symbols.make_fake(tensor, sizes, strides), node.cls)
    if not is_wrapper(tensor) or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        raise UnsupportedError(f"{node.path} is a {node.cls.__name__}, which can't be made fake")
    return internals.make_wrapper_subclass(
        type(tensor), sizes, strides, dtype=tensor.dtype, device=tensor.device
    )

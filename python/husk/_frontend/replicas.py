"""Copies and compares tensors by their entries, so that a faulty class has no say in it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._base.objects import (
    Entries,
    Key,
    copy_bits,
    is_a,
    is_buildable,
    is_literal,
    make_tuple,
    make_wrapper,
    native_base,
    read_entries,
    write_entries,
)
from husk._files.encoding import make_plain
from husk._trace.tensors import is_wrapper


def read_state(value: Any) -> Entries:
    """Without PyTorch's own mark of a parameter."""
    if is_literal(value) and type(value) is not tuple:
        return {}
    entries = read_entries(value)
    entries.pop(Key("attribute", "_is_param"), None)
    return entries


def spell(key: Key) -> str:
    return str(key.name.__name__ if key.kind == "slot" else key.name)


def walk(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """All that `value` holds, at any depth. What is held twice is entered once."""
    seen.add(id(value))
    for key, held in read_state(value).items():
        yield f"{path}.{spell(key)}", held
        if id(held) not in seen and is_buildable(held):
            yield from walk(held, f"{path}.{spell(key)}", seen)


def list_data(value: Any) -> list[torch.Tensor]:
    """The plain tensors that hold its values."""
    with DisableTorchFunction():
        held = [value, *(held for _, held in walk(value, "", set()))]
        return [make_plain(t) for t in held if is_a(t, torch.Tensor) and not is_wrapper(t)]


def copy_data(tensor: torch.Tensor) -> torch.Tensor:
    return copy_bits(torch.empty_like(tensor), tensor).copy_(tensor)


def replicate(value: Any, convert: Callable[[torch.Tensor], torch.Tensor] = copy_data) -> Any:
    """`convert` gives the data of each tensor."""
    copies: dict[int, Any] = {}

    def visit(old: Any) -> Any:
        cls = type(old)
        if id(old) in copies or is_literal(old) or not is_buildable(old):
            return copies.get(id(old), old)
        if is_a(old, tuple):
            return make_tuple(cls, map(visit, old))
        if not is_a(old, torch.Tensor):
            new = native_base(cls).__new__(cls)
        elif is_wrapper(old):
            new = make_wrapper(cls, old, old.device)
        else:
            new = internals.make_subclass(cls, convert(make_plain(old)))
        copies[id(old)] = new
        write_entries(new, [], {key: visit(held) for key, held in read_state(old).items()})
        return new

    with DisableTorchFunction():
        return visit(value)


def find_changes(old: Any, new: Any, path: str = "", depth: int = 0) -> list[str]:
    """The paths of what `new` lacks or has otherwise. The empty one is the value itself."""
    if old is new or depth > 32:
        return []
    both_plain = {type(old), type(new)} <= {torch.Tensor, torch.nn.Parameter}
    both_listed = is_a(old, (list, tuple)) and is_a(new, (list, tuple))
    if both_listed:
        old, new = list(old), list(new)
        if len(old) != len(new):
            return [path]
    elif type(old) is not type(new) and not both_plain:
        return [path]
    elif is_literal(old):
        # An object that compares by identity can't be told from its copy.
        is_comparable = " at 0x" not in repr(old)
        return [path] * (is_comparable and repr(old) != repr(new))
    changes = [path] * (is_a(old, torch.Tensor) and not _has_same_data(old, new))
    entries = read_state(new)
    for key, held in read_state(old).items():
        own = f"{path}.{spell(key)}".removeprefix(".")
        changes += find_changes(held, entries[key], own, depth + 1) if key in entries else [own]
    return changes


def _has_same_data(old: torch.Tensor, new: torch.Tensor) -> bool:
    with DisableTorchFunction():
        if (old.dtype, old.size(), is_wrapper(old)) != (new.dtype, new.size(), is_wrapper(new)):
            return False
        if is_wrapper(old) or old.is_meta:
            return True
    old, new = (
        make_plain(t).resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
        for t in (old, new)
    )
    return old.equal(new)

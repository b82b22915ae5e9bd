"""What a traced program returns, and what it leaves changed, in the terms of a saved one."""

import dataclasses
from typing import Any

import torch

from husk._epilogue import decode_key
from husk._files.encoding import PLAIN, Result, Sketch
from husk._objects import Key
from husk._trace import Trace, syntax
from husk.errors import UnsupportedError


@dataclasses.dataclass
class Effects:
    #: With a `Result` or a `Sketch` for whatever the program makes.
    returned: Any
    #: The tensors that it replaces by others, as `self.total = self.total + x` does.
    updates: list[tuple[torch.Tensor, Any]]


def find_effects(boundary: dict[str, Any], trace: Trace, inputs: list[torch.Tensor]) -> Effects:
    types = boundary["result_types"]
    results = [Result(index, is_number=kind is None) for index, kind in enumerate(types)]
    sketches = {
        entry["name"]: Sketch(
            trace.facts[entry["class"]].cls,
            entry["data"] and results[entry["data"][1]],
            "wrapper" in entry,
        )
        for entry in boundary["rebuilds"]
    }

    # A plain result gets attributes too.
    for kind, index in (entry["target"] for entry in boundary["writebacks"]):
        if kind == "result":
            sketches[index] = Sketch(torch.Tensor, results[index])

    def find(reference: list[Any]) -> Any:
        kind, name = reference
        if kind != "literal" and name in sketches:
            return sketches[name]
        if kind == "object":
            return trace.objects[name]
        return results[name] if kind == "result" else trace.literals[name]

    def is_input(value: Any) -> bool:
        return any(value is tensor for tensor in inputs)

    def can_replace(old: Any, new: Any) -> bool:
        if type(old) not in PLAIN or is_input(old) or not old.is_contiguous():
            return False
        if type(new) is Result and not new.is_number:
            # The new value is copied, so it must not be a view of other state.
            viewed = (find(boundary["sources"][at]) for at in types[new.index]["views"])
            if not all(map(is_input, viewed)):
                return False
            actual = types[new.index]["dtype"], types[new.index]["shape"]
        elif type(new) in PLAIN and is_input(new):
            actual = syntax.dtype(new.dtype), list(new.shape)
        else:
            return False
        return actual == (syntax.dtype(old.dtype), list(old.shape))

    updates: list[tuple[torch.Tensor, Any]] = []
    for entry in boundary["writebacks"]:
        keys = [decode_key(key, trace) for key in entry["keys"]]
        stored = dict(zip(keys, map(find, entry["values"]), strict=True))
        if (holder := entry["target"][1]) in sketches:
            sketches[holder].entries = stored
            continue
        if entry["erased"]:
            raise _refuse(trace, holder, decode_key(entry["erased"][0], trace))
        for key, new in stored.items():
            old = _find_only_held(trace, holder, key)
            if not can_replace(old, new) or any(new is other for _, other in updates):
                raise _refuse(trace, holder, key)
            updates.append((old, new))
    return Effects(find(boundary["returns"][0]), updates)


def _find_only_held(trace: Trace, holder: str, key: Key) -> Any:
    """What `holder` had under `key`, if nothing else holds that."""
    held = next((held for own, _, held in trace.facts[holder].entries if own == key), None)
    count = sum(other == held for facts in trace.facts.values() for _, _, other in facts.entries)
    return trace.objects[held] if isinstance(held, str) and count == 1 else None


def _refuse(trace: Trace, holder: str, key: Key) -> UnsupportedError:
    name = getattr(key.name, "__name__", key.name)
    return UnsupportedError(
        f"the program changes {name!r} of {trace.facts[holder].path or 'the model'}, and a saved "
        "one has no Python objects to change; keep state in tensors of fixed sizes"
    )

"""What a traced program returns, and what it leaves changed, in the terms of a saved one."""

import dataclasses
from typing import Any

import torch

from husk._base.dtypes import TO_TORCH, describe
from husk._base.objects import Key
from husk._base.schema import Boundary, Reference
from husk._base.schema import ReferenceKind as Kind
from husk._calling.guards import decode_key
from husk._files.encoding import PLAIN, Result, Sketch
from husk._trace import Trace
from husk.errors import UnsupportedError


@dataclasses.dataclass
class Effects:
    #: With a `Result` or a `Sketch` for whatever the program makes.
    returned: Any
    #: The tensors that it replaces by others, as `self.total = self.total + x` does.
    updates: list[tuple[torch.Tensor, Any]]


def find_effects(boundary: Boundary, trace: Trace, inputs: list[torch.Tensor]) -> Effects:
    results = [Result(at, is_number=not own.type) for at, own in enumerate(boundary.results)]
    sketches = {
        Reference(kind=Kind.OBJECT, name=rebuild.name): Sketch(
            trace.facts[rebuild.cls].cls,
            results[rebuild.data.number] if rebuild.data else None,
            bool(rebuild.wrapper),
        )
        for rebuild in boundary.rebuilds
    }

    # A plain result gets attributes too.
    for target in (change.target for change in boundary.writebacks):
        if target.kind is Kind.RESULT:
            sketches[target] = Sketch(torch.Tensor, results[target.number])

    def find(reference: Reference) -> Any:
        if reference in sketches:
            return sketches[reference]
        if reference.kind is Kind.RESULT:
            return results[reference.number]
        return (trace.objects if reference.kind is Kind.OBJECT else trace.literals)[reference.name]

    def is_input(value: Any) -> bool:
        return any(value is tensor for tensor in inputs)

    def can_replace(old: Any, new: Any) -> bool:
        if type(old) not in PLAIN or is_input(old) or not old.is_contiguous():
            return False
        if type(new) is not Result:
            return is_input(new) and type(new) in PLAIN and describe(new) == describe(old)
        result = boundary.results[new.index]
        # The new value is copied, so it must not be a view of other state.
        viewed = (find(boundary.sources[at]) for at in result.views)
        if not result.type or not all(map(is_input, viewed)):
            return False
        return (TO_TORCH[result.type.dtype], result.type.shape) == (old.dtype, old.shape)

    updates: list[tuple[torch.Tensor, Any]] = []
    for change in boundary.writebacks:
        keys, holder = [decode_key(key, trace) for key in change.keys], change.target.name
        stored = dict(zip(keys, map(find, change.values), strict=True))
        if change.target in sketches:
            sketches[change.target].entries = stored
            continue
        if change.erased:
            raise _refuse(trace, holder, decode_key(change.erased[0], trace))
        for key, new in stored.items():
            old = _find_only_held(trace, holder, key)
            if not can_replace(old, new) or any(new is other for _, other in updates):
                raise _refuse(trace, holder, key)
            updates.append((old, new))
    return Effects(find(boundary.returns[0]), updates)


def _find_only_held(trace: Trace, holder: str, key: Key) -> Any:
    """What `holder` had under `key`, if nothing else holds that."""
    _, held = trace.facts[holder].entries.get(key, (None, None))
    everything = (other for facts in trace.facts.values() for _, other in facts.entries.values())
    is_alone = isinstance(held, str) and sum(other == held for other in everything) == 1
    return trace.objects[str(held)] if is_alone else None


def _refuse(trace: Trace, holder: str, key: Key) -> UnsupportedError:
    name = getattr(key.name, "__name__", key.name)
    return UnsupportedError(
        f"the program changes {name!r} of {trace.facts[holder].path or 'the model'}, and a saved "
        "one has no Python objects to change; keep state in tensors of fixed sizes"
    )

"""Makes the check of a call from the `husk.guard` ops of its program."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from husk._base.native import native
from husk._base.objects import Key
from husk._base.schema import Boundary, Reference, ReferenceKind
from husk._trace import Trace
from husk._trace.facts import ARGUMENTS, Entry, Facts
from husk._trace.snapshot import Kind


def decode_key(key: Reference, trace: Trace) -> Key:
    if key.kind is ReferenceKind.ATTRIBUTE:
        return Key("attribute", key.name)
    return Key("item" if key.kind is ReferenceKind.ITEM else "slot", trace.literals[key.name])


def _decode_value(value: Reference, trace: Trace) -> tuple[Any, str | int]:
    if value.kind is ReferenceKind.LITERAL:
        return trace.literals[value.name], native.LITERAL
    return None, value.name if value.kind is ReferenceKind.OBJECT else native.ANY


def read_guards(boundary: Boundary, trace: Trace) -> dict[str, Facts]:
    """What `build_guard` takes. The trace adds only what IR can't spell: which class a name
    stands for, the identities of its methods, and a tensor's dispatch keys."""
    checks = {ARGUMENTS: trace.facts[ARGUMENTS]}
    keys = {at: decode_key(boundary.entries[at], trace) for g in boundary.guards for at in g.keys}
    for guard in boundary.guards:
        facts = trace.facts[guard.name]
        values = (_decode_value(boundary.entries[at], trace) for at in guard.values)
        entries = dict(zip(map(keys.__getitem__, guard.keys), values, strict=True))
        tensor = facts.tensor.loosen(guard.type.shape) if guard.type and facts.tensor else None
        if facts.kind is Kind.CLASS:
            entries = facts.entries | entries
        checks[guard.name] = dataclasses.replace(facts, entries=entries, tensor=tensor)
    return checks


def build_guard(
    checks: Mapping[str, Facts], wanted: Iterable[str]
) -> tuple[native.Guard, list[str]]:
    """Each of `checks` is a class or is held by an earlier one, or else it is left out. Also gives
    the name of each of the guard's nodes."""
    held: set[str | int] = {ARGUMENTS}
    reached = {}
    for name, facts in checks.items():
        if name in held or facts.kind is Kind.CLASS:
            reached[name] = facts
            held.update(own for _, own in facts.entries.values())
    names = list(reached)
    indices = {name: index for index, name in enumerate(names)}

    nodes = []
    for facts in reached.values():
        entries: dict[str, list[tuple[Any, Any, int]]] = {"attribute": [], "item": [], "slot": []}
        for (kind, key), (literal, own) in _complete(facts).items():
            entries[kind].append((key, literal, indices[own] if isinstance(own, str) else own))
        attributes, items, slots = entries.values()
        nodes.append((facts.kind, facts.cls, facts.tensor, attributes, items, slots))
    return native.Guard(nodes, [indices[name] for name in wanted]), names


def _complete(facts: Facts) -> dict[Key, Entry]:
    """Its entries, with those that it must lack and those that may hold anything."""
    if not (facts.ignored or facts.possible):
        return facts.entries
    entries = dict.fromkeys(facts.ignored, (None, native.ANY)) | facts.entries
    return entries | {key: (None, native.ABSENT) for key in facts.possible if key not in entries}

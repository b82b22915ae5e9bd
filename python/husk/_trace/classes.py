"""The classes and instances of a trace, as `husk.class` and `husk.instance`."""

import types
from collections.abc import Iterator
from typing import Any

import torch

from husk._base.objects import Key, is_a, is_descriptor
from husk._trace import syntax
from husk._trace.ir import Cases
from husk._trace.literals import Literals
from husk._trace.patches import find_member
from husk._trace.snapshot import PLAIN, Kind, Node, Snapshot
from husk._trace.tensors import PROTOCOLS, check_supported, is_handler

METHODS = (types.FunctionType, classmethod, staticmethod)
#: For each accessor of the dialect: the method of a descriptor, and the field of a property.
_ACCESSORS = {
    "get": ("__get__", "fget"),
    "set": ("__set__", "fset"),
    "delete": ("__delete__", "fdel"),
}


def is_builtin(owner: type | None) -> bool:
    """Whether the members of `owner` are PyTorch's own, which show only as the ops they run."""
    return owner is None or owner in torch.Tensor.__mro__


def bypassing(cls: type, hook: str) -> str:
    """The keyword that a lookup needs if it is not to run the `hook` of `cls`."""
    return "generic " * (type(find_member(cls, hook)[1]) is not types.WrapperDescriptorType)


class Declarations:
    def __init__(self, snapshot: Snapshot, literals: Literals) -> None:
        self._snapshot = snapshot
        self._literals = literals
        self._cases: dict[tuple[type, str], dict[str, Cases]] = {}
        self._types: dict[Node, str] = {}

    def cases(self, owner: type, member: str, variant: str = "") -> Cases:
        """`variant` is the operator of a handler, or the accessor of a descriptor."""
        table = self._cases.setdefault((owner, member), {})
        if variant not in table:
            parts = (variant,) if member in PROTOCOLS else (member, variant)
            table[variant] = Cases(
                ".".join(filter(None, (self._snapshot.add_class(owner).symbol, *parts)))
            )
        return table[variant]

    def symbol_of(self, cls: type) -> str:
        return syntax.symbol(self._snapshot.add_class(cls).symbol)

    def object_type(self, value: Any) -> str:
        """Call this with `__torch_function__` turned off."""
        tensor = f", {syntax.tensor_type(value)}" if is_a(value, torch.Tensor) else ""
        return f"!husk.object<{self.symbol_of(type(value))}{tensor}>"

    def type_of_node(self, node: Node) -> str:
        """The type that `node` had when this was first asked."""
        if node not in self._types:
            if is_a(node.value, torch.Tensor):
                check_supported(node.value, node.path)
            if node.kind is Kind.NUMBER:
                self._types[node] = "f64" if node.cls is float else "i64"
            elif node.cls in PLAIN:
                self._types[node] = syntax.tensor_type(node.given)
            else:
                self._types[node] = self.object_type(node.given)
        return self._types[node]

    def held(self, node: Node, key: Key) -> str:
        if child := node.children.get(key):
            return syntax.symbol(child.symbol)
        return self._literals.literal(node.entries[key])

    def print(self) -> Iterator[str]:
        classes = [node for node in self._snapshot.nodes if node.is_class]
        # Only on tensor subclasses are members looked up, but their bases may be any class.
        searched = {
            base
            for node in classes
            if issubclass(node.cls, torch.Tensor) and node.cls not in PLAIN
            for base in node.cls.__mro__
            if not is_builtin(base)
        }
        for node in classes:
            yield from self._print_class(node, not searched.isdisjoint(node.cls.__mro__))
        for node in self._snapshot.nodes[1:]:
            if not node.is_class:
                entries = (f"{self._literals.key(k)} = {self.held(node, k)}" for k in node.entries)
                yield (
                    f"  husk.instance {'state ' * node.is_state}{syntax.symbol(node.symbol)} "
                    f"of {self.symbol_of(node.cls)} : {self.type_of_node(node)} "
                    f"{{{', '.join(entries)}}}"
                )

    def _print_class(self, node: Node, is_searched: bool) -> Iterator[str]:
        cls = node.cls
        bases = ", ".join(self.symbol_of(base) for base in cls.__bases__ if base is not object)
        slotted = "slotted " * (not cls.__dictoffset__)
        inherits = f" bases [{bases}]" if bases else ""
        yield f"  husk.class {slotted}{syntax.symbol(node.symbol)}{inherits} {{"
        for key in node.entries:
            if is_searched or key in node.children or key.name in PROTOCOLS:
                yield "    " + self._print_member(node, key)
        yield "  }"

    def _print_member(self, node: Node, key: Key) -> str:
        member, name = node.entries[key], syntax.string(key.name)
        table = {
            variant: syntax.symbols(cases.functions.values())
            for variant, cases in self._cases.get((node.value, key.name), {}).items()
            if cases.functions
        }
        if key.name in PROTOCOLS and is_handler(member):
            entries = (f"{syntax.string(operator)} = {cases}" for operator, cases in table.items())
            return f"husk.handlers {key.name} {{{', '.join(entries)}}}"
        if key.name in PROTOCOLS or not is_descriptor(member):
            return f"husk.attribute {name} = {self.held(node, key)}"
        if type(member) in METHODS:
            return f"husk.method {name} {table.get('', '[]')}"
        if type(member) is types.MemberDescriptorType:
            return f"husk.slot {name} = {self._literals.key(Key('slot', member))}"
        is_property = type(member) is property
        accessors = "".join(
            f" {accessor} {table.get(accessor, '[]')}"
            for accessor, (method, field) in _ACCESSORS.items()
            if (getattr(member, field) if is_property else hasattr(type(member), method))
        )
        return f"husk.{'property' if is_property else 'descriptor'} {name}{accessors}"

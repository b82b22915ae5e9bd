"""The objects and classes that a call can reach, as they are before it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from husk._base.internals import FakeTensor
from husk._base.native import native
from husk._base.objects import (
    IMMUTABLE_TYPE,
    Entries,
    Key,
    compare_entries,
    is_a,
    is_descriptor,
    is_literal,
    read_entries,
    write_entries,
)
from husk._trace import syntax
from husk._trace.patches import unpatched_vars

#: The classes whose instances are `!husk.tensor`.
PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)
Kind = native.NodeKind
# The entries that code does not name on its way to what they hold.
_UNNAMED = ("_modules", "_parameters", "_buffers", "__self__", "cell_contents")


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An object, a class, a dictionary of globals, or a symbolic number."""

    kind: Kind
    symbol: str
    value: Any
    #: Its class, or itself if it is one.
    cls: type
    entries: Entries
    #: How the user's code would name it.
    path: str = ""
    #: The entries that hold nodes. The others hold literals.
    children: dict[Key, "Node"] = dataclasses.field(default_factory=dict)
    #: The node that it was first found in, and the key there.
    origin: tuple["Node", Key] | None = None
    #: Whether it is expected to stay from call to call.
    is_state: bool = False
    #: For a namespace, the names that matter, present or not.
    names: dict[str, None] | None = None
    #: In a symbolic trace: what the function gets in its place, and the entries that it then has.
    stand_in: Any = None
    given_entries: Entries | None = None
    #: For a tensor whose sizes the program changes, the guard on those that it had.
    check: native.TensorCheck | None = None

    @property
    def is_class(self) -> bool:
        return self.kind is Kind.CLASS

    @property
    def given(self) -> Any:
        return self.value if self.stand_in is None else self.stand_in

    def read(self, value: Any) -> Entries:
        """The entries that `value`, its object or its stand-in, has now."""
        if self.is_class:
            return class_entries(value)
        if self.names is None:
            return read_entries(value)
        names = {**{key.name: None for key in self.entries}, **self.names}
        return {Key("item", name): value[name] for name in names if name in value}


class Snapshot:
    """Its first node is the list of the call's arguments. What the function reaches in other ways,
    such as its globals, is added to that list."""

    def __init__(self, symbols: syntax.Names) -> None:
        self.root = Node(Kind.OBJECT, "", None, list, {}, "the list of arguments")
        self.nodes = [self.root]
        #: Called with each literal that is found, and its path; and with each class.
        self.on_literal: Callable[[Any, str], None] = lambda value, path: None
        self.on_class: Callable[[type], None] = lambda cls: None
        self._by_id: dict[int, Node] = {}
        self._symbols = symbols
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._is_exploring = False
        self._labels: list[str] = []

    def add_arguments(self, arguments: list[Any], labels: list[str]) -> None:
        # A plain tensor that the program makes is of this class.
        self._reach_class(torch.Tensor)
        self._labels = labels
        self.root.entries = {Key("item", index): value for index, value in enumerate(arguments)}
        for key, label in zip(list(self.root.entries), labels, strict=True):
            self._schedule(functools.partial(self._reach, self.root, key, label, False))
        self._explore()

    def find(self, value: object) -> Node | None:
        return self._by_id.get(id(value))

    def capture(self, value: Any, path: str) -> Node:
        """Adds an argument that the program keeps for itself, even if it is a literal."""
        key = Key("item", len(self.root.entries))
        self.root.entries[key] = value
        node = self.root.children[key] = self.find(value) or self._add_object(
            self.root, key, path, True
        )
        self._explore()
        return node

    def watch(
        self, namespace: dict[str, Any], names: Iterable[str], path: str, is_users: bool
    ) -> None:
        """Adds some of a module's globals. Those of a library count by identity."""
        if not (node := self.find(namespace)):
            self._reach_class(type(namespace))
            key = Key("item", len(self.root.entries))
            self.root.entries[key] = namespace
            node = self.root.children[key] = self._add(Kind.NAMESPACE, "globals", namespace, {})
            node.path, node.origin, node.names = f"the module {path}", (self.root, key), {}
        if node.names is None:
            return  # All of it is here already.
        for name in [name for name in names if name not in node.names]:
            node.names[name] = None
            if name in namespace:
                value = node.entries[Key("item", name)] = namespace[name]
                if is_users:
                    self._schedule(
                        functools.partial(self._reach, node, Key("item", name), name, True)
                    )
                else:
                    self._schedule(functools.partial(self.on_literal, value, name))
        self._explore()

    def add_class(self, cls: type) -> Node:
        if node := self.find(cls):
            return node
        node = self._reach_class(cls)
        self._explore()
        return node

    def add_number(self, holder: Node, key: Key, stand_in: Any) -> None:
        value = holder.entries[key]
        self.add_class(type(value))
        path = self._labels[key.name] if holder is self.root else _extend(holder, key)
        node = Node(Kind.NUMBER, self._symbols.fresh("number"), value, type(value), {}, path)
        node.origin, node.stand_in = (holder, key), stand_in
        self.nodes.append(node)
        holder.children[key] = node

    def set_stand_in(self, node: Node, stand_in: Any) -> None:
        node.stand_in = stand_in
        self._by_id[id(stand_in)] = node

    def restore(self) -> None:
        """Gives every object the class and the entries that it had."""
        for node in self.nodes[1:]:
            if node.kind is Kind.NUMBER:
                continue
            erased, stored = compare_entries(node.read(node.value), node.entries)
            if not node.is_class:
                if type(node.value) is not node.cls:
                    object.__setattr__(node.value, "__class__", node.cls)
                write_entries(node.value, erased, stored)
                continue
            for key in erased:
                type.__delattr__(node.value, key.name)
            for key, member in stored.items():
                type.__setattr__(node.value, key.name, member)

    def release(self) -> None:
        """Lets go of the objects now, without waiting for the garbage collector."""
        for node in self.nodes:
            node.value = node.stand_in = node.given_entries = None
            node.entries = {}
        self._by_id.clear()
        self._waiting.clear()

    def _add(self, kind: Kind, name: str, value: Any, entries: Entries) -> Node:
        cls = value if kind is Kind.CLASS else type(value)
        node = Node(kind, self._symbols.fresh(name), value, cls, entries, is_state=True)
        self.nodes.append(node)
        self._by_id[id(value)] = node
        if entries:
            self._schedule(functools.partial(self._reach_entries, node))
        return node

    def _add_object(self, parent: Node, key: Key, path: str, is_state: bool) -> Node:
        value = parent.entries[key]
        self._reach_class(type(value))
        is_name = type(key.name) is str and key.name.isascii() and key.name.isidentifier()
        wish = key.name if is_name else "argument" if parent is self.root else "item"
        node = self._add(Kind.OBJECT, wish, value, read_entries(value))
        node.origin, node.path = (parent, key), path
        node.is_state = is_state or (
            is_a(value, torch.Tensor) and node.cls not in (torch.Tensor, FakeTensor)
        )
        return node

    def _reach_class(self, cls: type) -> Node:
        if node := self.find(cls):
            return node
        for base in cls.__bases__:
            if base is not object:
                self._reach_class(base)
        node = self._add(Kind.CLASS, cls.__name__, cls, class_entries(cls))
        node.path = cls.__name__
        self.on_class(cls)
        self._schedule(functools.partial(self.on_literal, type(cls), node.path))
        return node

    def _reach(self, parent: Node, key: Key, path: str, is_state: bool) -> None:
        value = parent.entries[key]
        if is_literal(value):
            self.on_literal(value, path)
        else:
            parent.children[key] = self.find(value) or self._add_object(parent, key, path, is_state)

    def _reach_entries(self, node: Node) -> None:
        if callable(node.value):
            self.on_literal(node.value, node.path)
        for key, value in node.entries.items():
            path = _extend(node, key)
            # The descriptors of a class, and what Python itself keeps there, count by identity.
            if node.is_class and (key.name.startswith("__") or is_descriptor(value)):
                if callable(value) or is_descriptor(value):
                    self.on_literal(value, path)
                continue
            self._reach(node, key, path, node.is_state or key.kind != "item")
            if key.kind == "item" and type(key.name) not in (int, str):
                self.on_literal(key.name, f"a key of {node.path}")

    def _schedule(self, step: Callable[[], None]) -> None:
        self._waiting.append(step)

    def _explore(self) -> None:
        """Goes breadth first, so that each path is a shortest one."""
        if self._is_exploring:
            return
        self._is_exploring = True
        try:
            while self._waiting:
                self._waiting.popleft()()
        finally:
            self._is_exploring = False


def class_entries(cls: type) -> Entries:
    if cls.__flags__ & IMMUTABLE_TYPE:
        return {}
    return {Key("attribute", name): value for name, value in unpatched_vars(cls).items()}


def _extend(node: Node, key: Key) -> str:
    """The path of what `node` holds under `key`."""
    name = key.name.__name__ if key.kind == "slot" else key.name
    holder, via = node.origin or (None, None)
    if key.kind != "item" and name in _UNNAMED:
        return node.path
    if holder and via and via.kind == "slot" and via.name.__name__ == "__closure__":
        return str(holder.value.__code__.co_freevars[name])
    if key.kind == "item" and not (via and via.kind == "attribute" and via.name in _UNNAMED):
        return f"{node.path}[{name!r}]" if type(name) in (int, str) else f"{node.path}[...]"
    return f"{node.path}.{name}" if node.path else str(name)

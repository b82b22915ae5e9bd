"""Keeps the correspondence between Python objects and SSA values while a function runs."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from husk._base import internals, objects
from husk._base.objects import SYMBOLIC, Entries, Key, is_a
from husk._trace import ir, places, syntax
from husk._trace.classes import Declarations, bypassing
from husk._trace.creation import Creator
from husk._trace.ir import Value
from husk._trace.literals import Literals
from husk._trace.patches import find_member
from husk._trace.recorder import Recorder
from husk._trace.scope import Scope
from husk._trace.snapshot import Kind, Node, Snapshot
from husk._trace.storages import Storages
from husk._trace.tensors import is_wrapper
from husk.errors import UnsupportedError

if TYPE_CHECKING:
    from husk._trace.symbols import Symbols


@dataclasses.dataclass(slots=True)
class Binding:
    #: Weak for a tensor, so that a trace needs no more memory than an eager call.
    get: Callable[[], Any]
    value: Value
    #: The entries that the recorded ops give the object.
    entries: Entries
    #: Whether they make it a leaf that requires a gradient.
    is_leaf: bool = False
    #: Whether a replay gives it a history that it lacks here, since it was made beneath autograd.
    has_history: bool = False
    #: Whether its place in autograd is the caller's doing.
    is_given: bool = False
    #: Whether the program has made it or changed its entries.
    is_changed: bool = False
    #: Once an op has changed its sizes: an alias, whose type has the new ones.
    data: Value | None = None


class Values:
    """Call all of this only while the recorder is paused."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.names = syntax.Names()
        for reserved in ("main", "kernels"):
            self.names.fresh(reserved)
        self.literals = Literals()
        self.snapshot = Snapshot(self.names)
        self.scope = Scope(self.snapshot)
        self.declarations = Declarations(self.snapshot, self.literals)
        self.storages = Storages()
        self.symbols: Symbols | None = None
        #: The literals that stand for objects of this one call, and what to say if one escapes.
        self.transients: dict[str, str] = {}

        #: The texts of the literals that ops have been given, in order.
        self.made: list[str] = []

        self._bindings: dict[int, Binding] = {}
        self._loaded: dict[Node, Value] = {}
        self._creator = Creator(self)
        recorder.on_refusal = self.unbind

    def unbind(self) -> None:
        """Drops the weak references, with which `swap_tensors` would fail."""
        self._bindings.clear()
        self._creator.release()

    def release(self) -> None:
        self.unbind()
        self.snapshot.release()
        self.scope.release()
        self.storages.release()
        self.recorder.boundary = None

    def see_through(self, value: Any) -> Any:
        """The fake tensor that a proxy stands for, and anything else as it is."""
        return self.symbols.proxies.see_through(value) if self.symbols else value

    def find(self, value: object) -> Binding | None:
        return self._bindings.get(id(value))

    @property
    def loaded(self) -> Iterable[Node]:
        """The nodes that ops have used."""
        return filter(None, (self.snapshot.find(b.get()) for b in list(self._bindings.values())))

    def find_changed(self) -> Iterator[Any]:
        """What the objects from outside hold, where the program has changed them."""
        for binding in list(self._bindings.values()):
            if binding.is_changed and self.snapshot.find(binding.get()):
                yield from binding.entries.values()

    def bind(self, value: Any, to: Value) -> Value:
        key, bindings = id(value), self._bindings
        if known := bindings.get(key):
            known.value = to
            return to
        get: Callable[[], Any] = lambda: value  # noqa: E731
        if is_a(value, torch.Tensor):
            get = weakref.ref(value, lambda _: bindings.pop(key, None))
            if not is_wrapper(value):
                self._creator.remember_view(value, to)
        entries: Entries = {}
        if node := self.snapshot.find(value):
            if node.given is not value:
                raise UnsupportedError(f"{node.path} is reached both with and without its symbols")
            entries = node.given_entries or node.entries
        bindings[key] = Binding(get, to, entries, is_given=node is not None)
        return to

    def is_literal(self, value: Any) -> bool:
        """Whether the IR knows `value` by its text alone."""
        if objects.is_literal(value):
            return True
        return not (self.snapshot.find(value) or objects.is_buildable(value))

    def value_of(self, value: Any) -> Value:
        if known := self._bindings.get(id(value)):
            if is_a(value, torch.Tensor) and (known.is_leaf or value.requires_grad):
                self._follow_autograd(value, known)
            return known.value
        if is_a(value, SYMBOLIC):
            if not self.symbols:
                raise UnsupportedError("a size is symbolic in some other trace")
            return self.symbols.value_of(value)
        if self.is_literal(value):
            return self._emit_literal(value)
        if self.scope.is_cached(value) and not self.snapshot.find(value):
            self.snapshot.capture(value, "a cached tensor")
        if node := self.snapshot.find(value):
            return self.bind(value, self.load(node))
        self.bind(value, self._creator.create(value))
        return self.synchronize(value)

    def data_of(self, tensor: torch.Tensor) -> Value:
        """The plain tensor that an op computes with, for one that is no wrapper."""
        value = self.value_of(tensor)
        return self._bindings[id(tensor)].data or self.unwrap(value)

    def retype(self, tensor: torch.Tensor, source: Value | None = None) -> None:
        """Follows an op that has resized `tensor`, or given it the data of `source`."""
        old, result = self.data_of(tensor), syntax.tensor_type(tensor)
        name, operands = ("view_as", [old, source]) if source else ("alias", [old])
        flags = f"aliases {list(range(len(operands)))}{' grad' * tensor.requires_grad}"
        tail = f") {flags} : {ir.types(operands)} -> {result}"
        data = self.recorder.emit_one([f'husk.op "aten::{name}"(', operands, tail], result)
        self._bindings[id(tensor)].data = data
        self._creator.remember_view(tensor, data)

    def unwrap(self, value: Value, is_first: bool = False) -> Value:
        if value.type.startswith("!husk.tensor"):
            return value
        data = value.type[value.type.rindex("!husk.tensor") : -1]
        emit = self.recorder.emit_first if is_first else self.recorder.emit
        return emit(["husk.data ", value, f" : ({value.type}) -> {data}"], [data])[0]

    def load(self, node: Node) -> Value:
        """Reaches an object of the snapshot the way that it was found, before any store."""
        if node in self._loaded:
            return self._loaded[node]
        assert node.origin
        (parent, key), result = node.origin, self.declarations.type_of_node(node)
        parts: ir.Parts
        if parent is self.snapshot.root:
            return self._loaded.setdefault(node, Value(result, self.recorder.main))
        if parent.is_class:
            parts = [f"husk.input {syntax.symbol(node.symbol)} : {result}"]
        else:
            holder, name = self.load(parent), self.literals.key(key)
            types = f" : ({holder.type}) -> {result}"
            parts = ["husk.load ", holder, f"[{name}]", types]
            if _is_plain_attribute(parent.cls, key):
                parts = [
                    "husk.getattr ",
                    bypassing(parent.cls, "__getattribute__"),
                    holder,
                    f" {name}",
                    types,
                ]
        return self._loaded.setdefault(node, self.recorder.emit_first(parts, [result])[0])

    def synchronize(self, value: Any) -> Value:
        """Records the changes to the entries of `value` since they were last looked at."""
        target, cls, emit = self.value_of(value), type(value), self.recorder.emit
        binding, node = self._bindings[id(value)], self.snapshot.find(value)
        entries = node.read(value) if node else objects.read_entries(value)
        erased, stored = objects.compare_entries(binding.entries, entries)
        binding.entries = entries
        self.recorder.has_effects |= bool(node and (erased or stored))
        binding.is_changed |= bool(erased or stored or not node)
        for key in erased:
            name = self.literals.key(key)
            if _is_plain_attribute(cls, key):
                emit(
                    [
                        "husk.delattr ",
                        bypassing(cls, "__delattr__"),
                        target,
                        f" {name}",
                        ir.signature([target], []),
                    ]
                )
            else:
                emit(["husk.erase ", target, f"[{name}] : {target.type}"])
        for key, held in stored.items():
            name, source = self.literals.key(key), self.value_of(held)
            if key.kind == "item" and not self.scope.is_lasting(key.name):
                raise UnsupportedError(
                    "a new key of a dict or a set is a tensor or a mutable object"
                )
            if _is_plain_attribute(cls, key):
                types = ir.signature([target, source], [])
                emit(
                    [
                        "husk.setattr ",
                        bypassing(cls, "__setattr__"),
                        target,
                        f" {name} = ",
                        source,
                        types,
                    ]
                )
            else:
                emit(
                    [
                        "husk.store ",
                        target,
                        f"[{name}] = ",
                        source,
                        f" : {target.type}, {source.type}",
                    ]
                )
        return target

    def synchronize_all(self) -> None:
        for node in self.snapshot.nodes[1:]:
            if node.kind is Kind.NUMBER:
                continue
            before = node.given_entries or node.entries
            erased, stored = objects.compare_entries(before, node.read(node.given))
            if node.is_class:
                # Python itself keeps caches under names such as `__slotnames__`.
                if erased or any(
                    k in before or callable(v) or k.name[:2] != "__" for k, v in stored.items()
                ):
                    raise UnsupportedError(f"the program changes the class {node.path}")
            elif type(node.value) is not node.cls:
                raise UnsupportedError(f"the program changes the class of {node.path}")
            elif erased or stored:
                self.bind(node.given, self.load(node))
        for binding in list(self._bindings.values()):
            if (value := binding.get()) is not None:
                self.synchronize(value)
        self._check_dictionaries()

    def _check_dictionaries(self) -> None:
        """The IR knows an object's entries, but not the dictionary that holds them."""
        known = {id(n.given): n.given for n in self.snapshot.nodes if n.kind is Kind.OBJECT}
        bindings = dict(self._bindings)
        known.update((key, binding.get()) for key, binding in bindings.items())
        holders = collections.defaultdict(list, {key: [key] for key in known})
        for key, value in known.items():
            if type(value).__dictoffset__:
                holders[id(objects.instance_dict(value))].append(key)
        shared = (key for keys in holders.values() if len(keys) > 1 for key in keys)
        if any(key in bindings and bindings[key].is_changed for key in shared):
            raise UnsupportedError("the __dict__ of an object is also held by another")

    def spell_arguments(self, arguments: Sequence[Any]) -> tuple[list[str | Value], list[Value]]:
        """The text of the arguments of a `husk.op`, and its operands."""
        parts: list[str | Value] = []
        for position, argument in enumerate(arguments):
            parts.append(", " * (position > 0))
            if is_a(argument, (list, tuple)):
                parts += ["[", *self.spell_arguments(argument)[0], "]"]
            elif is_a(argument, torch.Tensor):
                parts.append(self.data_of(argument))
            else:
                is_symbolic = is_a(argument, SYMBOLIC)
                parts.append(self.value_of(argument) if is_symbolic else syntax.constant(argument))
        return parts, [part for part in parts if isinstance(part, Value)]

    def _emit_literal(self, value: Any) -> Value:
        if (
            self.recorder.body is self.recorder.main and type(value) in (bool, int, float, str)
        ) or is_a(value, type):
            self.made.append(self.literals.text(value))
        if not self.scope.is_lasting(value):
            self.transients.setdefault(
                self.literals.text(value),
                f"{places.spell(self.recorder.here())}: a new {type(value).__name__} outlives the "
                "call, and a program can't make one",
            )
        return self.recorder.emit_one(
            [f"husk.literal {self.literals.literal(value)}"], "!husk.literal"
        )

    def _follow_autograd(self, tensor: torch.Tensor, binding: Binding) -> None:
        """Replaying the ops must give `tensor` the history that it has."""
        if binding.is_given:
            return
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            name = type(tensor.grad_fn).__name__.removesuffix("Backward")
            self.recorder.need_backward(f"a gradient goes through the autograd.Function {name}")
        base = internals.get_base(tensor)
        is_leaf = (
            tensor.requires_grad
            and tensor.is_leaf
            and not (base is not None and base.requires_grad)
        )
        if is_leaf == binding.is_leaf:
            return
        if is_wrapper(tensor):
            self.recorder.need_backward(
                f"the program creates a {type(tensor).__name__} that needs a gradient"
            )
            return
        binding.is_leaf, data = is_leaf, self.unwrap(binding.value)
        tail = f", {syntax.constant(is_leaf)}) writes [0] grad : ({data.type}) -> ()"
        self.recorder.emit(['husk.op "aten::requires_grad_"(', data, tail])


def _is_plain_attribute(cls: type, key: Key) -> bool:
    """Whether an entry is one that attribute syntax reaches."""
    return key.kind == "attribute" and not objects.is_data_descriptor(find_member(cls, key.name)[1])

"""Watches the attribute reads, stores and deletions on tensor subclasses."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.objects import SYMBOLIC, instance_dict, is_a, is_data_descriptor, is_descriptor
from husk._trace import syntax
from husk._trace.assignments import before_requires_grad, set_data
from husk._trace.calls import Lookup, record_dispatch, record_lookup
from husk._trace.classes import METHODS, bypassing, is_builtin
from husk._trace.methods import Watched
from husk._trace.patches import find_member, patched
from husk._trace.places import is_called_by_user
from husk._trace.property_guards import HIDDEN_TENSORS, PROPERTIES, PropertyGuard
from husk._trace.snapshot import PLAIN, FakeTensor
from husk._trace.tensors import is_handler
from husk._trace.values import Values
from husk.errors import UnsupportedError

# With a storage, code can find out anything about memory.
_ASKED = frozenset([*PROPERTIES, "untyped_storage", "storage", "is_set_to"])
# Assigning to these changes what no entry records.
_HIDDEN_STATE = ("grad", "__class__")


def _inherited(tensor: torch.Tensor, hook: str) -> Any:
    """What `Tensor` would run without the patch: `object`'s hook, or that of a later base."""
    return getattr(super(torch.Tensor, tensor), hook)


class AttributeWatcher:
    """The hooks of every subclass end up in those of `Tensor`, which this patches."""

    def __init__(self, values: Values) -> None:
        self._values, self._recorder = values, values.recorder

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        recorder = self._recorder

        def getattribute(tensor: torch.Tensor, name: str) -> Any:
            if name in _ASKED and recorder.is_recording and is_called_by_user():
                self._ask(tensor, name)
            if type(tensor) in PLAIN:
                return object.__getattribute__(tensor, name)
            get = _inherited(tensor, "__getattribute__")
            if not recorder.is_recording or type(get) is not types.MethodWrapperType:
                return get(name)
            return self._get(tensor, name, functools.partial(get, name))

        def watch_write(op: str, accessor: str) -> Callable[..., None]:
            def hook(tensor: torch.Tensor, name: str, *value: Any) -> None:
                write = _inherited(tensor, f"__{op}__")
                if not recorder.is_recording or type(write) is not types.MethodWrapperType:
                    write(name, *value)
                else:
                    self._write(
                        tensor, name, value, op, accessor, functools.partial(write, name, *value)
                    )

            return hook

        hooks = {
            "__getattribute__": getattribute,
            "__setattr__": watch_write("setattr", "set"),
            "__delattr__": watch_write("delattr", "delete"),
        }
        # Fake tensors make far too many lookups of their own.
        with (
            patched(FakeTensor, {"__getattribute__": object.__getattribute__}),
            patched(torch.Tensor, hooks),
        ):
            yield

    def _ask(self, tensor: torch.Tensor, name: str) -> None:
        values = self._values
        with self._recorder.paused():
            if not is_builtin(find_member(type(tensor), name)[0]):
                return
            refusal = UnsupportedError(
                f"the program reads Tensor.{name}, which can't be guarded here"
            )
            if name not in PROPERTIES or values.symbols:
                raise refusal
            answer, node = PROPERTIES[name](tensor), values.snapshot.find(tensor)
            # A view shares these with an input, and a write moves a version counter.
            is_shared = name in ("_version", "is_inference", "is_shared", "is_pinned")
            is_moved = name == "_version" and self._recorder.has_effects
            if (
                (answer and name in HIDDEN_TENSORS)
                or is_moved
                or (is_shared and not node and not values.storages.is_fresh(tensor))
            ):
                raise refusal
            if node:
                self._recorder.property_guards[PropertyGuard(node.symbol, name, answer)] = None

    def _get(self, tensor: torch.Tensor, name: str, get: Callable[[], Any]) -> Any:
        cls = type(tensor)
        owner, member = find_member(cls, name)
        if name == "__torch_function__" and is_handler(member):
            return Watched(get(), functools.partial(self._dispatch, tensor))

        has_getter = hasattr(type(member), "__get__")
        if name in instance_dict(tensor) and not (has_getter and is_data_descriptor(member)):
            return self._read(tensor, name, get)
        if name.startswith("__"):
            return get()
        if owner is None or (type(member) is types.MemberDescriptorType and not is_builtin(owner)):
            return self._read(tensor, name, get)
        if is_builtin(owner) or type(member) in METHODS:
            return get()
        if not has_getter:
            return get() if is_descriptor(member) else self._read(tensor, name, get)
        lookup = Lookup(
            "husk.getattr " + bypassing(cls, "__getattribute__"), name, (owner, name, "get")
        )
        return record_lookup(self._values, tensor, lookup, get)

    def _read(self, tensor: torch.Tensor, name: str, get: Callable[[], Any]) -> Any:
        """A lookup that runs no code."""
        try:
            found = get()
        except AttributeError:
            with self._recorder.paused():
                target = self._values.synchronize(tensor)
                tail = f" {syntax.string(name)} : ({target.type}) -> i1"
                is_there = self._recorder.emit_one(["husk.hasattr generic ", target, tail], "i1")
                self._recorder.emit(["husk.expect ", is_there, " = false"])
            raise
        if not (is_a(found, SYMBOLIC) or self._recorder.refusal):
            with self._recorder.paused():
                self._record_read(tensor, name, found)
        return found

    def _record_read(self, tensor: torch.Tensor, name: str, found: Any) -> None:
        values, recorder = self._values, self._recorder
        target = values.synchronize(tensor)
        is_literal = values.is_literal(found)
        known, node = values.find(found), values.snapshot.find(found)
        if is_literal:
            result = "!husk.literal"
        else:
            result = values.declarations.type_of_node(node) if node else values.value_of(found).type
        keyword = bypassing(type(tensor), "__getattribute__")
        tail = f" {syntax.string(name)} : ({target.type}) -> {result}"
        value = recorder.emit_one(["husk.getattr ", keyword, target, tail], result)
        if is_literal:
            recorder.emit(["husk.expect ", value, f" = {values.literals.literal(found)}"])
            return
        if known:
            # After this body, the object goes by its earlier name again.
            recorder.body.on_close.append(functools.partial(setattr, known, "value", known.value))
        values.bind(found, value)

    def _write(
        self,
        tensor: torch.Tensor,
        name: str,
        value: tuple[Any, ...],
        op: str,
        accessor: str,
        write: Callable[[], None],
    ) -> None:
        cls = type(tensor)
        owner, member = find_member(cls, name)
        if name in _HIDDEN_STATE and (is_builtin(owner) or name.startswith("__")):
            self._recorder.refuse(f"the program sets Tensor.{name}")
        elif name == "requires_grad" and value and is_builtin(owner):
            before_requires_grad(self._values, tensor, value[0])
        elif name == "data" and value and is_builtin(owner):
            set_data(self._values, tensor, value[0], write)
            return
        elif (
            owner
            and not is_builtin(owner)
            and is_data_descriptor(member)
            and type(member) is not types.MemberDescriptorType
        ):
            lookup = Lookup(
                f"husk.{op} " + bypassing(cls, f"__{op}__"), name, (owner, name, accessor), value
            )
            record_lookup(self._values, tensor, lookup, write)
            return
        write()
        if cls not in PLAIN and self._recorder.is_recording:
            with self._recorder.paused():
                self._values.synchronize(tensor)

    def _dispatch(self, tensor: Any, handler: Any, /, *arguments: Any, **keywords: Any) -> Any:
        run = functools.partial(handler, *arguments, **keywords)
        # PyTorch passes the function, the types and the arguments by position. Anything else is
        # the user's own call.
        if len(arguments) < 3 or type(tensor) not in arguments[1]:
            return run()
        func, classes, *operands = arguments
        name = _name_function(func)
        return record_dispatch(
            self._values, "__torch_function__", tensor, name, classes, operands, run
        )


def _name_function(func: Any) -> str:
    holder = getattr(func, "__self__", None)
    if type(holder) is types.GetSetDescriptorType:
        return f"torch.Tensor.{holder.__name__}.{func.__name__}"
    module = getattr(func, "__module__", None) or "torch.Tensor"
    return f"{module}.{getattr(func, '__name__', type(func).__name__)}"

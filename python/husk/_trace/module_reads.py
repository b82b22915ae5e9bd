"""Sees which attributes of the user's modules are read, since their names may be computed."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from husk._base.libraries import is_users_module
from husk._base.objects import instance_dict, is_a, native_base
from husk._trace.bytecode import find_type_tests
from husk._trace.places import is_called_by_user
from husk._trace.recorder import Recorder
from husk._trace.snapshot import Snapshot


def is_native_class(value: Any) -> bool:
    return is_a(value, type) and native_base(value) is value


class ModuleReads:
    """Gives each such module a class that reports, for the length of a trace."""

    def __init__(
        self, snapshot: Snapshot, probe: Callable[[str, Callable[[], object]], None]
    ) -> None:
        self._snapshot, self._probe = snapshot, probe
        self._modules: list[types.ModuleType] = []
        self._reporting: type | None = None

    def add(self, module: Any) -> None:
        if type(module) is types.ModuleType and is_users_module(
            instance_dict(module).get("__name__")
        ):
            self._modules.append(module)
            if self._reporting:
                module.__class__ = self._reporting

    def has(self, module: Any) -> bool:
        return any(own is module for own in self._modules)

    @contextlib.contextmanager
    def installed(self, recorder: Recorder) -> Iterator[None]:
        def getattribute(module: types.ModuleType, name: str) -> Any:
            if recorder.is_recording and is_called_by_user():
                with recorder.paused():
                    self._note(instance_dict(module), name, sys._getframe(1))
            return types.ModuleType.__getattribute__(module, name)

        members = {"__getattribute__": getattribute, "__slots__": ()}
        self._reporting = type("module", (types.ModuleType,), members)
        try:
            self._change_classes(types.ModuleType, self._reporting)
            yield
        finally:
            self._change_classes(self._reporting, types.ModuleType)
            self._reporting = None

    def _change_classes(self, old: type, new: type) -> None:
        for module in self._modules:
            if type(module) is old:
                module.__class__ = new

    def _note(self, namespace: dict[str, Any], name: str, frame: types.FrameType) -> None:
        if is_native_class(namespace.get(name)) and frame.f_lasti in find_type_tests(frame.f_code):
            # None of its functions can be reached from here.
            self._probe(f"{namespace.get('__name__')}.{name}", lambda: id(namespace.get(name)))
            return
        read = list(namespace) if name == "__dict__" else [name]
        if names := [own for own in read if not own.startswith("__")]:
            self._snapshot.watch(namespace, names, str(namespace.get("__name__")), True)

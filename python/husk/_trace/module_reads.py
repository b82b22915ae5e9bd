"""Sees which attributes of the user's modules are read, since their names may be computed."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from husk._base.libraries import is_users_module
from husk._base.objects import instance_dict
from husk._trace.places import is_called_by_user
from husk._trace.recorder import Recorder
from husk._trace.snapshot import Snapshot


class ModuleReads:
    """Gives each such module a class that reports, for the length of a trace."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._modules: list[types.ModuleType] = []
        self._reporting: type | None = None

    def add(self, module: Any) -> None:
        if type(module) is types.ModuleType and is_users_module(
            instance_dict(module).get("__name__")
        ):
            self._modules.append(module)
            if self._reporting:
                module.__class__ = self._reporting

    @contextlib.contextmanager
    def installed(self, recorder: Recorder) -> Iterator[None]:
        def getattribute(module: types.ModuleType, name: str) -> Any:
            if recorder.is_recording and is_called_by_user():
                with recorder.paused():
                    self._note(instance_dict(module), name)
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

    def _note(self, namespace: dict[str, Any], name: str) -> None:
        read = list(namespace) if name == "__dict__" else [name]
        if names := [own for own in read if not own.startswith("__")]:
            self._snapshot.watch(namespace, names, str(namespace.get("__name__")), True)

"""Notices C++ that fills a new tensor through its pointer, where no operator shows it."""

from collections.abc import Iterable
from typing import Any

import torch

from husk._base.native import native
from husk._trace.operator_call import OperatorCall
from husk._trace.tensors import find_tensors
from husk._trace.values import Values
from husk.errors import UnsupportedError

_MARK = 0xA5
#: Such code makes lists of sizes and the like. Marking a large buffer would cost time.
_MAX_BYTES = 1 << 20


class Blanks:
    """Call all of this while the recorder is paused."""

    def __init__(self, values: Values) -> None:
        self._storages = values.storages
        #: The bytes of the results of `empty` that no operator has used yet, by their storages.
        self._unused: dict[int, torch.Tensor] = {}

    def note_result(self, call: OperatorCall, returned: Any) -> None:
        if "empty" not in call.invocation.func.name() or type(returned) is not torch.Tensor:
            return
        has_memory = native.has_data(returned) and not native.is_hollow(returned)
        if returned.is_cpu and has_memory and 0 < returned.nbytes <= _MAX_BYTES:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
                returned.untyped_storage()
            )
            self._unused[self._storages.identify(returned)] = memory.fill_(_MARK)

    def note_call(self, call: OperatorCall) -> None:
        if not call.aliased:
            self.note_use(call.invocation.arguments)

    def note_use(self, arguments: Any) -> None:
        if self._unused:
            self._check(map(self._storages.identify, find_tensors(arguments)))

    def finish(self) -> None:
        self._check(list(self._unused))

    def _check(self, storages: Iterable[int]) -> None:
        for storage in storages:
            memory = self._unused.pop(storage, None)
            if memory is not None and bool(memory.ne(_MARK).any()):
                raise UnsupportedError("C++ code fills a tensor without an operator")

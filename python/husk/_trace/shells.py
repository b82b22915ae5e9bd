"""Gives symbolic sizes to subclasses with storage of their own.

Such a tensor can't be fake, since a fake one has a class of its own. So it is a shell: it has the
class and the sizes and no data, and operators get the fake tensor that it stands for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from husk._objects import make_wrapper
from husk._trace.patches import patched
from husk._trace.tensors import has_dispatch

if TYPE_CHECKING:
    from husk._trace.recorder import Recorder
    from husk._trace.symbols import Symbols


class _Empty(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


class Shells:
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def make(self, fake: torch.Tensor, cls: type) -> torch.Tensor:
        shell = make_wrapper(_Empty, fake, fake.device)
        object.__setattr__(shell, "__class__", cls)
        self._pairs[id(shell)] = shell, fake
        return shell

    def see_through(self, value: Any) -> Any:
        return self._pairs[id(value)][1] if id(value) in self._pairs else value


@contextlib.contextmanager
def making_shells(symbols: Symbols, recorder: Recorder) -> Iterator[None]:
    """Lets `as_subclass`, and so the default `__torch_function__`, take a fake tensor."""
    as_subclass, make_subclass = torch.Tensor.as_subclass, torch.Tensor._make_subclass

    def applies(tensor: Any, cls: Any) -> bool:
        fake = symbols.shells.see_through(tensor)
        return (
            recorder.is_recording
            and symbols.owns(fake)
            and not (has_dispatch(cls) or fake.requires_grad)
        )

    def convert(tensor: Any, cls: Any) -> Any:
        if not applies(tensor, cls):
            return as_subclass(tensor, cls)
        with torch._C.DisableTorchFunction():
            alias = torch.ops.aten.alias.default(tensor)
        with recorder.paused():
            return alias if cls is torch.Tensor else symbols.shells.make(alias, cls)

    def make(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if applies(data, cls) and not any((*args, *kwargs.values())):
            return convert(data, cls)
        return make_subclass(cls, data, *args, **kwargs)

    with patched(torch.Tensor, {"as_subclass": convert, "_make_subclass": staticmethod(make)}):
        yield

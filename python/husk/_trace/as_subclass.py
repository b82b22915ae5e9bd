"""Lets `as_subclass`, and so the default `__torch_function__`, take a fake tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._trace.patches import patched
from husk._trace.recorder import Recorder
from husk._trace.symbols import Symbols
from husk._trace.tensors import has_dispatch


@contextlib.contextmanager
def making_proxies(symbols: Symbols, recorder: Recorder) -> Iterator[None]:
    as_subclass, make_subclass = torch.Tensor.as_subclass, internals.make_subclass

    def applies(tensor: Any, cls: Any) -> bool:
        fake = symbols.proxies.see_through(tensor)
        return (
            recorder.is_recording
            and symbols.owns(fake)
            and not (has_dispatch(cls) or fake.requires_grad)
        )

    def convert(tensor: Any, cls: Any) -> Any:
        if not applies(tensor, cls):
            return as_subclass(tensor, cls)
        with DisableTorchFunction():
            alias = torch.ops.aten.alias.default(tensor)
        with recorder.paused():
            return alias if cls is torch.Tensor else symbols.proxies.make(alias, cls)

    def make(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if applies(data, cls) and not any((*args, *kwargs.values())):
            return convert(data, cls)
        return make_subclass(cls, data, *args, **kwargs)

    with patched(torch.Tensor, {"as_subclass": convert, "_make_subclass": staticmethod(make)}):
        yield

"""Hands on the module calls and the quantized products of a function that runs in Python."""

import abc
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._base.objects import Opaque, instance_dict, is_a
from husk._calling.targets import list_arguments
from husk._trace.patches import TRACE_LOCK
from husk._trace.snapshot import PLAIN

_PRODUCTS = frozenset(
    [F.linear, F.embedding, torch.Tensor.__matmul__]
    + [
        getattr(owner, name)
        for owner in (torch, torch.Tensor)
        for name in ("matmul", "mm", "addmm")
    ]
)


def is_quantized(value: object) -> bool:
    """Whether `value` is a subclass with codes in it."""
    if not is_a(value, torch.Tensor) or type(value) in PLAIN:
        return False
    parts: Any = (value, *instance_dict(value).values())
    with DisableTorchFunction():
        dtypes = [part.dtype for part in parts if is_a(part, torch.Tensor)]
    return any(own.itemsize == 1 or not (own.is_floating_point or own.is_complex) for own in dtypes)


class Receiver(abc.ABC, Opaque):
    """Gets the outermost such calls that a thread makes."""

    #: Whether it is to get those that are made under a trace too.
    sees_traces = False

    @abc.abstractmethod
    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def call_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @contextlib.contextmanager
    def receiving(self, has_products: bool) -> Iterator[None]:
        """Watching for products costs a little at each of the function's own ops."""
        # This stays, since other threads may come to rely on it.
        if vars(nn.Module)["_compiled_call_impl"] is None:
            nn.Module._compiled_call_impl = _ModuleCalls()  # type: ignore[assignment]
        with _made_current(self), _Products() if has_products else contextlib.nullcontext():
            yield


class _Thread(threading.local):
    receiver: Receiver | None = None


THREAD = _Thread()


@contextlib.contextmanager
def _made_current(receiver: Receiver | None) -> Iterator[None]:
    outer, THREAD.receiver = THREAD.receiver, receiver
    try:
        yield
    finally:
        THREAD.receiver = outer


@contextlib.contextmanager
def unreceived() -> Iterator[None]:
    """For a call that is taken care of whole."""
    depth = internals.count_function_modes()
    is_on_top = depth and type(internals.get_function_mode(depth - 1)) is _Products
    with (
        _made_current(None),
        internals.pop_function_mode_temporarily() if is_on_top else contextlib.nullcontext(),
    ):
        yield


def _find_receiver() -> Receiver | None:
    receiver = THREAD.receiver
    return receiver if receiver and (receiver.sees_traces or not TRACE_LOCK.is_mine) else None


class _ModuleCalls(Opaque):
    """Where `Module.__call__` looks for what `Module.compile` has made. For any thread without a
    receiver it is None, as PyTorch has it."""

    def __get__(self, module: nn.Module | None, cls: type) -> Callable[..., Any] | None:
        if THREAD.receiver is None or module is None or not (receiver := _find_receiver()):
            return None
        return functools.partial(receiver.call_module, module)


class _Products(TorchFunctionMode, Opaque):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = func in _PRODUCTS and any(map(is_quantized, (*args, *kwargs.values())))
        if is_product and (receiver := _find_receiver()):
            return receiver.call_product(func, args, kwargs)
        return func(*args, **kwargs)


def has_weights(module: nn.Module) -> bool:
    return any(part._parameters or part._buffers for part in nn.Module.modules(module))


class Regions(Receiver):
    """Compiles each such call on its own."""

    def __init__(self, compile_region: Callable[[Any], Callable[[list[Any]], Any]]) -> None:
        self._compile_region = compile_region
        #: A module's by its `id`, and a product's by its function and its weights' kinds.
        self._regions: dict[Hashable, Callable[[list[Any]], Any]] = {}
        self._seen: dict[int, weakref.ref[nn.Module]] = {}

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        key = id(module)
        if not (region := self._regions.get(key)):
            if not has_weights(module):
                return module._call_impl(*args, **kwargs)
            if key not in self._seen:
                # It may be one that the function makes anew in each call.
                self._seen[key] = weakref.ref(module, functools.partial(self._forget, key))
                with unreceived():
                    return module._call_impl(*args, **kwargs)
            region = self._regions[key] = self._compile_region(module)
        return region(list_arguments(module._call_impl, args, kwargs))

    def _forget(self, key: int, _: object) -> None:
        self._seen.pop(key, None)
        self._regions.pop(key, None)

    def call_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with DisableTorchFunction():
            weights = filter(is_quantized, (*args, *kwargs.values()))
            key: Any = function, *((type(weight), weight.shape) for weight in weights)
        if key not in self._regions:
            self._regions[key] = self._compile_region(function)
        return self._regions[key](list_arguments(function, args, kwargs))

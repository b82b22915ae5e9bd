"""`husk.jit`: Husk's own front end."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Self, TypeVar, overload

import torch
from torch import nn

from husk._compiled import Compiled
from husk._history import History
from husk._libraries import is_users
from husk._objects import Opaque
from husk._options import Options
from husk._signature import name_arguments
from husk._trace import Target
from husk._trace.places import Place, find_place
from husk.errors import HuskError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class JitFunction(Opaque):
    """What `husk.jit` makes of a function. In a class it binds as a method does."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options
        target = Target(_call, _name_arguments, _locate(function))
        self._compiled = Compiled(target, History(), options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        # The count is a string, since an integer that changes would become symbolic.
        return self._compiled([str(len(args)), self.__wrapped__, kwargs, *args])

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitFunction, (self.__wrapped__, self._options)

    def __repr__(self) -> str:
        return f"husk.jit({self.__wrapped__!r})"


class JitModule(nn.Module):
    """What `husk.jit` makes of a module. It has that module's attributes and state."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        delegated = ("state_dict", "_load_from_state_dict", "_apply")
        vars(self).update({name: getattr(module, name) for name in (*shared, *delegated)})
        vars(self).update(__wrapped__=module, forward=JitFunction(module, options))
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["__wrapped__"], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitModule, (self.__wrapped__, vars(self)["forward"]._options)

    def train(self, mode: bool = True) -> Self:
        vars(self)["__wrapped__"].train(mode)
        return self


def _call(arguments: list[Any]) -> Any:
    count, function, kwargs, *rest = arguments
    return function(*rest[: int(count)], **kwargs)


def _name_arguments(arguments: list[Any]) -> list[str]:
    count, function = arguments[:2]
    return ["the number of arguments", "", "kwargs", *name_arguments(function, int(count))]


def _locate(function: Any) -> Place:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if code and is_users(code.co_filename):
        return code.co_filename, code.co_firstlineno
    return find_place() or ("<husk>", 0)


def unwrap(model: Any) -> Any:
    """The function or module that `husk.jit` or `torch.compile` was given."""
    dynamo = sys.modules.get("torch._dynamo")
    while True:
        if isinstance(model, (JitFunction, JitModule)):
            model = model.__wrapped__
        elif dynamo and isinstance(model, dynamo.OptimizedModule):
            model = model._orig_mod
        else:
            return model


@overload
def jit(
    model: Callable[Parameters, Result], /, *, options: Mapping[str, Any] | None = None
) -> Callable[Parameters, Result]: ...
@overload
def jit(
    *, options: Mapping[str, Any] | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def jit(model: Any = None, /, *, options: Mapping[str, Any] | None = None) -> Any:
    """Compiles a function or a module as it is called. Also a decorator, with or without `options`.

    The first call runs the Python code and records it. Later calls replay that for as long as all
    that it relied on is the same, and otherwise record again. `options` are the backend's.
    """
    parsed = Options.parse(options)
    if model is None:
        return functools.partial(jit, options=options)
    if not callable(model):
        raise HuskError(f"husk.jit takes a module or a function, not {type(model).__name__}")
    model = unwrap(model)
    return JitModule(model, parsed) if isinstance(model, nn.Module) else JitFunction(model, parsed)

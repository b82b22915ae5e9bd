"""`husk.jit`: Husk's own front end."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import nn

from husk._base import internals
from husk._base.objects import Opaque
from husk._calling.compiled import Compiled
from husk._calling.history import History
from husk._calling.marks import Marks
from husk._calling.regions import THREAD, Receiver
from husk._calling.targets import list_arguments, make_target
from husk._driver.options import Options
from husk._trace.patches import TRACE_LOCK
from husk.errors import HuskError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class JitFunction(Opaque):
    """What `husk.jit` makes of a function. In a class it binds as a method does."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], options: Options, dynamic_shapes: Any = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._settings = options, dynamic_shapes
        marks = None if dynamic_shapes is None else Marks(function, dynamic_shapes)
        self._compiled = Compiled(make_target(function), History(marks), options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._compiled(list_arguments(self.__wrapped__, args, kwargs))

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitFunction, (self.__wrapped__, *self._settings)

    def __repr__(self) -> str:
        return f"husk.jit({self.__wrapped__!r})"


class _OwnCalls(Receiver):
    """Compiles the calls that a method such as `generate` makes of its own module."""

    def __init__(self, compiled: JitFunction) -> None:
        self._compiled = compiled

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_own = module is self._compiled.__wrapped__
        return (self._compiled if is_own else module._call_impl)(*args, **kwargs)

    def call_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def wrap(self, method: types.MethodType) -> types.MethodType:
        @functools.wraps(method.__func__)
        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if THREAD.receiver or TRACE_LOCK.is_mine:  # A compiled caller sees to them.
                return method.__func__(module, *args, **kwargs)
            with self.receiving(has_products=False):
                return method.__func__(module, *args, **kwargs)

        return types.MethodType(run, method.__self__)


class JitModule(nn.Module):
    """What `husk.jit` makes of a module. It has no state and no hooks but that module's."""

    def __init__(self, module: nn.Module, options: Options, dynamic_shapes: Any = None) -> None:
        # Some of PyTorch's own code looks for these in the dictionary.
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        vars(self).update({name: getattr(module, name) for name in shared})
        vars(self).update(__wrapped__=module, _jit=JitFunction(module, options, dynamic_shapes))

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """The module's own, which runs no hooks, and which may be replaced."""
        own = self.__wrapped__.forward
        if TRACE_LOCK.is_mine:
            return own  # type: ignore[no-any-return]
        if (known := vars(self).get("_forward")) is None or known.__wrapped__ != own:
            known = vars(self)["_forward"] = JitFunction(own, *vars(self)["_jit"]._settings)
        return known

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries such as `Trainer` ask a model's class what it takes, and how to save it."""
        return type(vars(self).get("__wrapped__", self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_jit"](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["__wrapped__"]
        value = getattr(module, name)
        if torch.compiler.is_dynamo_compiling() or TRACE_LOCK.is_mine:
            return value
        if type(value) is types.MethodType and value.__self__ is module:
            return _OwnCalls(vars(self)["_jit"]).wrap(value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["__wrapped__"], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitModule, (self.__wrapped__, *vars(self)["_jit"]._settings)


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: JitModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    return method


# The module's own class may override any of these, and gives the module to its hooks.
for _name, _member in vars(nn.Module).items():
    _is_public = _name[0] != "_" and _name not in ("forward", "compile", "modules", "named_modules")
    if inspect.isfunction(_member) and (_is_public or _name in ("_apply", "_load_from_state_dict")):
        setattr(JitModule, _name, _delegate(_name))


def unwrap(model: Any) -> Any:
    """The function or module that `husk.jit` or `torch.compile` was given."""
    dynamo = internals.find_dynamo()
    while True:
        if isinstance(model, (JitFunction, JitModule)):
            model = model.__wrapped__
        elif dynamo and isinstance(model, dynamo.OptimizedModule):
            model = internals.get_original_module(model)
        else:
            return model


@overload
def jit(
    model: Callable[Parameters, Result],
    /,
    dynamic_shapes: Any = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Callable[Parameters, Result]: ...
@overload
def jit(
    *, dynamic_shapes: Any = None, options: Mapping[str, Any] | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def jit(
    model: Any = None, /, dynamic_shapes: Any = None, *, options: Mapping[str, Any] | None = None
) -> Any:
    """Compiles a function or a module as it is called. Also a decorator, with or without `options`.

    The first call runs the Python code and records it. Later calls replay that for as long as all
    that it relied on is the same, and otherwise record again. `options` are the backend's.
    `dynamic_shapes`, spelled as for `husk.export`, frees sizes before they have been seen to vary.
    """
    parsed = Options.parse(options)
    if model is None:
        return functools.partial(jit, dynamic_shapes=dynamic_shapes, options=options)
    if not callable(model):
        raise HuskError(f"husk.jit takes a module or a function, not {type(model).__name__}")
    model = unwrap(model)
    return (JitModule if isinstance(model, nn.Module) else JitFunction)(
        model, parsed, dynamic_shapes
    )

"""A call of any function, as the list of arguments that the tracer takes."""

import inspect
from collections.abc import Callable
from typing import Any

from husk._base.libraries import is_users
from husk._calling.signature import name_arguments
from husk._trace import Target
from husk._trace.places import Place, find_place


def make_target(function: Any) -> Target:
    return Target(_call, _name_arguments, _locate(function))


def list_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    # The count is a string, since an integer that changes would become symbolic.
    return [str(len(args)), function, kwargs, *args]


def split_arguments(arguments: list[Any]) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    count, function, kwargs, *rest = arguments
    return function, rest[: int(count)], kwargs


def _call(arguments: list[Any]) -> Any:
    function, args, kwargs = split_arguments(arguments)
    return function(*args, **kwargs)


def _name_arguments(arguments: list[Any]) -> list[str]:
    count, function = arguments[:2]
    return ["the number of arguments", "", "kwargs", *name_arguments(function, int(count))]


def _locate(function: Any) -> Place:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if code and is_users(code.co_filename):
        return code.co_filename, code.co_firstlineno
    return find_place() or ("<husk>", 0)

"""Writes docs/reference/api.md from the docstrings of the public names."""

import ast
import importlib
import inspect
import itertools
from collections.abc import Iterator
from types import ModuleType

from environment import ROOT

TARGET = ROOT / "docs/reference/api.md"
_HEAD = "<!-- tools/dev update-generated writes this from the docstrings. -->\n# Python API"


def _describe_function(node: ast.FunctionDef, title: str) -> Iterator[str]:
    is_property = any("property" in ast.unparse(own) for own in node.decorator_list)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    parameters = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
    yield f"{title}{node.name}`" if is_property else f"{title}{node.name}({parameters})`"
    yield ast.get_docstring(node) or ""


def _describe_class(node: ast.ClassDef, prefix: str, lines: list[str]) -> Iterator[str]:
    yield f"### `{prefix}{node.name}`"
    yield ast.get_docstring(node) or ""
    fields = []
    for field in (own for own in node.body if isinstance(own, ast.AnnAssign)):
        above = (line.strip() for line in reversed(lines[: field.lineno - 1]))
        comment = [line[2:] for line in itertools.takewhile(lambda s: s.startswith("#:"), above)]
        name = f"{ast.unparse(field.target)}: {ast.unparse(field.annotation)}"
        fields.append(f"- `{name}`{''.join(reversed(comment))}")
    yield "\n".join(fields)
    for method in node.body:
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
            yield from _describe_function(method, f"#### `{node.name}.")


def _describe_module(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
        value = getattr(module, name)
        # A class may give itself the name of another module, and its methods do not.
        value = vars(value).get("decode", value)
        source = inspect.getsource(inspect.getmodule(value) or module)
        # The last one follows any overloads.
        *_, node = (own for own in ast.parse(source).body if getattr(own, "name", "") == name)
        if isinstance(node, ast.ClassDef):
            yield from _describe_class(node, f"{module.__name__}.", source.splitlines())
        elif isinstance(node, ast.FunctionDef):
            yield from _describe_function(node, f"### `{module.__name__}.")


def generate() -> str:
    # Only now, since Husk needs the schema's classes, which are written first.
    modules = map(importlib.import_module, ("husk", "husk.formats", "husk.testing"))
    parts = [_HEAD, *itertools.chain.from_iterable(map(_describe_module, modules))]
    return "\n\n".join(filter(None, parts)) + "\n"

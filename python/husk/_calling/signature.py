"""What an exported program accepts: the structure of its example, and `dynamic_shapes`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.internals import DisableTorchFunction, TensorBase, pytree
from husk._trace import Dynamic, FreeDims, Policy, Snapshot
from husk.errors import HuskError


@dataclasses.dataclass
class Range:
    label: str
    low: float = 0
    high: float = float("inf")


@dataclasses.dataclass
class TensorSpec:
    name: str
    dtype: torch.dtype
    sizes: list[int | Range]

    def list_labels(self) -> dict[int, str]:
        return {dim: size.label for dim, size in enumerate(self.sizes) if isinstance(size, Range)}

    def check(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise HuskError(f"{self.name} must be a tensor, not {type(tensor).__name__}")
        dtype, shape = _metadata(tensor)
        if dtype != self.dtype:
            raise HuskError(f"{self.name} must be {self.dtype}, not {dtype}")
        if len(shape) != len(self.sizes):
            raise HuskError(f"{self.name} must have {len(self.sizes)} dimensions, not {len(shape)}")
        for dim, (size, expected) in enumerate(zip(shape, self.sizes, strict=True)):
            if isinstance(expected, int):
                if size != expected:
                    raise HuskError(
                        f"dimension {dim} of {self.name} must be {expected}, not {size}; "
                        "to let it vary, name it in dynamic_shapes"
                    )
            elif not expected.low <= size <= expected.high:
                raise HuskError(
                    f"dimension {dim} of {self.name} must be from {expected.low} to "
                    f"{expected.high}, not {size}"
                )


class Signature(Policy):
    """Arguments travel as one list: the positional ones, and then the keywords in `names`."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic_shapes: Any,
    ) -> None:
        self.count, self.names = len(args), list(kwargs)
        arguments = self.flatten(args, kwargs)
        labels = self.labels = name_arguments(function, self.count) + self.names
        specs = _match(dynamic_shapes, labels)
        self._structure = pytree.tree_structure(arguments)
        self._leaves = [
            leaf
            for name, argument, spec in zip(labels, arguments, specs, strict=True)
            for leaf in describe_leaves(name, argument, spec)
        ]

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) != self.count or kwargs.keys() != set(self.names):
            raise HuskError(
                f"the program takes {self.count} positional arguments and the keywords "
                f"{self.names}, but got {len(args)} and {list(kwargs)}"
            )
        return [*args, *(kwargs[name] for name in self.names)]

    def unflatten(self, arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        return arguments[: self.count], dict(zip(self.names, arguments[self.count :], strict=True))

    def check(self, arguments: list[Any]) -> None:
        leaves, structure = pytree.tree_flatten(arguments)
        if structure != self._structure:
            raise HuskError(f"the arguments must be nested as {self._structure}, not {structure}")
        for spec, leaf in zip(self._leaves, leaves, strict=True):
            if spec:
                spec.check(leaf)

    def list_sizes(self) -> list[list[int | Range]]:
        """For each leaf of the arguments."""
        return [spec.sizes if spec else [] for spec in self._leaves]

    def choose(self, snapshot: Snapshot, is_large: bool) -> Dynamic:
        dynamic, arguments = Dynamic(), list(snapshot.root.entries.values())[: len(self.labels)]
        for spec, leaf in zip(self._leaves, pytree.tree_leaves(arguments), strict=True):
            if spec and (labels := spec.list_labels()) and (node := snapshot.find(leaf)):
                dynamic.tensors[node] = FreeDims(labels)
        return dynamic


def _metadata(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size]:
    with DisableTorchFunction():
        return TensorBase.dtype.__get__(tensor), TensorBase.size(tensor)


def name_arguments(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return [f"argument {position}" for position in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"argument {position}" for position in range(len(names), count))]


def _match(dynamic_shapes: Any, names: list[str]) -> list[Any]:
    """The part of `dynamic_shapes` for each argument."""
    if isinstance(dynamic_shapes, (tuple, list)) and len(dynamic_shapes) == len(names):
        return list(dynamic_shapes)
    if dynamic_shapes is None or (
        isinstance(dynamic_shapes, dict) and dynamic_shapes.keys() <= set(names)
    ):
        return [(dynamic_shapes or {}).get(name) for name in names]
    raise HuskError(
        f"dynamic_shapes must be a dict with keys from {names}, or a tuple with an entry for each, "
        f"not {dynamic_shapes!r}"
    )


def describe_leaves(name: str, value: Any, spec: Any) -> Iterator[TensorSpec | None]:
    """One result for each leaf of `value`."""
    if isinstance(value, torch.Tensor):
        yield _describe_tensor(name, value, spec)
    elif pytree.tree_is_leaf(value):
        yield None
    else:
        children, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
        for position, (path, child) in enumerate(children):
            try:
                key = getattr(path[0], "key", position) if isinstance(spec, dict) else position
                part = None if spec is None else spec[key]
            except (LookupError, TypeError):
                raise HuskError(f"dynamic_shapes is not nested as {name} is") from None
            yield from describe_leaves(name + pytree.keystr(path), child, part)


def _describe_tensor(name: str, tensor: torch.Tensor, spec: Any) -> TensorSpec:
    dtype, shape = _metadata(tensor)
    sizes: list[int | Range] = list(shape)
    if not isinstance(spec, (dict, tuple, list, type(None))):
        raise HuskError(f"dynamic_shapes must give {name} a dict or a tuple, not {spec!r}")
    for dim, size in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
        if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
            raise HuskError(
                f"dynamic_shapes names dimension {dim!r} of {name}, which has {len(shape)}"
            )
        if size is None or isinstance(size, int) or size == torch.export.Dim.STATIC:
            continue
        if not isinstance(size, (torch.export.Dim, type(torch.export.Dim.AUTO))):
            raise HuskError(f"dynamic_shapes must give a torch.export.Dim or None, not {size!r}")
        high = size.max if isinstance(size.max, int) else float("inf")
        sizes[dim] = Range(getattr(size, "__name__", f"{name}[{dim}]"), size.min or 0, high)
    return TensorSpec(name, dtype, sizes)

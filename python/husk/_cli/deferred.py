"""Tensors that are hollow, and get their values only for as long as an operator needs them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import TorchDispatchMode, tree_map_only
from husk._base.native import native
from husk._trace.tensors import find_tensors, has_dispatch


@dataclasses.dataclass(eq=False)
class Group:
    """Tensors that are computed together, as the codes and the scales of one weight are."""

    hollow: list[torch.Tensor]
    #: It gives contiguous tensors, each with a storage of its own.
    compute: Callable[[], list[torch.Tensor]]
    is_changed: bool = False


class Deferred:
    def __init__(self) -> None:
        self._groups: dict[int, tuple[Group, int]] = {}
        #: The values that the last call of `load` has needed.
        self._latest: dict[Group, list[torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(
        self, likes: list[torch.Tensor], compute: Callable[[], list[torch.Tensor]]
    ) -> list[torch.Tensor]:
        """`likes` are on the meta device."""
        group = Group([native.make_hollow(like, torch.device("cpu")) for like in likes], compute)
        for position, tensor in enumerate(group.hollow):
            self._groups[internals.storage_address(tensor)] = group, position
        return group.hollow

    def find(self, tensor: torch.Tensor) -> Group | None:
        """That of a deferred tensor, or of a view of one."""
        is_hollow = native.is_hollow(tensor)
        return self._groups[internals.storage_address(tensor)][0] if is_hollow else None

    def load(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The same tensors with values."""
        needed = dict.fromkeys(filter(None, map(self.find, tensors)))
        self._latest = {group: own for group, own in self._latest.items() if group in needed}
        self._latest |= {group: group.compute() for group in needed if group not in self._latest}
        return list(map(self._fill, tensors))

    def forget(self) -> None:
        self._latest = {}

    def keep(self, tensor: torch.Tensor) -> None:
        """The values of a tensor that has just been loaded stay, since they are being changed."""
        if group := self.find(tensor):
            values = self._latest[group]
            group.compute, group.is_changed = lambda: values, True

    def _fill(self, tensor: torch.Tensor) -> torch.Tensor:
        if not native.is_hollow(tensor):
            return tensor
        group, position = self._groups[internals.storage_address(tensor)]
        return view_like(tensor, self._latest[group][position])


def view_like(model: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """The view of the storage of `data` that `model` is of its own."""
    place = model.storage_offset(), model.size(), model.stride()
    return torch.empty(0, dtype=model.dtype).set_(data.untyped_storage(), *place)


class Loading(TorchDispatchMode):
    """Lets any operator take deferred tensors."""

    def __init__(self, deferred: Deferred) -> None:
        super().__init__()
        self._deferred = deferred

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(has_dispatch, types)):
            return NotImplemented  # The handler's own operators come here.
        kwargs = kwargs or {}
        hollow = [tensor for tensor in find_tensors((args, kwargs)) if native.is_hollow(tensor)]
        if not hollow or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        loaded = dict(zip(map(id, hollow), self._deferred.load(hollow), strict=True))
        args, kwargs = tree_map_only(torch.Tensor, lambda t: loaded.get(id(t), t), (args, kwargs))
        returned = func(*args, **kwargs)
        if not internals.get_schema(func).is_mutable:
            return returned
        for tensor in hollow:
            self._deferred.keep(tensor)
        originals = {id(loaded[id(tensor)]): tensor for tensor in hollow}
        return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), returned)

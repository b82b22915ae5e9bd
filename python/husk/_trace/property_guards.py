"""Guards on the facts about a tensor that matter only if the user's code asks for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from husk._base.internals import DisableTorchFunction, TensorBase

_BASE: Any = TensorBase


def _is_set(name: str) -> Callable[[torch.Tensor], bool]:
    return lambda tensor: getattr(_BASE, name).__get__(tensor) is not None


#: By the name of the attribute or method: what decides its answer.
PROPERTIES: dict[str, Callable[[torch.Tensor], object]] = {
    **{
        name: getattr(_BASE, name).__get__
        for name in ("is_leaf", "retains_grad", "output_nr", "_version")
    },
    **{name: getattr(_BASE, name) for name in ("_is_view", "is_inference", "is_pinned")},
    "is_shared": lambda tensor: _BASE.untyped_storage(tensor).is_shared(),
    "grad_fn": lambda tensor: type(_BASE.grad_fn.__get__(tensor)),
    "grad": lambda tensor: _BASE.is_leaf.__get__(tensor) and _is_set("grad")(tensor),
    "_base": _is_set("_base"),
}
#: If these are set, they are tensors that neither an op nor the snapshot leads to.
HIDDEN_TENSORS = ("grad", "_base")


class PropertyGuard(NamedTuple):
    #: The instance that it is about.
    symbol: str
    name: str
    answer: object

    def holds(self, tensor: torch.Tensor) -> bool:
        with DisableTorchFunction():
            return PROPERTIES[self.name](tensor) == self.answer

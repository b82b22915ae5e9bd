"""Gives symbolic sizes to subclasses with storage of their own.

Such a tensor can't be fake, since a fake one has a class of its own. So it is a proxy: it has the
class and the sizes and no data, and operators get the fake tensor that it stands for.
"""

from typing import Any

import torch

from husk._base.objects import make_wrapper


class _Empty(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


class SubclassProxies:
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def make(self, fake: torch.Tensor, cls: type) -> torch.Tensor:
        proxy = make_wrapper(_Empty, fake, fake.device)
        object.__setattr__(proxy, "__class__", cls)
        self._pairs[id(proxy)] = proxy, fake
        return proxy

    def see_through(self, value: Any) -> Any:
        return self._pairs[id(value)][1] if id(value) in self._pairs else value

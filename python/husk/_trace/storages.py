"""Which storages a trace has made, and what it has done to the others."""

from collections.abc import Hashable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from husk._base import internals
from husk._base.internals import TensorBase
from husk._base.native import native


class Storages:
    """Call all of this with `__torch_function__` turned off."""

    def __init__(self) -> None:
        # A weak reference keeps the address of a storage from being used again.
        self._seen: dict[int, StorageWeakRef] = {}
        self._fresh: set[int] = set()
        self._backups: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def identify(self, tensor: torch.Tensor) -> int:
        address: int = internals.storage_address(tensor)
        if address not in self._seen:
            self._seen[address] = StorageWeakRef(TensorBase.untyped_storage(tensor))
        return address

    def identify_view(self, tensor: torch.Tensor) -> Hashable:
        """Equal for tensors that show the same memory in the same way."""
        return self.identify(tensor), native.identify_layout(tensor)

    def mark_fresh(self, tensor: torch.Tensor) -> None:
        self._fresh.add(self.identify(tensor))

    def forget_fresh(self) -> None:
        self._fresh.clear()

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        return self.identify(tensor) in self._fresh

    def back_up(self, tensor: torch.Tensor) -> None:
        if (address := self.identify(tensor)) not in self._backups:
            storage = TensorBase.untyped_storage(tensor)
            self._backups[address] = storage, storage.clone()

    def restore(self) -> None:
        for storage, backup in self._backups.values():
            storage.copy_(backup)

    def release(self) -> None:
        self._seen.clear()
        self._backups.clear()

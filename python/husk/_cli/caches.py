"""The ways to keep a decoder's keys and values in tensors of fixed sizes."""

import abc
import inspect
import mmap
from typing import Any

import torch
from transformers import cache_utils

from husk.errors import HuskError


def _make_room(like: torch.Tensor, context: int) -> torch.Tensor:
    """Zeros that take no memory, since nothing writes to them here."""
    sizes = torch.Size((*like.shape[:2], context, like.shape[3]))
    memory = mmap.mmap(-1, max(sizes.numel(), 1) * like.element_size(), mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype)[: sizes.numel()].view(sizes)


class Cache(abc.ABC):
    def __init__(self, model: Any, context: int) -> None:
        parameters = inspect.signature(model.forward).parameters
        self.keyword = "cache" if "cache" in parameters else "past_key_values"
        self.extras = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.length = torch.zeros((), dtype=torch.int64)
        self.mask = torch.ones(1, context, dtype=torch.bool)
        probe, cause = cache_utils.DynamicCache(), None
        try:
            ids = torch.zeros(1, 1, dtype=torch.int64)
            model(input_ids=ids, use_cache=True, **{self.keyword: probe})
        except Exception as error:
            cause = error
        if cause or not probe.layers or any(layer.keys is None for layer in probe.layers):
            raise HuskError(
                f"a {type(model).__name__} keeps no keys and values, or other state too, and the "
                "command can save only those; use husk.jit, or husk.export with state of your own"
            ) from cause
        self.layers = [
            [_make_room(tensor, context) for tensor in (layer.keys, layer.values)]
            for layer in probe.layers
        ]

    def append(self, model: Any, input_ids: torch.Tensor) -> Any:
        """The logits of the token that follows these and all earlier ones."""
        positions = self.length + torch.arange(input_ids.shape[1])
        layers = [self.make_layer(keys, values, positions) for keys, values in self.layers]
        logits = model(
            input_ids=input_ids,
            position_ids=positions[None],
            attention_mask=self.make_mask(input_ids.shape[1]),
            use_cache=True,
            **{self.keyword: cache_utils.Cache(layers=layers), **self.extras},
        ).logits
        self.length.add_(input_ids.shape[1])
        return logits[:, -1]

    @abc.abstractmethod
    def make_layer(self, keys: torch.Tensor, values: torch.Tensor, new: torch.Tensor) -> Any: ...

    @abc.abstractmethod
    def make_mask(self, count: int) -> torch.Tensor: ...


class StaticCache(Cache):
    """Each token stays at its position, as in transformers' cache of this name."""

    def make_layer(self, keys: torch.Tensor, values: torch.Tensor, new: torch.Tensor) -> Any:
        return _StaticLayer(keys, values, self.length, new)

    def make_mask(self, count: int) -> torch.Tensor:
        return self.mask


class ShiftingCache(Cache):
    """The newest token is always the last, as in a batch that is padded on the left. That suits
    models which count back from the end of their keys, and costs a copy of them for each call."""

    def make_layer(self, keys: torch.Tensor, values: torch.Tensor, new: torch.Tensor) -> Any:
        return _ShiftingLayer(keys, values, keys.shape[2] - new.shape[0], new)

    def make_mask(self, count: int) -> torch.Tensor:
        context = self.mask.shape[1]
        return (torch.arange(context)[None] + self.length + count >= context).long()


class _StaticLayer(cache_utils.StaticLayer):  # type: ignore[misc]
    """Shares its length and the new positions with the other layers."""

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, length: Any, new: torch.Tensor
    ) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.cumulative_length, self._new = keys, values, length, new
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._store(self.keys, keys), self._store(self.values, values)

    def _store(self, held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return held.index_copy_(2, self._new, new)


class _ShiftingLayer(_StaticLayer):
    def _store(self, held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return held.copy_(torch.cat([held, new], 2)[:, :, new.shape[2] :])

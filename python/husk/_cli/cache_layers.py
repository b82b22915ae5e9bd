"""Keeps the keys and values of a layer, which would grow, in tensors of fixed sizes."""

import dataclasses
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Room:
    """What a cache has room for."""

    context: int
    sequences: int = 1
    is_int8: bool = False


@dataclasses.dataclass
class Step:
    """Where the tokens of one call go."""

    #: The tokens that are there already: a number, or a column of one for each sequence.
    start: Tensor
    positions: Tensor
    #: Without them the call has a row for each sequence, and all are equally long.
    sequences: Tensor | None


def make_zeros(sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    """They take no memory, since nothing writes to them here."""
    count = torch.Size(sizes).numel()
    memory = mmap.mmap(-1, max(count, 1) * dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(sizes)


class History:
    """Keys or values. As int8 they have a scale for each token and head."""

    def __init__(self, like: Tensor, slots: int, room: Room) -> None:
        sizes, self.dtype = (room.sequences, like.size(1), slots), like.dtype
        self.data = make_zeros((*sizes, like.size(3)), torch.int8 if room.is_int8 else like.dtype)
        self.scales = make_zeros((*sizes, 1), torch.float32) if room.is_int8 else None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data] if self.scales is None else [self.data, self.scales]

    def write(self, new: Tensor, slots: Tensor, sequences: Tensor | None) -> None:
        parts = [new]
        if self.scales is not None:
            scales = new.float().abs().amax(3, keepdim=True).clamp(min=1e-30) / 127
            codes = (new.float() / scales).round().clamp(-127, 127).to(torch.int8)
            parts = [codes, scales]
        for held, own in zip(self.tensors, parts, strict=True):
            if sequences is None:
                held.index_copy_(2, slots, own)
            else:
                held[sequences[:, None], :, slots] = own.transpose(1, 2)

    def read(self, sequences: Tensor | None) -> Tensor:
        def pick(held: Tensor) -> Tensor:
            return held if sequences is None else held.index_select(0, sequences)

        if self.scales is None:
            return pick(self.data)
        return (pick(self.data).float() * pick(self.scales)).to(self.dtype)


class StaticLayer:
    """Each token stays at its position. This goes in front of the class of the model's own layer,
    whose other state stays as it is."""

    is_compileable = True
    #: Otherwise transformers would make this class the default for such layers.
    _layer_type = None
    keys: Tensor
    values: Tensor
    step: Step
    slots: int

    @classmethod
    def convert(cls, layer: Any, context: int) -> Any:
        fixed: Any = object.__new__(_combine(cls, type(layer)))  # type: ignore[arg-type]
        vars(fixed).update(vars(layer), slots=cls.count_slots(layer, context))
        fixed.make_room(Room(context))
        return fixed

    def make_room(self, room: Room) -> None:
        self.histories = [History(like, self.slots, room) for like in (self.keys, self.values)]
        vars(self).update(keys=None, values=None, step=None)

    def enter(self, step: Step) -> None:
        self.step = step
        self.keys, self.values = (history.data for history in self.histories)

    @staticmethod
    def count_slots(layer: Any, context: int) -> int:
        return context

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Attention reads a cache in place only if no write comes in between.
        seen = list(map(self._store, self.histories, (keys, values)))
        self.keys, self.values = (
            history.read(self.step.sequences) if own is None else own
            for history, own in zip(self.histories, seen, strict=True)
        )
        return self.keys, self.values

    def _store(self, history: History, new: Tensor) -> Tensor | None:
        """Gives what attention is to see, unless that is the history."""
        history.write(new, self.step.positions, self.step.sequences)
        return None

    def get_max_length(self) -> int:
        return self.slots

    def get_mask_sizes(self, queries: int) -> tuple[int, int]:
        return self.slots, 0

    def get_seq_length(self) -> Any:
        """Sequences of different lengths all count as full, and their mask tells them apart."""
        return (
            self.step.start.new_full((), self.slots - 1) if self.step.start.dim() else self._count()
        )

    def _count(self) -> Any:
        return self.step.start


class ShiftingLayer(StaticLayer):
    """The newest token is always the last, as in a batch that is padded on the left. That suits
    models which count back from the end of their keys, and costs a copy of them for each call."""

    def _store(self, history: History, new: Tensor) -> Tensor:
        joined = torch.cat([history.read(self.step.sequences), new], 2)[:, :, new.size(2) :]
        history.write(joined, torch.arange(self.slots), self.step.sequences)
        return joined

    def get_seq_length(self) -> Any:
        return self.slots - self.step.positions.size(-1)


class RingLayer(StaticLayer):
    """A sliding window, in which each token takes the slot of the one that leaves. A single query
    sees all of it, so the order does not matter. Several get it in order, followed by their own."""

    @staticmethod
    def count_slots(layer: Any, context: int) -> int:
        return int(layer.get_max_length())

    def _store(self, history: History, new: Tensor) -> Tensor | None:
        step, count, size = self.step, new.size(2), self.slots
        if count == 1:
            history.write(new, step.positions % size, step.sequences)
            return None
        kept, places = self._count(), torch.arange(size + count)
        order = torch.where(
            places < kept, (places + step.start - kept) % size, places + size - kept
        )
        joined = torch.cat([history.read(step.sequences), new], 2)
        # Each slot gets the last of the new tokens that falls on it, if any does.
        slots = torch.arange(size)
        last = count - 1 - (step.start + count - 1 - slots) % size
        history.write(
            joined.index_select(2, torch.where(last < 0, slots, last + size)), slots, step.sequences
        )
        return joined.index_select(2, order.clamp(max=size + count - 1))

    def get_mask_sizes(self, queries: int) -> tuple[int, int]:
        return self.slots + (0 if queries == 1 else queries), 0

    def _count(self) -> Any:
        return self.step.start.clamp(max=self.slots - 1)


@functools.cache
def _combine(front: type, own: type) -> type:
    return type(own.__name__, (front, own), {})

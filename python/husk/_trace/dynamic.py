"""Which sizes and numbers a trace leaves free."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from husk._base.internals import tree_leaves
from husk._base.objects import Key
from husk._trace.snapshot import Node


@dataclasses.dataclass
class FreeDims:
    """Which sizes of a tensor may change. Those with the same label are equal.

    Its strides may change too, even if no size does.
    """

    sizes: dict[int, str]


@dataclasses.dataclass
class Result:
    """A tensor whose sizes depend on the data, without that data."""

    meta: torch.Tensor
    device: torch.device


def list_results(reading: Any) -> list[Result]:
    return [leaf for leaf in tree_leaves(reading) if isinstance(leaf, Result)]


class Log(dict[Hashable, list[Any]]):
    """For each instruction of the user's, the number or the `Result`s that it got each time."""

    def __missing__(self, site: Hashable) -> list[Any]:
        return self.setdefault(site, [])

    @property
    def has_open_sizes(self) -> bool:
        return bool(list_results(list(self.values())))

    def list_numbers(self) -> Iterator[tuple[Hashable, float]]:
        """Those that could be left free, each with its key among `free_readings`."""
        for site, readings in self.items():
            for reading in readings:
                if type(reading) in (int, float):
                    yield (site, type(reading).__name__), reading
                for number, result in enumerate(list_results(reading)):
                    yield from (
                        ((site, number, dim), n) for dim, n in enumerate(result.meta.size())
                    )


@dataclasses.dataclass
class Dynamic:
    """What may change from call to call."""

    tensors: dict[Node, FreeDims] = dataclasses.field(default_factory=dict)
    #: The label of the number in an entry.
    numbers: dict[tuple[Node, Key], str] = dataclasses.field(default_factory=dict)
    #: What this very call reads from tensors, and which of that may change.
    readings: Log | None = None
    free_readings: frozenset[Hashable] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.tensors or self.numbers or self.free_readings)

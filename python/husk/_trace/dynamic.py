"""Which sizes and numbers a trace leaves free."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from husk._objects import Key
from husk._trace.snapshot import Node, Snapshot

if TYPE_CHECKING:
    from husk._trace.records import Trace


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


class ReadingHistory:
    """Leaves free the numbers that traces with real tensors have read with different values."""

    def __init__(self) -> None:
        self._first: dict[Hashable, set[float]] = {}
        self._varied: set[Hashable] = set()
        self._latest = Log()
        self._is_asked = False
        #: Whether a call can't be undone or freeing has failed, so that all stays guarded.
        self.is_of_no_use = False

    @property
    def is_wanted(self) -> bool:
        """Whether a call must first be traced with real tensors, to learn what it reads."""
        return self._is_asked and not self.is_of_no_use

    def ask(self) -> bool:
        """Says whether it is wanted only from now on."""
        was_wanted, self._is_asked = self.is_wanted, True
        return self.is_wanted and not was_wanted

    def note(self, trace: Trace) -> None:
        self._latest, found = trace.readings, collections.defaultdict(set)
        self.is_of_no_use |= trace.is_committed or bool(trace.failure and not trace.may_pass)
        for key, number in trace.readings.list_numbers():
            found[key].add(number)
        self._is_asked |= bool(found)
        self._varied.update(k for k, own in found.items() if self._first.setdefault(k, own) != own)

    def add_to(self, dynamic: Dynamic) -> Dynamic:
        if self.is_wanted:
            dynamic.readings, dynamic.free_readings = self._latest, frozenset(self._varied)
        return dynamic


class Policy(abc.ABC):
    """Each front end has its own."""

    @functools.cached_property
    def readings(self) -> ReadingHistory:
        return ReadingHistory()

    @abc.abstractmethod
    def choose(self, snapshot: Snapshot) -> Dynamic: ...

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        """Sees every trace. May give a reason not to use a symbolic one."""
        return None

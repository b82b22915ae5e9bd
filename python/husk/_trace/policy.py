"""Decides, from the calls so far, what the next trace leaves free."""

import abc
import collections
import functools
from collections.abc import Hashable

from husk._trace.dynamic import Dynamic, Log
from husk._trace.records import Trace
from husk._trace.snapshot import Snapshot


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

    #: Whether a sketch has failed, where a trace with values may not.
    needs_values = False
    #: Whether a symbolic trace may be made now, and need not wait for one with real tensors.
    trusts_fakes = True

    @functools.cached_property
    def readings(self) -> ReadingHistory:
        return ReadingHistory()

    @abc.abstractmethod
    def choose(self, snapshot: Snapshot, is_large: bool) -> Dynamic:
        """If the model `is_large`, another trace costs more than a symbol does."""

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        """Sees every trace. May give a reason not to use a symbolic one."""
        return None

"""Which sizes and numbers a trace leaves free."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING

from husk._objects import Key
from husk._trace.snapshot import Node, Snapshot

if TYPE_CHECKING:
    from husk._trace.readings import Log
    from husk._trace.trace import Trace


@dataclasses.dataclass
class FreeDims:
    """Which sizes of a tensor may change. Those with the same label are equal.

    Its strides may change too, even if no size does.
    """

    sizes: dict[int, str]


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


class Policy(abc.ABC):
    """Each front end has its own."""

    #: Whether it must first see a trace of the call with real tensors, to learn what that reads.
    needs_readings = False

    @abc.abstractmethod
    def choose(self, snapshot: Snapshot) -> Dynamic: ...

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        """Sees every trace. May give a reason not to use a symbolic one."""
        return None

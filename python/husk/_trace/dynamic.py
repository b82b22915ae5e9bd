"""Which sizes and integers a trace leaves free."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING

from husk._objects import Key
from husk._trace.snapshot import Node, Snapshot

if TYPE_CHECKING:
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
    #: The label of the integer in an entry.
    integers: dict[tuple[Node, Key], str] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.tensors or self.integers)


class Policy(abc.ABC):
    """Each front end has its own."""

    @abc.abstractmethod
    def choose(self, snapshot: Snapshot) -> Dynamic: ...

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        """Sees every trace. May give a reason not to use a symbolic one."""
        return None

"""What a trace is made of, and what it gives."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._trace import facts, places
from husk._trace.backward import Differentiation
from husk._trace.dynamic import Log
from husk._trace.probes import Probe
from husk._trace.property_guards import PropertyGuard


@contextlib.contextmanager
def _without_dynamo(move_to: object) -> Iterator[None]:
    """A part of the user's code may be under `torch.compile`."""
    is_loaded = internals.find_dynamo()
    with torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext():
        yield


@dataclasses.dataclass
class Target:
    """A function of one list of arguments, which may be longer than it needs."""

    run: Callable[[list[Any]], Any]
    #: How the user would name each argument.
    name_arguments: Callable[[list[Any]], list[str]]
    place: places.Place
    #: What a trace runs in its place, if anything.
    run_traced: Callable[[list[Any]], Any] | None = None
    #: In force while it is traced. It takes a function to call with each place that has no frame.
    context: Callable[[Callable[[places.Place], None]], contextlib.AbstractContextManager[None]] = (
        _without_dynamo
    )
    #: Whether tensors on the CPU stand for those on a GPU.
    is_for_gpu: bool = False
    #: Whether the backward pass may be traced too.
    traces_backward: bool = True
    #: Whether its traces are for a file, which has no guard on strides.
    is_saved: bool = False


@dataclasses.dataclass
class Trace:
    #: By the name of each instance and class.
    facts: dict[str, facts.Facts]
    #: What the guards take after the caller's arguments: globals, closures and constants.
    captured: list[Any]
    probes: list[Probe] = dataclasses.field(default_factory=list)
    #: The contents of the module.
    text: str = ""
    #: The value of each literal in the text, and for some why no program may hand them out.
    literals: dict[str, Any] = dataclasses.field(default_factory=dict)
    transients: dict[str, str] = dataclasses.field(default_factory=dict)
    property_guards: list[PropertyGuard] = dataclasses.field(default_factory=list)
    #: Why there is no text: an `UnsupportedError`, or what the function raised.
    failure: Exception | None = None
    #: Whether that is an effect, which may be one that happens only once.
    may_pass: bool = False
    occasion: Hashable = None
    #: Whether it failed at a `functools.cache` that a trace with fixed sizes would fill.
    misses_cache: bool = False
    #: Whether the function has started a backward pass of its own.
    runs_backward: bool = False
    #: Why sizes that were to be symbolic are not.
    specialized: str | None = None
    #: False if any of its tensors is fake.
    has_data: bool = True
    #: The memory of those that stay from call to call.
    model_bytes: int = 0
    #: Those that it has computed on.
    gpus: frozenset[torch.device] = frozenset()
    #: Where the user's code ran ops, and whether it knew that tensors might be fake.
    sites: frozenset[Hashable] = frozenset()
    expects_fakes: bool = False
    #: The plain numbers that the operators got there.
    numbers: dict[Hashable, set[tuple[Any, ...]]] = dataclasses.field(default_factory=dict)
    #: The texts of the literals that it has made, in order.
    made: tuple[str, ...] = ()
    #: What it has read from tensors, whether it lacked that, and whether it ran a custom operator.
    readings: Log = dataclasses.field(default_factory=Log)
    lacks_readings: bool = False
    is_committed: bool = False
    #: Whether it depends on where in their storages its tensors start.
    uses_offsets: bool = False
    #: For a file: the instances on whose strides it depends.
    uses_strides: frozenset[str] = frozenset()
    #: Whether its code could tell that two arguments are one object.
    compares_identities: bool = False
    #: Set if the text has a backward pass. Otherwise why not, if one would have been of use.
    differentiation: Differentiation | None = None
    undifferentiated: str | None = None

    #: Whether the trace was the call itself. If so, what that returned and whether it had effects.
    is_live: bool = False
    result: Any = None
    has_effects: bool = False
    #: The object of each instance. Whoever keeps the trace must empty this.
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)

"""A function with its specializations: picks one for each call, and traces when none applies."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, Self

import torch

from husk._base import settings
from husk._base.native import native
from husk._base.progress import showing_progress
from husk._base.schema import Cause
from husk._calling.history import History
from husk._calling.regions import THREAD, Regions, unreceived
from husk._calling.simulation import apply_simulation
from husk._calling.specialization import Fallback, Guarded, Specialization
from husk._calling.targets import make_target
from husk._driver.builds import Builds
from husk._driver.options import Options
from husk._driver.products import describe_product
from husk._trace import Policy, Target, Trace, heap, rehearse, trace
from husk._trace.patches import TRACE_LOCK
from husk._trace.places import spell
from husk._trace.snapshot import PLAIN, Kind
from husk.errors import HuskError, HuskWarning, UnsupportedError

MAX_TRACES = 16
#: Packing a smaller model leaves little free memory on the heap.
_WORTH_A_TRIM = 1 << 24

_log = logging.getLogger("husk")
# What `_try` gives in the place of a result.
_MISS, _EAGER = object(), object()


class _WarnOnce:
    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def __call__(self, message: str, kind: str = "") -> None:
        if (kind := kind or message) not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(f"husk: {message}", HuskWarning, stacklevel=2)


class Compiled:
    def __init__(
        self, target: Target, policy: Policy, options: Options, parent: Self | None = None
    ) -> None:
        """With a `parent`, this is a region of that function."""
        self._target, self._policy, self._options = target, policy, apply_simulation(options)
        target.is_for_gpu = self._options.moves_to_gpu
        target.traces_backward = options.gradients == "compiled"
        self._place = spell(target.place)
        # Replaced and never changed, so a call can read it without the lock.
        self._entries: tuple[Guarded, ...] = ()
        self._warn: _WarnOnce = parent._warn if parent else _WarnOnce()
        #: The effects that have ended a trace. Only one that does so again is a reason to give up.
        self._excused: set[Hashable] = parent._excused if parent else set()
        #: A region does not wait for `TRACE_LOCK`: its caller may hold a lock that the trace wants.
        self._waits = parent is None
        self._regions: Regions | None = None
        self._region_options = self._options
        self._can_have_regions, self._has_products = True, False
        self._is_full = False

    def __call__(self, arguments: list[Any]) -> Any:
        if TRACE_LOCK.thread and TRACE_LOCK.is_mine:
            return self._target.run(arguments)  # It becomes a part of its caller's trace.
        if THREAD.receiver:
            with unreceived():
                return self(arguments)
        ambient = settings.current()
        if ambient.function_modes:
            arguments = arguments + settings.function_modes(ambient)
        declined: dict[Guarded, str] = {}
        result = self._try(ambient, arguments, declined)
        if result is _MISS:
            with TRACE_LOCK.taken(self._waits) as is_taken:
                # Another thread's trace may have just added an entry, or hidden one by its patches.
                result = self._try(ambient, arguments, declined) if is_taken else _EAGER
                if result is _MISS:
                    result = self._grow(ambient, arguments, declined)
        return self._run_in_python(ambient, arguments) if result is _EAGER else result

    def _run_in_python(self, ambient: settings.Ambient, arguments: list[Any]) -> Any:
        if not self._regions or ambient.dispatch_modes or ambient.transformed:
            return self._target.run(arguments)
        with self._regions.receiving(self._has_products):
            return self._target.run(arguments)

    def _compile_region(self, callee: Any) -> Self:
        region = type(self)(make_target(callee), History(), self._region_options, self)
        region._can_have_regions = isinstance(callee, torch.nn.Module)
        return region

    def _note_trace(self, traced: Trace) -> None:
        self._has_products |= any(
            issubclass(node.cls, torch.Tensor)
            and node.cls not in PLAIN
            and node.kind is Kind.OBJECT
            for node in traced.facts.values()
        )
        if traced.runs_backward:  # It may ask for more than a compiled backward pass can give.
            self._region_options = dataclasses.replace(self._options, gradients="eager")

    def specialize(self, arguments: list[Any]) -> Specialization:
        """Compiles for `arguments` without running. Raises what keeps that from working."""
        clock = showing_progress(f"husk: compiling {self._place}")
        with clock, self._tracing(self._target, arguments) as traced:
            return self._add(traced, settings.current())

    def build(self, arguments: list[Any]) -> tuple[Trace, Builds]:
        """The same, for a program that is to be saved."""
        with self._tracing(dataclasses.replace(self._target, is_saved=True), arguments) as traced:
            return traced, Builds(traced, self._options, self._place)

    @contextlib.contextmanager
    def _tracing(self, target: Target, arguments: list[Any]) -> Iterator[Trace]:
        with TRACE_LOCK.taken() as is_taken:
            if not is_taken or TRACE_LOCK.is_mine:
                raise HuskError("Husk can't export while a function that it traces is running")
            arguments = arguments + settings.function_modes(settings.current())
            traced = trace(target, arguments, self._policy, is_live=False)
            if traced.may_pass:
                rehearse(target, arguments)
                traced = trace(target, arguments, self._policy, is_live=False)
            if traced.failure:
                raise traced.failure
            yield traced

    def simulate(self, arguments: list[Any], driver: native.Driver) -> Any:
        """Runs a program with `driver`, and never the function itself."""
        ambient, is_new = settings.current(), False
        guarded = arguments + settings.function_modes(ambient)
        declined: dict[Guarded, str] = {
            entry: "" for entry in self._entries if isinstance(entry, Fallback)
        }
        while (found := self._find(ambient, guarded, declined)) or not is_new:
            if not found:
                self.specialize(arguments)
                is_new = True
                continue
            entry, objects = found
            assert isinstance(entry, Specialization)
            try:
                return entry.run(objects, driver)
            except native.NotApplicable as error:
                declined[entry] = f"it does not hold that {error}"
            except native.RolledBack as error:
                raise HuskError(f"{self._place}: an operator raised '{error}'") from None
        reason = declined.get(self._entries[0]) or self._entries[0].mismatch(ambient, guarded)
        raise HuskError(f"{self._place}: the program can't be simulated, since {reason}")

    def _find(
        self, ambient: settings.Ambient, arguments: list[Any], declined: dict[Guarded, str]
    ) -> tuple[Guarded, list[Any]] | None:
        for entry in self._entries:
            if entry not in declined and (objects := entry.match(ambient, arguments)) is not None:
                return entry, objects
        return None

    def _try(
        self, ambient: settings.Ambient, arguments: list[Any], declined: dict[Guarded, str]
    ) -> Any:
        while found := self._find(ambient, arguments, declined):
            entry, objects = found
            if not isinstance(entry, Specialization):
                return _EAGER
            try:
                return entry.run(objects)
            except native.NotApplicable as error:
                declined[entry] = f"it no longer holds that {error}"
            except native.RolledBack as error:
                failure = str(error).partition("\n")[0]
                break
        else:
            return _MISS
        # This raises as eager does, unless the function itself catches the error.
        result = self._target.run(arguments)
        self._fall_back("rolled back", f"{self._place}: an operator raised '{failure}'")
        return result

    def _grow(
        self, ambient: settings.Ambient, arguments: list[Any], declined: dict[Guarded, str]
    ) -> Any:
        """Traces the call and adds an entry for it. Gives its result, or `_EAGER`."""
        if self._entries:
            latest = self._entries[0]
            change = declined.get(latest) or latest.mismatch(ambient, arguments)
            if self._is_full or len(self._entries) >= MAX_TRACES:
                self._open_regions()
                # A program may run far before it declines, and every later call would pay for that.
                self._is_full = True
                if len(declined) > MAX_TRACES // 2:
                    self._entries = tuple(
                        e for e in self._entries if e not in declined or e is latest
                    )
                if not any(isinstance(entry, Fallback) for entry in self._entries):
                    self._fall_back(
                        "limit",
                        f"{self._place}: it has been traced {MAX_TRACES} times, and now {change}",
                    )
                return _EAGER
            _log.info("%s: tracing again, since %s", self._place, change)
        with showing_progress(f"husk: compiling {self._place}"):
            return self._trace_call(ambient, arguments, declined)

    def _trace_call(
        self, ambient: settings.Ambient, arguments: list[Any], declined: dict[Guarded, str]
    ) -> Any:
        for policy in (self._policy, None):
            # A checkpoint counts the saved tensors, so its first run must be like its second.
            with settings.hiding_saved_tensor_hooks() as has_hooks:
                traced = trace(self._target, arguments, policy, is_live=not has_hooks)
            self._note_trace(traced)
            if traced.specialized:
                _log.info("%s: sizes stay fixed, since %s", self._place, traced.specialized)
            if traced.is_live:
                return self._adopt(traced, ambient, arguments)
            if traced.failure and not isinstance(traced.failure, UnsupportedError):
                break
            try:
                self._warn_of_unfused(self._add(traced, ambient))
            except UnsupportedError as error:
                if traced.failure or not policy:
                    self._give_up(traced, ambient, error)
            if (result := self._try(ambient, arguments, declined)) is not _MISS:
                return result
        return _EAGER

    def _adopt(self, traced: Trace, ambient: settings.Ambient, arguments: list[Any]) -> Any:
        """Adds an entry for a live trace, and gives the result of its call."""
        # A region's way to an effect is a part of its parent's, which has met that already.
        cause = str(traced.failure)
        if (
            traced.may_pass
            and ((cause, traced.occasion) if self._waits else cause) not in self._excused
        ):
            self._excused.update([cause, (cause, traced.occasion)])
            return traced.result
        try:
            entry = self._add(traced, ambient)
        except UnsupportedError as error:
            self._give_up(traced, ambient, error)
            return traced.result
        self._warn_of_unfused(entry)
        # Where it is harmless, even the first result comes from the program, as later ones will.
        if not traced.has_effects and (objects := entry.match(ambient, arguments)) is not None:
            with contextlib.suppress(native.NotApplicable, native.RolledBack):
                return entry.run(objects)
        return traced.result

    def _add(self, traced: Trace, ambient: settings.Ambient) -> Specialization:
        if traced.failure:
            raise traced.failure
        try:
            entry = Specialization(traced, ambient, self._options, self._place, self._warn)
            with contextlib.suppress(native.NotApplicable):
                entry.prepare(traced)
        finally:
            traced.objects.clear()
        self._entries = (entry, *self._entries)
        if traced.model_bytes >= _WORTH_A_TRIM:
            heap.trim()
        return entry

    def _open_regions(self) -> None:
        if self._can_have_regions and not self._regions:
            self._regions = Regions(self._compile_region)

    def _give_up(self, traced: Trace, ambient: settings.Ambient, error: UnsupportedError) -> None:
        self._open_regions()
        self._entries = (*self._entries, Fallback(traced, ambient))
        self._fall_back(str(error), str(error))

    def _warn_of_unfused(self, entry: Specialization) -> None:
        if entry.refusal:
            self._warn(f"{self._place}: the products run unfused, since {entry.refusal}")
        if slow := [
            describe_product(name, use)
            for name, use in entry.list_uses()
            if use.obstacle and use.obstacle.cause in (Cause.TRAINED_WEIGHT, Cause.TRAINED_PRODUCT)
        ]:
            cause = f"; {entry.undifferentiated}" * bool(entry.undifferentiated)
            self._warn(
                f"{slow[0].source}: {len(slow)} of the products with quantized weights run "
                f"unfused: {slow[0].reason}{cause}",
                "gradient",
            )

    def _fall_back(self, kind: str, reason: str) -> None:
        self._warn(f"{reason}; running through PyTorch instead", kind)

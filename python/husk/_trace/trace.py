"""Decides how often, and with what in the place of its tensors, a function is run to be traced."""

from collections.abc import Callable
from typing import Any

from husk._trace.attempt import Attempt
from husk._trace.dynamic import Dynamic
from husk._trace.policy import Policy, ReadingHistory
from husk._trace.records import Target, Trace


def trace(target: Target, arguments: list[Any], policy: Policy | None, is_live: bool) -> Trace:
    """The caller must have the `TRACE_LOCK`.

    A symbolic trace is always undone, and so is a sketch. Any other is too, unless `is_live`; and
    then this raises what the function raises. If it had no effect and has a backward pass, it does
    not count as the call even so.
    """
    if not policy:
        return Attempt(target, arguments).run(Dynamic(), is_live)
    return _Tracer(target, arguments, policy, is_live).trace()


def rehearse(target: Target, arguments: list[Any]) -> None:
    """Lets the function have its effects outside of Python's objects, and undoes the rest."""
    Attempt(target, arguments, allows_effects=True).run(Dynamic(), is_live=False)


class _Tracer:
    def __init__(self, target: Target, arguments: list[Any], policy: Policy, is_live: bool) -> None:
        self._target, self._arguments = target, arguments
        self._policy, self._is_live = policy, is_live
        # A file can't trace again, so what it reads stays guarded.
        self._readings = ReadingHistory() if target.is_saved else policy.readings
        #: The next attempt, whose snapshot the choice has been made from.
        self._next: Attempt | None = Attempt(target, arguments)
        self._is_large = self._next.is_large
        #: What has been traced with fixed sizes so far.
        self._fixed: Trace | None = None
        self._dynamic, self._has_witness = Dynamic(), False

    def trace(self) -> Trace:
        if self._readings.is_wanted:
            self._note(self._undo(_fix))
        specialized = None
        if self._choose(self._peek()) and (self._policy.trusts_fakes or self._show_real_tensors()):
            symbolic = self._trace_symbolic()
            if symbolic.lacks_readings and not self._target.is_saved and self._readings.ask():
                return self.trace()
            specialized = self._policy.review(symbolic, is_symbolic=True)
            if specialized and not (symbolic.failure or self._fixed) and self._witness():
                specialized = self._policy.review(symbolic, is_symbolic=True)
            if not (specialized or symbolic.failure):
                return symbolic
            self._readings.is_of_no_use |= bool(symbolic.failure and self._dynamic.free_readings)
            specialized = str(symbolic.failure or specialized).partition("\n")[0]
        if not self._is_live:
            fixed = self._fixed or self._note(self._undo(_fix))
        else:
            fixed = self._sketch() or self._note(self._take().run(Dynamic(), is_live=True))
        fixed.specialized = specialized
        return fixed

    def _show_real_tensors(self) -> bool:
        """Gives the policy a trace to judge the first symbolic one by."""
        if self._is_large:
            return self._witness()
        if not (fixed := self._undo(_fix)).failure:
            self._note(fixed)
        return not fixed.failure

    def _trace_symbolic(self) -> Trace:
        symbolic = self._undo(self._choose)
        if symbolic.misses_cache and not self._is_live:
            self._undo(_fix)  # This fills it.
            return self._undo(self._choose)
        return symbolic

    @property
    def _sketches(self) -> bool:
        return self._is_large and not self._policy.needs_values

    def _witness(self) -> bool:
        """Shows the policy a sketch with real tensors, if it can and has not yet."""
        if self._has_witness or not self._sketches:
            return False
        self._has_witness, seen = True, self._take().witness()
        if seen.failure:
            self._stop_sketching(seen)
        else:
            self._note(seen)
            self._fixed = None
        return not seen.failure

    def _sketch(self) -> Trace | None:
        """A trace with fixed sizes, where that costs less than a call."""
        if self._sketches and not self._fixed:
            sketch = self._take().run(Dynamic(), is_live=False, is_sketch=True)
            if sketch.failure:
                self._stop_sketching(sketch)
            else:
                self._note(sketch)
        return self._fixed if self._sketches else None

    def _stop_sketching(self, failed: Trace) -> None:
        self._is_large = False
        self._policy.needs_values = not (failed.may_pass or failed.misses_cache)

    def _undo(self, choose: Callable[[Attempt], Dynamic]) -> Trace:
        """A sketch if that works, and otherwise a trace that computes what it can."""
        attempt, is_sketch = self._take(), self._sketches
        dynamic = choose(attempt)
        traced = attempt.run(dynamic, is_live=False, is_sketch=is_sketch)
        has_other_cause = traced.may_pass or (
            dynamic and (traced.misses_cache or traced.lacks_readings)
        )
        if not (traced.failure and attempt.has_left_out_values) or has_other_cause:
            return traced
        attempt = self._take()
        traced = attempt.run(choose(attempt), is_live=False)
        self._policy.needs_values = not traced.failure
        return traced

    def _choose(self, attempt: Attempt) -> Dynamic:
        self._dynamic = attempt.choose(self._policy, self._readings)
        return self._dynamic

    def _note(self, fixed: Trace) -> Trace:
        self._readings.note(fixed)
        self._policy.review(fixed, is_symbolic=False)
        self._fixed = fixed if self._is_large and not fixed.failure else None
        return fixed

    def _peek(self) -> Attempt:
        self._next = self._next or Attempt(self._target, self._arguments)
        return self._next

    def _take(self) -> Attempt:
        attempt, self._next = self._peek(), None
        return attempt


def _fix(attempt: Attempt) -> Dynamic:
    return Dynamic()

"""Runs a function once under watch."""

import contextlib
import contextvars
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from husk._base import internals, settings
from husk._base.native import native
from husk._base.objects import is_a
from husk._trace import facts, ir, sketches
from husk._trace.attributes import AttributeWatcher
from husk._trace.backward import BackwardTracer, Differentiation, check_histories
from husk._trace.checkpoints import CheckpointWatcher
from husk._trace.dynamic import Dynamic
from husk._trace.escapes import EscapeWatcher
from husk._trace.execution import Executor
from husk._trace.methods import MethodWatcher
from husk._trace.operators import OperatorWatcher
from husk._trace.patches import TRACE_LOCK
from husk._trace.policy import Policy, ReadingHistory
from husk._trace.recorder import Recorder
from husk._trace.records import Target, Trace
from husk._trace.scripts import calling_sources
from husk._trace.snapshot import FakeTensor, Kind
from husk._trace.stride_use import StrideUse
from husk._trace.tensors import count_bytes
from husk._trace.values import Values
from husk.errors import UnsupportedError


class Attempt:
    def __init__(self, target: Target, arguments: list[Any], allows_effects: bool = False) -> None:
        self._target, self._count = target, len(arguments)
        self._recorder = Recorder(target.place, target.traces_backward)
        self._recorder.allows_effects = allows_effects
        values = self._values = Values(self._recorder)
        self._executor = Executor(values, target.is_for_gpu)
        self._operators = OperatorWatcher(values, self._executor)
        self._operators.stride_use = StrideUse(values) if target.is_saved else None
        self._ambient = settings.current()
        self._text, self._is_witness = "", False
        self._first_node = internals.get_sequence_number()
        self._differentiation: Differentiation | None = None
        self._undifferentiated: str | None = None
        #: Whether the backward pass has freed the history of the result.
        self._is_spent = False
        labels = target.name_arguments(arguments)
        labels += ["a torch function mode"] * (len(arguments) - len(labels))
        with self._recorder.unwatched():
            values.snapshot.add_arguments(arguments, labels)
            for argument in arguments:
                function = argument.__func__ if type(argument) is types.MethodType else argument
                if type(function) is types.FunctionType:
                    values.scope.open(function)
            tensors = [n.value for n in values.snapshot.nodes if is_a(n.value, torch.Tensor)]
            self._executor.sketch.is_only_way = any(map(native.is_hollow, tensors))
            self.is_large = sketches.is_worthwhile(tensors) and self._has_data()

    @property
    def has_left_out_values(self) -> bool:
        """Whether a trace that computes them might get further."""
        return self._executor.sketch.has_skipped and not self._executor.sketch.is_only_way

    def choose(self, policy: Policy, readings: ReadingHistory) -> Dynamic:
        with self._recorder.unwatched():
            if not self._has_data():
                return Dynamic()
            return readings.add_to(policy.choose(self._values.snapshot, self.is_large))

    def run(self, dynamic: Dynamic, is_live: bool, is_sketch: bool = False) -> Trace:
        """A sketch is undone, and leaves out the values of large tensors."""
        self._recorder.is_sketch = is_sketch or self._executor.sketch.is_only_way
        with self._recorder.interrupts.held():
            if is_live:
                return self._run(dynamic, is_live)
            return contextvars.copy_context().run(self._run, dynamic, is_live)

    def witness(self) -> Trace:
        """A sketch that only shows how the function goes, and has no text and no facts."""
        self._is_witness = True
        return self.run(Dynamic(), is_live=False, is_sketch=True)

    def _run(self, dynamic: Dynamic, is_live: bool) -> Trace:
        recorder, values = self._recorder, self._values
        recorder.is_live, result, failure = is_live, None, None
        try:
            try:
                result = self._call(dynamic)
            except Exception as error:
                if is_live:
                    raise
                failure = error
            finally:
                if not is_live:
                    self._undo()
            with recorder.unwatched():
                traced = self._describe(failure or recorder.refusal)
            traced.is_live = is_live and not self._is_spent
            traced.result = result if traced.is_live else None
            return traced
        finally:
            values.release()

    def _has_data(self) -> bool:
        nodes = self._values.snapshot.nodes
        return not (
            self._ambient.faking or any(n.cls is FakeTensor and not n.is_class for n in nodes)
        )

    def _call(self, dynamic: Dynamic) -> Any:
        recorder, values, root = self._recorder, self._values, self._values.snapshot.root
        with recorder.paused():
            if self._ambient.dispatch_modes or self._ambient.transformed:
                raise UnsupportedError(
                    "a dispatch mode, a functorch transform or forward AD is active"
                )
            values.scope.check()
            if dynamic:
                self._make_symbolic(dynamic)
        arguments = list((root.given_entries or root.entries).values())[: self._count]
        recorder.boundary = sys._getframe()
        with self._watching():
            result = (self._target.run_traced or self._target.run)(arguments)
        if not recorder.refusal:
            self._finish_forward(result)
        if not recorder.refusal:
            self._trace_backward(result)
        if not recorder.refusal:
            self._finish()
        return result

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        recorder, values = self._recorder, self._values
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._target.context(lambda to: setattr(recorder, "place", to)))
            if values.symbols:
                from husk._trace.as_subclass import making_proxies
                from husk._trace.numbers import disguised

                stack.enter_context(disguised(values.symbols))
                stack.enter_context(values.symbols.decomposing())
                stack.enter_context(making_proxies(values.symbols, recorder))
            stack.enter_context(TRACE_LOCK.running())
            TRACE_LOCK.is_abandoned = bool(recorder.refusal)
            if not recorder.refusal:
                for watcher in (
                    MethodWatcher(values),
                    AttributeWatcher(values),
                    CheckpointWatcher(recorder),
                    self._operators,
                    EscapeWatcher(values, self._operators.stride_use),
                ):
                    stack.enter_context(watcher.installed())
                stack.enter_context(calling_sources())
            recorder.interrupts.is_inside = True
            try:
                yield
            finally:
                recorder.interrupts.is_inside = False

    def _make_symbolic(self, dynamic: Dynamic) -> None:
        # These load sympy and Dynamo, which takes seconds.
        from husk._trace import stand_ins
        from husk._trace.symbols import Symbols

        values = self._values
        symbols = values.symbols = Symbols(self._recorder.emit_first)
        self._operators.reader.dynamic = dynamic
        symbols.has_floats = bool(dynamic.free_readings) or any(
            type(holder.entries[key]) is float for holder, key in dynamic.numbers
        )
        stand_ins.install(values.snapshot, dynamic, symbols)
        for node in values.snapshot.nodes:
            if node.kind is Kind.NUMBER:
                symbols.bind(node.stand_in, values.load(node), node.path)
        for node in dynamic.tensors:
            data = values.unwrap(values.load(node), is_first=True)
            symbols.bind_tensor(node.stand_in, data, node.path)

    def _finish_forward(self, result: Any) -> None:
        recorder, values = self._recorder, self._values
        with recorder.paused():
            now = settings.current()._replace(torch_function=self._ambient.torch_function)
            if now != self._ambient:
                raise UnsupportedError("the program leaves grad mode, autocast or the like changed")
            recorder.main.results.append(recorder.main.use(values.value_of(result)))
            values.synchronize_all()
            check_histories(values, self._first_node)

    def _trace_backward(self, result: Any) -> None:
        recorder = self._recorder
        with recorder.unwatched():
            tracer = BackwardTracer(self._values, result)
            if not (recorder.traces_backward and tracer.is_wanted):
                return
        was_live, forward_ops = recorder.is_live, len(recorder.main.ops)
        is_call = was_live and recorder.has_effects
        recorder.is_live, self._is_spent = False, not is_call
        try:
            self._differentiation = tracer.run(self._watching, keeps_graph=is_call)
        except Exception as error:
            is_reason = isinstance(error, UnsupportedError)
            reason = str(error) if is_reason else f"its backward pass raised {error!r}"
            self._undifferentiated = str(recorder.refusal or reason).partition("\n")[0]
            del recorder.main.ops[forward_ops:]
            recorder.refusal = None
            if recorder.hidden_gradient:
                recorder.give_up(f"{recorder.hidden_gradient}, and {self._undifferentiated}")
        finally:
            recorder.is_live = was_live
            if was_live:
                with recorder.unwatched():
                    self._executor.undo()

    def _finish(self) -> None:
        recorder, values = self._recorder, self._values
        with recorder.paused():
            self._operators.blanks.finish()
            values.scope.check()
            if changed := next((probe for probe in values.scope.probes if not probe.holds()), None):
                raise UnsupportedError(
                    f"the program changes {changed.path}, which a replay could not"
                )
            values.scope.probe_caches()
            if values.symbols:
                stood_in = (
                    n.value for n in values.snapshot.nodes if is_a(n.stand_in, torch.Tensor)
                )
                if recorder.uses_offsets and any(tensor.storage_offset() for tensor in stood_in):
                    raise UnsupportedError(
                        "the program uses the storage offset of a symbolic tensor"
                    )
                if values.scope.compares_types and not values.scope.expects_fakes:
                    raise UnsupportedError("the program compares a type with int or float")
                values.symbols.finish()
            self._pin_identities()
            self._text = "" if self._is_witness else self._print()

    def _pin_identities(self) -> None:
        """An object that is a key of a dictionary, or whose `id` is, must stay that object."""
        snapshot = self._values.snapshot
        holders = (node for node in snapshot.nodes if issubclass(node.cls, (dict, set)))
        keys = {
            key.name if type(key.name) is int else id(key.name)
            for node in holders
            for key in node.entries
        }
        for node in [
            n for n in snapshot.nodes[1:] if n.kind is Kind.OBJECT and id(n.value) in keys
        ]:
            snapshot.capture(node.value, node.path)

    def _undo(self) -> None:
        with self._recorder.unwatched():
            self._values.snapshot.restore()
            self._executor.undo()
            for probe in self._values.scope.probes:
                if not probe.holds():
                    probe.restore()
        settings.restore(self._ambient)

    def _describe(self, failure: Exception | None) -> Trace:
        recorder, values, snapshot = self._recorder, self._values, self._values.snapshot
        captured = list(snapshot.root.entries.values())[self._count :]
        strides = self._operators.stride_use
        if failure:
            # Running eagerly is right for any sizes, so the guard leaves them all free.
            loose = {} if self._is_witness else facts.collect(snapshot, is_loose=True)
            return Trace(
                loose,
                captured,
                failure=failure,
                may_pass=recorder.may_pass,
                occasion=recorder.occasion,
                misses_cache=recorder.misses_cache,
                runs_backward=recorder.runs_backward,
                lacks_readings=self._operators.reader.lacks_log,
            )
        return Trace(
            {} if self._is_witness else facts.collect(snapshot, recorder.uses_offsets),
            captured,
            values.scope.probes,
            self._text,
            values.literals.values,
            values.transients,
            list(recorder.property_guards),
            has_data=self._has_data(),
            model_bytes=count_bytes(node.value for node in snapshot.nodes if node.is_state),
            gpus=frozenset(recorder.gpus),
            sites=frozenset(self._operators.sites),
            numbers=self._operators.numbers,
            made=tuple(values.made),
            readings=self._operators.reader.log,
            is_committed=self._operators.reader.is_committed,
            expects_fakes=values.scope.expects_fakes,
            uses_offsets=recorder.uses_offsets,
            uses_strides=strides.list_dependent() if strides else frozenset(),
            compares_identities=values.scope.compares_identities,
            differentiation=self._differentiation,
            undifferentiated=self._undifferentiated,
            has_effects=recorder.has_effects,
            objects={node.symbol: node.value for node in snapshot.nodes},
        )

    def _print(self) -> str:
        values, main, root = self._values, self._recorder.main, self._values.snapshot.root
        attributes = []
        for key in root.entries:
            node = root.children.get(key)
            value = values.load(node) if node else ir.Value("!husk.literal", main)
            is_first = not node or node.origin == (root, key)
            main.arguments.append(value if is_first else ir.Value(value.type, main))
            attributes.append(f" {{husk.instance = {values.declarations.held(root, key)}}}")
        self._recorder.merge_sections()

        # The classes list the functions that printing the entry finds.
        printer = ir.Printer(values.names)
        entry = f"  func.func @main{printer.print_body(main, attributes)}"
        return "\n".join([*values.declarations.print(), *printer.functions, entry])

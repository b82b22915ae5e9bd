"""Watches the operators that reach the dispatcher, and the handlers that they go to."""

import collections
import contextlib
import functools
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchDispatch, DispatchKey, OpOverload, TorchDispatchMode
from husk._base.native import native
from husk._trace import collectives, places, schemas, syntax
from husk._trace.blanks import Blanks
from husk._trace.calls import record_dispatch
from husk._trace.direct import DirectCalls
from husk._trace.execution import Executor
from husk._trace.ir import Parts
from husk._trace.operator_call import OperatorCall, is_foreign, needs_gradient
from husk._trace.readings import Reader
from husk._trace.repeats import Call, Repeats, Template
from husk._trace.snapshot import PLAIN
from husk._trace.stride_use import Step, StrideUse
from husk._trace.tensors import find_tensors, has_dispatch
from husk._trace.values import Values
from husk.errors import UnsupportedError

aten = torch.ops.aten


class OperatorWatcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, values: Values, executor: Executor) -> None:
        super().__init__()
        self._values, self._recorder, self._executor = values, values.recorder, executor
        self._direct = DirectCalls(values.recorder)
        #: The operator and the tensors of each handler that is running.
        self._handlers: list[tuple[Any, ...]] = []
        self._fake_mode = _find_fake_mode()
        self.reader = Reader(values, executor)
        self.blanks = Blanks(values)
        self._repeats = Repeats(values, executor.sketch)
        self.stride_use: StrideUse | None = None
        #: The instructions of the user's code that have run an operator.
        self.sites: set[tuple[types.CodeType, int]] = set()
        #: For each of those and an operator, its plain numbers in each call, and None for the rest.
        self.numbers: dict[Hashable, set[tuple[Any, ...]]] = collections.defaultdict(set)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # A cast that autocast has kept from an earlier call would come from nowhere.
        cached_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self._direct.installed(), self:
                yield
        finally:
            torch.set_autocast_cache_enabled(cached_casts)

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if func is torch.ops.prim.device.default and type(args[0]) in PLAIN:
            return args[0].fake_device
        if recorder.is_paused:
            return func(*args, **kwargs)
        recorder.interrupts.deliver()
        recorder.check()
        if self._handlers and _find_fake_mode() is not self._fake_mode:
            # The handler only works out sizes, with fake tensors of its own.
            with recorder.unwatched():
                return func(*args, **kwargs)
        if not isinstance(func, OpOverload):
            recorder.refuse(f"the higher-order operator {func.name()} is not supported")
            return func(*args, **kwargs)
        if (wrappers := tuple(filter(has_dispatch, types))) and not self._direct.depth:
            return self._dispatch(func, wrappers, args, kwargs)
        if collectives.is_wrapping(func):
            return collectives.wrap(*args)
        if recorder.is_recording and func.namespace != "prim" and schemas.is_composite(func, args):
            return self._decompose(func, args, kwargs)
        with DisableTorchDispatch() if wrappers else contextlib.nullcontext():
            return self._record(func, args, kwargs)

    def _decompose(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        with self._recorder.unwatched():
            is_symbolic = self._executor.is_symbolic((args, kwargs))
        with self:
            # Some composites in C++ can't take symbolic sizes, and have a twin in Python that can.
            if is_symbolic:
                return func.decompose(*args, **kwargs)
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _dispatch(self, func: OpOverload, types: tuple[type, ...], args: Any, kwargs: Any) -> Any:
        tensors, name = find_tensors((args, kwargs)), types[0].__name__
        with self._recorder.paused():
            if not self._handlers and needs_gradient(tensors):
                # Autograd has recorded the op above the handler, and replaying its body would not.
                self._recorder.need_backward(
                    f"a gradient goes through the __torch_dispatch__ of {name}"
                )
            if torch.Tag.inplace_view in func.tags:
                raise UnsupportedError(f"{func} changes a {name} itself, and not its inner tensors")

        call = func, *map(id, tensors)
        if self._handlers[-1:] == [call]:
            # The handler asks for its own call again, as DTensor's does to reach its C++ twin.
            return NotImplemented
        self._handlers.append(call)
        try:
            for cls in types:
                receiver: Any = next(tensor for tensor in tensors if type(tensor) is cls)
                run = functools.partial(receiver.__torch_dispatch__, func, types, args, kwargs)
                with self:
                    result = record_dispatch(
                        self._values,
                        "__torch_dispatch__",
                        receiver,
                        str(func),
                        types,
                        (args, kwargs),
                        run,
                    )
                if result is not NotImplemented:
                    return result
        finally:
            self._handlers.pop()
        raise _unhandled(func, types)

    def _record(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        recorder, call, known, site, is_open = self._recorder, None, None, None, False
        if frame := places.find_frame(recorder.boundary):
            self.sites.add(site := (frame.f_code, frame.f_lasti))
            given = (*args, *kwargs.values())
            numbers = tuple(a if type(a) in (bool, int, float) and a == a else None for a in given)
            self.numbers[site, func].add(numbers)
        if recorder.is_recording:
            with recorder.paused():
                if func is aten.lift_fresh.default:
                    return self._lift(args[0])
                if func is aten._local_scalar_dense.default:
                    return self.reader.read_number((site, func), args[0])
                if func is aten.unbind.int:
                    self.reader.note_iteration(args[0])
                if recorder.is_sketch:
                    known = self._repeats.identify(func, args, kwargs, bool(self._handlers))
                if known and (template := self._repeats.find(known)):
                    return self._repeat(known, template)
                call = OperatorCall(self._values, func, args, kwargs, bool(self._handlers))
                self.blanks.note_call(call)
                if is_open := call.invocation.has_data_dependent_shape:
                    self.reader.begin_call()
                    if self._executor.lacks_values((args, kwargs)):
                        self.reader.finish_call(
                            call, fake := self.reader.free_sizes((site, func), None)
                        )
                        return fake
        if not call or recorder.refusal:
            with recorder.unwatched():
                return func(*args, **kwargs)

        self.reader.is_committed |= is_foreign(func)
        with recorder.unwatched():
            try:
                returned = self._executor.run(call, func, args, kwargs)
            except Exception as error:
                # The user's code may catch this, and go a way that other values would not.
                if not self._executor.fails_for_any_values(func, args, kwargs):
                    recorder.give_up(f"{func} raised {type(error).__name__}: {error}")
                raise
        with recorder.paused():
            if is_open:
                returned = self.reader.free_sizes((site, func), returned)
                self.reader.finish_call(call, returned)
            else:
                call.finish(returned)
            self.blanks.note_result(call, returned)
            if self.stride_use:
                step = Step.of(call.invocation)
                self.stride_use.note_call(step, (args, kwargs), call.written.values(), returned)
            if known:
                self._repeats.learn(known, call, func, returned)
        return returned

    def _repeat(self, call: Call, template: Template) -> Any:
        if template.base is None:
            self.blanks.note_use(call.operands)
        returned = self._repeats.repeat(call, template)
        if self.stride_use:
            self.stride_use.note_call(template.step, call.operands, (), returned)
        return returned

    def _lift(self, data: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(...)`: each call gets a copy of a constant of its own."""
        if native.has_data(data) and not data.untyped_storage().resizable():
            raise UnsupportedError("a tensor shares its memory with an array from outside PyTorch")
        values, tensor = self._values, aten.lift_fresh.default(data)
        constant = values.snapshot.capture(tensor.clone(), "a constant")
        source, result = values.load(constant), syntax.tensor_type(tensor)
        parts: Parts = ['husk.op "aten::clone"(', source, f") : ({source.type}) -> {result}"]
        values.bind(tensor, self._recorder.emit_one(parts, result))
        values.storages.mark_fresh(tensor)
        return tensor  # type: ignore[no-any-return]


def _find_fake_mode() -> object:
    return internals.get_fake_mode()


def _unhandled(func: OpOverload, types: Sequence[type]) -> TypeError:
    """What PyTorch raises, word for word."""
    return TypeError(
        f"Multiple dispatch failed for 'torch.ops.{func}'; all __torch_dispatch__ handlers "
        "returned NotImplemented:\n\n"
        + "".join(f"  - tensor subclass {cls!r}\n" for cls in types)
        + "\nFor more information, try re-running with TORCH_LOGS=not_implemented"
    )

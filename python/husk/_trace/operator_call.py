"""Turns one call of an operator on plain tensors into a `husk.op`."""

from typing import Any

import torch

from husk._base import internals
from husk._base.internals import OpOverload
from husk._base.objects import is_a
from husk._trace import ir, schemas, syntax
from husk._trace.collectives import is_collective
from husk._trace.facts import check_tensor
from husk._trace.schemas import Invocation
from husk._trace.snapshot import PLAIN
from husk._trace.tensors import find_tensors, is_index_vector, leaves, shares_storage
from husk._trace.values import Values
from husk.errors import UnsupportedError

#: Eager refuses a gradient that depends on the phases of their vectors, unless a mode is active.
_HAVE_PHASES = ("aten::linalg_eig", "aten::_linalg_eigh", "aten::_linalg_svd")


def _layout(tensor: torch.Tensor) -> str:
    return str((tensor.size(), tensor.stride(), tensor.storage_offset()))


class OperatorCall:
    """Made before the operator runs and finished after it, both while the recorder is paused."""

    def __init__(
        self, values: Values, func: OpOverload, args: Any, kwargs: Any, is_in_handler: bool
    ) -> None:
        self._values, self._func = values, func
        call = self.invocation = Invocation.bind(func, args, kwargs)
        _check(call)
        if is_collective(func) and "group_name" in call.arguments:
            group = call.arguments["group_name"]
            call.arguments["group_name"] = str(getattr(group, "group_name", group))
        #: The parts and the result types of its op, once it has one.
        self.emitted: tuple[list[str | ir.Value], list[str]] | None = None
        #: A temporary whose sizes it changes in place. Recording a view is simpler to compile.
        self._reshaped = None
        if torch.Tag.inplace_view in func.tags:
            view = schemas.as_view(func)
            if view and type(args[0]) in PLAIN and not values.snapshot.find(args[0]):
                self._reshaped, call.func = args[0], view
            elif (
                func.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.detach_)
                or not values.recorder.is_live
            ):
                raise UnsupportedError(f"{func} changes the sizes or the storage of a tensor")

        if self._reshaped is None and internals.get_schema(func).is_mutable:
            changed = [args[0]] if torch.Tag.inplace_view in func.tags else find_tensors(kwargs)
            for binding in filter(None, map(values.find, changed)):
                if binding.data:
                    raise UnsupportedError(f"{func} may change the sizes of a tensor a second time")
        self._parts, self._operands = values.spell_arguments(
            list(call.arguments.values())[: call.count]
        )
        numbered = enumerate(
            (p, values.see_through(leaf))
            for p in internals.get_schema(call.func).arguments
            for leaf in leaves(call.arguments[p.name])
        )
        tensors = {number: pair for number, pair in numbered if is_a(pair[1], torch.Tensor)}
        #: By the number of the operand.
        self._tensors = {number: tensor for number, (_, tensor) in tensors.items()}
        self.written = {n: tensor for n, (p, tensor) in tensors.items() if call.is_written(p)}
        self.aliased = {n: tensor for n, (p, tensor) in tensors.items() if call.is_aliased(p)}
        self._layouts = list(map(_layout, self.written.values()))
        inputs = filter(None, map(values.snapshot.find, self.written.values()))
        self._checks = {node: check_tensor(node, checks_offset=True) for node in inputs}

        operands = list(self._tensors.values())
        self.needs_gradient = not is_in_handler and (
            has_hidden_history(values, operands) or needs_gradient(operands)
        )
        #: PyTorch resolves a conj or neg bit with a clone, after autograd has seen the operator.
        self._resolves = func is torch.ops.aten.clone.default and (
            args[0].is_conj() or args[0].is_neg()
        )
        self._is_raw = is_in_handler and any(
            t.is_conj() or t.is_neg() for t in self._tensors.values()
        )
        self._is_ordered = (
            call.is_random
            or is_collective(func)
            or not (self.written or internals.get_schema(func).returns)
        )
        is_external = not all(map(values.storages.is_fresh, self.written.values()))
        # A batch norm's statistics, which its schema leaves out, have no part in autograd.
        if self.needs_gradient and is_external and internals.get_schema(func).is_mutable:
            raise UnsupportedError(f"{func} changes the autograd history of an input")
        values.recorder.has_effects |= call.is_random or is_external or is_foreign(func)
        values.recorder.external_writes += is_external and not is_collective(func)
        values.recorder.uses_offsets |= call.arguments.get("storage_offset") is not None

    def finish(self, returned: Any, has_open_sizes: bool = False) -> None:
        """With `has_open_sizes`, the types of the results have only their ranks."""
        call, values = self.invocation, self._values
        written = zip(self.written.values(), self._layouts, strict=True)
        resized = [tensor for tensor, layout in written if _layout(tensor) != layout]
        if resized and not values.recorder.is_live:
            raise UnsupportedError(f"{self._func} resizes the tensor that it writes to")
        new = call.new_results(returned) if self._reshaped is None else {0: self._reshaped}
        results, absent = find_tensors(new), [at for at, value in new.items() if value is None]
        if not (results or self.written or self._is_ordered):
            return  # A question about metadata, which the guards cover.
        types = list(map(syntax.open_type if has_open_sizes else syntax.tensor_type, results))
        values.recorder.gpus.update(result.device for result in results if result.is_cuda)
        if self._func.name() in _HAVE_PHASES and any(result.is_complex() for result in results):
            values.recorder.checked_gradient = str(self._func)
        values.recorder.has_index_vectors |= any(map(is_index_vector, results))
        for result in results:
            self._follow_storage(result)

        flags = (
            f" aliases {list(self.aliased)}" * bool(self.aliased)
            + f" writes {list(self.written)}" * bool(self.written)
            + " ordered" * self._is_ordered
            + " grad" * self.needs_gradient
            + " raw" * self._is_raw
            + f" absent {absent}" * bool(absent)
        )
        head = f"husk.op {syntax.string(call.func.name())}("
        tail = f"){flags} : {ir.types(self._operands)} -> ({', '.join(types)})"
        self.emitted = [head, *self._parts, tail], types
        for result, value in zip(results, values.recorder.emit(*self.emitted), strict=True):
            values.bind(result, value)
            if self._resolves and (binding := values.find(result)):
                binding.has_history = self.needs_gradient
        for tensor in resized:
            values.retype(tensor)
            if node := values.snapshot.find(tensor):
                node.check = node.check or self._checks[node]

    def _follow_storage(self, result: torch.Tensor) -> None:
        if type(result) not in PLAIN:
            raise UnsupportedError(f"{self._func} returns a {type(result).__name__}")
        # A schema may not say that a result is an argument or a view of one.
        self.aliased = self.aliased or {
            n: t for n, t in self._tensors.items() if shares_storage(result, t)
        }
        if all(map(self._values.storages.is_fresh, self.aliased.values())):
            self._values.storages.mark_fresh(result)


def needs_gradient(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def has_hidden_history(values: Values, operands: list[Any]) -> bool:
    bindings = filter(None, map(values.find, operands))
    return torch.is_grad_enabled() and any(own.has_history for own in bindings)


def is_foreign(func: OpOverload) -> bool:
    """Whether `func` may have effects that its schema does not tell."""
    return func.namespace not in ("aten", "prim", "prims")


def _check(call: Invocation) -> None:
    func = call.func
    if "c10d" in func.namespace and not is_collective(func):
        raise UnsupportedError(
            f"the collective {func} is not supported; use torch.distributed._functional_collectives"
        )
    if call.has_data_dependent_shape and (
        is_foreign(func) or internals.get_schema(func).is_mutable
    ):
        raise UnsupportedError(f"the shape that {func} returns depends on the data")
    returns_numbers = is_foreign(func) and not all(
        "Tensor" in str(r.type) for r in internals.get_schema(func).returns
    )
    if returns_numbers or torch.Tag.data_dependent_output in func.tags:
        raise UnsupportedError(f"{func} reads the values of a tensor into Python")

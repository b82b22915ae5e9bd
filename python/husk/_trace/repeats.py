"""Records again, at little cost, a call of an operator that a sketch has met before.

A model's layers call the same operators on tensors of the same types. Such a call has the same op
and results of the same layouts, and the conditions on its symbolic sizes have been noted already.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import FakeTensor, OpOverload
from husk._base.native import native
from husk._trace.ir import Value
from husk._trace.operator_call import OperatorCall, has_hidden_history, is_foreign
from husk._trace.sketches import Sketch
from husk._trace.stride_use import Step
from husk._trace.tensors import find_tensors, shares_storage
from husk._trace.values import Values


@dataclasses.dataclass(slots=True)
class Call:
    key: Hashable
    #: Its tensors and symbolic integers, and their values.
    operands: list[Any]
    values: list[Value]


@dataclasses.dataclass(slots=True)
class Template:
    #: A number stands for that operand.
    parts: list[str | int]
    types: list[str]
    #: A tensor like each result, and its layout when it was seen.
    models: list[torch.Tensor]
    layouts: list[Hashable]
    #: How several results come.
    container: type | None
    #: The operand that they are views of.
    base: int | None
    step: Step


class Repeats:
    """Call all of this while the recorder is paused."""

    def __init__(self, values: Values, sketch: Sketch) -> None:
        self._values, self._sketch = values, sketch
        self._templates: dict[Hashable, Template] = {}

    def identify(
        self, func: OpOverload, args: Any, kwargs: Any, is_in_handler: bool
    ) -> Call | None:
        if is_foreign(func) or not (identified := native.identify_call(func, args, kwargs)):
            return None
        values, (key, operands) = self._values, identified
        own = [
            values.value_of(o) if type(o) is torch.SymInt else values.data_of(o) for o in operands
        ]
        has_history = has_hidden_history(values, operands)
        return Call((key, is_in_handler, has_history, *[v.type for v in own]), operands, own)

    def find(self, call: Call) -> Template | None:
        template = self._templates.get(call.key)
        if not template:
            return None
        if type(template.models[0]) is FakeTensor:
            # These are the results themselves, whose sizes the program may have changed in place.
            is_intact = list(map(native.identify_layout, template.models)) == template.layouts
            return template if is_intact else None
        is_skipped = template.base is not None or self._sketch.skips(call.operands)
        return template if is_skipped else None

    def repeat(self, call: Call, template: Template) -> Any:
        values = self._values
        base = None if template.base is None else call.operands[template.base]
        if base is None:
            values.recorder.check_not_kept()
        results = [native.imitate(model, base) for model in template.models]
        if type(results[0]) is FakeTensor:
            # PyTorch notes in a tensor what it has worked out about its symbolic strides.
            template.models = results
        parts = [part if isinstance(part, str) else call.values[part] for part in template.parts]
        for result, value in zip(results, values.recorder.emit(parts, template.types), strict=True):
            if base is None:
                values.storages.mark_fresh(result)
            values.bind(result, value)
        return template.container(results) if template.container else results[0]

    def learn(self, call: Call, recorded: OperatorCall, func: OpOverload, returned: Any) -> None:
        results, invocation = find_tensors(returned), recorded.invocation
        container = type(returned) if type(returned) in (tuple, list) else None
        if (
            not (recorded.emitted and results)
            or len(results) != (len(returned) if container else 1)
            or recorded.written
            or internals.get_schema(func).is_mutable
            or invocation.is_random
            or invocation.has_data_dependent_shape
            or not all(map(_can_imitate, results))
        ):
            return
        parts, types = recorded.emitted
        base = next(iter(recorded.aliased), None)
        if [part for part in parts if isinstance(part, Value)] != call.values or not all(
            _list_sharers(result, call.operands) == [base] * (base is not None)
            for result in results
        ):
            return
        is_fake = type(results[0]) is FakeTensor
        if not is_fake and any(type(operand) is torch.SymInt for operand in call.operands):
            return
        numbers = iter(range(len(call.values)))
        self._templates[call.key] = Template(
            _join([part if isinstance(part, str) else next(numbers) for part in parts]),
            types,
            results if is_fake else [native.imitate(result, None) for result in results],
            list(map(native.identify_layout, results)),
            container,
            base,
            Step.of(invocation),
        )


def _can_imitate(result: torch.Tensor) -> bool:
    if type(result) is FakeTensor:
        return result.constant is None
    return type(result) is torch.Tensor and native.has_data(result)


def _list_sharers(result: torch.Tensor, operands: list[Any]) -> list[int]:
    tensors = ((n, own) for n, own in enumerate(operands) if type(own) is not torch.SymInt)
    return [number for number, tensor in tensors if shares_storage(result, tensor)]


def _join(parts: list[str | int]) -> list[str | int]:
    joined: list[str | int] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(last := joined[-1], str):
            joined[-1] = last + part
        else:
            joined.append(part)
    return joined

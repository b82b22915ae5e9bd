"""Records a run of a handler, a method, a hook or a descriptor as a body of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from husk._base.objects import SYMBOLIC
from husk._trace import syntax
from husk._trace.ir import Body, Call, Cases, Parts, Value
from husk._trace.patches import find_member
from husk._trace.snapshot import PLAIN
from husk._trace.tensors import leaves
from husk._trace.values import Values


@dataclasses.dataclass
class Lookup:
    """An op that reaches Python code through a name."""

    #: Such as "husk.getattr generic ".
    op: str
    name: str
    #: The class that has the code, its name there, and which accessor it is.
    member: tuple[type, str, str]
    #: What follows the receiver. For `husk.setattr` the first is the value.
    arguments: Sequence[Any] = ()
    is_hook: bool = False


def _record(
    values: Values,
    run: Callable[[], Any],
    begin: Callable[[Body], tuple[Cases, Callable[[], Parts]]],
) -> Any:
    """Calls `run`. What it does becomes a case. `begin` gives the body its arguments, and says
    whose case it is and how the op that reaches it starts."""
    recorder = values.recorder
    caller = recorder.body
    body = Body(caller)
    if recorder.is_recording:
        with recorder.paused():
            call = Call(body, *begin(body), recorder.here())
            for argument in body.operands:
                caller.use(argument)
    if not recorder.is_recording:
        return run()

    recorder.body, returned, has_returned = body, [], False
    try:
        result = run()
        if not recorder.refusal:
            with recorder.paused():
                returned = [values.value_of(leaf) for leaf in leaves(result)]
        has_returned = True
    finally:
        body.is_open, recorder.body = False, caller
        while body.on_close:
            body.on_close.pop()()
        # The trace holds no handler for an exception, so what a case did before one is inlined.
        caller.ops += [call] if body.ops and has_returned else body.ops
    for value in returned:
        caller.use(value)
    return result


def record_lookup(values: Values, receiver: Any, lookup: Lookup, run: Callable[[], Any]) -> Any:
    # `head` lasts as long as the trace, and so must not hold the arguments.
    op, name = lookup.op, lookup.name

    def begin(body: Body) -> tuple[Cases, Callable[[], Parts]]:
        def head() -> Parts:
            target, *rest = body.operands
            parts: list[str | Value | list[Value]] = [op, target, f" {syntax.string(name)}"]
            if op.startswith("husk.setattr"):
                parts += [" = ", rest.pop(0)]
            return [*parts, "(", rest, ")"] if rest else parts

        body.arguments = [values.synchronize(receiver)]
        body.arguments += [Value("!husk.literal", body)] * lookup.is_hook
        body.arguments += map(values.value_of, lookup.arguments)
        return values.declarations.cases(*lookup.member), head

    return _record(values, run, begin)


def record_dispatch(
    values: Values,
    protocol: str,
    receiver: Any,
    operator: str,
    types: Sequence[type],
    arguments: Any,
    run: Callable[[], Any],
) -> Any:
    """Records the turn of `receiver` among the `types` that PyTorch offers an operator to."""

    def begin(body: Body) -> tuple[Cases, Callable[[], Parts]]:
        after = list(types).index(type(receiver))

        def head() -> Parts:
            captures: Parts = [" captures(", body.captures, ")"] if body.captures else []
            start = f"husk.dispatch {protocol} {syntax.string(operator)}("
            return [start, body.arguments, ")", *captures, f" after {after}" * (after > 0)]

        operands = [leaf for leaf in leaves(arguments) if type(leaf) in (*PLAIN, *SYMBOLIC, *types)]
        if not any(operand is receiver for operand in operands):
            operands.append(receiver)
        # PyTorch goes by its own signature, which may not be the order of the keywords.
        if len(types) > 1:
            ranks = {cls: rank for rank, cls in enumerate(types)}
            objects = iter(
                sorted((o for o in operands if type(o) in ranks), key=lambda o: ranks[type(o)])
            )
            operands = [next(objects) if type(o) in ranks else o for o in operands]
        body.arguments = list(map(values.value_of, operands))
        owner, _ = find_member(type(receiver), protocol)
        assert owner
        return values.declarations.cases(owner, protocol, operator), head

    return _record(values, run, begin)

"""The ops that a trace records, nested as the calls were, and how they print as functions."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from husk._trace import syntax


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    type: str
    #: The outermost body in which it has a name.
    home: "Body"


#: The text of an op after its results. A list stands for its values with commas between.
Parts = Sequence[str | Value | Sequence[Value]]


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    results: Sequence[Value]
    parts: Parts
    #: A file and a line.
    place: tuple[str, int]


@dataclasses.dataclass(eq=False)
class Body:
    """What one run of a handler, a method or the traced function did.

    Python code shares values through closures and containers as well as arguments and results.
    `use` finds that out as it happens, and turns it into further arguments and results.
    """

    parent: "Body | None" = None
    arguments: list[Value] = dataclasses.field(default_factory=list)
    captures: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    ops: list["Op | Call"] = dataclasses.field(default_factory=list)
    is_open: bool = True
    #: What to do when it closes.
    on_close: list[Callable[[], object]] = dataclasses.field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        """What its caller passes. The name that a hook takes comes from the lookup."""
        return [*(value for value in self.arguments if value.home is not self), *self.captures]

    def use(self, value: Value) -> Value:
        """Gives `value` a name in this body, which is open."""
        while not value.home.is_open and value.home.parent:
            value.home.results.append(value)
            value.home = value.home.parent
        body = self
        while body is not value.home and body.parent:
            if value not in body.arguments and value not in body.captures:
                body.captures.append(value)
            body = body.parent
        return value


@dataclasses.dataclass(eq=False)
class Call:
    """An op that reaches a member of a class, and the body that it ran."""

    body: Body
    #: The functions of that member so far. The body joins them when it is printed.
    cases: "Cases"
    #: The op's text up to its case number, once the body's captures are known.
    head: Callable[[], Parts]
    place: tuple[str, int]


@dataclasses.dataclass(eq=False)
class Cases:
    """The distinct bodies of one member."""

    name: str
    #: The symbol of each, by its text.
    functions: dict[str, str] = dataclasses.field(default_factory=dict)


def types(values: Iterable[Value]) -> str:
    return "(" + ", ".join(value.type for value in values) + ")"


def signature(operands: Iterable[Value], results: Sequence[Value]) -> str:
    return f" : {types(operands)} -> {results[0].type if len(results) == 1 else types(results)}"


def location(place: tuple[str, int]) -> str:
    return f" loc({syntax.string(place[0])}:{place[1]}:0)"


class Printer:
    """Prints bodies as functions. A member that ran the same way twice gets one."""

    def __init__(self, symbols: syntax.Names) -> None:
        self.functions: list[str] = []
        self._symbols = symbols

    def print_body(self, body: Body, argument_attributes: Sequence[str] = ()) -> str:
        """All of a function after its name."""
        arguments = [*body.arguments, *body.captures]
        names = {value: f"%arg{index}" for index, value in enumerate(arguments)}
        declared = [f"%arg{index}: {value.type}" for index, value in enumerate(arguments)]
        for index, attributes in enumerate(argument_attributes):
            declared[index] += attributes

        def spell(part: str | Value | Sequence[Value]) -> str:
            if isinstance(part, str):
                return part
            return names[part] if isinstance(part, Value) else ", ".join(names[v] for v in part)

        lines, count = [f"({', '.join(declared)}) -> {types(body.results)} {{"], 0
        for entry in body.ops:
            op = self._print_call(entry) if isinstance(entry, Call) else entry
            text = "".join(map(spell, op.parts)) + location(op.place)
            for count, result in enumerate(op.results, count + 1):  # noqa: B020
                names[result] = f"%{count - 1}"
            lines.append(f"    {spell(op.results)} = {text}" if op.results else f"    {text}")
        returned = f" {spell(body.results)} : {types(body.results)[1:-1]}" if body.results else ""
        return "\n".join([*lines, f"    return{returned}", "  }"])

    def _print_call(self, call: Call) -> Op:
        body, functions = call.body, call.cases.functions
        text = self.print_body(body)
        if text not in functions:
            functions[text] = self._symbols.fresh(call.cases.name)
            self.functions.append(f"  func.func private {syntax.symbol(functions[text])}{text}")
        case = list(functions).index(text)
        tail = signature(body.operands, body.results)
        return Op(body.results, [*call.head(), f" case {case}" * (case > 0), tail], call.place)

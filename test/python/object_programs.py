"""Random class hierarchies and attribute programs, each as Python and as IR.

Every piece of code is a list of steps, and each step is written twice, side by side. The code of
a member touches only names that come before its own, so every program ends.
"""

import dataclasses
import functools
import itertools
import random

import torch

NAMES = ("a", "b", "c", "d")
ANY, LITERAL = "!husk.any", "!husk.literal"
TENSOR = "!husk.tensor<2x2xf32>"
ACCESSORS = {"get": "__get__", "set": "__set__", "delete": "__delete__"}


@dataclasses.dataclass
class Code:
    """A function of `self`, in both languages. A variable `x` is `%x` in the IR."""

    python: list = dataclasses.field(default_factory=list)
    ir: list = dataclasses.field(default_factory=list)

    def add(self, python, ir):
        self.python.append(python)
        self.ir.append(ir)


def widen(body, caught):
    """A `husk.try` that gives what `body` yields or the error that it raises, as `!husk.any`."""
    handler = f"^bb0(%e: {LITERAL}): husk.yield %e : {LITERAL}"
    return f'husk.try {{\n{body}\n}} except "{caught}" {{ {handler} }} : {ANY}'


class Program:
    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self._numbers = itertools.count()
        self.is_tensor = self.random.random() < 0.2
        #: Where the Python code runs.
        self.scope = {"Tensor": torch.Tensor}
        self.ir = ["husk.class @Tensor {}"]
        self.types = {}
        classes = []
        for number in range(self.random.randint(1, 6)):
            classes += self._add_class(f"C{number}", classes)
        for name in ("x", "y"):
            self._add_instance(name, self.random.choice(classes[len(classes) // 2 :]))
        self.steps = [self._make_step() for _ in range(self.random.randint(4, 12))]
        self.steps += [self._make_step("vars", name) for name in ("x", "y")]
        #: Whether nothing catches an error of the last step.
        self.is_exposed = self.random.random() < 0.15
        if self.is_exposed:
            self.steps.append(self._make_step())

    def _fresh(self):
        return f"v{next(self._numbers)}"

    def _constant(self, code):
        """A variable of type `!husk.literal`."""
        name = self._fresh()
        code.add(f"{name} = {name[1:]}", f'%{name} = husk.literal #husk.literal<"{name[1:]}">')
        return name, LITERAL

    def _access(self, code, kind, target, name, value=None, owner=None):
        """Adds one access, and gives the variable and the type of its result."""
        (obj, type_), result = target, self._fresh()
        if kind == "set":
            value, value_type = value or self._constant(code)
            ir = f'husk.setattr %{obj} "{name}" = %{value} : ({type_}, {value_type}) -> ()'
            code.add(f"{obj}.{name} = {value}", ir)
        elif kind == "delete":
            code.add(f"del {obj}.{name}", f'husk.delattr %{obj} "{name}" : ({type_}) -> ()')
        elif kind == "vars":
            code.add(f"{result} = list(vars({obj}))", f"%{result} = husk.vars %{obj} : {type_}")
            return result, LITERAL
        else:
            python, op = {
                "get": (f"{obj}.{name}", "getattr"),
                "generic": (f"object.__getattribute__({obj}, '{name}')", "getattr generic"),
                "super": (f"super({owner}, {obj}).{name}", f"getattr super @{owner}"),
                "has": (f"hasattr({obj}, '{name}')", "hasattr"),
                "call": (f"{obj}.{name}()", "call_method"),
                "call super": (f"super({owner}, {obj}).{name}()", f"call_method super @{owner}"),
            }[kind]
            gives = "i1" if kind == "has" else ANY
            code.add(
                f"{result} = {python}",
                f'%{result} = husk.{op} %{obj} "{name}" : ({type_}) -> {gives}',
            )
            return result, gives
        return self._constant(code)

    def _raise(self, code):
        exception, message = (
            self.random.choice(["AttributeError"] * 3 + ["ValueError"]),
            self._fresh(),
        )
        code.add(f"raise {exception}('{message}')", f'husk.raise "{exception}"("{message}")')

    def _fill(self, code, owner, name, value=None, supers=()):
        """Adds a few steps that touch the names before `name`, and gives the last result."""
        result, earlier = self._constant(code), NAMES[: NAMES.index(name)]
        for _ in range(self.random.randint(0, 2)):
            if self.random.random() < 0.1:
                self._raise(code)
            elif supers and self.random.random() < 0.4:
                result = self._access(
                    code, self.random.choice(supers), ("self", ANY), name, owner=owner
                )
            elif earlier:
                kind = self.random.choice(["get", "get", "set", "set", "delete", "has", "generic"])
                result = self._access(code, kind, ("self", ANY), self.random.choice(earlier), value)
        return result

    def _define(self, label, code, parameters, result):
        """Gives the Python function and the IR's list of cases."""
        symbol = self._fresh()
        lines = [*code.python, f"return {result[0] if result else None}"]
        source = f"def {symbol}({', '.join(n for n, _ in parameters)}):\n"
        exec(
            source + "".join(f"    {line}\n" for line in "\n".join(lines).splitlines()), self.scope
        )
        self.scope[symbol].__qualname__ = label
        declared = ", ".join(f"%{name}: {type_}" for name, type_ in parameters)
        returned = f"%{result[0]} : {result[1]}" if result else ""
        body = "\n  ".join([*code.ir, f"return {returned}"])
        self.ir.append(
            f"func.func private @{symbol}({declared}) -> ({result[1] if result else ''}) "
            f"{{\n  {body}\n}}"
        )
        return self.scope[symbol], f"[@{symbol}]"

    def _make_accessor(self, owner, name, accessor, supers=("super",)):
        code, value = Code(), ("value", ANY) if accessor == "set" else None
        result = self._fill(code, owner, name, value, supers if accessor == "get" else ())
        parameters = [("self", ANY), *filter(None, [value])]
        return self._define(
            f"{owner}.{name}", code, parameters, result if accessor == "get" else None
        )

    def _make_member(self, owner, name):
        """The Python object and the op."""
        kind = self.random.choice(
            ["attribute", "method", "cached_property", *["property", "descriptor"] * 2]
        )
        if kind == "attribute":
            value = next(self._numbers)
            return value, f'husk.attribute "{name}" = #husk.literal<"{value}">'
        if kind in ("method", "cached_property"):
            function, cases = self._make_accessor(owner, name, "get", ("super", "call super"))
            member = function if kind == "method" else functools.cached_property(function)
            return member, f'husk.{kind} "{name}" {cases}'

        chosen = [a for a in ACCESSORS if self.random.random() < 0.6] or ["get"]
        made = {accessor: self._make_accessor(owner, name, accessor) for accessor in chosen}
        op = f'husk.{kind} "{name}" ' + " ".join(f"{a} {cases}" for a, (_, cases) in made.items())
        if kind == "property":
            return property(*(made.get(accessor, [None])[0] for accessor in ACCESSORS)), op

        def bind(accessor, function):
            return lambda _, obj, *rest: function(obj, *rest[: accessor == "set"])

        methods = {ACCESSORS[a]: bind(a, function) for a, (function, _) in made.items()}
        return type(
            "Descriptor", (), {**methods, "__repr__": lambda _: f"<descriptor {name}>"}
        )(), op

    def _make_hook(self, owner, hook):
        """It has a way of its own with one name, and passes the others on."""
        special, gives = self.random.choice(NAMES), hook in ("__getattribute__", "__getattr__")
        value = ("value", ANY) if hook == "__setattr__" else None
        parameters = [("self", ANY), ("name", LITERAL), *filter(None, [value])]

        own, other, result = Code(), Code(), self._fresh()
        found = self._fill(own, owner, special, value)
        if hook == "__getattr__":
            self._raise(other)
            passed = self._constant(other)
        else:
            passed, rest = (self._fresh(), ANY), [name for name, _ in parameters[1:]]
            types = ", ".join(type_ for _, type_ in parameters)
            other.add(
                f"{passed[0]} = super({owner}, self).{hook}({', '.join(rest)})",
                f"{f'%{passed[0]} = ' * gives}husk.call_method super @{owner} %self "
                f'"{hook}"(%{", %".join(rest)}) : ({types}) -> ({ANY * gives})',
            )

        def branch(code, last):
            python = "".join(f"\n    {line}" for line in [*code.python, f"{result} = {last[0]}"])
            # Both sides of an `scf.if` must yield one type.
            widened = self._fresh()
            give = f"%{widened} = {widen(f'husk.yield %{last[0]} : {last[1]}', 'nothing')}"
            return python, "\n".join([*code.ir, *([give, f"scf.yield %{widened} : {ANY}"] * gives)])

        (own_python, own_ir), (other_python, other_ir) = branch(own, found), branch(other, passed)
        code = Code()
        code.add(
            f"if name == '{special}':{own_python}\nelse:{other_python}",
            f"%special = husk.literal #husk.literal<\"'{special}'\">\n"
            f"%is = husk.is %name, %special : {LITERAL}, {LITERAL}\n"
            f"{f'%{result} = ' * gives}scf.if %is -> ({ANY * gives}) "
            f"{{\n{own_ir}\n}} else {{\n{other_ir}\n}}",
        )
        function, cases = self._define(hook, code, parameters, (result, ANY) if gives else None)
        return function, f'husk.method "{hook}" {cases}'

    def _add_class(self, name, earlier):
        """Gives its name in a list, or nothing if Python refuses its bases."""
        bases = self.random.sample(
            earlier, self.random.randint(min(1, len(earlier)), min(3, len(earlier)))
        )
        bases = bases or ["Tensor"] * self.is_tensor
        members, ops, slots = {}, [], None
        if self.random.random() < 0.3:
            slots = members["__slots__"] = self.random.sample(NAMES, self.random.randint(0, 2))
            ops += [f'husk.slot "{slot}" = #husk.slot<"{name}.{slot}">' for slot in slots]
        hooks = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")
        for key in (*NAMES, *hooks):
            if key not in (slots or ()) and self.random.random() < (0.12 if key in hooks else 0.35):
                members[key], op = (self._make_hook if key in hooks else self._make_member)(
                    name, key
                )
                ops.append(op)
        try:
            self.scope[name] = type(name, tuple(self.scope[base] for base in bases), members)
        except TypeError:
            return []
        inherits = f"bases [@{', @'.join(bases)}]" if bases else ""
        self.ir.append(
            f"husk.class {'slotted' * (slots is not None)} @{name} {inherits} {{\n"
            + "\n".join(ops)
            + "\n}"
        )
        return [name]

    def _add_instance(self, name, owner):
        cls, entries = self.scope[owner], []
        obj = self.scope[name] = torch.ones(2, 2).as_subclass(cls) if self.is_tensor else cls()
        for key in (
            self.random.sample(NAMES, self.random.randint(0, 3)) if cls.__dictoffset__ else ()
        ):
            value = object.__getattribute__(obj, "__dict__")[key] = next(self._numbers)
            entries.append(f'"{key}" = #husk.literal<"{value}">')
        self.types[name] = f"!husk.object<@{owner}{f', {TENSOR}' * self.is_tensor}>"
        self.ir.append(
            f"husk.instance @{name} of @{owner} : {self.types[name]} {{{', '.join(entries)}}}"
        )

    def _make_step(self, kind=None, target=None):
        code, target, name = Code(), target or self.random.choice("xy"), self.random.choice(NAMES)
        kind = kind or self.random.choice(
            [*["get", "set"] * 3, "delete", "has", "generic", "call", "vars"]
        )
        if self.is_tensor and kind in ("set", "delete", "has") and self.random.random() < 0.3:
            name = self.random.choice(["T", "shape", "is_leaf"])
        value = ("y", self.types["y"]) if self.random.random() < 0.15 else None
        return code, self._access(code, kind, (target, self.types[target]), name, value)

    def print_ir(self):
        lines = []
        for number, (code, (result, type_)) in enumerate(self.steps):
            caught = "nothing" if self.is_exposed and number == len(self.steps) - 1 else "Exception"
            body = "\n".join([*code.ir, f"husk.yield %{result} : {type_}"])
            lines.append(f"%r{number} = {widen(body, caught)}")
        results, types = (
            [f"%r{n}" for n in range(len(self.steps))],
            ", ".join([ANY] * len(self.steps)),
        )
        arguments = ", ".join(
            f"%{n}: {type_} {{husk.instance = @{n}}}" for n, type_ in self.types.items()
        )
        lines += [f"return {', '.join(results)} : {types}"]
        main = (
            f"func.func @seed{self.seed}({arguments}) -> ({types}) {{\n" + "\n".join(lines) + "\n}"
        )
        return "\n".join([*self.ir, main])

    def run_python(self):
        """What each step gives or raises, spelled as the IR spells it."""
        outcomes = []
        for code, (result, _) in self.steps:
            try:
                exec("\n".join(code.python), self.scope)
                outcomes.append(self._spell(self.scope[result]))
            except (AttributeError, TypeError, ValueError) as error:
                outcomes.append(f"{type(error).__name__}: {error}")
        return outcomes

    def _spell(self, value):
        if value is self.scope["y"]:
            return "@y"
        if type(value).__name__ == "method":
            return f"<method {value.__func__.__qualname__}>"
        return str(value).lower() if type(value) is bool else repr(value)

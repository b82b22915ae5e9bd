"""What a piece of code may do, as far as its instructions show."""

import collections
import dis
import functools
import itertools
import types
from typing import NamedTuple

#: These call the functions that they are given from C, where no profile function sees it.
_CALLERS = frozenset(["map", "filter", "iter", "starmap", "reduce", "partial", "defaultdict"])
_IDENTITIES = frozenset(["id", "is_", "is_not"])


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    #: Strings that may be given to `getattr` or `hasattr`.
    optional: frozenset[str]
    imports: tuple[str, ...]
    #: The globals that may be handed to C, to be called there.
    handed: tuple[str, ...]
    #: Whether it may ask if two objects of its caller's are one.
    compares_identities: bool
    #: Whether it may ask if the `type` of something is `int` or `float`, which a symbol's is not.
    compares_types: bool


@functools.lru_cache(4096)
def find_names(code: types.CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    named = [op for op in instructions if op.opcode in dis.hasname]
    ops = [(op.opname, op.argval) for op in named]
    # The last bit of the operand says that the global is called.
    handed = (op.argval for op in named if op.opname == "LOAD_GLOBAL" and not (op.arg or 0) & 1)
    own = tuple(dict.fromkeys(name for op, name in ops if op.endswith("_GLOBAL")))
    strings = [c for c in code.co_consts if type(c) is str and c.isidentifier()]
    return Names(
        own + tuple(strings if "globals" in own else ()),
        frozenset(name for op, name in ops if not op.endswith("_GLOBAL")),
        frozenset(strings if "getattr" in own or "hasattr" in own else ()),
        tuple(name for op, name in ops if op == "IMPORT_NAME"),
        () if _CALLERS.isdisjoint(code.co_names) else tuple(handed),
        not _IDENTITIES.isdisjoint(code.co_names) or _compares_identities(instructions),
        _compares_types(instructions),
    )


def _compares_identities(instructions: list[dis.Instruction]) -> bool:
    """`is` says nothing of that if a constant or a global, or an attribute of one, follows it."""
    steps = [op.opname for op in instructions if op.opname not in ("LOAD_ATTR", "EXTENDED_ARG")]
    return any(
        step == "IS_OP" and before not in ("LOAD_CONST", "LOAD_GLOBAL")
        for before, step in itertools.pairwise(steps)
    )


def _compares_types(instructions: list[dis.Instruction]) -> bool:
    """Whether one line calls `type`, and names one of those classes without calling it."""
    lines: dict[int | None, set[tuple[str, bool]]] = collections.defaultdict(set)
    for op in instructions:
        if op.opname == "LOAD_GLOBAL" and op.positions:
            lines[op.positions.lineno].add((op.argval, bool((op.arg or 0) & 1)))
    return any(
        ("type", True) in own and not own.isdisjoint([("int", False), ("float", False)])
        for own in lines.values()
    )


@functools.lru_cache(256)
def find_type_tests(code: types.CodeType) -> frozenset[int]:
    """The offsets of the instructions that give `isinstance` its second argument."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "PRECALL"]

    def get_start(op: dis.Instruction) -> object:
        return op.positions and (op.positions.lineno, op.positions.col_offset)

    starts = {
        get_start(op) for op in ops if (op.opname, op.argval) == ("LOAD_GLOBAL", "isinstance")
    }
    pairs = itertools.pairwise(ops)
    return frozenset(
        last.offset for last, op in pairs if op.opname == "CALL" and get_start(op) in starts
    )


@functools.lru_cache(256)
def is_given_a_list(code: types.CodeType, offset: int) -> bool:
    """Whether the call at `offset` surely has an argument that is spelled as a list or a tuple."""
    ops = [op for op in dis.get_instructions(code) if op.offset <= offset]
    if ops[-1].opname != "CALL":
        return False
    # Going back, an argument is done by the first instruction that leaves it on top of the stack.
    count, height, lowest = ops[-1].arg or 0, 0, 1
    ops = ops[:-1] if ops[-2].opname == "PRECALL" else ops
    for op, later in zip(reversed(ops[:-1]), reversed(ops), strict=False):
        if later.is_jump_target or op.opcode in dis.hasjrel or height <= -count:
            return False
        if height < lowest and op.opname != "KW_NAMES":
            is_constant = op.opname == "LOAD_CONST" and type(op.argval) is tuple
            if is_constant or op.opname in ("BUILD_LIST", "BUILD_TUPLE", "LIST_EXTEND"):
                return True
            lowest = height
        height -= dis.stack_effect(op.opcode, op.arg)
    return False

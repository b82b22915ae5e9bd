"""The tables of include/husk/Schema, as `native.decode` gives them.

`tools/dev update-generated` writes this file.
"""

from __future__ import annotations

import dataclasses
import enum


class DType(enum.IntEnum):
    ABSENT = 0
    BOOL = 1
    I8 = 2
    I16 = 3
    I32 = 4
    I64 = 5
    U8 = 6
    U16 = 7
    U32 = 8
    U64 = 9
    F16 = 10
    BF16 = 11
    F32 = 12
    F64 = 13
    COMPLEX_F16 = 14
    COMPLEX_F32 = 15
    COMPLEX_F64 = 16
    F8E4M3FN = 17
    F8E4M3FNUZ = 18
    F8E5M2 = 19
    F8E5M2FNUZ = 20
    F8E8M0FNU = 21


class Coding(enum.IntEnum):
    INTEGER = 0
    TABLE = 1
    EXACT_TABLE = 2
    E4M3 = 3
    E5M2 = 4
    E8M0 = 5
    SPARSE = 6


class PlaneType(enum.IntEnum):
    ABSENT = 0
    I8 = 1
    U8 = 2
    BF16 = 3
    F16 = 4
    F32 = 5


class Term(enum.IntEnum):
    WHOLE = 0
    SCALE = 1
    ZERO = 2
    OFFSET = 3
    CODES = 4


class Cause(enum.IntEnum):
    ABSENT = 0
    TOO_MANY_VALUES = 1
    NOT_FINITE = 2
    COMPLEX = 3
    SMALL_GROUPS = 4
    CANNOT_PACK = 5
    RESTLESS = 6
    OVERWRITTEN = 7
    WRITTEN = 8
    TRAINED_WEIGHT = 9
    TRAINED_PRODUCT = 10
    WEIGHT_ELSEWHERE = 11
    INDICES_ELSEWHERE = 12
    NO_KERNELS_FOR_DEVICE = 13
    FROM_ANOTHER_PRODUCT = 14
    CONJ_OR_NEG = 15
    ACTIVATION_TYPE = 16
    EMPTY = 17
    ROWS_WITH_GAPS = 18
    LARGE_BATCH = 19
    SYMBOLIC_FACTOR = 20
    UNUSUAL_OPERATOR = 21
    UNKNOWN_OPERATOR = 22
    UNKNOWN_USE = 23
    NOT_FIXED = 24
    NO_VALUES = 25
    OLD_GPU = 26
    FOREIGN_GPU = 27


class ReferenceKind(enum.IntEnum):
    ANYTHING = 0
    ATTRIBUTE = 1
    ITEM = 2
    SLOT = 3
    LITERAL = 4
    OBJECT = 5
    RESULT = 6
    ARGUMENT = 7
    PACKED = 8


class CaptureObstacle(enum.IntEnum):
    ABSENT = 0
    READS_VALUES = 1
    RESIZES = 2
    RECORDS_GRADIENTS = 3
    UNKNOWN_EFFECTS = 4
    RETURNS_ARGUMENT = 5
    LEAVES_GPU = 6
    SEVERAL_GPUS = 7


class ConstantKind(enum.IntEnum):
    ABSENT = 0
    TRUTH = 1
    INTEGER = 2
    REAL = 3
    COMPLEX = 4
    TEXT = 5
    DEVICE = 6
    ELEMENT_TYPE = 7
    LIST = 8
    OPERAND = 9


class Autograd(enum.IntEnum):
    SKIP = 0
    TRACK = 1
    RECORD = 2


class Operation(enum.IntEnum):
    ADD_INTS = 0
    SUBTRACT_INTS = 1
    MULTIPLY_INTS = 2
    FLOOR_DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    ADD_FLOATS = 6
    SUBTRACT_FLOATS = 7
    MULTIPLY_FLOATS = 8
    DIVIDE = 9
    AND = 10
    OR = 11
    XOR = 12
    EQUAL = 13
    UNEQUAL = 14
    LESS = 15
    AT_MOST = 16
    GREATER = 17
    AT_LEAST = 18
    TO_FLOAT = 19
    COPY = 20
    SELECT = 21
    UNDEFINED = 22


class SourceKind(enum.IntEnum):
    INPUT = 0
    NUMBER = 1
    RESULT = 2
    STORED = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorType:
    dtype: DType = DType.ABSENT
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    device: str = ""
    is_conj: bool = False
    is_neg: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodedPlane:
    bits: int = 0
    coding: Coding = Coding.INTEGER
    scale: PlaneType = PlaneType.ABSENT
    offset: PlaneType = PlaneType.ABSENT


@dataclasses.dataclass(frozen=True, kw_only=True)
class Book:
    columns: int = 0
    bits: int = 0
    signs: int = 0
    mirror: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    bits: int = 0
    group: int = 0
    base: int = 0
    spacing: int = 0
    coding: Coding = Coding.INTEGER
    scale: PlaneType = PlaneType.ABSENT
    zero: PlaneType = PlaneType.ABSENT
    offset: PlaneType = PlaneType.ABSENT
    has_order: bool = False
    has_factors: bool = False
    coded_scale: CodedPlane | None = None
    coded_zero: CodedPlane | None = None
    coded_offset: CodedPlane | None = None
    run: int = 0
    book: Book | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Obstacle:
    cause: Cause = Cause.ABSENT
    term: Term = Term.WHOLE
    detail: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    index: int = 0
    layout: Layout | None = None
    obstacle: Obstacle | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurements:
    weights: tuple[Measurement, ...] = ()
    ir: bytes = b""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reference:
    kind: ReferenceKind = ReferenceKind.ANYTHING
    name: str = ""
    number: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Guard:
    name: str = ""
    type: TensorType | None = None
    keys: tuple[int, ...] = ()
    values: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rebuild:
    name: str = ""
    cls: str = ""
    data: Reference | None = None
    wrapper: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class WriteBack:
    target: Reference
    erased: tuple[Reference, ...] = ()
    keys: tuple[Reference, ...] = ()
    values: tuple[Reference, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultType:
    type: TensorType | None = None
    views: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueGuard:
    message: str = ""
    is_random: bool = False
    arguments: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightUse:
    is_lookup: bool = False
    rows: int = 0
    columns: int = 0
    line: str = ""
    source: str = ""
    arguments: tuple[int, ...] = ()
    layout: Layout | None = None
    kernel: str = ""
    obstacle: Obstacle | None = None
    op: str = ""
    op_line: str = ""
    bits: float = 0.0
    is_corrected: bool = False
    is_rotated: bool = False
    undecoded_op: str = ""
    undecoded_line: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward:
    outputs: tuple[int, ...] = ()
    saved: tuple[int, ...] = ()
    state: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Boundary:
    sources: tuple[Reference, ...] = ()
    written: tuple[int, ...] = ()
    results: tuple[ResultType, ...] = ()
    returns: tuple[Reference, ...] = ()
    guards: tuple[Guard, ...] = ()
    entries: tuple[Reference, ...] = ()
    rebuilds: tuple[Rebuild, ...] = ()
    writebacks: tuple[WriteBack, ...] = ()
    value_guards: tuple[ValueGuard, ...] = ()
    weights: tuple[WeightUse, ...] = ()
    backward: Backward | None = None
    capture_obstacle: CaptureObstacle = CaptureObstacle.ABSENT
    suits_graph: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compiled:
    boundary: Boundary
    executable: bytes = b""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constant:
    kind: ConstantKind = ConstantKind.ABSENT
    integer: int = 0
    reals: tuple[float, ...] = ()
    text: str = ""
    dtype: DType = DType.ABSENT
    elements: tuple[Constant, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    sizes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    schema: str = ""
    arguments: tuple[Constant, ...] = ()
    autograd: Autograd = Autograd.SKIP
    lists_returns: bool = False
    absent: tuple[int, ...] = ()
    shapes: tuple[Shape, ...] = ()
    dtype: DType = DType.ABSENT
    is_raw: bool = False
    is_constant: bool = False
    saves: tuple[int, ...] = ()
    saves_generator: str = ""
    commits: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic:
    operation: Operation = Operation.ADD_INTS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Literal:
    value: Constant


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extent:
    dim: int = 0
    is_stride: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Item:
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assume:
    value: Constant | None = None
    message: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Raise:
    message: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alloc:
    type: TensorType
    buffer: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    kernel: str = ""
    with_next: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapLaunch:
    kernel: str = ""
    offsets: tuple[int, ...] = ()
    views: tuple[TensorType, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPULaunch:
    kernel: str = ""
    outputs: int = 0
    packed: tuple[int, ...] = ()
    counts: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckedCall:
    callees: tuple[str, ...] = ()
    limits: tuple[int, ...] = ()
    unfused: str = ""
    weights: int = 0
    sources: int = 0
    dims: tuple[int, ...] = ()
    saves: bool = False
    weight_rows: int = 0
    description: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unlowered:
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    arguments: tuple[int, ...] = ()
    instructions: tuple[Instruction, ...] = ()
    results: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branch:
    if_true: Block
    if_false: Block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    body: Block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instruction:
    action: (
        Call
        | Arithmetic
        | Literal
        | Extent
        | Item
        | Assume
        | Raise
        | Alloc
        | Launch
        | MapLaunch
        | GPULaunch
        | CheckedCall
        | Unlowered
        | Branch
        | Loop
    )
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    dying: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackSite:
    index: int = 0
    recipe: str = ""
    rows: int = 0
    columns: int = 0
    device: str = ""
    planes: tuple[Term, ...] = ()
    layout: Layout | None = None
    obstacle: Obstacle | None = None
    sources: tuple[int, ...] = ()
    result: int = 0
    owners: tuple[Term, ...] = ()
    is_sparse: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Function:
    name: str = ""
    digest: str = ""
    registers: int = 0
    arguments: int = 0
    written: tuple[int, ...] = ()
    prologue: tuple[Instruction, ...] = ()
    packs: tuple[PackSite, ...] = ()
    body: tuple[Instruction, ...] = ()
    results: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str = ""
    start: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPUKernel:
    name: str = ""
    ptx: str = ""
    capability: int = 0
    threads: int = 0
    shared_bytes: int = 0
    awaits: bool = False
    is_specific: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Executable:
    main: Function
    functions: tuple[Function, ...] = ()
    follows_arguments: bool = False
    kernels: tuple[Kernel, ...] = ()
    gpu_kernels: tuple[GPUKernel, ...] = ()
    image: bytes = b""
    architecture: str = ""
    features: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimension:
    name: str = ""
    least: int = 0
    most: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Input:
    name: str = ""
    dtype: DType = DType.ABSENT
    shape: tuple[Dimension, ...] = ()
    is_conj: bool = False
    is_neg: bool = False
    is_optional: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    kind: SourceKind = SourceKind.INPUT
    position: int = 0
    stored: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assignment:
    name: str = ""
    source: Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conditions:
    autocast: DType = DType.ABSENT
    contiguous: tuple[int, ...] = ()
    uses_offsets: bool = False
    identities: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    code: str = ""
    shapes: tuple[Shape, ...] = ()
    conditions: Conditions | None = None
    arguments: tuple[Source, ...] = ()
    written: tuple[int, ...] = ()
    outputs: tuple[Assignment, ...] = ()
    updates: tuple[Assignment, ...] = ()
    suits_graph: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameter:
    name: str = ""
    tree: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    name: str = ""
    type: TensorType | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportRow:
    name: str = ""
    rows: int = 0
    columns: int = 0
    source: str = ""
    kind: str = ""
    format: str = ""
    bits: float = 0.0
    kernel: str = ""
    reason: str = ""
    op: str = ""
    op_source: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    name: str = ""
    inputs: tuple[Input, ...] = ()
    context: int = 0
    parameters: tuple[Parameter, ...] = ()
    returns: str = ""
    outputs: tuple[Output, ...] = ()
    report: tuple[ReportRow, ...] = ()
    variants: tuple[Variant, ...] = ()
    restarts: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredTensor:
    name: str = ""
    type: TensorType
    crc32: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    target: str = ""
    entries: tuple[Entry, ...] = ()
    tensors: tuple[StoredTensor, ...] = ()
    zeros: tuple[StoredTensor, ...] = ()
    state: tuple[str, ...] = ()
    packed: tuple[str, ...] = ()
    sequences: int = 0
    lengths: str = ""
    histories: tuple[str, ...] = ()

"""Which functions that are written in C a replay can do without.

Such a function gives the same for the same arguments, and changes only what a snapshot holds; or it
is PyTorch's, and what it does reaches the dispatcher. Any function that is not named here is taken
to read or to change something else.
"""

import enum
import re
import types
from typing import Any


class Verdict(enum.Enum):
    PURE = enum.auto()
    UNKNOWN = enum.auto()
    #: It gives one of PyTorch's settings.
    SETTING = enum.auto()
    #: It reads a tensor's values, or those of any vector of integers among its arguments.
    READS_VALUES = enum.auto()
    READS_INTEGERS = enum.auto()


#: All of their functions and classes are pure, but for the exceptions below.
_MODULES = frozenset(
    """builtins math cmath itertools collections functools operator re sre struct json heapq bisect
    abc typing types weakref string codecs unicodedata binascii statistics zlib array contextvars
    decimal datetime opcode ast tokenize suggestions numpy torch optree""".split()  # noqa: SIM905
)
_EXCEPTIONS = frozenset(
    """builtins.print builtins.input builtins.breakpoint builtins.globals
    datetime.now datetime.utcnow datetime.today datetime.astimezone datetime.timestamp
    datetime.fromtimestamp decimal.getcontext decimal.setcontext decimal.localcontext
    numpy.fromfile numpy.tofile numpy.dump numpy.empty numpy.empty_like
    weakref.getweakrefcount weakref.getweakrefs
    torch.from_file torch.fork torch.wait""".split()  # noqa: SIM905
)
#: The pure ones of other modules. What a warning does is seen if it is shown.
_FUNCTIONS = frozenset(
    """sys._getframe sys._getframemodulename sys.exc_info sys.exception sys.intern sys.getsizeof
    sys.getrecursionlimit sys.getdefaultencoding sys.getfilesystemencoding sys.getprofile
    sys.gettrace posix.fspath posix._path_normpath
    warnings.warn warnings.warn_explicit warnings._filters_mutated""".split()  # noqa: SIM905
)

_TENSOR_READS = ("tolist", "numpy", "data_ptr", "const_data_ptr", "_to_dlpack")
#: Composites whose C++ reads a tensor before any operator sees it.
_INTEGER_READS = {"tensor_split", "_pad_packed_sequence", "_pack_padded_sequence", "ctc_loss"}
_INTEGER_READS |= {"lstm", "gru", "rnn_tanh", "rnn_relu"}
#: Objects of PyTorch's whose state is no tensor's.
_STATEFUL = re.compile(r"(_Cuda|_Xpu)?(Generator|Event|Stream|CUDAGraph)(Base)?")
#: The settings that a call's guard has anyway, or that only say how operators are dispatched.
_ACCOUNTED = re.compile(
    r"grad|inference|autocast|default_dtype|torch_function|dispatch|sdp|tracing|functorch|mode$"
    r"|Capturing"  # A caller's CUDA graph takes the replay as it is.
    r"|anomaly|multithreading|view_replay|_tls|fwd|_set_(conj|neg)$|^is_(floating|complex|conj|neg)"
)
_GETTER = re.compile(r"_?(cuda_)?(get|is)[_A-Z]")
_SETTER = re.compile(r"_?(cuda_)?set[_A-Z]|_cuda_(reset|emptyCache|mem)")


def _name_package(module: object) -> str:
    """Such as "operator" for "_operator", and "torch" for "torch._C"."""
    return str(module).partition(".")[0].removeprefix("_")


def is_known_class(cls: type) -> bool:
    return _name_package(cls.__module__) in _MODULES and not _STATEFUL.fullmatch(cls.__name__)


def _find_owner(function: Any) -> type | None:
    """The class that defines a method."""
    holder = function.__self__
    if holder is None or issubclass(type(holder), types.ModuleType):
        return None
    classes = (*holder.__mro__,) if issubclass(type(holder), type) else ()
    for cls in (*classes, *type(holder).__mro__):
        member = vars(cls).get(function.__name__)
        if member is function or type(member) in (
            types.MethodDescriptorType,
            types.ClassMethodDescriptorType,
        ):
            return cls
    return None  # pybind11 binds its functions to an object of its own.


def describe(function: Any) -> str:
    owner = _find_owner(function)
    holder = owner.__name__ if owner else function.__module__ or "builtins"
    return f"{holder}.{function.__name__}".removeprefix("builtins.")


def judge(function: Any) -> Verdict:
    owner, name = _find_owner(function), function.__name__
    package = _name_package(owner.__module__ if owner else function.__module__ or "builtins")
    if package == "torch":
        if owner and not is_known_class(owner):
            return Verdict.UNKNOWN
        if name in _TENSOR_READS:
            return Verdict.READS_VALUES
        if name in _INTEGER_READS:
            return Verdict.READS_INTEGERS
        is_operator = owner or function.__qualname__.startswith("_VariableFunctions")
        if not is_operator and not _ACCOUNTED.search(name):
            if _SETTER.match(name):
                return Verdict.UNKNOWN
            if _GETTER.match(name):
                return Verdict.SETTING
    full = f"{package}.{name}"
    is_pure = full in _FUNCTIONS or (package in _MODULES and full not in _EXCEPTIONS)
    return Verdict.PURE if is_pure else Verdict.UNKNOWN

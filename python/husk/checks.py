"""`husk.check`."""

import contextlib
import copy
import dataclasses
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._base.objects import is_a
from husk._base.obstacles import Explanation
from husk._driver.products import explain_obstacle
from husk._frontend.handlers import find_read_names
from husk._frontend.replicas import copy_data, find_changes, list_data, read_state, replicate, walk
from husk._trace.tensors import has_dispatch
from husk.errors import HuskError, UnsupportedError
from husk.program import export


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that a subclass gets wrong."""

    #: "cycle", "flatten", "detach", "parameter", "deepcopy", "swap_tensors", "load_state_dict",
    #: "torch.save", "conj", "neg" or "fusion".
    kind: str
    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.cause}; {self.cure}"


def check(tensor: torch.Tensor) -> list[Finding]:
    """Tries what PyTorch will do with a tensor subclass, on copies of `tensor`.

    The list is empty for a sound one. An operation that raises is no finding, since it loses
    nothing in silence.
    """
    if not is_a(tensor, torch.Tensor):
        raise HuskError(f"check takes a tensor, not a {type(tensor).__name__}")
    if cycles := list(_check_cycle(tensor)):
        return cycles  # All else would recurse without end.
    findings: list[Finding] = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for trial in _TRIALS:
            replica = replicate(tensor)
            with contextlib.suppress(_Unsupported):
                findings.extend(trial(replica))
    return findings


class _Unsupported(Exception):
    pass


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise _Unsupported(f"{type(error).__name__}: {error}".partition("\n")[0]) from error


def _join(changes: list[str]) -> str:
    return ", ".join(repr(path) if path else "its class, sizes or values" for path in changes)


def _check_cycle(tensor: torch.Tensor) -> Iterator[Finding]:
    tensors = [("tensor", tensor), *walk(tensor, "tensor", set())]
    for outer, holder in tensors:
        inside = walk(holder, outer, set()) if is_a(holder, torch.Tensor) else ()
        if inner := next((path for path, held in inside if held is holder), None):
            yield Finding(
                "cycle",
                f"{outer} holds itself as {inner}, as after swap_tensors(t, Wrapper(t))",
                "wrap t.detach() instead",
            )
            return


def _check_flatten(tensor: Any) -> Iterator[Finding]:
    cls = type(tensor)
    if not any(hasattr(cls, name) for name in ("__tensor_flatten__", "__tensor_unflatten__")):
        return

    def round_trip() -> tuple[list[str], Any]:
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        return names, cls.__tensor_unflatten__(inner, context, tensor.size(), tensor.stride())

    original, cure = replicate(tensor), "make __tensor_unflatten__ undo __tensor_flatten__"
    try:
        names, rebuilt = _attempt(round_trip)
    except _Unsupported as error:
        yield Finding(
            "flatten", f"flatten and unflatten do not round-trip, but raise {error}", cure
        )
        return
    changes = find_changes(original, rebuilt)
    if wrong := [path for path in changes if path.partition(".")[0] in ("", *names)]:
        yield Finding(
            "flatten", f"the round trip of flatten and unflatten changes {_join(wrong)}", cure
        )
    read = find_read_names(cls)
    if omitted := [p for p in changes if p not in wrong and p.partition(".")[0] in read]:
        yield Finding(
            "flatten",
            f"flatten and unflatten omit {_join(omitted)}, which a handler reads",
            "return it from __tensor_flatten__, and set it in __tensor_unflatten__",
        )


def _check_detach(tensor: torch.Tensor) -> Iterator[Finding]:
    detached, name = _attempt(tensor.detach), type(tensor).__name__
    cure = f"have aten.detach return a new {name} around the same inner tensors"
    if detached is tensor:
        yield Finding(
            "detach", "detach returns the same object, so a flag set on one is set on both", cure
        )
    elif type(detached) is not type(tensor) and not is_a(tensor, torch.nn.Parameter):
        yield Finding(
            "detach", f"detach loses the class, and returns a {type(detached).__name__}", cure
        )


def _check_parameter(tensor: torch.Tensor) -> Iterator[Finding]:
    try:
        if not is_a(tensor, torch.nn.Parameter):
            _attempt(torch.nn.Parameter, tensor, False)
    except _Unsupported as error:
        yield Finding(
            "parameter",
            f"it can't be a parameter, since nn.Parameter raises {error}",
            f"have aten.detach return a new {type(tensor).__name__}",
        )


def _report_loss(kind: str, old: Any, new: Any, cure: str) -> Iterator[Finding]:
    if changes := find_changes(old, new):
        yield Finding(kind, f"{kind} loses {_join(changes)}", cure)


def _check_deepcopy(tensor: torch.Tensor) -> Iterator[Finding]:
    cure = "have __deepcopy__ copy every attribute, and aten.clone keep the class"
    yield from _report_loss("deepcopy", replicate(tensor), _attempt(copy.deepcopy, tensor), cure)


def _check_swap(tensor: torch.Tensor) -> Iterator[Finding]:
    """A module that converts or loads a parameter swaps it with a detached one."""
    original = replicate(tensor)
    other = _attempt(tensor.detach) if has_dispatch(type(tensor)) else replicate(tensor)
    if other is not tensor and type(other) is type(tensor):
        other = replicate(other)  # A view of the tensor would keep it from being swapped.
        _attempt(torch.utils.swap_tensors, tensor, other)
        cure = (
            "modules swap a parameter with its detached copy, so have detach keep every attribute"
        )
        yield from _report_loss("swap_tensors", original, tensor, cure)


def _check_load(tensor: torch.Tensor) -> Iterator[Finding]:
    def blank(data: torch.Tensor) -> torch.Tensor:
        copied = copy_data(data)
        copied.new_empty(0, dtype=torch.uint8).set_(copied.untyped_storage()).zero_()
        return copied

    original, source, target = replicate(tensor), torch.nn.Module(), torch.nn.Module()
    source._buffers["weight"], target._buffers["weight"] = tensor, replicate(tensor, blank)
    _attempt(target.load_state_dict, _attempt(source.state_dict))
    cure = "have aten.copy_ copy every inner tensor, or raise NotImplementedError"
    yield from _report_loss("load_state_dict", original, target._buffers["weight"], cure)


def _check_save(tensor: torch.Tensor) -> Iterator[Finding]:
    original, file = replicate(tensor), io.BytesIO()
    cure = "have __getstate__ and __reduce_ex__ keep every attribute, or use husk.save_state"
    _attempt(torch.save, tensor, file)
    file.seek(0)
    try:
        loaded = _attempt(lambda: torch.load(file, weights_only=False))
    except _Unsupported as error:
        yield Finding("torch.save", f"torch.save writes a file whose loading raises {error}", cure)
    else:
        yield from _report_loss("torch.save", original, loaded, cure)


def _check_bits(tensor: torch.Tensor) -> Iterator[Finding]:
    if not has_dispatch(type(tensor)) or not read_state(tensor):
        return

    def resolve(data: torch.Tensor) -> torch.Tensor:
        return data.clone()

    def conjugate(data: torch.Tensor) -> torch.Tensor:
        return data.clone().conj_physical().conj()

    def negate(data: torch.Tensor) -> torch.Tensor:
        return internals.neg_view(-data) if data.is_neg() else data.clone()

    # Real tensors get a neg bit only on request, and complex ones a conj bit from any `conj()`.
    inner = list_data(tensor)
    for bit, key, convert, applies in (
        ("conj", "Conjugate", conjugate, any(data.is_complex() for data in inner)),
        ("neg", "Negative", negate, any(data.is_neg() for data in inner)),
    ):
        if applies and (name := _find_disagreement(tensor, resolve, convert)):
            yield Finding(
                bit,
                f"the handler for {name} ignores the {bit} bit of an inner tensor",
                f"call resolve_{bit}() on it in the constructor, or compute under "
                f"torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.{key}, False)",
            )


def _find_disagreement(tensor: torch.Tensor, *converters: Any) -> str | None:
    operations: dict[str, Callable[[Any], Any]] = {
        "mul": lambda x: x * 2,
        "add": lambda x: x + x,
        "sin": torch.sin,
        "sum": torch.sum,
        "clone": torch.clone,
    }
    for name, operation in operations.items():
        with contextlib.suppress(_Unsupported):
            old, new = (list_data(_attempt(operation, replicate(tensor, c))) for c in converters)
            pairs = zip(old, new, strict=False)
            if not all(a.shape == b.shape and a.allclose(b, 1e-3, 1e-5, True) for a, b in pairs):
                return name
    return None


def _check_fusion(tensor: torch.Tensor) -> Iterator[Finding]:
    with DisableTorchFunction():
        shape, dtype, device = tensor.size(), tensor.dtype, tensor.device
    has_codes = any(
        t.itemsize == 1 or not (t.is_floating_point() or t.is_complex()) for t in list_data(tensor)
    )
    if len(shape) != 2 or not dtype.is_floating_point or not has_codes:
        return
    layer = torch.nn.Linear(1, 1, bias=False)
    layer._parameters["weight"] = tensor  # type: ignore[assignment]
    x = torch.ones(1, shape[1], dtype=dtype, device=device)
    _attempt(layer, x)
    try:
        uses = export(layer, (x,))._example.list_uses()
        explanations = [explain_obstacle(use) for _, use in uses if use.obstacle and not use.kernel]
    except UnsupportedError as error:
        explanations = [Explanation(str(error))]
    for problem, advice in explanations:
        cure = advice or "write dequantize with PyTorch's own operators"
        yield Finding("fusion", f"its linear does not fuse: {problem}", cure)


_TRIALS = (
    *(_check_flatten, _check_detach, _check_parameter, _check_deepcopy, _check_swap),
    *(_check_load, _check_save, _check_bits, _check_fusion),
)

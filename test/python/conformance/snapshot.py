"""Deep, override-free descriptions of Python values that contain tensors.

A snapshot maps a path such as ``result[0].payload <dtype>`` to a fact. Tensors are read
through the C base class with both override protocols off, so no subclass code runs.
"""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._C import TensorBase

Facts = dict[str, Any]

RTOL = 1e-4
ATOL = 1e-5
BOOKKEEPING_PREFIX = "_dynamo_"
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
TENSOR_FIELDS = ("dtype", "shape", "requires_grad")


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_a(value: object, *classes: type) -> bool:
    """isinstance without its look at `value.__class__`, which a subclass can intercept."""
    return issubclass(type(value), classes)


def attributes(value: object) -> dict[str, Any]:
    """Return the filled slots and the instance dict."""
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, member in vars(cls).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[f"<slot {name}>"] = member.__get__(value)
    try:
        entries = object.__getattribute__(value, "__dict__")
    except AttributeError:
        entries = {}
    return found | {k: v for k, v in entries.items() if not k.startswith(BOOKKEEPING_PREFIX)}


def children(value: Any) -> dict[str, Any]:
    """Map path suffixes to the objects that `value` holds."""
    if is_a(value, *ATOMS, type, types.FunctionType):
        return {}
    if is_a(value, tuple, list):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if is_a(value, dict):
        return {f"[{key!r}]": item for key, item in value.items()}
    held = attributes(value)
    if is_a(value, torch.nn.Module):
        public = {name: item for name, item in held.items() if not name.startswith("_")}
        held = public | held["_parameters"] | held["_buffers"] | held["_modules"]
    return {f".{name}": held[name] for name in sorted(held)}


def walk(path: str, value: Any, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield everything reachable from `value`, stopping at cycles."""
    yield path, value
    if id(value) not in ancestors:
        for suffix, child in children(value).items():
            yield from walk(path + suffix, child, (*ancestors, id(value)))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the real storage, or None for wrappers and fake or empty tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            storage = TensorBase.untyped_storage(tensor)
            return storage if storage.device.type != "meta" and storage.data_ptr() else None
        except RuntimeError:
            return None


def tensor_facts(tensor: torch.Tensor) -> Facts:
    storage = storage_of(tensor)
    with torch._C.DisableTorchFunction():
        facts = {name: getattr(TensorBase, name).__get__(tensor) for name in TENSOR_FIELDS}
        facts["conj bit"] = TensorBase.is_conj(tensor)
        facts["neg bit"] = TensorBase.is_neg(tensor)
        if storage is not None:
            layout = TensorBase.storage_offset(tensor), facts["shape"], TensorBase.stride(tensor)
            values = torch.empty(0, dtype=facts["dtype"]).set_(storage, *layout).clone()
            values = values.conj_physical() if facts["conj bit"] else values
            facts["values"] = -values if facts["neg bit"] else values
    return facts


def rescale(value: Any, factor: float) -> None:
    """Scale, once each, the floating-point storages reachable from `value`."""
    done = set()
    for _, item in walk("", value):
        storage = storage_of(item) if is_a(item, torch.Tensor) else None
        if storage is None or storage.data_ptr() in done:
            continue
        done.add(storage.data_ptr())
        dtype = tensor_facts(item)["dtype"]
        if dtype.is_floating_point or dtype.is_complex:
            torch.empty(0, dtype=dtype).set_(storage).mul_(factor)


class Recorder:
    """Names objects and storages before a call, to describe aliasing after it."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        # Entries hold their object so that no id or address is reused.
        self._objects: dict[int, tuple[str, object]] = {}
        self._storages: dict[int, tuple[str, object]] = {}
        self.snapshot({f"original {name}": value for name, value in inputs.items()})

    def snapshot(self, roots: Mapping[str, Any]) -> Facts:
        return {
            f"{path} <{aspect}>": fact
            for name, root in roots.items()
            for path, value in walk(name, root)
            for aspect, fact in self._describe(path, value).items()
        }

    def _describe(self, path: str, value: Any) -> Facts:
        facts: Facts = {"type": type_name(type(value))}
        if is_a(value, *ATOMS):
            facts["value"] = value
        elif is_a(value, type, types.FunctionType, types.BuiltinFunctionType):
            facts["name"] = value.__qualname__
        elif is_a(value, set, frozenset):
            facts["value"] = frozenset(value)
        elif not is_a(value, tuple):
            facts["identity"] = self._objects.setdefault(id(value), (path, value))[0]
        if is_a(value, torch.Tensor):
            facts |= tensor_facts(value)
            if (storage := storage_of(value)) is not None:
                facts["storage"] = self._storages.setdefault(storage.data_ptr(), (path, storage))[0]
        return facts


def agree(expected: Any, actual: Any) -> bool:
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, float | complex):
        return agree(torch.tensor(expected), torch.tensor(actual))
    if not isinstance(expected, torch.Tensor):
        return bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.is_floating_point() or expected.is_complex():
        return torch.allclose(actual, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
    return torch.equal(expected, actual)


def show(facts: Facts, key: str) -> str:
    if key not in facts:
        return "nothing"
    if isinstance(facts[key], torch.Tensor):
        return (
            "[" + ", ".join(f"{item:.4g}" for item in facts[key].flatten()[:4].tolist()) + " ...]"
        )
    return repr(facts[key])


def differences(expected: Facts, actual: Facts) -> list[str]:
    return [
        f"{key}: expected {show(expected, key)}, got {show(actual, key)}"
        for key in expected | actual
        if key not in expected or key not in actual or not agree(expected[key], actual[key])
    ]

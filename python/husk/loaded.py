"""`husk.load`."""

import functools
import json
import operator
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from husk._base import schema
from husk._base.internals import is_transformed
from husk._base.native import native
from husk._calling.graphs import Recorder, are_graphs_wanted
from husk._calling.simulation import make_driver
from husk._files.classes import Classes, shorten
from husk._files.contents import ATTACHMENT, to_bytes
from husk._files.decoding import Decoder
from husk._files.encoding import ENTRY_KINDS, PLAIN, Encoder, list_entries, make_plain
from husk._files.manifest import read_manifest, read_report
from husk.errors import HuskError, HuskWarning
from husk.report import Report

#: Libraries leave these on tensors. Any other attribute could have steered the trace.
_MARKS = ("_dynamo_", "_has_dynamo_", "_is_param", "_is_hf_initialized")


class LoadedEntry:
    """One entry point of a `Session`. Call it as the model was called."""

    def __init__(self, session: native.Session, entry: schema.Entry, classes: Classes) -> None:
        self._session, self._entry, self._classes = session, entry, classes
        self._parameters = {own.name: json.loads(own.tree) for own in entry.parameters}
        self._suits_graph = any(variant.suits_graph for variant in entry.variants)
        self._recorder = Recorder(functools.partial(_warn_of_capture, entry.name))
        self._returns = json.loads(entry.returns)
        self._required = self._parameters.keys() - {i.name for i in entry.inputs if i.is_optional}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._simulate(make_driver(), args, kwargs)

    def _simulate(
        self, driver: native.Driver | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = dict(zip(self._parameters, args, strict=False), **kwargs)
        if (
            len(args) + len(kwargs) != len(given)
            or not self._required <= given.keys() <= self._parameters.keys()
        ):
            raise HuskError(
                f"the program takes {list(self._parameters)}, but got {len(args)} positional "
                f"arguments and the keywords {list(kwargs)}"
            )
        if is_transformed():
            raise HuskError("a saved program can't run under a functorch transform or forward AD")
        inputs: dict[str, torch.Tensor] = {}
        for name, value in given.items():
            inputs.update(_flatten(self._parameters[name], value, name))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values()):
            raise HuskError(
                "an argument requires a gradient, and a saved program computes none; call it "
                "under torch.no_grad()"
            )
        try:
            outputs = self._session.run(
                inputs, self._entry.name, driver, self._choose_recorder(driver)
            )
        except native.RolledBack as error:
            raise HuskError(f"an operator raised '{error}'") from None
        device = next((t.device for t in outputs.values() if not t.is_meta), torch.device("cpu"))
        decoder = Decoder(outputs, self._classes, device, allows_unknown=True)
        return decoder.decode(self._returns, "output")

    def _choose_recorder(self, driver: native.Driver | None) -> Recorder | None:
        may_capture = self._suits_graph and not driver and are_graphs_wanted()
        return self._recorder if may_capture and self._recorder.is_ready else None


def _warn_of_capture(entry: str, reason: str) -> None:
    warnings.warn(
        f"husk: {entry!r} runs without a CUDA graph, since {reason}", HuskWarning, stacklevel=2
    )


class Session:
    """A program's entry points, with state of their own and the program's weights. Calling it calls
    the first. Each session may run in a thread of its own."""

    def __init__(
        self, session: native.Session, manifest: schema.Manifest, classes: Classes
    ) -> None:
        self._session, self._manifest, self._classes = session, manifest, classes
        #: The entry points by name.
        self.entries = {own.name: LoadedEntry(session, own, classes) for own in manifest.entries}
        self._first = next(iter(self.entries.values()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._first(*args, **kwargs)

    def __getitem__(self, name: str) -> LoadedEntry:
        if name not in self.entries:
            raise HuskError(
                f"there is no entry point {name!r}; the program has {list(self.entries)}"
            )
        return self.entries[name]

    def reset(self) -> None:
        """Gives the state, such as a cache of keys, the values that were saved."""
        self._session.reset()

    def copy(self) -> "Session":
        """A session that goes on from the same state."""
        return Session(self._session.copy(), self._manifest, self._classes)

    def __copy__(self) -> "Session":
        return self.copy()

    def __deepcopy__(self, memo: Any) -> "Session":
        return self.copy()

    @property
    def lengths(self) -> list[int]:
        """For a decoder from `husk compile`, the tokens in each of its sequences."""
        return self._session.lengths

    def truncate(self, length: int, sequence: int = 0) -> None:
        """Forgets all but the first `length` tokens of such a sequence. If the model has recurrent
        state or a sliding window, it reads those again."""
        try:
            self._session.truncate(operator.index(length), operator.index(sequence), make_driver())
        except TypeError:
            raise HuskError(f"truncate takes integers, not {length!r} and {sequence!r}") from None


class LoadedProgram(Session):
    """What `husk.load` gives: the weights, and a first session."""

    def __init__(self, program: native.Program, classes: Classes) -> None:
        super().__init__(program.session(), read_manifest(program.file), classes)
        self._program = program

    def session(self) -> Session:
        """One with the state that was saved."""
        return Session(self._program.session(), self._manifest, self._classes)

    @property
    def target(self) -> str:
        """As `husk.export` spells it."""
        return self._manifest.target

    @functools.cached_property
    def attachments(self) -> dict[str, bytes]:
        """What `husk.save` was given."""
        return {
            name.removeprefix(ATTACHMENT): zlib.decompress(to_bytes(tensor))
            for name, tensor in self._program.file.tensors.items()
            if name.startswith(ATTACHMENT)
        }

    def report(self) -> Report:
        """What `husk.explain` gave for its entry points."""
        return read_report(self._program.file)


def load(
    path: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    classes: Iterable[type] = (),
    mmap: bool = False,
) -> LoadedProgram:
    """Opens a .husk file. It holds native code, and must be trusted like a shared library.

    A program for a GPU goes to `device`, or else to that of its first call. An output of a class
    that is neither in `classes` nor torchao's comes as a plain tensor or a dictionary.
    With `mmap` the weights are mapped and not verified, and the file must stay as it is.
    """
    try:
        place = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HuskError(f"unknown device {device!r}: {error}") from None
    return LoadedProgram(native.Program(Path(path), place, bool(mmap)), Classes(classes))


def _flatten(expected: Any, value: Any, name: str) -> Mapping[str, torch.Tensor]:
    """The inputs in one argument."""
    is_bare = type(value) in PLAIN and all(str(key).startswith(_MARKS) for key in vars(value))
    if is_bare and expected == {"tensor": name}:
        return {name: value}
    if expected == {"tensor": name} and not isinstance(value, torch.Tensor):
        raise HuskError(f"{name} must be a tensor, as in the example, not a {type(value).__name__}")
    if isinstance(value, dict) and type(expected) is dict and "wrapper" in expected:
        return {f"{name}.{key}": v for key, v in value.items() if type(v) in PLAIN}
    encoder = Encoder(is_signature=True)
    for difference in _compare(expected, encoder.encode(value, name), name):
        raise HuskError(difference)
    return {name: t if type(t) in PLAIN else make_plain(t) for name, t in encoder.tensors.items()}


def _compare(expected: Any, actual: Any, path: str) -> Iterator[str]:
    if _summarize(expected) != _summarize(actual):
        yield f"{path} must be {_summarize(expected)}, as in the example, not {_summarize(actual)}"
    for kind in ENTRY_KINDS if type(expected) is dict else ():
        old, new = (
            {str(key): held for key, held in list_entries(node, kind)}
            for node in (expected, actual)
        )
        if old.keys() != new.keys() or (kind == "items" and list(old) != list(new)):
            yield f"{path} must have the {kind} {list(old)}, as in the example, not {list(new)}"
        for key in old:
            yield from _compare(old[key], new[key], f"{path}.{key}")


def _summarize(node: Any) -> str:
    """All of a node but its entries."""
    if type(node) is not dict:
        return repr(node)
    if "object" in node or "tensor" in node:
        layout = node.get("wrapper")
        sizes = f" of {dict(sorted(layout.items()))}" if layout else ""
        return f"a {shorten(node.get('object', 'tensor'))}{sizes}"
    if "enum" in node:
        return f"{shorten(node['enum'])}.{node['member']}"
    return json.dumps(node)

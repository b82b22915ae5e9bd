"""The sizes that the `dynamic_shapes` of `husk.jit` frees from the first trace on."""

import inspect
from collections.abc import Callable
from typing import Any

from husk._base.internals import pytree
from husk._calling.signature import describe_leaves, name_arguments
from husk._calling.targets import split_arguments
from husk._trace import Snapshot
from husk._trace.snapshot import Node
from husk.errors import HuskError


class Marks:
    """Calls may differ in their arguments, so an entry counts wherever its argument is given."""

    def __init__(self, function: Callable[..., Any], dynamic_shapes: Any) -> None:
        if not isinstance(dynamic_shapes, (dict, tuple, list)):
            raise HuskError(f"dynamic_shapes must be a dict or a tuple, not {dynamic_shapes!r}")
        if not isinstance(dynamic_shapes, dict):
            names = name_arguments(function, len(dynamic_shapes))
            self._specs = dict(zip(names, dynamic_shapes, strict=True))
            return
        self._specs = dynamic_shapes
        taken = inspect.signature(getattr(function, "forward", function)).parameters
        takes_any = any(own.kind is own.VAR_KEYWORD for own in taken.values())
        if not takes_any and (unknown := [name for name in dynamic_shapes if name not in taken]):
            raise HuskError(f"dynamic_shapes names {unknown}, but the arguments are {list(taken)}")

    def find(self, snapshot: Snapshot) -> dict[Node, dict[int, str]]:
        """The label of each free dimension."""
        function, args, kwargs = split_arguments(list(snapshot.root.entries.values()))
        named = dict(zip(name_arguments(function, len(args)), args, strict=True)) | kwargs
        found = {}
        for name in named.keys() & self._specs.keys():
            specs = describe_leaves(name, named[name], self._specs[name])
            for spec, leaf in zip(specs, pytree.tree_leaves(named[name]), strict=True):
                if spec and (node := snapshot.find(leaf)):
                    found[node] = spec.list_labels()
        return found

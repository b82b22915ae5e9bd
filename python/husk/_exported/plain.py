"""One trace as a function of plain tensors, which calls its operators from Python."""

import copy
import types
from typing import Any

import torch

from husk._base.internals import pytree
from husk._exported import instructions
from husk._files.contents import identify_storage
from husk._files.effects import find_effects
from husk._files.encoding import Encoder, Result, make_plain
from husk._files.variants import Variant
from husk.errors import UnsupportedError

Tensors = dict[Any, torch.Tensor]
_CODES = (torch.int8, torch.uint8, torch.int32)


class PlainProgram:
    """It knows the tensors that are no inputs by the `id` of those that were traced."""

    def __init__(self, variant: Variant) -> None:
        boundary, self._function = variant.builds.desugar()
        trace, encoder = variant.trace, Encoder()
        self._effects = find_effects(boundary, trace, list(variant.inputs.values()))
        #: The tree of the result.
        self.returns = encoder.encode(self._effects.returned, "output")
        self.classes, self._outputs = encoder.classes, encoder.tensors
        self._sources = [trace.objects[source.name] for source in boundary.sources]
        self._inputs = {id(tensor): name for name, tensor in variant.inputs.items()}

        changed = [self._sources[at] for at in boundary.written]
        changed += [old for old, _ in self._effects.updates]
        self._stored = {
            id(value): make_plain(value)
            for value in [*self._sources, *self._outputs.values(), *changed]
            if type(value) is not Result and id(value) not in self._inputs
        }
        storages = set(map(identify_storage, changed))
        self.state = [key for key, t in self._stored.items() if identify_storage(t) in storages]
        #: The tensors of small integers among the weights.
        self.codes = [
            key
            for key, tensor in self._stored.items()
            if tensor.dtype in _CODES and tensor.dim() and key not in self.state
        ]
        for position in instructions.take_unpacked(self._function):
            key = id(self._sources[position])
            if key not in self.codes:
                raise UnsupportedError("a weight in the CPU's own int4 layout must be a constant")
            self._stored[key] = instructions.unpack_int4(make_plain(self._sources[position]))

    def store(self) -> Tensors:
        """The weights are shared with the model, but the state is a copy."""
        return self._stored | copy.deepcopy({key: self._stored[key] for key in self.state})

    def run(self, given: Tensors, stored: Tensors, checks: bool = True) -> dict[str, Any]:
        """Gives the outputs by name, and changes the state in `stored`. Without `checks` it skips
        the guards on sizes, as torch.export does for the sizes 0 and 1."""
        results: list[Any] = []

        def fetch(value: Any) -> Any:
            if type(value) is Result:
                result = results[value.index]
                return types.SimpleNamespace(item=lambda: result) if value.is_number else result
            return (
                given[self._inputs[id(value)]] if id(value) in self._inputs else stored[id(value)]
            )

        results += instructions.run(self._function, list(map(fetch, self._sources)), checks)
        outputs = {name: fetch(value) for name, value in self._outputs.items()}
        if self._effects.updates:
            outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
        for old, new in [(fetch(old), fetch(new).clone()) for old, new in self._effects.updates]:
            old.copy_(new)
        return outputs

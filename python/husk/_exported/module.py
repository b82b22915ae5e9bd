"""A module of plain tensors that does what a desugared program does."""

import copy
import inspect
import re
import types
from typing import Any

import torch
from torch.utils import _pytree as pytree

from husk._exported import instructions
from husk._files.classes import Classes
from husk._files.contents import identify_storage
from husk._files.decoding import Decoder
from husk._files.effects import find_effects
from husk._files.encoding import ENTRY_KINDS, Encoder, Result, list_entries, make_plain
from husk._files.variants import Examples, Variant
from husk._signature import Range, Signature

_CPU = torch.device("cpu")


def export_variant(
    variant: Variant, examples: Examples, signature: Signature
) -> torch.export.ExportedProgram:
    tensors = {name: make_plain(tensor) for name, tensor in variant.inputs.items()}
    decoder = Decoder(tensors, Classes(examples.classes.values()), _CPU)
    arguments = [decoder.decode(_flatten(tree, examples.classes), "") for tree in examples.trees]
    names = {id(tensor): name for name, tensor in tensors.items()}
    order = [names[id(leaf)] for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf)]
    shapes = torch.export.ShapesCollection()
    for name, tensor in tensors.items():
        shapes[tensor] = {
            dim: torch.export.Dim.DYNAMIC(max=int(size.high) if size.high < 2**62 else None)
            for dim, size in enumerate(examples.sizes[name])
            if isinstance(size, Range) and tensor.size(dim) > 1
        }
    module = _make_module(variant, order, signature)
    args, kwargs = signature.unflatten(arguments)
    return torch.export.export(module, tuple(args), kwargs, dynamic_shapes=shapes)


def _make_module(variant: Variant, order: list[str], signature: Signature) -> torch.nn.Module:
    """`order` names the tensors among the arguments."""
    boundary, function = variant.builds.desugar()
    trace, module, encoder = variant.trace, torch.nn.Module(), Encoder()
    effects = find_effects(boundary, trace, list(variant.inputs.values()))
    returns = _flatten(encoder.encode(effects.returned, "output"), encoder.classes)
    sources = [trace.objects[name] for _, name in boundary["sources"]]

    inputs = {id(tensor): name for name, tensor in variant.inputs.items()}
    paths = variant.list_paths()
    changed = [sources[at] for at in boundary["capture"]["written"]] + [
        old for old, _ in effects.updates
    ]
    stored = {
        id(value): make_plain(value)
        for value in [*sources, *encoder.tensors.values(), *changed]
        if type(value) is not Result and id(value) not in inputs
    }
    # The weights are shared with the model, but the state must be the module's own.
    storages = set(map(identify_storage, changed))
    stored |= copy.deepcopy(
        {key: t for key, t in stored.items() if identify_storage(t) in storages}
    )
    buffers = {key: _register(module, paths.get(key, ""), tensor) for key, tensor in stored.items()}

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves(list(parameters.bind(*args, **kwargs).arguments.values()))
        given = dict(zip(order, filter(torch.is_tensor, leaves), strict=True))
        results: list[Any] = []

        def fetch(value: Any) -> Any:
            if type(value) is Result:
                result = results[value.index]
                return types.SimpleNamespace(item=lambda: result) if value.is_number else result
            if id(value) in inputs:
                return given[inputs[id(value)]]
            return module.get_buffer(buffers[id(value)])

        results += instructions.run(function, list(map(fetch, sources)))
        outputs = {name: fetch(value) for name, value in encoder.tensors.items()}
        if effects.updates:
            outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
        for old, new in [(fetch(old), fetch(new).clone()) for old, new in effects.updates]:
            old.copy_(new)
        return Decoder(outputs, Classes(encoder.classes.values()), _CPU).decode(returns, "output")

    parameters = forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(re.sub(r"\W", "_", label), inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for label in signature.labels
        ]
    )
    module.forward = forward
    return module.eval()


def _register(root: torch.nn.Module, path: str, tensor: torch.Tensor) -> str:
    """Gives `tensor` a name like `path`."""
    holder, steps = root, []
    *parents, name = re.findall(r"\w+", path) or ["constant"]
    for step in parents:
        while hasattr(holder, step) and step not in holder._modules:
            step += "_"
        if step not in holder._modules:
            holder.add_module(step, torch.nn.Module())
        holder = holder.get_submodule(step)
        steps.append(step)
    while hasattr(holder, name):
        name += "_"
    holder.register_buffer(name, tensor)
    return ".".join([*steps, name])


def _flatten(node: Any, classes: dict[str, type]) -> Any:
    """The tree of a value, with its tensors in the place of each subclass or unknown object: the
    tensor itself if there is one, and else a dictionary."""
    if type(node) is list:
        return [_flatten(part, classes) for part in node]
    if type(node) is not dict or not node.keys() & {"object", "tensor"}:
        return node
    cls = classes.get(node.get("object", ""))
    parts = {k: _flatten(node[k], classes) for k in ENTRY_KINDS if k in node}
    if cls and (cls in pytree.SUPPORTED_NODES or pytree.is_namedtuple_class(cls)):
        return node | parts
    held: list[Any] = [["data", {"tensor": node["tensor"]}]] if "tensor" in node else []
    held += [pair for kind in parts for pair in list_entries(parts, kind) if _has_tensor(pair[1])]
    identity = {"id": node["id"]} if "id" in node else {}
    if len(held) == 1 and "id" not in held[0][1]:
        return held[0][1] | identity
    return {"object": "builtins.dict", "items": held} | identity


def _has_tensor(node: Any) -> bool:
    if type(node) is dict:
        return bool(node.keys() & {"tensor", "same"}) or any(map(_has_tensor, node.values()))
    return type(node) is list and any(map(_has_tensor, node))

"""A module of plain tensors that does what a desugared program does."""

import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from husk._base.internals import pytree
from husk._calling.signature import Range, Signature
from husk._exported.plain import PlainProgram
from husk._exported.small_sizes import Size, find_refused_sizes
from husk._files.classes import Classes
from husk._files.decoding import Decoder
from husk._files.encoding import ENTRY_KINDS, list_entries, make_plain
from husk._files.variants import Examples, Variant
from husk.errors import HuskWarning

_CPU = torch.device("cpu")
_FOLDED_ELEMENTS = 8192


def export_variants(
    variants: Iterator[Variant], examples: Examples, signature: Signature
) -> torch.export.ExportedProgram:
    """Exports the first. It refuses the sizes 0 and 1, which torch.export lets through, if for
    those it does not give what their own traces do."""
    variant = next(variants)
    refused = find_refused_sizes(variant, variants, examples)
    for name, dim, size in refused:
        message = (
            f"husk: the model computes something else if dimension {dim} of {name} is {size}. "
        )
        message += "The exported program refuses that, but ONNX drops such checks"
        warnings.warn(message, HuskWarning, stacklevel=3)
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
    module = _make_module(variant, order, signature, refused)
    args, kwargs = signature.unflatten(arguments)
    return torch.export.export(module, tuple(args), kwargs, dynamic_shapes=shapes)


def _make_module(
    variant: Variant, order: list[str], signature: Signature, refused: list[Size]
) -> torch.nn.Module:
    """`order` names the tensors among the arguments."""
    plain, module = PlainProgram(variant), torch.nn.Module()
    returns, classes = _flatten(plain.returns, plain.classes), Classes(plain.classes.values())
    paths = variant.list_paths()
    buffers = {key: _register(module, paths.get(key, ""), t) for key, t in plain.store().items()}

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves(list(parameters.bind(*args, **kwargs).arguments.values()))
        given = dict(zip(order, filter(torch.is_tensor, leaves), strict=True))
        for name, dim, size in refused:
            holds = torch.full((), given[name].size(dim), dtype=torch.int64) != size
            torch.ops.aten._assert_async.msg(holds, f"dimension {dim} of {name} can't be {size}")
        stored = {key: module.get_buffer(name) for key, name in buffers.items()}
        for key in plain.codes if given else ():
            stored[key] = _hide_if_small(stored[key], given[order[0]])
        return Decoder(plain.run(given, stored), classes, _CPU).decode(returns, "output")

    parameters = forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(re.sub(r"\W", "_", label), inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for label in signature.labels
        ]
    )
    module.forward = forward
    return module.eval()


def _hide_if_small(codes: torch.Tensor, varying: torch.Tensor) -> torch.Tensor:
    """ONNX's exporter computes ahead what it can from small constants, and would store the weight
    as floats. It can't know that the sum of none of an input's elements is zero."""
    if codes.numel() > _FOLDED_ELEMENTS or not varying.dim():
        return codes
    return codes + varying[:0].to(torch.float32).sum().to(codes.device, codes.dtype)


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

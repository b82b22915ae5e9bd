"""Looks at the frame that Dynamo is compiling, for what it would get wrong without a word."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from husk._base.internals import GuardBuilder, InstructionTranslator, TensorVariable
from husk._base.libraries import is_users, is_users_module
from husk._base.objects import is_a
from husk._calling.regions import is_quantized
from husk._trace.patches import find_member
from husk._trace.tensors import is_handler

#: The methods of `Tensor` that syntax does not call, or that Dynamo looks up as Python does.
_HARMLESS = frozenset(
    f"__{name}__"
    for name in """new init init_subclass repr str format hash dir reduce reduce_ex deepcopy copy
    getstate setstate torch_function torch_dispatch getattribute""".split()  # noqa: SIM905
)


def find_frame() -> Any:
    """None if the backend is called by someone else."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None


def guard_hooks(frame: Any) -> None:
    """Dynamo takes a module without hooks to stay so."""
    for guard in list(frame.output.guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            frame.output.guards.add(
                guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH)
            )


def _find_overrides(cls: type) -> Iterator[str]:
    for owner in cls.__mro__:
        for name, member in vars(owner).items() if is_users_module(owner.__module__) else ():
            is_operator = name[:2] == "__" and name not in _HARMLESS and hasattr(torch.Tensor, name)
            is_accessor = hasattr(type(member), "__set__") and not is_a(
                member, (property, types.GetSetDescriptorType, types.MemberDescriptorType)
            )
            if (
                (is_operator and callable(member))
                or is_accessor
                or is_a(member, functools.cached_property)
            ):
                yield name


def _stores_to_others(code: types.CodeType) -> bool:
    """A store to `data` is an operator in the graph."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    stores = ((before, op) for before, op in pairs if op.opname == "STORE_ATTR")
    return any(before.argval != "self" and op.argval != "data" for before, op in stores)


def _find_store_through_alias(frame: Any, graph: fx.GraphModule) -> str | None:
    """A method such as `contiguous` may give an input itself. Dynamo takes that for a new tensor,
    and has by now dropped what was stored to it."""
    methods = {
        node.target
        for source in graph.graph.find_nodes(op="placeholder")
        for node in source.users
        if node.op == "call_method"
        and node.meta.get("example_value") is source.meta.get("example_value")
    }
    for code in frame.output.traced_code:
        named = methods.intersection(code.co_names)
        if named and is_users(code.co_filename) and _stores_to_others(code):
            return str(min(named))
    return None


def find_misreading(frame: Any, graph: fx.GraphModule) -> str | None:
    """What Dynamo is known to misread among the subclasses of `frame`, if anything."""
    variables = [v for v in frame.output.input_source_to_var.values() if is_a(v, TensorVariable)]
    for holder, stores in frame.output.side_effects.store_attr_mutations.items():
        if is_a(holder, TensorVariable) and (
            name := next((n for n in stores if n != "grad"), None)
        ):
            return f"the store to a tensor's attribute {name!r}"
    for code in frame.output.traced_code:
        if "as_subclass" in code.co_names and is_users(code.co_filename):
            return "what as_subclass gives"
    if method := _find_store_through_alias(frame, graph):
        return f"a store to the tensor that {method} gives back"

    nodes = [*graph.graph.nodes, *(variable.as_proxy().node for variable in variables)]
    tensors = [node.meta.get("example_value") for node in nodes]
    tensors += [argument.example for argument in frame.output.graphargs]
    weights = {type(tensor) for tensor in tensors if is_quantized(tensor)}
    # Dynamo makes a plain fake of a subclass that has its own storage, but keeps its codes' type.
    weights |= {v.python_type() for v in variables if v.dtype in (torch.int8, torch.uint8)}
    for cls in {*(variable.python_type() for variable in variables), *map(type, tensors)}:
        if not (issubclass(cls, torch.Tensor) and is_users_module(cls.__module__)):
            continue
        if name := next(_find_overrides(cls), None):
            return f"{cls.__name__}.{name}"
        if cls not in weights and is_handler(find_member(cls, "__torch_function__")[1]):
            return f"the methods and the results of a {cls.__name__}"
    return None

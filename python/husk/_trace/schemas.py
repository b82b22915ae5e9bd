"""What an operator's schema and tags say about a call of it."""

import dataclasses
import functools
from typing import Any, Self

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction, DispatchKey, OpOverload
from husk._trace import collectives
from husk._trace.tensors import find_tensors

_KERNELS = (
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
)


@functools.cache
def _find_composite_devices(func: OpOverload) -> frozenset[str]:
    has_kernel = functools.partial(internals.has_kernel_for_key, func.name())
    if not has_kernel(DispatchKey.CompositeImplicitAutograd) or any(map(has_kernel, _KERNELS)):
        return frozenset()
    keys = {"cpu": DispatchKey.CPU, "cuda": DispatchKey.CUDA}
    return frozenset(device for device, key in keys.items() if not has_kernel(key))


def is_composite(func: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether `func` only calls other operators, on the device of `args`. It then arrives whole or
    in pieces, depending on whether autograd came first."""
    devices = _find_composite_devices(func)
    if len(devices) != 1:
        return bool(devices)
    with DisableTorchFunction():
        return (
            "cuda" if any(tensor.is_cuda for tensor in find_tensors(args)) else "cpu"
        ) in devices


def as_view(func: OpOverload) -> OpOverload | None:
    """For an operator that changes its argument's sizes in place, the one that gives a view."""
    name = func.overloadpacket.__name__.removesuffix("_")
    if name not in ("t", "transpose", "squeeze", "unsqueeze", "as_strided", "detach"):
        return None
    overload = "int" if name == "transpose" else func._overloadname
    return getattr(getattr(torch.ops.aten, name), overload)  # type: ignore[no-any-return]


@dataclasses.dataclass
class Invocation:
    func: OpOverload
    #: By name, in the schema's order, with the defaults filled in.
    arguments: dict[str, Any]
    #: How many of those must be spelled out.
    count: int

    @classmethod
    def bind(cls, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        arguments, count = {}, len(args)
        for position, parameter in enumerate(internals.get_schema(func).arguments):
            name = parameter.name
            if name in kwargs:
                count = position + 1
            given = kwargs.get(name, parameter.default_value)
            arguments[name] = args[position] if position < len(args) else given
        return cls(func, arguments, count)

    def is_written(self, parameter: torch.Argument) -> bool:
        if parameter.alias_info:
            return parameter.alias_info.is_write
        if collectives.is_wait(self.func):
            return True
        # The schemas of the batch norms leave this out.
        is_training = self.arguments.get("training") or self.arguments.get("use_input_stats")
        return parameter.name in ("running_mean", "running_var") and is_training is True

    def is_aliased(self, parameter: torch.Argument) -> bool:
        if parameter.alias_info:
            return not parameter.alias_info.is_write
        # These give views without saying so, to keep autograd from tracking them.
        name = internals.get_schema(self.func).name
        return parameter.name == "self" and name.startswith(
            ("aten::_unsafe_view", "aten::unsafe_split")
        )

    @property
    def is_random(self) -> bool:
        is_tagged = torch.Tag.nondeterministic_seeded in self.func.tags
        return is_tagged and self.arguments.get("dropout_p", 1) != 0

    @property
    def has_data_dependent_shape(self) -> bool:
        if self.func is torch.ops.aten.index.Tensor:
            indices = self.arguments["indices"]
            return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)
        is_tagged = torch.Tag.dynamic_output_shape in self.func.tags
        return is_tagged and self.arguments.get("output_size") is None

    def new_results(self, returned: Any) -> dict[int, Any]:
        """What the operator returned, by position, less the arguments that it only wrote to."""
        returns = internals.get_schema(self.func).returns
        values = [returned] if len(returns) == 1 else returned or ()
        return {
            position: value
            for position, (value, declared) in enumerate(zip(values, returns, strict=True))
            if not (declared.alias_info and declared.alias_info.is_write)
        }

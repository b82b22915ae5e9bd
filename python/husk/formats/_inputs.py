"""A weight whose layer rounds its inputs too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from husk._base.internals import disabled_torch_function
from husk.formats._base import PackedTensor


class QuantizedInputs(PackedTensor):
    """`linear` rounds its input to 8 bits and back, as compressed-tensors does. The gradient passes
    the rounding by."""

    weight: Tensor
    #: Of the inputs. Without it each `group` of them gets the scale that suits it.
    scale: Tensor | None
    #: "int8" or "fp8".
    kind: str
    #: 0 is a token, and `None` is the whole input.
    group: int | None

    def decode(self, shape: Sequence[int]) -> Tensor:
        return self.weight.dequantize()

    def round_inputs(self, inputs: Tensor) -> Tensor:
        values = inputs.detach().unflatten(-1, (-1, self.group)) if self.group else inputs.detach()
        if self.scale is None:
            sizes = values.abs()
            largest = sizes.amax() if self.group is None else sizes.amax(-1, keepdim=True)
            scale = largest / (127.5 if self.kind == "int8" else 448)
            scale = scale.clamp(min=2**-24 if scale.dtype == torch.float16 else 2**-126)
        else:
            scale = self.scale.to(values.dtype)
        if self.kind == "int8":
            codes = (values / scale).clamp(-128, 127).round()
        else:
            codes = (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(values.dtype)
        rounded = (codes * scale).flatten(-2) if self.group else codes * scale
        return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and isinstance(args[1], cls):
            args = args[1].round_inputs(args[0]), *args[1:]
        return disabled_torch_function(func, types, args, kwargs or {})

"""Subclasses as parameters of modules."""

import subclasses as sc
import torch
from inputs import randn
from torch import nn


def quantized_parameter(variant):
    return nn.Parameter(sc.Quantized.from_float(randn(4, 4, variant=variant)), requires_grad=False)


def linear(weight):
    layer = nn.Linear(4, 4, bias=False, device="meta")
    layer.weight = weight
    return layer


def activations():
    return (randn(),)


def case_quantized_parameter():
    """nn.Linear runs with a wrapper as its weight."""
    return linear(quantized_parameter(1)), activations


def case_torch_function_parameter():
    """nn.Linear runs with a weight that overrides F.linear."""
    weight = randn(4, 4, variant=1).as_subclass(sc.DampedLinear)
    return linear(nn.Parameter(weight, requires_grad=False)), activations


def case_parameter_subclass():
    """A subclass of Parameter keeps its attribute and gives plain results."""

    class Sharded(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = sc.ShardParameter(randn(4, 4, variant=1), shard=2)

        def forward(self, x):
            return x @ self.weight.t() + self.weight.shard

    return Sharded(), activations


def case_tied_quantized_weights():
    """Two layers share one wrapper parameter."""
    weight = quantized_parameter(1)
    return nn.Sequential(linear(weight), nn.ReLU(), linear(weight)), activations


def case_swapped_before_first_call():
    """swap_tensors turns a float weight into a wrapper before compilation."""
    layer = linear(nn.Parameter(randn(4, 4, variant=1), requires_grad=False))
    torch.utils.swap_tensors(layer.weight, quantized_parameter(2))
    return layer, activations


def case_swapped_between_calls():
    """swap_tensors turns a float weight into a wrapper after the first call."""
    layer = linear(nn.Parameter(randn(4, 4, variant=1), requires_grad=False))

    def swapped():
        torch.utils.swap_tensors(layer.weight, quantized_parameter(2))
        return activations()

    return layer, activations, swapped

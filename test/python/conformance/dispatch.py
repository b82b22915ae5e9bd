"""Wrapper subclasses that implement __torch_dispatch__."""

import subclasses as sc
import torch
import torch.nn.functional as F
from inputs import randn, with_attrs


def case_wrapper_in_and_out():
    """A wrapper goes in and wrappers come out inside containers."""

    def fn(x):
        return {"sine": x.sin(), "rest": [x * 2, x.sum()]}

    return fn, lambda: (sc.Box(randn()),)


def case_wrapper_without_flatten():
    """A wrapper works without the flatten protocol."""

    def fn(x):
        return x.sin() + 1

    return fn, lambda: (sc.OpaqueBox(randn()),)


def case_nested_wrappers():
    """Quantized codes may themselves be a wrapper."""

    def fn(x, weight):
        return F.linear(x, weight)

    def make_args():
        weight = sc.Quantized.from_float(randn(5, 4, variant=1))
        return randn(), sc.Quantized(sc.Box(weight.codes), weight.scale)

    return fn, make_args


def case_dequantizing_linear():
    """F.linear dequantizes a weight that has a zero point."""

    def fn(x, weight, bias):
        return F.linear(x, weight, bias)

    def make_args():
        weight = sc.Quantized.from_float(randn(5, 4, variant=1), randn(5, 1, variant=2))
        return randn(), weight, randn(5, variant=3)

    return fn, make_args


def case_inner_tensors_of_intermediate():
    """Inner tensors and metadata of an intermediate wrapper are readable."""

    def fn(weight):
        flipped = weight.t()
        return flipped.codes * flipped.scale + int(flipped.rectify)

    return fn, lambda: (sc.Quantized.from_float(randn(), rectify=True),)


def case_wrapper_method_on_intermediate():
    """A Python method of the wrapper works on an intermediate."""

    def fn(weight):
        return weight.t().to_float() + 1

    return fn, lambda: (sc.Quantized.from_float(randn()),)


def case_dispatch_tables_follow_mro():
    """Each op comes from the first table along the MRO that has it."""

    def fn(x):
        return x.sin(), x.cos(), x.exp(), x.abs()

    return fn, lambda: (sc.TableJoin(randn()),)


def case_construct_wrapper_inside():
    """An activation is quantized inside the function, used and returned."""

    def fn(x, y):
        quantized = sc.Quantized.from_float(x)
        return quantized, torch.mm(quantized, y)

    return fn, lambda: (randn(), randn(4, 2, variant=1))


def case_attribute_on_wrapper_output():
    """An attribute outside the flatten protocol stays on a returned wrapper."""

    def fn(x):
        y = x * 2
        y.label = x.label + "!"
        return y

    return fn, lambda: (with_attrs(sc.Box(randn()), label="in"),)


def case_dispatch_reads_unflattened_attribute():
    """The handler reads an attribute that the flatten protocol omits."""

    def fn(x):
        return x.sin()

    return fn, lambda: (with_attrs(sc.BiasedBox(randn()), bias=3),)


def case_dispatch_writes_attribute():
    """The handler updates an attribute of its operand."""

    def fn(x):
        return x.sin() + x.sin()

    return fn, lambda: (sc.CountingBox(randn()),)

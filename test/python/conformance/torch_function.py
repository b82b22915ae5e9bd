"""The __torch_function__ protocol."""

import subclasses as sc
import torch
import torch.nn.functional as F
from inputs import instance, one, randn


def case_linear_override():
    """An override of F.linear applies when the weight is the subclass."""

    def fn(x, weight):
        return F.linear(x, weight).sum(-1)

    return fn, lambda: (randn(variant=1), instance(sc.DampedLinear, 5, 4))


def case_type_propagates():
    """Functions, methods, operators and multi-result ops keep the subclass."""

    def fn(x):
        return torch.cos(x), x.new_ones(2), 2 * x, x.max(dim=0).values, x.chunk(2, dim=1)[1]

    return fn, one(sc.Bare)


def case_most_derived_type_wins():
    """Mixing a parent and its child gives the child."""

    def fn(parent, child):
        return torch.cat([parent, child])

    return fn, lambda: (instance(sc.Bare), instance(sc.BareChild, variant=1))


def case_not_implemented_falls_through():
    """The second operand handles an op that the first declines."""

    def fn(x, y):
        return torch.mul(x, y)

    return fn, lambda: (instance(sc.Declining), instance(sc.Accepting, variant=1))


def case_every_handler_declines_caught():
    """An op that nobody handles raises a TypeError that can be caught."""

    def fn(x):
        try:
            return torch.mul(x, x)
        except TypeError:
            return x + 1

    return fn, one(sc.Declining)


def case_kwargs_reach_handler():
    """Keyword arguments arrive as keywords and positional ones as positionals."""

    def fn(x):
        return torch.sum(x, dim=1), torch.sum(x, 1)

    return fn, one(sc.KeepingDims)


def case_property_access_reaches_handler():
    """Reading a built-in property goes through the handler."""

    def fn(x):
        return x * x.ndim

    return fn, one(sc.FixedRank)


def case_operator_reaches_handler_as_method():
    """The handler sees + as Tensor.add."""

    def fn(x, y):
        return x + y

    return fn, lambda: (instance(sc.Swapping), randn(variant=1))


def case_handler_propagates_attribute():
    """The handler copies an attribute along a chain of ops."""

    def fn(x):
        return x.abs().sqrt()

    return fn, one(sc.Measured, unit="volt")


def case_as_subclass_inside():
    """A subclass made with as_subclass inside the function takes effect."""

    def fn(x, weight):
        return F.linear(x.as_subclass(sc.DampedLinear), weight)

    return fn, lambda: (randn(), randn(5, 4, variant=1))


def case_subclass_constructor_inside():
    """Calling a bare subclass on a tensor makes an instance of it."""

    def fn(x):
        return sc.Bare(x) * 2

    return fn, lambda: (randn(),)

"""New methods, overridden methods and overridden operators."""

import subclasses as sc
import torch
from inputs import instance, one, randn


def case_new_method():
    """A method that Tensor lacks works on inputs and intermediates."""

    def fn(x):
        return x.stretch(extra=1).stretch()

    return fn, one(sc.Configured)


def case_overridden_method():
    """The override serves x.sum but not torch.sum."""

    def fn(x):
        return x.sum(1), torch.sum(x, 1)

    return fn, one(sc.Averaging)


def case_overridden_shape():
    """A property replaces shape while size() keeps the stored extent."""

    def fn(x):
        return x * x.shape[1] + x.size(1)

    return fn, one(sc.Packed, logical_shape=(3, 8))


def case_len():
    """len() calls the overridden __len__."""

    def fn(x):
        return x * len(x)

    return fn, one(sc.Padded, used=2)


def case_bool():
    """Branching calls the overridden __bool__."""

    def fn(x):
        return x + 1 if x else x - 1

    return fn, one(sc.Switch, enabled=False)


def case_iter():
    """A for loop calls the overridden __iter__."""

    def fn(x):
        return torch.stack([row * 2 for row in x])

    return fn, one(sc.Backwards)


def case_unpacking():
    """Tuple unpacking calls the overridden __iter__."""

    def fn(x):
        first, _, last = x
        return first - last

    return fn, one(sc.Backwards)


def case_getitem():
    """Indexing calls the overridden __getitem__."""

    def fn(x):
        return x[1] * 2

    return fn, one(sc.OneBased)


def case_setitem():
    """Item assignment calls the overridden __setitem__."""

    def fn(x):
        x[1] = 0.0
        return x * 2

    return fn, one(sc.OneBased)


def case_binary_operator():
    """+ calls the overridden __add__ of the left operand."""

    def fn(x, y):
        return x + y

    return fn, lambda: (instance(sc.MaxPlus), randn(variant=1))


def case_reflected_operand_priority():
    """A subclass on the right gets __radd__ before Tensor.__add__ is tried."""

    def fn(x, y):
        return x + y

    return fn, lambda: (randn(variant=1), instance(sc.MaxPlus))


def case_inplace_operator():
    """+= calls the overridden __iadd__."""

    def fn(x, y):
        x += y
        return x

    return fn, lambda: (instance(sc.MaxPlus), randn(variant=1))


def case_unary_and_comparison_operators():
    """Unary minus and < call their overrides."""

    def fn(x, y):
        return -x, x < y

    return fn, lambda: (instance(sc.MaxPlus), randn(variant=1))

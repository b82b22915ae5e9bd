"""The instance dict of subclass tensors, plain tensors, parameters and intermediates."""

import torch
from inputs import instance, one, randn, with_attrs
from subclasses import Bare


def case_dict_get_and_set():
    """Stores are visible to later loads and outlive the call."""

    def fn(x):
        x.count += 1
        x.fresh = "new"
        return x * x.count

    return fn, one(Bare, count=2)


def case_dict_delete():
    """A deleted attribute is gone inside the function and after it."""

    def fn(x):
        del x.count
        return x + int(hasattr(x, "count"))

    return fn, one(Bare, count=2)


def case_delete_missing_raises():
    """Deleting an absent attribute raises AttributeError."""

    def fn(x):
        del x.absent
        return x + 1

    return fn, one(Bare)


def case_missing_attribute_caught():
    """Loading an absent attribute raises an AttributeError that can be caught."""

    def fn(x):
        try:
            return x * x.absent
        except AttributeError:
            return x - 1

    return fn, one(Bare)


def case_hasattr_and_getattr_default():
    """hasattr and three-argument getattr tell present names from absent ones."""

    def fn(x):
        found = hasattr(x, "count") + 10 * hasattr(x, "absent")
        return x * getattr(x, "count", 5) + getattr(x, "absent", 7) + found

    return fn, one(Bare, count=2)


def case_vars_sees_stores():
    """vars() reflects earlier stores, in insertion order."""

    def fn(x):
        x.second = 5
        first, second = [value for name, value in vars(x).items() if name[0] != "_"]
        return x * first + second

    return fn, one(Bare, first=2)


def case_store_through_dunder_dict():
    """Writing into __dict__ changes the attribute."""

    def fn(x):
        x.__dict__["count"] = 9
        return x * x.count

    return fn, one(Bare, count=2)


def case_mutable_attribute():
    """A list held in an attribute is mutated, not replaced."""

    def fn(x):
        x.history.append(x.mean())
        return x * len(x.history)

    return fn, lambda: (instance(Bare, history=["start"]),)


def case_shadow_method():
    """An instance attribute hides a built-in method."""

    def fn(x):
        x.sum = 2
        return x * x.sum

    return fn, one(Bare)


def case_shadow_method_before_call():
    """A callable already in the instance dict is called instead of the method."""

    def fn(x):
        return x + x.relu()

    def four():
        return 4

    return fn, lambda: (with_attrs(randn(), relu=four),)


def case_readonly_getset_raises():
    """Assigning to T raises AttributeError."""

    def fn(x):
        x.T = 3
        return x + 1

    return fn, one(Bare)


def case_readonly_getset_caught():
    """The AttributeError from assigning to T can be caught, and T is unchanged."""

    def fn(x):
        try:
            x.T = 3
        except AttributeError:
            return x.T * 2
        return x

    return fn, lambda: (randn(),)


def case_getset_beats_instance_dict():
    """A dict entry named like a built-in getset is never seen."""

    def fn(x):
        return x * x.ndim

    return fn, one(Bare, ndim=50)


def case_plain_tensor_attributes():
    """Plain tensors have a working instance dict too."""

    def fn(x):
        x.total = x.sum() + x.shift
        return x * x.total

    return fn, lambda: (with_attrs(randn(), shift=randn(1, variant=1)),)


def case_plain_tensor_shadow_method():
    """Storing over a method of a plain tensor hides the method."""

    def fn(x):
        x.sum = 2
        return x * x.sum

    return fn, lambda: (randn(),)


def case_parameter_attributes():
    """Attributes of a Parameter are read and written."""

    def fn(p):
        p.uses += 1
        return p * p.uses

    return fn, lambda: (with_attrs(torch.nn.Parameter(randn()), uses=1),)


def case_attribute_on_output():
    """An attribute put on an intermediate is readable and leaves with it."""

    def fn(x):
        y = x.sin()
        y.source = x
        y.weight = 3
        return y, y * y.weight

    return fn, lambda: (randn(),)


def case_attributes_do_not_propagate():
    """Results of ops start with an empty dict."""

    def fn(x):
        return x + (hasattr(x.clone(), "count") + 10 * hasattr(x.view(-1), "count"))

    return fn, one(Bare, count=2)


def case_no_tracer_attributes_visible():
    """Names that tracers keep on their own stand-in tensors are absent."""

    def fn(x):
        y = x + 1
        return y + (hasattr(y, "fake_mode") + 10 * hasattr(y, "constant"))

    return fn, lambda: (randn(),)

"""Other ways to write a subclass."""

import copy

import subclasses as sc
import torch
from inputs import crandn, instance, one, randn, with_attrs
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Inheriting(torch.Tensor):
    """Has storage and a __torch_dispatch__, which defers to `super()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        func = aten.cos.default if func is aten.sin.default else func
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func._schema.is_mutable:
            return result
        return tree_map_only(torch.Tensor, lambda t: torch.Tensor._make_subclass(cls, t), result)


class Unwrapping(torch.Tensor):
    """Has storage and a __torch_dispatch__, which turns dispatch off."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with no_dispatch():
            result = func(*args, **(kwargs or {}))
        return result if func._schema.is_mutable else result + 1


class Shy(sc.Box):
    """Declines products."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.mul.Tensor:
            return NotImplemented
        return super().__torch_dispatch__(func, types, args, kwargs)


class Logging:
    """A mixin with hooks."""

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        super().__setattr__("last_set", name)

    def __getattr__(self, name):
        return (
            self.defaults[name]
            if name != "defaults" and name in self.defaults
            else super().__getattribute__(name)
        )


class MixinFirst(Logging, torch.Tensor):
    pass


class MixinLast(torch.Tensor, Logging):
    pass


class Proxy(sc.Box):
    """Forwards unknown names to its inner tensor."""

    def __getattr__(self, name):
        return getattr(self.payload, name)


class PerInstance(torch.Tensor):
    """Its __torch_function__ is an instance method, and its hook sees every name."""

    def __getattribute__(self, name):
        return object.__getattribute__(self, "gain" if name == "volume" else name)

    def louder(self):
        return self * self.volume


def case_storage_and_super_dispatch():
    """The handler reaches its own storage through `super()`."""

    def fn(x):
        x.add_(1)
        return x.sin() * 2

    return fn, lambda: (torch.Tensor._make_subclass(Inheriting, randn()),)


def case_storage_and_no_dispatch():
    """The handler reaches its own storage under `no_dispatch`."""

    def fn(x):
        x.mul_(2)
        return x.sin()

    return fn, lambda: (torch.Tensor._make_subclass(Unwrapping, randn()),)


def case_dispatch_declined_raises():
    """No handler takes the op."""

    def fn(x):
        x.add_(1)
        return x * x

    return fn, lambda: (Shy(randn()),)


def case_dispatch_declined_by_the_first():
    """The subclass declines, and its base takes the op."""

    def fn(x, y):
        return y * x

    return fn, lambda: (Shy(randn()), sc.Box(randn(variant=1)))


def case_hooks_in_mixins():
    """Hooks come from a base before Tensor, and from one after it."""

    def fn(x, y):
        x.level, y.level = 2, x.level * 3
        return x * x.level * x.fallback, y * y.level * y.fallback, x.last_set

    def make_args():
        return [
            instance(cls, defaults={"fallback": 5, "level": 1}) for cls in (MixinFirst, MixinLast)
        ]

    return fn, make_args


def case_attribute_forwarded_to_inner_tensor():
    """__getattr__ of a wrapper reads the inner tensor's dictionary."""

    def fn(x):
        return x * x.gain + hasattr(x, "other")

    return fn, lambda: (Proxy(with_attrs(randn(), gain=randn(variant=1))),)


def case_method_under_getattribute():
    """A method is found through a hook that renames attributes."""

    def fn(x):
        method = x.louder
        x.gain = 4
        return method(), PerInstance.louder(x)

    return fn, one(PerInstance, gain=2)


def case_bits_that_the_handler_ignores():
    """A handler that leaves the conj key off computes with the stored values, in eager too."""

    def fn(x):
        return x * 2j

    return fn, lambda: (sc.Box(crandn().conj()),)


def case_parameter_made_inside():
    """Parameters are made, used and returned."""

    def fn(x):
        frozen, live = nn.Parameter(x * 2, requires_grad=False), nn.Parameter(x + 1)
        frozen.tag = "frozen"
        return frozen, live, frozen * live, sc.ShardParameter(x, 3)

    return fn, lambda: (randn(),)


def case_requires_grad_set_inside():
    """Intermediates become leaves."""

    def fn(x):
        leaf = x.clone().requires_grad_()
        return leaf, leaf * torch.ones(4, requires_grad=True)

    return fn, lambda: (randn(),)


def case_write_through_data():
    """A parameter is changed through `.data`."""

    def fn(p):
        p.data.mul_(2)
        return p + 1

    return fn, lambda: (nn.Parameter(randn()),)


def case_shallow_copy():
    """copy.copy keeps the class and the attributes."""

    def fn(config, x):
        twin = copy.copy(config)
        twin.gain += 1
        return twin, x * twin.gain

    return fn, lambda: (Options(), randn())


class Options:
    def __init__(self):
        self.gain = 1


def case_shape_error_caught():
    """A view that the strides rule out is caught, and a copy is made."""

    def fn(x):
        try:
            return x.t().view(-1)
        except RuntimeError:
            return x.t().reshape(-1) + 1

    return fn, lambda: (randn(),)


def case_error_in_a_handler_caught():
    """A handler raises after it has changed an attribute."""

    def fn(weight):
        try:
            weight.add_(1)
        except NotImplementedError:
            weight.rectify = True
        return weight + 1

    return fn, lambda: (sc.Quantized.from_float(randn()),)


def case_bad_index_after_effects_raises():
    """A replay fails after it has written to a tensor and to an attribute."""

    def fn(x, index):
        x.before = x.sum()
        x.add_(1)
        x[index] = 0.0
        x.after = True
        return x

    return fn, lambda: (randn(), torch.tensor([1])), lambda: (randn(), torch.tensor([9]))


def case_rows_of_a_wrapper_change():
    """A wrapper's size changes twice, and the third size is replayed."""

    def fn(x):
        return x.sin().sum(0) / x.shape[0], x[1:]

    return fn, *(lambda rows=rows: (sc.Box(randn(rows, 4)),) for rows in (3, 5, 6))


def case_sizes_changed_in_place():
    """An input is transposed, a subclass gains a dimension, and an output is resized."""

    def fn(x, y):
        out = torch.empty(0)
        torch.add(x.t_(), 1, out=out)
        return out.t(), x * 2, y.clone().unsqueeze_(0)

    return fn, lambda: (randn(), instance(sc.Bare))


def case_transposed_before_a_bad_index_raises():
    """A replay fails after it has transposed an input."""

    def fn(x, index):
        return x.t_()[index]

    return fn, lambda: (randn(), torch.tensor([1])), lambda: (randn(), torch.tensor([9]))


def case_questions_about_autograd():
    """A leaf is followed by a tensor with a history, and by a view of one."""

    def fn(x):
        return x + x.is_leaf + 2 * (x.grad_fn is None) + 4 * x._is_view()

    def leaf():
        return randn().requires_grad_()

    return fn, lambda: (leaf(),), lambda: (leaf() * 1,), lambda: ((leaf() * 1)[:],)


def case_absent_gradient():
    """The gradient of a parameter is asked for, and there is none."""

    def fn(p):
        return p + (p.grad is None)

    return fn, lambda: (nn.Parameter(randn()),)


def case_metaclass_attribute():
    """An attribute of a metaclass changes."""

    class Meta(type(torch.Tensor)):
        gain = 3.0

    class Local(torch.Tensor, metaclass=Meta):
        pass

    def fn(x):
        return x * type(x).gain

    def patched():
        Meta.gain = 4.0
        return (instance(Local),)

    return fn, one(Local), patched


def case_built_in_setters():
    """`data` and `requires_grad` of inputs are assigned."""

    def fn(p, x):
        smaller = p.detach()[1:] * 2
        p.data = smaller
        smaller.add_(1)
        x.requires_grad = True
        return p + 1, x * 2

    return fn, lambda: (nn.Parameter(randn()), instance(sc.Bare))


def case_dictionary_replaced():
    """A tensor gets a new `__dict__`."""

    def fn(x):
        x.__dict__ = {"gain": x.count + 1}
        return x * x.gain

    return fn, one(sc.Bare, count=2)


def case_bad_index_into_a_dead_subclass_raises():
    """A write raises although nothing reads its target."""

    def fn(x, index):
        (x * 2)[index] = 0.0
        return x

    return fn, *(lambda row=row: (instance(sc.Bare), torch.tensor([row])) for row in (1, 9))

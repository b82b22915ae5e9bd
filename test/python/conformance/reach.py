"""State that a function reaches other than through its tensor arguments."""

import collections
import dataclasses
import functools
import types
import weakref

import numpy as np
import subclasses as sc
import torch
from inputs import instance, one, randn
from torch import nn

SETTINGS = types.ModuleType("settings")


def plain():
    return (randn(),)


def after(change, make_args=plain):
    """Makes a change, and then the arguments."""
    return lambda: (change(), make_args())[1]


def case_global_rebound():
    """A global that a callee names changes between calls."""
    scope = {"factor": 2}
    exec("def scaled(x): return x * factor\ndef fn(x): return scaled(x)", scope)
    return scope["fn"], plain, after(lambda: scope.update(factor=0.5))


def case_builtin_shadowed():
    """A global appears that hides a builtin."""
    scope = {}
    exec("def fn(x): return abs(x)", scope)
    return scope["fn"], plain, after(lambda: scope.update(abs=torch.sin))


def case_module_attribute():
    """An attribute of a module is absent, and then present."""
    vars(SETTINGS).pop("shift", None)

    def fn(x):
        return x + getattr(SETTINGS, "shift", 1.0)

    return fn, plain, after(lambda: setattr(SETTINGS, "shift", 4.0))


def case_closure_tensor_rebound():
    """A closure variable comes to hold another tensor."""
    bias = randn(variant=1)

    def fn(x):
        return x + bias

    def rebind():
        nonlocal bias
        bias = randn(variant=2)

    return fn, plain, after(rebind)


def case_closure_of_a_method():
    """A method of a class reads a closure variable."""
    options = {"gain": 2.0}

    class Local(torch.Tensor):
        def __neg__(self):
            return self * options["gain"]

    def fn(x):
        return -x

    return fn, one(Local), after(lambda: options.update(gain=3.0), one(Local))


def case_fresh_closure_as_argument():
    """Each call gets a new function of the same code."""

    def fn(x, activation):
        return activation(x)

    def make_args():
        shift = randn(variant=1)
        return randn(), lambda t: t + shift

    return fn, make_args


def case_default_argument_changed():
    """A callee's default changes."""

    def scaled(x, by=2.0):
        return x * by

    def fn(x):
        return scaled(x)

    return fn, plain, after(lambda: setattr(scaled, "__defaults__", (5.0,)))


def case_partial_and_bound_method():
    """The state is behind a partial of a bound method."""
    layer = nn.Linear(4, 2)
    layer.weight.data, layer.bias.data = randn(2, 4), randn(2)
    apply = functools.partial(layer.forward)

    def fn(x):
        return apply(x)

    return fn, plain, after(lambda: setattr(layer, "bias", None))


def case_class_named_by_a_closure():
    """A class attribute is read from the class itself."""

    class Config:
        eps = 0.5

    def fn(x):
        return x + Config.eps

    return fn, plain, after(lambda: setattr(Config, "eps", 1.5))


def case_descriptor_with_state():
    """A descriptor's own attribute changes."""

    class Constant:
        def __init__(self, value):
            self.value = value

        def __get__(self, obj, owner=None):
            return self.value

    descriptor = Constant(2.0)

    class Local(torch.Tensor):
        gain = descriptor

    def fn(x):
        return x * x.gain

    return fn, one(Local), after(lambda: setattr(descriptor, "value", 3.0), one(Local))


def case_bases_reassigned():
    """A class gets another base."""

    class Local(sc.Configured):
        pass

    def fn(x):
        return x.stretch()

    return (
        fn,
        one(Local),
        after(lambda: setattr(Local, "__bases__", (sc.ConfiguredChild,)), one(Local)),
    )


def case_table_keyed_by_identity():
    """A dictionary is keyed by the arguments themselves, and by their `id`."""
    first, second = randn(), randn()
    by_object, by_id = {first: 2.0, second: 3.0}, {id(first): 5.0}

    def fn(x):
        return x * by_object[x] + by_id.get(id(x), 0.0)

    return fn, lambda: (first,), lambda: (second,)


def case_hook_added_later():
    """A module gains a hook between calls."""
    layer = nn.ReLU()
    hook = functools.cache(lambda: layer.register_forward_hook(lambda module, args, out: out + 1))
    return layer, plain, after(hook)


def case_numpy_array_changed():
    """A NumPy array is written between calls."""
    table = np.array([2.0])

    def fn(x):
        return x * float(table[0])

    return fn, plain, after(lambda: table.fill(3.0))


def case_cached_table():
    """A tensor comes out of a `functools.cache`."""
    table = functools.cache(lambda: torch.arange(4.0))
    table()

    def fn(x):
        return x * table()

    return fn, plain


def case_weak_reference():
    """An object is reached through a weak reference."""
    owner = nn.Identity()
    owner.gain = 2.0
    reference = weakref.ref(owner)

    def fn(x):
        return x * reference().gain

    return fn, plain, after(lambda: setattr(owner, "gain", 3.0))


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    left: object
    right: object


Point = collections.namedtuple("Point", "x y")


def case_containers_in_and_out():
    """Containers of several kinds are read, changed and made."""

    def fn(pair, queue, ordered):
        queue.append(pair.left.x * 2)
        ordered.move_to_end("a")
        groups = collections.defaultdict(list)
        groups["all"].append(queue[0])
        return Pair(Point(pair.right + 1, list(ordered)), groups), {1, 2}, torch.sort(pair.right)

    def make_args():
        queue = collections.deque([randn(variant=1), randn(variant=2)], maxlen=2)
        return Pair(Point(randn(), 1), randn()), queue, collections.OrderedDict(a=1, b=2)

    return fn, make_args


def case_counter_on_a_module():
    """A counter goes up on every call."""

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls if isinstance(self.calls, int) else x

    return Counting(), plain, plain


def case_cycle_of_attributes():
    """Two tensors refer to each other."""

    def fn(x):
        y = x.sin()
        y.peer, x.peer = x, y
        return y * y.peer.peer.peer.me.count

    def make_args():
        x = instance(sc.Bare, count=2)
        x.me = x
        return (x,)

    return fn, make_args


class Settings(dict):
    """Its items are its attributes."""

    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def case_dictionary_that_is_its_own_attributes():
    """An object is its own `__dict__`."""

    def fn(x, settings):
        return x * settings.gain

    return fn, lambda: (randn(), Settings(gain=2.0)), lambda: (randn(), Settings(gain=3.0))

"""Several calls against one compiled function. Patched classes are local to their case."""

import subclasses as sc
import torch
from inputs import instance, one, randn, with_attrs


def case_attribute_value_changes():
    """An attribute changes value, then type."""

    def fn(x):
        return x * x.count

    return fn, *(one(sc.Bare, count=count) for count in (2, 3, 0.5))


def case_attribute_added_then_deleted():
    """An attribute of a subclass is absent, present, then absent."""

    def fn(x):
        return x * getattr(x, "count", 1)

    return fn, one(sc.Bare), one(sc.Bare, count=4), one(sc.Bare)


def case_plain_attribute_added_then_deleted():
    """An attribute of a plain tensor is absent, present, then absent."""

    def fn(x):
        return x + 1 if hasattr(x, "mark") else x - 1

    def unmarked():
        return (randn(),)

    return fn, unmarked, lambda: (with_attrs(randn(), mark=True),), unmarked


def case_method_shadowed_later():
    """The second argument hides a method in its instance dict."""

    def fn(x):
        return x.stretch()

    return fn, one(sc.Configured), one(sc.Configured, stretch=lambda: torch.ones(2))


def case_class_attribute_patched():
    """A class attribute changes between calls."""

    class Local(torch.Tensor):
        factor = 2

    def fn(x):
        return x * x.factor

    def patched():
        Local.factor = 6
        return (instance(Local),)

    return fn, one(Local), patched


def case_method_patched():
    """A method is replaced between calls."""

    class Local(torch.Tensor):
        def step(self):
            return self + 1

    def fn(x):
        return x.step()

    def step_down(self):
        return self - 1

    def patched():
        Local.step = step_down
        return (instance(Local),)

    return fn, one(Local), patched


def case_override_added_later():
    """The class starts overriding a built-in method between calls."""

    class Local(torch.Tensor):
        pass

    def fn(x):
        return x.relu()

    def magnitude(self):
        return self.abs()

    def patched():
        Local.relu = magnitude
        return (instance(Local),)

    return fn, one(Local), patched


def case_dispatch_table_patched():
    """A dispatch table gains an entry between calls."""

    class Local(sc.TableRoot):
        table = {}

    def fn(x):
        return x.sin()

    def make_args():
        return (Local(randn()),)

    def tenfold(x):
        return x.payload * 10

    def patched():
        Local.table[torch.ops.aten.sin.default] = tenfold
        return make_args()

    return fn, make_args, patched


def case_class_reassigned():
    """The very same object changes __class__ between calls."""
    kept = instance(sc.Configured)

    def fn(x):
        return x.stretch()

    def reassigned():
        kept.__class__ = sc.ConfiguredChild
        return (kept,)

    return fn, lambda: (kept,), reassigned


def case_other_subclass_passed():
    """A plain tensor, two subclasses and a wrapper reach one function."""

    def fn(x):
        return torch.mul(x, 3)

    return fn, lambda: (randn(),), one(sc.Bare), one(sc.Accepting), lambda: (sc.Box(randn()),)


def case_wrapper_shape_changes():
    """The shape of a quantized weight changes twice."""

    def fn(x, weight):
        return x @ weight

    def sized(rows, columns):
        return lambda: (randn(2, rows), sc.Quantized.from_float(randn(rows, columns, variant=1)))

    return fn, sized(4, 3), sized(6, 5), sized(7, 1)


def case_wrapper_metadata_changes():
    """Metadata that the handler branches on changes between calls."""

    def fn(weight):
        return weight + 1

    def flagged(rectify):
        return lambda: (sc.Quantized.from_float(randn(), rectify=rectify),)

    return fn, flagged(False), flagged(True)


def case_optional_inner_tensor_appears():
    """An optional inner tensor is absent, present, then absent."""

    def fn(weight):
        return weight + 1

    def symmetric():
        return (sc.Quantized.from_float(randn()),)

    def asymmetric():
        return (sc.Quantized.from_float(randn(), randn(3, 1, variant=1)),)

    return fn, symmetric, asymmetric, symmetric

"""Gives operators results without values, in a trace that needs only their sizes.

Such a *hollow* tensor is a `torch.Tensor` like any other, but reading its memory is an error. So a
sketch that needs a value fails, and can't go on with a wrong one.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from husk._base.internals import FakeTensorMode, OpOverload, tree_map_only
from husk._base.native import native
from husk._base.objects import copy_bits
from husk._trace.operator_call import OperatorCall, is_foreign
from husk._trace.size_rules import find_rule
from husk._trace.tensors import allocate_like, fill_like, find_tensors, shares_storage
from husk._trace.values import Values
from husk.errors import UnsupportedError

#: A model with this many elements is sketched, and then an operator that is given this many.
MIN_MODEL, MIN_OPERAND = 1 << 22, 1 << 16
#: Up to here sizes are learnt from an operator's own kernel, which has no modules to load.
MAX_ZEROS = 1 << 22


def is_worthwhile(tensors: list[torch.Tensor]) -> bool:
    plain = (tensor for tensor in tensors if not native.has_custom_layout(tensor))
    return sum(tensor.numel() for tensor in plain if native.has_data(tensor)) >= MIN_MODEL


class Sketch:
    """Call all of this unwatched."""

    def __init__(self, values: Values) -> None:
        self._values = values
        #: The storages whose real contents an operator that was left out would have changed.
        self.stale: set[int] = set()
        self.has_skipped = False
        #: Whether some tensors never had values, so that no trace can compute more.
        self.is_only_way = False

    def lacks_values(self, tensor: torch.Tensor) -> bool:
        return native.is_hollow(tensor) or (
            bool(self.stale) and self._values.storages.identify(tensor) in self.stale
        )

    def skips(self, tensors: list[torch.Tensor]) -> bool:
        """Masks and positions are computed at any size, since Python often reads them."""
        return any(map(self.lacks_values, tensors)) or any(
            tensor.numel() >= MIN_OPERAND
            and tensor.dtype not in (torch.bool, torch.int64)
            and native.has_data(tensor)
            for tensor in tensors
        )

    def run(self, call: OperatorCall, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """For an operator that gives no view."""
        self.has_skipped = True
        self._values.recorder.check_not_kept()
        tensors = find_tensors((args, kwargs))
        if not is_foreign(func) and all(tensor.numel() <= MAX_ZEROS for tensor in tensors):
            with contextlib.suppress(RuntimeError, IndexError):  # It may refuse zeros.
                return self._run_on(call, func, (args, kwargs), lambda t: fill_like(t, t.device, 0))
        with FakeTensorMode(allow_fallback_kernels=False), silencing_fakes():
            rule = find_rule(func)
            return self._run_on(call, rule, (args, kwargs), lambda t: allocate_like(t, t.device))

    def _run_on(self, call: OperatorCall, func: Any, arguments: Any, make: Any) -> Any:
        pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            stand_in = copy_bits(make(tensor), tensor)
            pairs[id(stand_in)] = stand_in, tensor
            return stand_in

        def restore(result: torch.Tensor) -> torch.Tensor:
            if call.written and id(result) in pairs:
                return pairs[id(result)][1]
            if any(shares_storage(result, stand_in) for stand_in, _ in pairs.values()):
                raise UnsupportedError(f"{func} gives a view, which its schema does not say")
            return copy_bits(native.make_hollow(result, result.device), result)

        args, kwargs = tree_map_only(torch.Tensor, replace, arguments)
        returned = func(*args, **kwargs)
        if any(own.size() != tensor.size() for own, tensor in pairs.values()):
            raise UnsupportedError(f"{func} resizes the tensor that it writes to")
        self.stale.update(map(self._values.storages.identify, call.written.values()))
        return tree_map_only(torch.Tensor, restore, returned)


@contextlib.contextmanager
def silencing_fakes() -> Iterator[None]:
    """Fake tensors log a traceback with each error, and here none is final."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled

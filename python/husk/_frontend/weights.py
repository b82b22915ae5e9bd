"""`husk.freeze` and `husk.refresh`."""

from typing import Any

import torch

from husk._base.internals import DisableTorchFunction
from husk._base.native import native
from husk._base.objects import is_a
from husk._frontend.jit import unwrap
from husk._trace import Snapshot, syntax
from husk.errors import HuskError


def freeze(model: Any) -> None:
    """Promises that the tensors in `model` change behind PyTorch's back only before a `refresh`.

    Otherwise each call compares any weight whose memory is shared, as with NumPy or another
    process. `model` is a module, a tensor, or any object that holds some.
    """
    snapshot = Snapshot(syntax.Names())
    with DisableTorchFunction():
        snapshot.add_arguments([unwrap(model)], ["model"])
        tensors = [node.value for node in snapshot.nodes if is_a(node.value, torch.Tensor)]
    snapshot.release()
    if not tensors:
        raise HuskError(f"there is no tensor to freeze in a {type(model).__name__}")
    for tensor in filter(native.has_data, tensors):
        native.freeze_storage(tensor)
    refresh()


def refresh(model: object = None) -> None:
    """Makes Husk compare weights on their next use, and pack again those that have changed.

    This is needed only after a write that PyTorch does not see, as to what `freeze` was given. It
    applies to every model, `model` included.
    """
    native.invalidate_packed_weights()

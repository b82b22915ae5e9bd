"""What the tracer needs to know about the functional collectives of torch.distributed."""

from typing import Any

from husk._base import internals
from husk._base.internals import OpOverload

_NAMESPACE = "_c10d_functional"


def is_collective(func: OpOverload) -> bool:
    """Every rank must run these once, and in the same order."""
    return func.namespace == _NAMESPACE or func.name() == "_dtensor::shard_dim_alltoall"


def is_wait(func: OpOverload) -> bool:
    """Its operand has no values before it, so it counts as a write."""
    return str(func.name()) == f"{_NAMESPACE}::wait_tensor"


def is_wrapping(func: OpOverload) -> bool:
    """Whether `func` builds the subclass that waits on first use, out of the tracer's sight."""
    return str(func.name()) == f"{_NAMESPACE}::_wrap_tensor_autograd"


def wrap(tensor: Any) -> Any:
    return internals.AsyncCollectiveTensor(tensor)

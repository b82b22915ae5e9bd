"""Between PyTorch's types and those of the schema."""

import torch

from husk._base.schema import DType, TensorType
from husk.errors import UnsupportedError

TO_TORCH: dict[DType, torch.dtype] = {
    DType.BOOL: torch.bool,
    **{DType[f"I{bits}"]: getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{DType[f"U{bits}"]: getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{DType[f"F{bits}"]: getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{DType[f"COMPLEX_F{bits}"]: getattr(torch, f"complex{2 * bits}") for bits in (16, 32, 64)},
    DType.BF16: torch.bfloat16,
    DType.F8E4M3FN: torch.float8_e4m3fn,
    DType.F8E4M3FNUZ: torch.float8_e4m3fnuz,
    DType.F8E5M2: torch.float8_e5m2,
    DType.F8E5M2FNUZ: torch.float8_e5m2fnuz,
    DType.F8E8M0FNU: torch.float8_e8m0fnu,
}
_FROM_TORCH = {dtype: own for own, dtype in TO_TORCH.items()}


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in _FROM_TORCH:
        raise UnsupportedError(f"the dtype {dtype} is not supported")
    return _FROM_TORCH[dtype]


def describe(tensor: torch.Tensor) -> TensorType:
    """Its dtype and its sizes."""
    return TensorType(dtype=from_torch(tensor.dtype), shape=tuple(tensor.shape))

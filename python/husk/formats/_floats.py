"""The formats whose codes are small floats, or entries of a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from husk.formats._base import PackedTensor
from husk.formats._bits import E2M1, apply_groups, look_up, power_of_two, unpack


def _widen(scale: Tensor) -> Tensor:
    """A scale of bytes is exponents."""
    return power_of_two(scale) if scale.dtype == torch.uint8 else scale.float()


class BlockScaledTensor(PackedTensor):
    """Floats or integers of 8 bits, with a scale for each block of rows by columns."""

    codes: Tensor
    scale: Tensor
    block: tuple[int, int]

    def decode(self, shape: Sequence[int]) -> Tensor:
        scale = _widen(self.scale)
        if self.block[0] > 1:
            scale = scale.repeat_interleave(self.block[0], -2)[..., : shape[-2], :]
        return apply_groups(self.codes, self.block[1], scale)


class FP4Tensor(PackedTensor):
    """MXFP4, whose scales are exponents, and NVFP4, whose scales are 8-bit floats."""

    codes: Tensor  # (N, K / 2)
    scale: Tensor  # (N, groups)
    #: What each scale is divided by, as (1, 1).
    divisor: Tensor | None

    _BY_ROWS = "codes", "scale"

    def decode(self, shape: Sequence[int]) -> Tensor:
        values = look_up(torch.tensor(E2M1, device=self.codes.device), unpack(self.codes, 4))
        scale = _widen(self.scale)
        scale = scale if self.divisor is None else scale / self.divisor
        return apply_groups(values, shape[-1] // scale.size(-1), scale)


class BitsAndBytesTensor(PackedTensor):
    """NF4 and FP4. Blocks run on from one row to the next, and their scales may have codes too."""

    codes: Tensor  # (N * K / 2,)
    table: Tensor
    absmax: Tensor
    block: int
    nested_absmax: Tensor | None
    nested_table: Tensor
    nested_offset: Tensor  # (1,)
    nested_block: int

    def decode(self, shape: Sequence[int]) -> Tensor:
        def translate(table: Tensor, codes: Tensor) -> Tensor:
            return look_up(table, codes) if table.dim() == 1 else table.gather(-1, codes.long())

        scale = self.absmax
        if self.nested_absmax is not None:
            entries = translate(self.nested_table, scale)
            scale = apply_groups(entries, self.nested_block, self.nested_absmax)
            scale = scale + self.nested_offset
        codes = torch.stack([self.codes >> 4, self.codes & 15], -1).flatten(-2)
        values = translate(self.table, codes[..., : shape[-2] * shape[-1]])
        return apply_groups(values, self.block, scale)

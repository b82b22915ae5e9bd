"""The formats that pack integers into words, with a scale for each group of inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from husk.formats._base import PackedTensor
from husk.formats._bits import apply_groups, unpack


def _apply_indexed(codes: Tensor, groups: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`groups` says for each input which column of the scale and the zero it has."""
    index = groups.long().unsqueeze(-2).expand(codes.shape)
    return (codes.float() - zero.float().gather(-1, index)) * scale.float().gather(-1, index)


class GPTQTensor(PackedTensor):
    """Version 1 stores each zero less one. Without `g_idx` the groups are in order."""

    qweight: Tensor  # (K * bits / 32, N)
    qzeros: Tensor  # (groups, N * bits / 32)
    scales: Tensor  # (groups, N)
    g_idx: Tensor | None
    bits: int
    group: int
    version: int
    #: Whether each 32 fields are split into planes of 4, 2 and 1 bits, as in `gptq_p`.
    is_planar: bool = False

    def _unpack(self, words: Tensor) -> Tensor:
        if not self.is_planar:
            return unpack(words, self.bits)
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        planes = words.unflatten(-1, (-1, self.bits)).split_with_sizes(widths, -1)
        fields = unpack(planes[0], widths[0])
        for number in range(1, len(widths)):
            fields = fields | unpack(planes[number], widths[number]) << sum(widths[:number])
        return fields.flatten(-2)

    def decode(self, shape: Sequence[int]) -> Tensor:
        words, mask = self.qzeros, (1 << self.bits) - 1
        adds_to_words = self.version == 1 and 32 % self.bits == 0
        if adds_to_words:  # The writer has subtracted from whole words, and borrowed.
            words = words + 0xFFFFFFFF // mask
        zero = self._unpack(words)[..., : shape[-2]].mT
        if self.version == 1 and not adds_to_words:
            zero = zero + 1 & mask
        codes = self._unpack(self.qweight.mT)[..., : shape[-1]]
        if self.g_idx is None:
            return apply_groups(codes, self.group, self.scales.mT, zero)
        return _apply_indexed(codes, self.g_idx, self.scales.mT, zero)


class AWQTensor(PackedTensor):
    """The `gemm` layout, of 4 bits."""

    qweight: Tensor  # (K, N / 8)
    qzeros: Tensor  # (groups, N / 8)
    scales: Tensor  # (groups, N)
    group: int

    def decode(self, shape: Sequence[int]) -> Tensor:
        def unpack_outputs(words: Tensor) -> Tensor:
            # A word has four even outputs, and then the odd ones.
            halves: Tensor = unpack(words, 4).unflatten(-1, (-1, 2, 4))
            return halves.mT.flatten(-3).mT

        codes, zero = unpack_outputs(self.qweight), unpack_outputs(self.qzeros)
        return apply_groups(codes.contiguous(), self.group, self.scales.mT, zero)


class PackQuantizedTensor(PackedTensor):
    """compressed-tensors' `pack-quantized`. Codes and zeros are stored plus half their range."""

    codes: Tensor  # (N, K * bits / 32)
    scale: Tensor  # (N, groups)
    zero: Tensor | None  # (N * bits / 32, groups)
    g_idx: Tensor | None
    bits: int
    group: int

    def decode(self, shape: Sequence[int]) -> Tensor:
        codes = unpack(self.codes, self.bits)[..., : shape[-1]]
        if self.zero is None:
            zero = torch.full_like(self.scale, 1 << self.bits - 1)
        else:
            zero = unpack(self.zero.mT, self.bits)[..., : shape[-2]].mT
        if self.g_idx is None:
            return apply_groups(codes, self.group, self.scale, zero)
        return _apply_indexed(codes, self.g_idx, self.scale, zero)


class MLXTensor(PackedTensor):
    """MLX's `affine` mode."""

    codes: Tensor  # (N, K * bits / 32)
    scales: Tensor  # (N, groups)
    biases: Tensor
    bits: int
    group: int

    _BY_ROWS = "codes", "scales", "biases"

    def decode(self, shape: Sequence[int]) -> Tensor:
        return apply_groups(
            unpack(self.codes, self.bits), self.group, self.scales, None, self.biases
        )

"""The types of GGUF. A row is a run of blocks, and each function decodes blocks to float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from husk.formats._base import PackedTensor
from husk.formats._bits import look_up, power_of_two, unpack


def _half(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


def _scale(values: Tensor, scale: Tensor, minimum: Tensor | None = None) -> Tensor:
    """The last dimension of `values` is equal groups, one for each of `scale`."""
    scaled: Tensor = values.float().unflatten(-1, (scale.size(-1), -1)) * scale.unsqueeze(-1)
    return scaled if minimum is None else scaled - minimum.unsqueeze(-1)


def _join(low: Tensor, high: Tensor, bits: int) -> Tensor:
    return (low if bits < 8 else low.int()) | (high if bits < 8 else high.int()) << bits


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _join(unpack(low, 4, 16), unpack(high, 1), 4)


def _q4_0(d: Tensor, codes: Tensor) -> Tensor:
    return _scale(unpack(codes, 4, 16).float() - 8, _half(d))


def _q4_1(d: Tensor, m: Tensor, codes: Tensor) -> Tensor:
    return _scale(unpack(codes, 4, 16), _half(d), -_half(m))


def _q5_0(d: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _scale(_five_bits(high, low).float() - 16, _half(d))


def _q5_1(d: Tensor, m: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _scale(_five_bits(high, low), _half(d), -_half(m))


def _q8_0(d: Tensor, codes: Tensor) -> Tensor:
    return _scale(codes.view(torch.int8), _half(d))


def _q2_k(pairs: Tensor, codes: Tensor, d: Tensor, least: Tensor) -> Tensor:
    scale, minimum = _half(d) * (pairs & 15).float(), _half(least) * (pairs >> 4).float()
    return _scale(unpack(codes, 2, 32), scale, minimum)


def _q3_k(high: Tensor, low: Tensor, scale_low: Tensor, scale_high: Tensor, d: Tensor) -> Tensor:
    scale = _join(unpack(scale_low, 4, 8), unpack(scale_high, 2, 4), 4).float() - 32
    return _scale(_join(unpack(low, 2, 32), unpack(high, 1, 32), 2).float() - 4, _half(d) * scale)


def _scale_by_six_bits(codes: Tensor, d: Tensor, least: Tensor, packed: Tensor) -> Tensor:
    """Eight bytes have four scales and four minimums, and the top bits of the other four."""
    scales, minimums, lows = packed.split(4, -1)
    scale = torch.cat([scales & 63, _join(lows & 15, scales >> 6, 4)], -1)
    minimum = torch.cat([minimums & 63, _join(lows >> 4, minimums >> 6, 4)], -1)
    return _scale(codes, _half(d) * scale.float(), _half(least) * minimum.float())


def _q4_k(d: Tensor, least: Tensor, packed: Tensor, codes: Tensor) -> Tensor:
    return _scale_by_six_bits(unpack(codes, 4, 32), d, least, packed)


def _q5_k(d: Tensor, least: Tensor, packed: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _scale_by_six_bits(_join(unpack(low, 4, 32), unpack(high, 1, 32), 4), d, least, packed)


def _q6_k(low: Tensor, high: Tensor, scale: Tensor, d: Tensor) -> Tensor:
    codes = _join(unpack(low, 4, 64), unpack(high, 2, 32), 4).float() - 32
    return _scale(codes, _half(d) * scale.view(torch.int8).float())


def _tq1_0(first: Tensor, second: Tensor, last: Tensor, d: Tensor) -> Tensor:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    parts = (first, 5), (second, 5), (last, 4)
    fractions = torch.cat([part * 3**digit for part, count in parts for digit in range(count)], -1)
    return _scale((fractions.short() * 3 >> 8).float() - 1, _half(d))


def _tq2_0(codes: Tensor, d: Tensor) -> Tensor:
    return _scale(unpack(codes, 2, 32).float() - 1, _half(d))


# The rest take a table first.


def _mxfp4(table: Tensor, exponent: Tensor, codes: Tensor) -> Tensor:
    return _scale(look_up(table, unpack(codes, 4, 16)) / 2, power_of_two(exponent))


def _nvfp4(table: Tensor, scale: Tensor, codes: Tensor) -> Tensor:
    scale = (scale & 127).masked_fill(scale == 127, 0).view(torch.float8_e4m3fn).float()
    return _scale(look_up(table, unpack(codes, 4, 8)), scale.nan_to_num(480) / 2)


def _iq4_nl(table: Tensor, d: Tensor, codes: Tensor) -> Tensor:
    return _scale(look_up(table, unpack(codes, 4, 16)), _half(d))


def _iq4_xs(table: Tensor, d: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> Tensor:
    scale = _join(unpack(low, 4), unpack(high, 2), 4).float() - 32
    return _scale(look_up(table, unpack(codes, 4, 16)), _half(d) * scale)


def _sign_vectors(grid: Tensor, numbers: Tensor, signs: Tensor, scale: Tensor) -> Tensor:
    return _scale(look_up(grid, numbers).flatten(-2) * (1 - 2 * unpack(signs, 1).float()), scale)


def _complete(signs: Tensor) -> Tensor:
    """From 7 signs to 8, of which an even number are set."""
    signs = parity = signs.byte() & 127
    for distance in (1, 2, 4):
        parity = parity ^ parity << distance
    return signs | parity & 128


def _split_words(data: Tensor) -> tuple[Tensor, Tensor]:
    """Each word has four times 7 signs, and a scale of 4 bits."""
    words = data.contiguous().view(torch.int32)
    shifts = torch.arange(0, 28, 7, dtype=torch.int32, device=data.device)
    return _complete((words.unsqueeze(-1) >> shifts).flatten(-2)), (words >> 28 & 15).float()


def _iq2_xxs(grid: Tensor, d: Tensor, rest: Tensor) -> Tensor:
    numbers, words = (half.flatten(-2) for half in rest.unflatten(-1, (8, 2, 4)).unbind(-2))
    signs, scale = _split_words(words)
    return _sign_vectors(grid, numbers, signs, _half(d) * (scale + 0.5) / 4)


def _iq2_xs(grid: Tensor, d: Tensor, pairs: Tensor, scale: Tensor) -> Tensor:
    low, high = pairs.unflatten(-1, (-1, 2)).unbind(-1)
    scale = _half(d) * (unpack(scale, 4).float() + 0.5) / 4
    return _sign_vectors(grid, _join(low, high & 1, 8), _complete(high >> 1), scale)


def _iq2_s(grid: Tensor, d: Tensor, low: Tensor, signs: Tensor, high: Tensor, s: Tensor) -> Tensor:
    scale = _half(d) * (unpack(s, 4).float() + 0.5) / 4
    return _sign_vectors(grid, _join(low, unpack(high, 2), 8), signs, scale)


def _iq3_xxs(grid: Tensor, d: Tensor, numbers: Tensor, words: Tensor) -> Tensor:
    signs, scale = _split_words(words)
    return _sign_vectors(grid, numbers, signs, _half(d) * (scale + 0.5) / 2)


def _iq3_s(grid: Tensor, d: Tensor, low: Tensor, high: Tensor, signs: Tensor, s: Tensor) -> Tensor:
    scale = _half(d) * (2 * unpack(s, 4).float() + 1)
    return _sign_vectors(grid, _join(low, unpack(high, 1), 8), signs, scale)


def _split_halves(data: Tensor) -> tuple[Tensor, Tensor]:
    """Each 16 bits have four fields of 3 bits, and then one of 4."""
    halves = data.view(torch.int16).int()
    shifts = torch.arange(0, 12, 3, dtype=torch.int32, device=data.device)
    return (halves.unsqueeze(-1) >> shifts).flatten(-2) & 7, halves >> 12 & 15


def _iq1_s(grid: Tensor, d: Tensor, low: Tensor, halves: Tensor) -> Tensor:
    high, tops = _split_halves(halves)
    vectors = look_up(grid, _join(low, high, 8)).flatten(-2).unflatten(-1, (8, -1))
    vectors = vectors + (0.125 - (tops >> 3).float() / 4).unsqueeze(-1)
    return _scale(vectors.flatten(-2), _half(d) * (2 * (tops & 7).float() + 1))


def _iq1_m(grid: Tensor, low: Tensor, nibbles: Tensor, halves: Tensor) -> Tensor:
    (scale, tops), high = _split_halves(halves), unpack(nibbles, 4)
    d = _half(_join(tops[..., ::2], tops[..., 1::2], 4).byte())
    vectors = look_up(torch.cat([grid + 0.125, grid - 0.125]), _join(low, high, 8))
    return _scale(vectors.flatten(-2), d * (2 * scale.float() + 1))


class _Type(NamedTuple):
    decode: Callable[..., Tensor]
    #: The bytes of each field of a block.
    fields: tuple[int, ...]


_TYPES = {
    "Q4_0": _Type(_q4_0, (2, 16)),
    "Q4_1": _Type(_q4_1, (2, 2, 16)),
    "Q5_0": _Type(_q5_0, (2, 4, 16)),
    "Q5_1": _Type(_q5_1, (2, 2, 4, 16)),
    "Q8_0": _Type(_q8_0, (2, 32)),
    "Q2_K": _Type(_q2_k, (16, 64, 2, 2)),
    "Q3_K": _Type(_q3_k, (32, 64, 8, 4, 2)),
    "Q4_K": _Type(_q4_k, (2, 2, 12, 128)),
    "Q5_K": _Type(_q5_k, (2, 2, 12, 32, 128)),
    "Q6_K": _Type(_q6_k, (128, 64, 16, 2)),
    "TQ1_0": _Type(_tq1_0, (32, 16, 4, 2)),
    "TQ2_0": _Type(_tq2_0, (64, 2)),
    "MXFP4": _Type(_mxfp4, (1, 16)),
    "NVFP4": _Type(_nvfp4, (4, 32)),
    "IQ4_NL": _Type(_iq4_nl, (2, 16)),
    "IQ4_XS": _Type(_iq4_xs, (2, 2, 4, 128)),
    "IQ2_XXS": _Type(_iq2_xxs, (2, 64)),
    "IQ2_XS": _Type(_iq2_xs, (2, 64, 8)),
    "IQ2_S": _Type(_iq2_s, (2, 32, 32, 8, 8)),
    "IQ3_XXS": _Type(_iq3_xxs, (2, 64, 32)),
    "IQ3_S": _Type(_iq3_s, (2, 64, 8, 32, 4)),
    "IQ1_S": _Type(_iq1_s, (2, 32, 16)),
    "IQ1_M": _Type(_iq1_m, (32, 16, 8)),
}


@functools.cache
def _find_table(kind: str) -> Any:
    """The values or the vectors that the codes of a type number, or `None`."""
    import gguf

    traits = getattr(gguf.quants, "IQ4_NL" if kind == "IQ4_XS" else kind)
    traits.init_grid()
    return traits.grid[0, 0] if traits.grid is not None else getattr(traits, "kvalues", None)


class GGUFTensor(PackedTensor):
    """The bytes of a quantized tensor, as a GGUF file has them."""

    #: Its last dimension is a row, and the others number the rows in order.
    blocks: Tensor
    table: Tensor | None
    #: Such as "Q4_K".
    kind: str

    KINDS = tuple(_TYPES)
    _BY_ROWS = ("blocks",)

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, kind: str, dtype: torch.dtype = torch.float32
    ) -> "GGUFTensor":
        """`blocks` is bytes, with whole blocks of the type `kind` in each row."""
        import gguf

        if kind not in _TYPES:
            raise ValueError(f"{kind} is none of the types {', '.join(_TYPES)}")
        shape = gguf.quant_shape_from_byte_shape(blocks.shape, gguf.GGMLQuantizationType[kind])
        table = _find_table(kind)
        if table is not None:
            table = torch.tensor(table, dtype=torch.float32, device=blocks.device)
        return cls(shape, dtype, blocks=blocks, table=table, kind=kind)

    def _list_stacked(self) -> list[str]:
        return ["blocks"]

    def decode(self, shape: Sequence[int]) -> Tensor:
        decode, fields = _TYPES[self.kind]
        parts = self.blocks.unflatten(-1, (-1, sum(fields))).split_with_sizes(fields, -1)
        return decode(*parts) if self.table is None else decode(self.table, *parts)

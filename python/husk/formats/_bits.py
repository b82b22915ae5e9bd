"""Takes small fields out of bytes, and spreads scales over them."""

import torch
from torch import Tensor

#: The values of the 4-bit floats, by their codes.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def unpack(words: Tensor, bits: int, run: int = 1) -> Tensor:
    """The fields of `bits` bits along the last dimension, lowest first, as bytes.

    Each `run` bytes hold that many consecutive fields in their lowest bits, the next ones in the
    bits above, and so on. A width that does not divide 8 has no runs, and crosses bytes.
    """
    data = words
    if words.dtype != torch.uint8:
        data = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
        runs: Tensor = data.unflatten(-1, (-1, 1, run))
        return (runs >> shifts.unsqueeze(1)).flatten(-3) & mask
    if spare := -data.size(-1) % bits:
        data = torch.constant_pad_nd(data, (0, spare))
    data, fields = data.unflatten(-1, (-1, bits)), []
    for byte, shift in (divmod(field * bits, 8) for field in range(8)):
        low = data[..., byte] >> shift
        fields.append(low | data[..., byte + 1] << 8 - shift if shift + bits > 8 else low)
    return torch.stack(fields, -1).flatten(-2) & mask


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """An entry of `table` for each code. Its first dimension numbers them."""
    return table.index_select(0, codes.flatten().int()).view(*codes.shape, *table.shape[1:])


def power_of_two(exponents: Tensor) -> Tensor:
    """Of bytes that are biased by 127."""
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def apply_groups(
    values: Tensor,
    group: int,
    scale: Tensor,
    zero: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """`(values - zero) * scale + offset` in float32. The last three have a number for each `group`
    values of a row, whose last group may be short."""
    width = values.size(-1)
    if spare := -width % group:
        values = torch.constant_pad_nd(values.float(), (0, spare))
    values = values.float().unflatten(-1, (-1, group))
    if zero is not None:
        values = values - zero.float().unsqueeze(-1)
    values = values * scale.float().unsqueeze(-1)
    if offset is not None:
        values = values + offset.float().unsqueeze(-1)
    return values.flatten(-2)[..., :width] if spare else values.flatten(-2)

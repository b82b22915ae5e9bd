"""A seeded generator of weight formats, each spelled as some author might spell it.

A format is a choice of width, packing, meaning of the codes, planes and product. `RandomFormat`
holds random codes in that packing, and dequantizes them with plain PyTorch.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

# Ways to get `count` fields of `bits` bits out of each of `words`, as a list or as one tensor with
# the fields last.


def by_shifts(words, bits, count):
    return [(words >> bits * field) & (2**bits - 1) for field in range(count)]


def by_division(words, bits, count):
    words = words.long()
    return [words.div(2 ** (bits * f), rounding_mode="floor") % 2**bits for f in range(count)]


def by_masks(words, bits, count):
    words = words.long()
    return [(words & (2**bits - 1 << bits * f)) // 2 ** (bits * f) for f in range(count)]


def by_broadcast(words, bits, count):
    shifts = torch.arange(0, bits * count, bits, dtype=words.dtype)
    return (words.unsqueeze(-1) >> shifts).bitwise_and_(2**bits - 1)


def by_repeating(words, bits, count):
    shifts = (torch.arange(words.shape[-1] * count) % count * bits).to(words.dtype)
    fields = (words.repeat_interleave(count, -1) >> shifts) & (2**bits - 1)
    return fields.unflatten(-1, (-1, count))


def by_where(words, bits, count):
    result = torch.zeros(*words.shape, count, dtype=words.dtype)
    for number, field in enumerate(by_shifts(words, bits, count)):
        result = torch.where(torch.arange(count) == number, field[..., None], result)
    return result


EXTRACTIONS = [by_shifts, by_division, by_masks, by_broadcast, by_repeating, by_where]

# Ways to put the fields of each word side by side, or a whole row of words apart.


def with_stack(fields, adjacent):
    return torch.stack(fields, -1 if adjacent else -2).flatten(-2)


def with_cat(fields, adjacent):
    if adjacent:
        return torch.cat([field[..., None] for field in fields], -1).flatten(-2)
    return torch.cat(fields, -1)


def with_assignment(fields, adjacent):
    rows, width = fields[0].shape
    result = fields[0].new_empty(rows, width * len(fields))
    for number, field in enumerate(fields):
        if adjacent:
            result[:, number :: len(fields)] = field
        else:
            result[:, number * width : (number + 1) * width] = field
    return result


JOINS = [with_stack, with_cat, with_assignment]


class Packed(nn.Module):
    """A matrix of `bits`-bit fields in words, along its rows or its columns."""

    def __init__(self, choose, codes, bits):
        super().__init__()
        self.bits, self.transposed, self.adjacent = bits, choose([0, 1]), choose([0, 1])
        self.extract, self.join = choose(EXTRACTIONS), choose(JOINS)
        dtype, width = choose([(torch.uint8, 8), (torch.int16, 15), (torch.int32, 31)])
        self.count = min(width // bits, 8)
        codes = codes.T if self.transposed else codes
        self.length = codes.shape[1]
        codes = F.pad(codes, (0, -self.length % self.count))
        shape = (-1, self.count) if self.adjacent else (self.count, -1)
        fields = codes.unflatten(1, shape).unbind(2 if self.adjacent else 1)
        words = sum(field << bits * number for number, field in enumerate(fields))
        self.words = nn.Buffer(words.to(dtype).contiguous())

    def forward(self):
        fields = self.extract(self.words, self.bits, self.count)
        fields = fields if isinstance(fields, list) else list(fields.unbind(-1))
        codes = self.join(fields, self.adjacent)[:, : self.length]
        return codes.t() if self.transposed else codes


class Codes(nn.Module):
    """Random codes, in one tensor or with their high bits in a second."""

    def __init__(self, choose, shape, bits):
        super().__init__()
        codes = torch.randint(2**bits, shape)
        self.low_bits = choose([bits, bits, *range(1, bits)][: bits + 1])
        self.low = Packed(choose, codes % 2**self.low_bits, self.low_bits)
        high_bits = bits - self.low_bits
        self.high = Packed(choose, codes >> self.low_bits, high_bits) if high_bits else None
        self.adds_floats = choose([False, True])

    def forward(self):
        if not self.high:
            return self.low()
        if self.adds_floats:
            return (self.low().float() + self.high().float() * 2**self.low_bits).int()
        return self.low().int() | self.high().int() << self.low_bits


LOOKUPS = [
    lambda table, codes: table[codes.long()],
    lambda table, codes: table.take(codes.long()),
    lambda table, codes: F.embedding(codes.int(), table[:, None]).squeeze(-1),
    lambda table, codes: table.index_select(0, codes.flatten().int()).view(codes.shape),
    lambda table, codes: table.expand(len(codes), -1).gather(1, codes.long()),
]

PRODUCTS = [
    lambda x, w, b: F.linear(x, w, b),
    lambda x, w, b: torch.mm(x, w.t()) + b,
    lambda x, w, b: torch.addmm(b, x, w.T),
    lambda x, w, b: (x[None] @ w.transpose(0, 1))[0] + b,
    lambda x, w, b: torch.bmm(x[None], w.T[None])[0] + b,
    lambda x, w, b: torch.einsum("mk,nk->mn", x, w) + b,
    lambda x, w, b: (w @ x.T).T + b,
]


class RandomFormat(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed).choice
        self.bits = choose(range(1, 9))
        self.dtype = choose([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        self.scope = choose(["tensor", "row", "group", "group", "group", "block"])
        self.group = choose([8, 16, 24, 32, 64, 128])
        self.out_features = rows = choose([24, 36, 68])
        self.in_features = columns = self.group * choose([3, 4])
        if self.scope in ("tensor", "row"):
            self.in_features = columns = self.group = columns + choose([0, 1, 5])

        self.codes = Codes(choose, (rows, columns), self.bits)
        meanings = ["unsigned", "centered", "twos_complement", "odd", "table"]
        self.meaning = choose(meanings + ["sign_and_magnitude"] * (self.bits > 1))
        self.lookup = choose(LOOKUPS)
        self.table = nn.Buffer(torch.randn(2**self.bits).to(self.dtype))

        self.block_rows = {"tensor": rows, "block": 4}.get(self.scope, 1)
        planes = rows // self.block_rows, columns // self.group
        self.two_level = choose([False, True])
        scale = (torch.rand(planes) + 0.5) / 2**self.bits
        self.scale = nn.Buffer(scale.to(self.dtype))
        self.scale_codes = nn.Buffer(torch.randint(1, 64, planes, dtype=torch.uint8))
        self.shift = choose([None, None, "zero", "offset"])
        self.zero = nn.Buffer(torch.randint(2**self.bits, planes, dtype=torch.int32))
        self.offset = nn.Buffer(torch.randn(planes).to(self.dtype))
        self.spread = choose(["view", "repeat", "index", "permuted", "in_place", "loop"])
        self.group_of = nn.Buffer(torch.randperm(columns).div(self.group, rounding_mode="floor"))
        self.factors = nn.Buffer((torch.rand(columns) + 0.5).to(self.dtype))
        self.has_factors = choose([False, False, False, True])
        self.scales_after = self.scope == "row" and not self.shift and choose([False, True])
        self.product = choose(PRODUCTS)
        self.bias = nn.Buffer(torch.randn(rows).to(self.dtype))

    def values(self):
        codes, half = self.codes(), 2 ** (self.bits - 1)
        match self.meaning:
            case "unsigned":
                return codes.to(self.dtype)
            case "centered":
                return codes.to(self.dtype) - half
            case "twos_complement":
                return torch.where(codes >= half, codes.int() - 2 * half, codes).to(self.dtype)
            case "odd":
                return (2 * codes.int() - (2 * half - 1)).to(self.dtype)
            case "sign_and_magnitude":
                return (codes % half).to(self.dtype) * (1 - 2 * (codes // half).to(self.dtype))
        return self.lookup(self.table, codes)

    def planes(self):
        scale = self.scale
        if self.two_level:
            scale = self.scale_codes.to(self.dtype) / 32 * self.scale[:, :1]
        planes = scale, self.zero.to(self.dtype), self.offset
        return [plane.repeat_interleave(self.block_rows, 0) for plane in planes]

    def affine(self, values, scale, zero, offset):
        if self.shift == "zero" and self.meaning != "table":
            return (values - zero) * scale
        return scale * values + offset if self.shift else values * scale

    def dequantize(self):
        values, planes = self.values(), self.planes()
        if self.scales_after:
            return values
        match self.spread:
            case "view":
                groups = values.unflatten(1, (-1, self.group))
                return self.affine(groups, *(plane[..., None] for plane in planes)).flatten(1)
            case "repeat":
                return self.affine(values, *(p.repeat_interleave(self.group, 1) for p in planes))
            case "index":
                groups = torch.arange(self.in_features) // self.group
                return self.affine(values, *(plane[:, groups] for plane in planes))
            case "permuted":
                return self.affine(values, *(plane[:, self.group_of] for plane in planes))
            case "in_place":
                weight = values.clone(memory_format=torch.contiguous_format)
                groups = weight.view(self.out_features, -1, self.group)
                groups.mul_(planes[0][..., None])
                if self.shift:
                    groups += planes[2][..., None]
                return weight
        weight = torch.zeros(values.shape, dtype=self.dtype)
        for number, first in enumerate(range(0, self.in_features, self.group)):
            part = slice(first, first + self.group)
            weight[:, part] = self.affine(values[:, part], *(p[:, number, None] for p in planes))
        return weight

    def forward(self, x, dtype=None):
        """With a `dtype`, the product alone is computed in it."""
        dtype = dtype or self.dtype
        weight = self.dequantize() * self.factors if self.has_factors else self.dequantize()
        x, weight, bias = x.to(dtype), weight.to(dtype), self.bias.to(dtype)
        if self.scales_after:
            return (x @ weight.T) * self.planes()[0].T + bias
        return self.product(x, weight, bias)

    def extra_repr(self):
        return ", ".join(
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in vars(self).items()
            if not name.startswith("_")
        )

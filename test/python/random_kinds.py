"""Random formats beyond one table with a scale: more levels, more tables, sums and curves.

Each kind is a function that makes the tensors of a weight, and gives the function that decodes it.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

from random_formats import LOOKUPS, PRODUCTS, Codes

SPREADS = [
    lambda plane, size: plane.repeat_interleave(size, 1),
    lambda plane, size: plane[..., None].expand(-1, -1, size).flatten(1),
    lambda plane, size: plane[:, torch.arange(plane.shape[1] * size) // size],
]


def scaled(f, values):
    """`values` times a scale for each group, or for each row."""
    group = f.choose([16, 32, f.in_features])
    scale = f.keep((torch.rand(f.out_features, f.in_features // group) + 0.5) / 4)
    spread = f.choose(SPREADS)
    return lambda: values() * spread(scale(), group)


def plain(f):
    bits = f.choose([2, 3, 4, 8])
    codes, half = f.make_codes(bits), 2 ** (bits - 1)
    return scaled(f, lambda: (codes().to(f.dtype) - half) / half)


def two_levels(f):
    bits, group, run = f.choose(range(2, 7)), f.choose([16, 32]), f.choose([2, 4])
    codes, spread = f.make_codes(bits), f.choose(SPREADS)
    groups = f.in_features // group

    def make_plane():
        width = f.choose([4, 6, 8])
        fine, middle = (
            f.make_codes(width, (f.out_features, groups)),
            f.choose([0, 2 ** (width - 1)]),
        )
        coarse = f.keep((torch.rand(f.out_features, groups // run) + 0.5) / 2**width, torch.float16)
        return lambda: spread(spread(coarse().float(), run) * (fine().float() - middle), group)

    scale, offset = make_plane(), f.choose([None, make_plane])
    offset = offset and offset()
    if offset:
        return lambda: (codes() * scale() - offset()).to(f.dtype)
    return lambda: ((codes().float() - 2 ** (bits - 1)) * scale()).to(f.dtype)


def many_tables(f):
    bits, group = f.choose([2, 3, 4, 5]), f.choose([32, f.in_features, f.in_features])
    codes = f.make_codes(bits)
    tables = f.keep(torch.randn(f.out_features, f.in_features // group, 2**bits))

    def gather():
        return tables().gather(2, codes().long().unflatten(1, (-1, group))).flatten(1)

    def index():
        rows, groups = torch.arange(f.out_features)[:, None], torch.arange(f.in_features) // group
        return tables()[rows, groups, codes().long()]

    values = f.choose([gather, index])
    return f.choose([values, scaled(f, values)])


def vectors(f):
    size, books, bits = f.choose([2, 4, 8]), f.choose([1, 1, 2, 3]), f.choose([4, 8, 10])
    shape = f.out_features, f.in_features // size
    codes = f.keep(torch.randint(2**bits, (*shape, books)), torch.int16)
    entries = torch.randn(books, 2**bits, size)
    book = f.keep(f.choose([entries, entries.mul(2).round().abs()]))
    signs = f.choose([None, f.make_codes])
    signs = signs and signs(1)

    def add():
        return sum(book()[number][codes()[..., number].long()] for number in range(books))

    def embed():
        return F.embedding(codes() + torch.arange(books) * 2**bits, book().flatten(0, 1)).sum(2)

    def bag():
        numbers = (codes() + torch.arange(books) * 2**bits).flatten(0, 1)
        return F.embedding_bag(numbers, book().flatten(0, 1), mode="sum").view(*shape, size)

    find = f.choose([add, embed, bag])
    if signs:
        return scaled(f, lambda: find().flatten(1) * (1 - 2 * signs().to(f.dtype)))
    return scaled(f, lambda: find().flatten(1))


def low_rank(f):
    base, rank = f.choose([plain, two_levels, curve])(f), f.choose([1, 4, 8])
    up, down = (
        f.keep(torch.randn(f.out_features, rank) / 4),
        f.keep(torch.randn(rank, f.in_features)),
    )
    return f.choose(
        [
            lambda: base() + up() @ down(),
            lambda: torch.addmm(base(), up(), down(), alpha=0.5),
            lambda: base() - 0.25 * (down().T @ up().T).T,
        ]
    )


def sparse(f):
    base, size = plain(f), f.out_features * f.in_features
    places = torch.randperm(size)[: size // f.choose([30, 100])]
    values = f.keep(torch.randn(len(places)) * 2)
    flat = f.keep(places, torch.int64)
    rows, columns = (f.keep(own, torch.int64) for own in torch.unravel_index(places, f.shape))

    def assign():
        weight = base().clone(memory_format=torch.contiguous_format)
        weight[rows(), columns()] = values()
        return weight

    def add_zeros():
        return base() + values().new_zeros(size).index_add(0, flat(), values()).view(f.shape)

    return f.choose(
        [
            assign,
            add_zeros,
            lambda: base().index_put((rows(), columns()), values(), accumulate=True),
            lambda: base().flatten().scatter_add(0, flat(), values()).view(f.shape),
        ]
    )


def rotated(f):
    base, size = f.choose([plain, vectors])(f), f.choose([16, 64, f.in_features])
    turn = f.keep(torch.linalg.qr(torch.randn(size, size)).Q.contiguous())
    if size == f.in_features:
        left = f.keep(torch.linalg.qr(torch.randn(f.out_features, f.out_features)).Q.contiguous())
        signs = f.keep(torch.randn(size).sign())
        return f.choose(
            [
                lambda: base() @ turn(),
                lambda: (turn() @ base().T).T,
                lambda: left() @ base() @ turn() * signs(),
            ]
        )
    return lambda: (base().unflatten(1, (-1, size)) @ turn()).flatten(1)


CURVES = [
    torch.tanh,
    torch.sin,
    torch.sinh,
    torch.erf,
    torch.asinh,
    lambda w: (w * 2).erfinv(),
    lambda w: F.softplus(w, 3) + F.elu(w, 0.5) - F.leaky_relu(w),
    lambda w: F.hardtanh(w, -0.2, 0.1) + (w + 0.5).logit() + w.acos().log10(),
    lambda w: w.addcdiv(w, w.erfc(), value=2),
    lambda w: w**3,
    lambda w: w * w.abs(),
    lambda w: w.sign() * (w.abs() * 4).expm1(),
    lambda w: w.sign() * w.abs() ** 1.5,
    lambda w: w.abs().log1p().copysign(w),
    lambda w: w.clamp(-0.1, 0.15),
    lambda w: torch.where(w > 0, w.sigmoid(), w * 3),
]


def curve(f):
    base, bend = plain(f), f.choose(CURVES)
    return lambda: bend(base())


def output_groups(f):
    codes, group = f.make_codes(f.choose([2, 4, 8])), f.choose([2, 4])
    scale = f.keep((torch.rand(f.out_features // group, f.in_features) + 0.5) / 16)
    return f.choose(
        [
            lambda: codes().to(f.dtype) * scale().repeat_interleave(group, 0),
            lambda: (codes().to(f.dtype).unflatten(0, (-1, group)) * scale()[:, None]).flatten(
                0, 1
            ),
        ]
    )


def wide_codes(f):
    bits = f.choose([9, 12, 14])
    low, high = f.make_codes(8), f.make_codes(bits - 8)
    table, look_up = f.keep(torch.randn(2**bits)), f.choose(LOOKUPS)

    def join():
        return low().int() | high().int() << 8

    return scaled(
        f,
        f.choose([lambda: (join() / 2**bits - 0.5).to(f.dtype), lambda: look_up(table(), join())]),
    )


def hashed(f):
    """Each weight comes from a window of 16 bits, which overlaps those of its neighbours."""
    step = f.choose([2, 4])
    data = f.keep(torch.randint(256, (f.out_features, f.in_features * step // 8 + 2)), torch.uint8)

    def mix():
        own = data().long()
        words = own[:, :-2] | own[:, 1:-1] << 8 | own[:, 2:] << 16
        state = (words[..., None] >> torch.arange(0, 8, step)).flatten(1) & 0xFFFF
        return state * 34038481 + 76625530 & 0xFFFFFFFF

    def add_bytes():
        mixed = mix()
        return (sum(mixed >> shift & 255 for shift in (0, 8, 16, 24)) - 510) / 147.8

    def add_halves():
        halves = (mix() & 0x8FFF8FFF ^ 0x3B603B60).int().contiguous().view(torch.float16)
        return halves[:, ::2].float() + halves[:, 1::2].float()

    values = f.choose([add_bytes, add_halves])
    return scaled(f, lambda: values().to(f.dtype))


KINDS = [two_levels, many_tables, vectors, low_rank, sparse, rotated]
KINDS += [curve, output_groups, wide_codes, hashed]


class RandomKind(nn.Module):
    def __init__(self, seed, shape=None):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.kind, self.choose = (
            seed,
            KINDS[seed % len(KINDS)],
            random.Random(seed).choice,
        )
        self.dtype = self.choose([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        self.shape = shape or (self.choose([24, 36, 68]), self.choose([128, 256, 384]))
        self.out_features, self.in_features = self.shape
        self.codes = nn.ModuleList()
        self.dequantize, self.product = self.kind(self), self.choose(PRODUCTS)
        self.bias = nn.Buffer(torch.randn(self.out_features).to(self.dtype) / 8)

    def keep(self, tensor, dtype=None):
        """Makes a buffer, and gives the function that reads it."""
        name = f"tensor{len(self._buffers)}"
        self.register_buffer(name, tensor.to(dtype or self.dtype))
        return lambda: getattr(self, name)

    def make_codes(self, bits, shape=None):
        self.codes.append(Codes(self.choose, shape or self.shape, bits))
        return self.codes[-1]

    def forward(self, x, dtype=None):
        """With a `dtype`, the product alone is computed in it."""
        dtype = dtype or self.dtype
        return self.product(x.to(dtype), self.dequantize().to(dtype), self.bias.to(dtype))

    def __repr__(self):
        return f"RandomKind({self.seed}): {self.kind.__name__}, {self.shape}, {self.dtype}"

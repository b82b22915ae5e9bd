"""Products with experts that a router picks."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import husk
from husk import formats
from husk.testing import profile, simulate
from support import BOUNDS, error_in_norm, retraces

EXPERTS = 5


def draw_codes(*sizes, limit=8):
    return torch.randint(-limit, limit, sizes, dtype=torch.int8)


def draw_scales(*sizes):
    return (torch.rand(sizes) + 0.5).half() / 16


def int4(rows, columns, dtype):
    codes, scale = draw_codes(EXPERTS, rows, columns), draw_scales(EXPERTS, rows, columns // 32)
    return formats.BlockScaledTensor(codes.shape, dtype, codes=codes, scale=scale, block=(1, 32))


def joined(rows, columns, dtype):
    first, second = (int4(rows // 2, columns, dtype) for _ in range(2))
    return formats.Joined((EXPERTS, rows, columns), dtype, first=first, second=second)


def mxfp4(rows, columns, dtype):
    codes = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
    scale = torch.randint(120, 125, (EXPERTS, rows, columns // 32), dtype=torch.uint8)
    return formats.FP4Tensor(
        (EXPERTS, rows, columns), dtype, codes=codes, scale=scale, divisor=None
    )


def own_orders(rows, columns, dtype):
    """Each expert has its groups in another order, so no layout holds all of them."""
    order = torch.stack([torch.randperm(columns) // 32 for _ in range(EXPERTS)]).int()
    codes = draw_codes(EXPERTS, rows, columns // 2, limit=128).view(torch.int32)
    fields = {"codes": codes, "scale": draw_scales(EXPERTS, rows, columns // 32), "zero": None}
    shape = EXPERTS, rows, columns
    return formats.PackQuantizedTensor(shape, dtype, **fields, g_idx=order, bits=4, group=32)


FORMATS = [int4, joined, mxfp4, own_orders]


class Grouped(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weight.transpose(1, 2), ends)


def route(counts, columns, dtype):
    return torch.randn(sum(counts), columns, dtype=dtype), torch.tensor(counts).cumsum(0).int()


def multiply_exactly(weight, x, ends):
    choices = torch.searchsorted(ends, torch.arange(len(x)), right=True)
    return torch.einsum("sk,snk->sn", x.double(), weight.dequantize().double()[choices])


ROUTINGS = [0, 1, 0, 1, 1], [0, 0, 0, 0, 2], [3, 0, 1, 70, 9], [17, 16, 0, 2, 1]
ANY_ROWS = {0: torch.export.Dim.AUTO}, None


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "cuda:sm_90"])
@pytest.mark.parametrize(("rows", "dtype"), [(160, torch.float32), (40, torch.bfloat16)])
@pytest.mark.parametrize("make", FORMATS)
def test_each_group_gets_its_own_matrix(make, rows, dtype, target):
    model = Grouped(make(rows, 512, dtype))
    example = route(ROUTINGS[0], 512, dtype)
    program = husk.export(model, example, dynamic_shapes=ANY_ROWS, target=target)
    run = program if target == "cpu" else functools.partial(simulate, program)
    for counts in ROUTINGS:
        x, ends = route(counts, 512, dtype)
        assert error_in_norm(run(x, ends), multiply_exactly(model.weight, x, ends)) < BOUNDS[dtype]
    (product,) = program.report().fused
    assert product.shape == (EXPERTS * rows, 512)
    assert ("decoded in tiles" in product.format) == (make is own_orders)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("make", [int4, own_orders])
def test_the_gradient_of_the_rows(make, target):
    model = Grouped(make(72, 96, torch.float32))
    with torch.enable_grad():
        for counts in ROUTINGS[::2]:
            x, ends = route(counts, 96, torch.float32)
            x.requires_grad_()
            if target == "cpu":
                result = husk.jit(model)(x, ends)
            else:
                result = simulate(husk.export(model, (x, ends), target=target), x, ends)
            tangent = torch.randn_like(result)
            (expected,) = torch.autograd.grad(multiply_exactly(model.weight, x, ends), x, tangent)
            assert error_in_norm(torch.autograd.grad(result, x, tangent)[0], expected) < 1e-4
            report = husk.explain(model, x, ends)
            assert (len(report.fused), report.unfused) == (1, [])


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("make", [int4, own_orders])
def test_rows_in_no_group_are_zeros_and_bad_ends_are_harmless(make, target):
    model, (x, ends) = Grouped(make(32, 64, torch.float32)), route([9] * 5, 64, torch.float32)
    program = husk.export(model, (x, ends), target=target)
    run = program if target == "cpu" else functools.partial(simulate, program)
    for given, meant in ([2, 2, 3, 3, 3],) * 2, ([-4, 7, 2, 99, 50], [0, 7, 7, 45, 45]):
        result = run(x, torch.tensor(given).int())
        expected = multiply_exactly(model.weight, x[: meant[-1]], torch.tensor(meant))
        assert error_in_norm(result[: meant[-1]], expected) < 1e-4
        assert not result[meant[-1] :].any()


def test_one_launch_reads_only_the_chosen_experts():
    model = Grouped(int4(128, 512, torch.bfloat16))
    program = husk.export(model, route([1, 0, 0, 1, 0], 512, torch.bfloat16), target="cuda:sm_90")
    read = []
    for counts in [1, 0, 0, 1, 0], [0, 0, 2, 0, 0], [0, 1, 0, 0, 1]:
        (launch,) = profile(program, *route(counts, 512, torch.bfloat16))[1]
        read.append(launch.global_bytes_read)
    matrix = 128 * 512 * 4.5 / 8
    assert read[1] < 1.5 * matrix < read[2] < 3 * matrix


class Indexed(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling
        self.register_buffer("codes", torch.randint(256, (EXPERTS, 24, 32), dtype=torch.uint8))
        self.register_buffer("scale", draw_scales(EXPERTS, 24, 2).float())
        self.register_buffer("table", torch.linspace(-1, 1, 16).sinh())

    def decode(self, codes, scale):
        values = self.table[torch.stack([codes & 15, codes >> 4], -1).long()]
        return (values.reshape(-1, 32) * scale.reshape(-1, 1)).view(*codes.shape[:-1], 64)

    def after(self, ids):
        return self.decode(self.codes, self.scale)[ids]

    def before(self, ids):
        return self.decode(self.codes[ids], self.scale[ids])

    def forward(self, x, ids):
        return self.spelling(self, x, ids)


SPELLINGS = {
    "left": lambda m, x, ids: torch.bmm(m.after(ids[:, 0]), x[:, :, None]),
    "right": lambda m, x, ids: x[:, None].repeat(1, 3, 1).bmm(m.after(ids[:, 0]).mT),
    "over_rows": lambda m, x, ids: x[:, None, :24] @ m.before(ids[:, 1].int()),
    "codes_first": lambda m, x, ids: torch.einsum("ti,toi->to", x, m.before(ids[:, 0])),
    "several": lambda m, x, ids: torch.einsum("ti,taoi->tao", x, m.before(ids)),
    "summed": lambda m, x, ids: torch.einsum(
        "tai,taoi->to", torch.stack([x, x.square()], 1), m.after(ids)
    ),
    "summed_for_rows": lambda m, x, ids: torch.einsum(
        "taoi,trai->tor",
        m.before(ids),
        torch.stack([x * n for n in range(6)], 1).view(-1, 3, 2, 64).sin(),
    ),
    "with_a_bias": lambda m, x, ids: torch.baddbmm(
        x[:, None, :1], x[:, None], m.after(ids[:, 0]).mT
    ),
    "each_its_own": lambda m, x, ids: torch.einsum(
        "tai,taoi->tao", torch.stack([x, -2 * x], 1), m.after(ids)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_indexed_weight_is_routed(name):
    model = Indexed(SPELLINGS[name])
    compiled = husk.jit(model)
    with retraces() as messages:
        for tokens in 3, 3, 7, 7, 12:
            x, ids = torch.randn(tokens, 64), torch.randint(-EXPERTS, EXPERTS, (tokens, 2))
            assert error_in_norm(compiled(x, ids), model(x, ids)) < 1e-4
    assert len(messages) == 1
    rows = {0: torch.export.Dim("tokens", min=2)}
    for shapes in None, (rows, rows):
        report = husk.export(model, (x, ids), dynamic_shapes=shapes).report()
        assert [product.shape[0] % EXPERTS for product in report.fused] == [0]
        assert not report.unfused
    with pytest.raises(IndexError, match="out of"):
        compiled(x, torch.full_like(ids, EXPERTS))


def test_a_choice_that_mixes_the_experts_is_left_alone():
    def mix(model, x, ids):
        weights = model.before(ids[:, 0])
        return torch.bmm(weights + weights.flip(0), x[:, :, None])

    model, x, ids = Indexed(mix), torch.randn(4, 64), torch.randint(EXPERTS, (4, 2))
    torch.testing.assert_close(husk.jit(model)(x, ids), model(x, ids))
    assert not husk.explain(model, x, ids).fused


class Looping(Grouped):
    def forward(self, x, ids):
        total, chosen = torch.zeros(len(x), 32), functional.one_hot(ids, EXPERTS).T
        for (expert,) in chosen.any(1).nonzero():
            (tokens,) = torch.where(chosen[expert])
            total.index_add_(0, tokens, functional.linear(x[tokens], self.weight[expert]))
        return total


def test_a_loop_over_the_experts_that_were_hit_keeps_its_kernels():
    model = Looping(int4(32, 64, torch.float32))
    compiled, x = husk.jit(model), torch.randn(6, 64)
    with pytest.warns(husk.HuskWarning, match="a loop over experts"):
        compiled(x, torch.tensor([0, 1, 1, 2, 2, 2]))
    with retraces() as messages:
        for _ in range(20):
            ids = torch.randint(EXPERTS, (6,))
            assert error_in_norm(compiled(x, ids), model(x, ids)) < 1e-4
    assert len(messages) <= 2
    report = husk.explain(model, x, ids)
    assert report.fused
    assert not report.unfused


@pytest.mark.parametrize("rows", [96, 256])
def test_an_outlier_meets_zeros_in_one_expert_alone(rows):
    model, (x, ends) = Grouped(int4(rows, 64, torch.float32)), route([3] * 5, 64, torch.float32)
    model.weight.codes[2, :, 7], x[:, 7] = 0, 500
    result, expected = husk.jit(model)(x, ends), multiply_exactly(model.weight, x, ends)
    assert max(map(error_in_norm, result, expected)) < BOUNDS[torch.float32]

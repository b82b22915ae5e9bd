"""The CPU's kernels for attention."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import husk
from support import BOUNDS, PROCESSORS, error_in_norm, host_has


def attend(query, keys, values, mask=None, **options):
    return scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True, **options)


def draw(queries, keys, width=32, heads=2, group=3):
    """The query and the values lie as a projection leaves them."""
    query = torch.randn(2, queries, heads * group, width).transpose(1, 2) * 2
    return (
        query,
        torch.randn(2, heads, keys, width),
        torch.randn(2, keys, heads, width).transpose(1, 2),
    )


def make_masks(queries, keys):
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys // 2)
    padding = torch.arange(keys) >= torch.tensor([0, keys // 3])[:, None, None, None]
    return {
        "none": None,
        "window": seen.triu(keys // 2 - 40),
        "padding": padding,
        "a row sees nothing": seen & (torch.arange(queries) > 0)[:, None],
        "lowest": torch.where(seen & padding, 0, torch.finfo(torch.float32).min),
        "a bias for each head": torch.randn(1, 6, queries, keys),
        "one for all keys": torch.randn(queries, 1),
    }


def check(function, *inputs, bound=1e-5, **options):
    program = husk.export(function, inputs, **options)
    assert "attend_" in program.mlir("kernels")
    assert error_in_norm(program(*inputs), function(*inputs)) < bound
    return program


@pytest.mark.parametrize("name", make_masks(1, 1))
@pytest.mark.parametrize(("queries", "keys"), [(2, 70), (45, 201)])
def test_masks(name, queries, keys):
    check(attend, *draw(queries, keys), make_masks(queries, keys)[name])


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "skylake-avx512"])
def test_causal_attention_of_any_length(cpu):
    if not host_has(*PROCESSORS[cpu]):
        pytest.skip(f"needs a {cpu}")
    causal, sizes = (
        functools.partial(attend, is_causal=True),
        {2: torch.export.Dim("tokens", min=2)},
    )
    program = check(causal, *draw(9, 9, 80), dynamic_shapes=(sizes,) * 3, options={"cpu": cpu})
    for tokens in 2, 32, 33, 300:
        inputs = draw(tokens, tokens, 80)
        assert error_in_norm(program(*inputs), causal(*inputs)) < 1e-5
    assert not program.report().library_ops


@pytest.mark.parametrize("queries", [1, 30])
def test_nan_and_infinity_reach_the_rows_that_they_do_in_eager(queries):
    query, keys, values = draw(queries, 50)
    query[0, 1, 0, 3], keys[1, 0, 49, 0], values[0, 1, 7, 2] = torch.nan, torch.nan, torch.inf
    actual, expected = husk.jit(attend)(query, keys, values), attend(query, keys, values)
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 30])
def test_chosen_sequences_of_a_cache_in_bytes(queries, dtype):
    codes = torch.randint(-127, 128, (2, 5, 2, 77, 32), dtype=torch.int8)
    scales, mask = torch.rand(2, 5, 2, 77, 1) / 64, make_masks(queries, 77)["padding"]

    def read(query, slots):
        cache = (
            codes[n].index_select(0, slots).float() * scales[n].index_select(0, slots)
            for n in (0, 1)
        )
        return attend(query, *(own.to(dtype) for own in cache), mask)

    query = draw(queries, 1)[0].to(dtype)
    program = check(read, query, torch.tensor([4, 1]), bound=BOUNDS[dtype])
    assert "_int8_slots" in program.mlir("kernels")
    with pytest.raises(IndexError, match="out of range"):
        program(query, torch.tensor([5, 1]))


def test_a_cache_that_is_written_after_it_was_copied_is_not_read_in_place():
    def read(query, cache, slots):
        keys = cache.index_select(0, slots)
        cache.zero_()
        return attend(query, keys, keys)

    query, cache, _ = draw(1, 20)
    expected = read(query, cache.clone(), slots := torch.tensor([1, 0]))
    assert (
        error_in_norm(husk.export(read, (query, cache, slots))(query, cache, slots), expected)
        < 1e-5
    )

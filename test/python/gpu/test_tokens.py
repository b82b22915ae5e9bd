"""A whole step of a decoder, and each kind of kernel that it needs beside the products."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import husk
from decoders import CLASSES, CONTEXT, WORDS, make_decoder
from device import DEVICE, TARGET, make, needs_gpu, randint, randn
from support import BOUNDS, error_in_norm, quantized_linear

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def assert_close(actual, expected, bound=None):
    for own, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert own.shape == wanted.shape
        assert not own.numel() or error_in_norm(own, wanted) <= (bound or BOUNDS[wanted.dtype])


def compile_alone(function, *arguments, library_ops=(), **options):
    """With no operator of PyTorch's but those that are named."""
    program = husk.export(function, arguments, **options)
    assert program.report().library_ops == list(library_ops)
    return program


def count_kernels(program):
    main = program.mlir("kernels").partition("func.func @main")[2].partition("\n  }")[0]
    return main.count("husk.checked_call")


@pytest.mark.parametrize(
    ("name", "dtype", "batch"),
    [
        pytest.param("llama", BF16, 1, marks=pytest.mark.short),
        *zip(CLASSES, (F32, F16, BF16), (4, 4, 4), strict=True),
        ("qwen3", BF16, 1),
        ("gemma3", F32, 1),
    ],
)
def test_a_saved_decoder_from_the_first_position_to_the_last(name, dtype, batch, tmp_path):
    model, append = make_decoder(name, dtype, batch=batch)
    ids = torch.randint(WORDS, (batch, CONTEXT))
    shapes = ({1: Dim("tokens", min=1, max=CONTEXT)},)
    husk.export(append, (ids[:, :1].clone(),), None, shapes, TARGET).save(tmp_path / "own.husk")
    loaded, expected = husk.load(tmp_path / "own.husk"), model(ids).logits
    ends = [1, 2, 3, 5, 6, 69, 70, 71, CONTEXT - 2, CONTEXT - 1, CONTEXT]
    for first, end in zip([0, *ends], ends, strict=False):
        actual = loaded(ids[:, first:end].to(DEVICE)).cpu()
        assert error_in_norm(actual, expected[:, end - 1]) <= 3 * BOUNDS[dtype]
    loaded.reset()
    for end in (1, 2, 3):
        actual = loaded(ids[:, end - 1 : end].to(DEVICE)).cpu()
        assert error_in_norm(actual, expected[:, end - 1]) <= 3 * BOUNDS[dtype]


def rms_norm(x, weight):
    own = x.float()
    return (own * torch.rsqrt(own.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rotate(x, weight):
    half = x.shape[-1] // 2
    return x * weight + torch.cat([-x[..., half:], x[..., :half]], -1) * weight.exp()


MAPS = {
    "norm": rms_norm,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "softmax": lambda x, w: (x * w).softmax(-1),
    "activations": lambda x, w: (
        F.gelu(x).tanh() * F.silu(x + w) - F.gelu(x, approximate="tanh").relu()
    ),
    "rotation": rotate,
    "norm_and_rotation": lambda x, w: rotate(rms_norm(x, w), w),
    "residual_and_norm": lambda x, w: (y := x * 2 + w, rms_norm(y, w)),
    "a_sum": lambda x, w: (x * w).abs().sum(-1, keepdim=True) * w,
}
SHAPES = [(1, 8), (37, 24), (2, 3, 129), (5, 520), (2, 4100), (1, 6000)]


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(("shape", "dtype"), [*zip(SHAPES, [F32, BF16, F16] * 2, strict=True)])
def test_maps(name, shape, dtype):
    x, weight = randn(shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    program = compile_alone(MAPS[name], x, weight)
    assert count_kernels(program) == 1
    assert_close(program(x, weight), MAPS[name](x, weight))


@pytest.mark.parametrize("name", ["norm", "residual_and_norm", "rotation"])
def test_maps_of_any_sizes_and_strides(name):
    weight, fast = randn(64), husk.jit(MAPS[name])
    for rows in (3, 5, 1, 70, 0):
        for x in (
            randn(2, rows, 64),
            randn(rows, 2, 64).transpose(0, 1),
            randn(2, rows, 67)[..., 1:65],
        ):
            actual, expected = fast(x, weight), MAPS[name](x, weight)
            assert_close(actual, expected)


def test_a_long_vector_is_shared_among_blocks():
    x = randn(50_001)
    assert_close(compile_alone(lambda x: x * x + 1, x)(x), x * x + 1)


def store(keys, values, at, x):
    keys.index_copy_(1, at, x * 2 + 1)
    values.index_copy_(1, at, x)


@pytest.mark.parametrize("start", [0, 1])
def test_writes_of_rows(start):
    """From element 1 on, the targets are not aligned."""
    caches = [randn(2 * 9 * 16 + start)[start:].view(2, 9, 16) for _ in range(2)]
    at, x = torch.tensor([8, 0, 3], device=DEVICE), randn(2, 3, 16)
    program, expected = compile_alone(store, *caches, at, x), [cache.clone() for cache in caches]
    assert count_kernels(program) == 1
    version = caches[1]._version
    program(*caches, at, x)
    store(*expected, at, x)
    assert all(map(torch.equal, caches, expected)) and caches[1]._version > version


def test_writes_to_targets_that_overlap():
    memory, at, x = randn(10, 16), torch.tensor([1, 2], device=DEVICE), randn(1, 2, 16)
    program, expected = (
        husk.export(store, (randn(1, 9, 16), randn(1, 9, 16), at, x)),
        memory.clone(),
    )
    store(expected[None, 1:], expected[None, :9], at, x)
    with pytest.warns(husk.HuskWarning, match="memory that it also has as another tensor"):
        program(memory[None, 1:], memory[None, :9], at, x)
    assert torch.equal(memory, expected)


def test_a_write_is_undone_when_a_later_guard_fails():
    def function(cache, at, x):
        before = cache.sum()
        cache.index_copy_(0, at, x * 2 + 1)
        return before + 1 if x.sum() > 0 else before

    fast, at = husk.jit(function), torch.tensor([2], device=DEVICE)
    own, other = randn(4, 8), randn(4, 8)
    other.copy_(own)
    for x in (1, 2, -3, 4, -5):
        x = torch.full((1, 8), float(x), device=DEVICE)
        assert_close(fast(own, at, x), function(other, at, x))
        assert torch.equal(own, other)


def attend(query, keys, values, mask):
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("heads", "shared", "queries", "keys", "width", "dtype"),
    [
        (8, 2, 1, 700, 128, BF16),
        (7, 1, 1, 90, 64, F16),
        (3, 3, 1, 1, 80, BF16),
        (4, 2, 3, 200, 24, F32),
        (2, 1, 2, 130, 256, F32),
        (2, 2, 8, 300, 8, F16),
    ],
)
def test_attention(heads, shared, queries, keys, width, dtype):
    query = randn(2, heads, queries, width, dtype=dtype) * 2
    cached = randn(2, shared, keys, width, dtype=dtype), randn(2, shared, keys, width, dtype=dtype)
    places, first = torch.arange(keys, device=DEVICE), randint(keys, (2, 1, queries, 1))
    window = (places >= first) & (places < first + 40)
    window[0, 0, 0] = False
    hidden = torch.zeros_like(window, dtype=dtype).masked_fill(~window, -torch.inf)
    for mask in (None, hidden, hidden + randn(heads, 1, keys, dtype=dtype), hidden[1, 0, :1]):
        program = husk.export(attend, (query, *cached, mask))
        assert "attend_0" in program.assembly()
        # Some of PyTorch's kernels give NaN for a query that sees no key.
        expected = attend(*(x if x is None else x.cpu().double() for x in (query, *cached, mask)))
        assert (
            error_in_norm(program(query, *cached, mask).cpu(), expected.nan_to_num())
            <= BOUNDS[dtype]
        )


def test_attention_over_a_growing_cache():
    fast = husk.jit(attend)
    for batch, keys in ((2, 5), (3, 70), (2, 1), (5, 200)):
        given = randn(batch, 4, 1, 32), randn(batch, 2, keys, 32), randn(batch, 2, keys, 32)
        mask = randint(2, (batch, 1, 1, keys)).bool()
        mask[..., 0] = True
        assert_close(fast(*given, mask), attend(*given, mask))


def make_layers(outputs, dtype):
    """Only the second has a bias."""
    return [
        make(quantized_linear, "torchao_int4", count, 512, dtype, n == 1)
        for n, count in enumerate(outputs)
    ]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_products_of_one_input(dtype):
    layers = make_layers([130, 40, 7], dtype)

    def project(x):
        return [layer(x) for layer in layers]

    program = compile_alone(
        project, randn(1, 2, 512, dtype=dtype), dynamic_shapes=({1: Dim("rows", min=1)},)
    )
    assert count_kernels(program) == 1
    for rows in (2, 9, 16, 17):
        x = randn(1, rows, 512, dtype=dtype)
        assert_close(program(x), project(x))


@pytest.mark.parametrize(
    ("dtype", "outputs", "rows"), [(F32, 130, 3), (BF16, 256, 1), (F16, 37, 13)]
)
def test_gates_and_residuals_are_epilogues(dtype, outputs, rows):
    gate, up, other = make_layers([outputs] * 3, dtype)
    x, y = randn(rows, 512, dtype=dtype), randn(rows, 512, dtype=dtype)
    residual, scale = randn(rows, outputs, dtype=dtype), randn(outputs, dtype=dtype)

    def function(x, y, residual):
        return (F.silu(gate(x)) * up(x) * scale).float(), residual + other(y)

    program = compile_alone(function, x, y, residual)
    assert count_kernels(program) == 2
    assert_close(actual := program(x, y, residual), function(x, y, residual), BOUNDS[dtype])
    assert all(map(torch.equal, actual, program(x, y, residual)))


@needs_gpu
def test_a_saved_decoder_is_replayed_as_one_graph(tmp_path, monkeypatch):
    captures, record = [], husk._calling.graphs.record
    monkeypatch.setattr(husk._calling.graphs, "record", lambda *a: captures.append(1) or record(*a))
    model, append = make_decoder("llama")
    ids = torch.randint(WORDS, (1, 12))
    husk.export(append, (ids[:, :1].clone(),), None, ({1: Dim("n", min=1, max=12)},), TARGET).save(
        tmp_path / "own.husk"
    )
    loaded, given, expected = husk.load(tmp_path / "own.husk"), ids.cuda(), model(ids).logits
    for position in range(12):
        actual = loaded(given[:, position : position + 1]).cpu()
        assert error_in_norm(actual, expected[:, position]) <= 3 * BOUNDS[BF16]
    assert len(captures) == 1

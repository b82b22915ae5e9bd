"""Ways in which PyTorch differs on a GPU, each with a stand-in on the CPU."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import husk
from husk._calling import graphs
from husk.testing import simulate
from support import ANY_ROWS, assert_close, linear, quantized_linear

TARGET = "cuda:sm_90"


@pytest.fixture
def aten():
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library


@pytest.mark.parametrize("left_out_by", ["CPU", "Meta"])
def test_a_result_that_one_kernel_leaves_undefined(left_out_by):
    """As cuDNN's attention does with its sums, unless a gradient needs them."""
    with torch.library._scoped_library("example", "FRAGMENT") as library:
        library.define("attend(Tensor x) -> (Tensor, Tensor, Tensor)")
        for key in ("CPU", "Meta"):
            library.impl(
                "attend", lambda x, k=key: (x + 1, None if k == left_out_by else x + 2, x + 3), key
            )

        def function(x):
            first, _, last = torch.ops.example.attend(x)
            return first * last

        program, x = husk.export(function, (torch.ones(2),), None, ANY_ROWS), torch.randn(5)
        assert program.report().specialized is None
        assert torch.equal(program(x), function(x))


@pytest.mark.parametrize("question", ["is_compiling", "is_exporting"])
def test_a_library_that_reads_values_unless_it_is_exported(question, tmp_path):
    def function(x):
        is_traced = getattr(torch.compiler, question)()
        return x if not is_traced and bool((x > 0).all()) else x.abs()

    husk.export(function, (torch.ones(3),)).save(tmp_path / "model.husk")
    assert husk.load(tmp_path / "model.husk")(-torch.ones(3)).tolist() == [1, 1, 1]


def test_a_failed_capture_leaves_the_thread_on_its_stream():
    streams = ["the user's"]

    @contextlib.contextmanager
    def use(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    held = []  # Or the garbage collector would leave a context that Husk has not.
    graph, executable, pools = mock.Mock(), mock.Mock(), mock.Mock()
    graph.capture_end.side_effect = [RuntimeError("the capture was invalidated"), None]
    executable.run.side_effect = executable.record.side_effect = RuntimeError(
        "not permitted while capturing"
    )
    names = "Stream device current_device synchronize empty_cache graph_pool_handle _sleep"
    stand_ins = dict.fromkeys(names.split(), mock.MagicMock())
    stand_ins["stream"] = lambda stream: held.append(use(stream)) or held[-1]
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=lambda: graph, **stand_ins),
        mock.patch.multiple(
            torch._C,
            _cuda_endAllocateToPool=pools.end,
            _cuda_releasePool=pools.release,
            create=True,
        ),
        pytest.raises(RuntimeError, match="not permitted"),
    ):
        graphs.record(executable, [])
    assert streams == ["the user's"]
    # The allocator is told, and a second capture ends the first for the random numbers.
    assert (pools.end.call_count, pools.release.call_count, graph.capture_end.call_count) == (
        1,
        1,
        2,
    )


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.parametrize("shape", [(100, 37), (100, 40), (96, 40)])
def test_integer_products_of_sizes_that_cublas_refuses(shape, aten):
    accepted = []

    def multiply(a, b):
        accepted.append(len(a) > 16 and not any(size % 8 for size in b.shape))
        return (a.double() @ b.double()).int()

    layer = linear(torch.randint(-128, 128, shape, dtype=torch.int8))
    x = torch.randint(-128, 128, (3, shape[0]), dtype=torch.int8)
    program = husk.export(lambda x: torch._int_mm(x, layer.weight), (x,), target=TARGET)
    aten.impl("_int_mm", multiply, "CPU")
    assert torch.equal(simulate(program, x), x.int() @ layer.weight.int())
    assert accepted == [True]  # That call is the check on first use.


def test_record_stream_reaches_the_allocator(aten):
    """A GPU's allocator ignores it for memory that is copy-on-write."""
    seen, layer, x = [], quantized_linear(), torch.randn(3, 256)
    aten.impl("record_stream", lambda t, _: seen.append(torch._C._is_cow_tensor(t)), "CPU")
    program, codes = husk.export(layer, (x,)), layer.weight.qdata
    for _ in range(2):
        codes.record_stream(torch.Stream("cpu"))
        codes.data.neg_().clamp_(max=7)
        assert_close(program(x), layer(x))
    assert seen == [False, False]


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("mask", [None, (1, 9), (0, 9), (2, 1, 0, 9), (6, 1, 9), (2, 6, 0, 9)])
def test_repeated_heads_are_read_in_place(mask, rows):
    def attend(query, keys, mask):
        keys = keys[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(query, keys, keys, mask and mask[0], scale=0.3)

    sizes = mask and [size or rows for size in mask]
    masks = sizes and [torch.randn(sizes).view([1] * (4 - len(sizes)) + sizes)]
    arguments = torch.randn(2, 6, rows, 8), torch.randn(2, 2, 9, 8), masks
    program = husk.export(attend, arguments, target=TARGET)
    assert "aten::clone" not in program.mlir("kernels")
    assert_close(simulate(program, *arguments), attend(*arguments))

"""Streams and CUDA graphs."""

import gc
import threading

import pytest
import torch
import transformers

import husk
from cuda_formats import BF16
from device import DEVICE, make, needs_gpu, randint, randn
from support import (
    BOUNDS,
    CACHE,
    assert_accurate,
    assert_close,
    error_in_norm,
    quantized_linear,
    tiny_llama,
)

pytestmark = needs_gpu
#: Cycles for which a stream is held up: about a tenth of a second.
DELAY = 2 * 10**8


@pytest.fixture
def layer():
    return make(quantized_linear, outputs=512, inputs=1024, dtype=BF16)


@pytest.fixture
def x():
    return randn(3, 1024, dtype=BF16)


def capturing(function):
    return torch.compile(function, backend="husk", mode="reduce-overhead")


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or replay(g))
    return graphs


def test_kernels_run_on_the_current_stream(layer, x):
    fast, late = husk.jit(layer), torch.zeros_like(x)
    fast(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        result = fast(late.copy_(x))
    torch.cuda.synchronize()
    assert_accurate(result, layer, x)


def test_threads_with_streams_of_their_own(layer):
    fast, inputs, results = husk.jit(layer), randn(4, 20, 3, 1024, dtype=BF16), {}
    fast(inputs[0, 0])
    torch.cuda.synchronize()

    def work(number):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results[number] = torch.stack([fast(x) for x in inputs[number]])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_accurate(torch.stack([results[number] for number in range(4)]), layer, inputs)


def test_record_stream_holds_a_weights_memory(x):
    codes = randint(-8, 8, (4096, 1024), dtype=torch.int8)
    address = codes.data_ptr()
    assert husk.explain(lambda x, w=codes: x @ w.T.to(BF16), x).fused
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
    codes.record_stream(stream)
    codes.untyped_storage().resize_(0)
    others = [torch.empty(4096, 1024, dtype=torch.int8, device=DEVICE) for _ in range(8)]
    assert address not in [other.data_ptr() for other in others]


def test_a_packed_copy_outlives_its_use_on_another_stream(layer, x):
    program = husk.export(layer, (x,))
    expected, size = program(x), program.report().packed_bytes
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * DELAY)
        result = program(x)
    del program
    gc.collect()
    others = [torch.zeros(size, dtype=torch.uint8, device=DEVICE) for _ in range(32)]
    torch.cuda.synchronize()
    assert others
    assert torch.equal(result, expected)


def test_the_users_own_graph(layer, x):
    for fast in (husk.jit(layer), capturing(layer)):
        fast(x), fast(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = fast(x)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert_accurate(result, layer, x)


def test_new_inputs_and_a_changed_weight(layer, replays):
    fast, inputs = capturing(layer), [randn(3, 1024, dtype=BF16) for _ in range(4)]
    for _ in range(2):
        results = [fast(x) for x in inputs]
        assert_accurate(torch.stack(results), layer, torch.stack(inputs))
        layer.weight.qdata.data.neg_().clamp_(max=7)
    assert (len(replays), len(set(replays))) == (7, 2)


def test_random_numbers_in_a_graph(x, replays):
    def noisy(x):
        return x + torch.randn_like(x)

    results = []
    for function in (noisy, capturing(noisy)):
        torch.manual_seed(1)
        results.append(torch.stack([function(x) for _ in range(5)]))
    assert torch.equal(*results)
    assert replays


def test_a_llama_decodes_in_one_graph(replays):
    model = make(tiny_llama, dtype=BF16)
    caches = [transformers.StaticCache(config=model.config, max_cache_len=32) for _ in range(2)]
    prompt, fast = randint(200, (1, 5)), capturing(model.forward)
    for cache in caches:
        model(prompt, **{CACHE: cache})
    for token in randint(200, (8, 1, 1)):
        actual = fast(token.clone(), **{CACHE: caches[0]}).logits
        expected = model(token, **{CACHE: caches[1]}).logits
        assert error_in_norm(actual, expected) <= 2 * BOUNDS[BF16]
    assert (len(replays), len(set(replays))) == (7, 1)


def test_a_failed_capture_leaves_pytorch_as_it_was(x):
    with torch.library._scoped_library("husk_test", "FRAGMENT") as library:
        library.define("wait(Tensor x) -> Tensor")
        library.impl("wait", lambda x: torch.cuda.current_stream().synchronize() or x + 1, "CUDA")
        library.impl("wait", torch.empty_like, "Meta")
        fast = capturing(lambda x: torch.ops.husk_test.wait(x * 2))
        fast(x)
        with pytest.warns(
            husk.HuskWarning, match="without a CUDA graph, since capturing it failed"
        ):
            assert_close(fast(x), x * 2 + 1)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert randn(1000).std() > 0.5

    # PyTorch gives no memory back while it takes a capture to be under way.
    randn(1 << 26)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved

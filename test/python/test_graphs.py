"""`mode="reduce-overhead"`. A stand-in for a CUDA graph runs on what lies at fixed addresses."""

import ctypes
import functools
from unittest import mock

import pytest
import torch

import husk
from decoders import WORDS, make_decoder
from husk._base.native import native
from husk._base.schema import CaptureObstacle
from husk._calling import graphs, specialization
from husk._driver.builds import Builds
from husk._simulator import SimulatedDriver
from husk.loaded import LoadedEntry
from support import assert_close, quantized_linear

RUN = native.Executable.run


class Recorder:
    """Like a CUDA graph, what it records does nothing at first, sees no later input but through
    the memory of the earlier one, and gives its results in the same tensors every time."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = 0
        self.failure = None
        monkeypatch.setattr(graphs, "record", self.record)

    def record(self, executable, inputs):
        if self.failure:
            raise self.failure
        self.captures += 1
        views = list(map(view_memory, inputs))
        results = executable.run([v.clone() if torch.is_tensor(v) else v for v in views])

        def replay():
            self.replays += 1
            for kept, new in zip(results, executable.run(views), strict=True):
                kept.untyped_storage().copy_(new.untyped_storage())

        return replay, results


def view_memory(like):
    if not torch.is_tensor(like):
        return like
    span = 1 + sum((size - 1) * step for size, step in zip(like.size(), like.stride(), strict=True))
    address = torch._C._data_address(like) + like.storage_offset() * like.itemsize
    memory = (ctypes.c_char * (span * like.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.size(), like.stride())


@pytest.fixture
def recorder(monkeypatch):
    """Lets programs on the CPU pass for those on a GPU."""
    initialize = graphs.Graphs.__init__

    def accept(self, obstacle, *rest):
        is_for_cpu = obstacle is CaptureObstacle.LEAVES_GPU
        initialize(self, CaptureObstacle.ABSENT if is_for_cpu else obstacle, *rest)

    monkeypatch.setattr(graphs.Graphs, "__init__", accept)
    monkeypatch.setattr(Builds, "uses_gpu", True)
    return Recorder(monkeypatch)


def capturing(function, **options):
    return torch.compile(function, backend="husk", mode="reduce-overhead", **options)


def test_new_inputs_and_results_that_last(recorder):
    layer = quantized_linear()
    fast, inputs = capturing(layer), [torch.randn(3, 512)[:, ::2] for _ in range(5)]
    results = [fast(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        assert_close(result, layer(x))
    assert (recorder.captures, recorder.replays) == (1, 4)


def test_an_input_that_starts_to_move(recorder):
    fast, x, y = capturing(lambda a, b: a * b), torch.randn(4), torch.randn(4)
    for _ in range(3):
        assert torch.equal(fast(x.add_(1), y), x * y)
    for other in torch.randn(3, 4):
        assert torch.equal(fast(x, other), x * other)
    assert recorder.captures == 2


def test_a_graph_for_each_size(recorder):
    fast = capturing(lambda x: x.cumsum(0), dynamic=True)
    for x in [torch.randn(size) for size in (4, 5, 4, 5, 4, 5)]:
        assert torch.equal(fast(x), x.cumsum(0))
    assert (recorder.captures, recorder.replays) == (2, 4)


def test_writes_happen_once_and_in_place(recorder):
    fast, total = capturing(lambda total, x: total.add_(x) * 2), torch.zeros(2)
    for step in range(1, 6):
        version = total._version
        assert fast(total, torch.ones(2)).tolist() == [2 * step] * 2
        assert total._version > version
    assert recorder.replays == 3


def test_a_changed_weight_is_captured_again(recorder):
    layer, x = quantized_linear(), torch.randn(3, 256)
    fast = capturing(layer)
    for _ in range(3):
        fast(x)
    layer.weight.qdata.neg_().clamp_(max=7)
    assert_close(fast(x), layer(x))
    assert recorder.captures == 2


def test_a_capture_that_fails(recorder):
    recorder.failure = RuntimeError("operation not permitted\nand more")
    fast, x = capturing(torch.nn.Tanh()), torch.randn(3)
    fast(x)
    with pytest.warns(husk.HuskWarning, match="without a CUDA graph, .* not permitted'$"):
        assert torch.equal(fast(x), x.tanh())
    assert torch.equal(fast(x), x.tanh())


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x.sin(), "ABSENT"),
        (lambda x: x * x.sum().item(), "READS_VALUES"),
        (lambda x: x[1:], "RETURNS_ARGUMENT"),
        (lambda x: x.sin().to("meta") + 1, "LEAVES_GPU"),
    ],
)
def test_the_compiler_knows_what_can_be_captured(function, obstacle):
    program = husk.export(function, (torch.ones(3),), target="cuda:sm_80")
    assert program._example._builds.boundary.capture_obstacle.name == obstacle


def deep(x):
    for _ in range(8):
        x = x.cumsum(0).sin()
    return x


@pytest.mark.parametrize(
    ("function", "setting", "replays"), [(deep, "", 3), (deep, "0", 0), (torch.nn.Tanh(), "", 0)]
)
def test_jit_captures_what_suits_a_graph(function, setting, replays, recorder, monkeypatch):
    monkeypatch.setenv("HUSK_CUDA_GRAPHS", setting)
    monkeypatch.setattr(specialization, "make_driver", lambda: None)
    monkeypatch.setattr(
        native.Executable, "run", functools.partialmethod(RUN, driver=SimulatedDriver(0))
    )
    with husk.testing.simulated_gpu():
        fast = husk.jit(function)
    assert all(torch.equal(fast(x), function(x)) for x in torch.randn(4, 5))
    assert recorder.replays == replays


def test_one_graph_serves_every_position_of_a_saved_decoder(recorder, monkeypatch, tmp_path):
    model, append = make_decoder("llama", torch.float32)
    ids = torch.randint(WORDS, (1, 5))
    husk.export(append, (ids[:, :1].clone(),), target="cuda:sm_90").save(tmp_path / "own.husk")
    loaded, expected = husk.load(tmp_path / "own.husk"), model(ids).logits
    monkeypatch.setattr(LoadedEntry, "_choose_recorder", lambda self, _: self._recorder)
    monkeypatch.setattr(
        native.Executable, "run", functools.partialmethod(RUN, driver=SimulatedDriver(0))
    )
    for conversation in (1, 2):
        for position in range(5):
            assert_close(
                husk.testing.simulate(loaded, ids[:, position : position + 1]),
                expected[:, position],
            )
        assert (recorder.captures, recorder.replays) == (conversation, 4 * conversation)
        loaded.reset()


def test_the_cpu_needs_no_graph():
    with mock.patch.object(graphs, "record") as record:
        fast = capturing(torch.nn.Tanh())
        assert all(torch.equal(fast(x), x.tanh()) for x in torch.randn(3, 2))
    record.assert_not_called()

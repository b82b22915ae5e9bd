"""A large model is traced without its values, with free sizes from the start."""

import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import husk
from husk._base import progress
from husk._trace.execution import Executor
from support import assert_accurate, assert_close, quantized_linear, retraces, tiny_llama

pytestmark = pytest.mark.filterwarnings("error::husk.HuskWarning")


def test_a_large_weight_is_never_dequantized(monkeypatch):
    layer, x = quantized_linear(outputs=2048, inputs=4096), torch.randn(2, 4096)
    run, sizes = Executor._run_for_real, []

    def spy(executor, call, *rest):
        returned = run(executor, call, *rest)
        sizes.append(0 if call.aliased else returned.numel())
        return returned

    monkeypatch.setattr(Executor, "_run_for_real", spy)
    assert_accurate(husk.jit(layer)(x), layer, x)
    assert max(sizes) < 1 << 16


@pytest.mark.usefixtures("sketching")
@pytest.mark.parametrize(
    "use",
    [
        lambda y: y * y.max().item(),
        lambda y: y if y.sum() > 0 else -y,
        lambda y: y[y > 0],
        lambda y: torch.zeros(int(y.abs().argmax()) + 1),
    ],
)
def test_code_that_needs_values_gets_them(use):
    layer = quantized_linear()
    function = lambda x: use(layer(x))  # noqa: E731
    fast = husk.jit(function)
    for x in torch.randn(3, 2, 256):
        assert_close(fast(x), function(x))


@pytest.mark.usefixtures("sketching")
def test_a_write_happens_once():
    layer, total, calls, x = quantized_linear(), torch.zeros(2, 64), [], torch.randn(2, 256)

    @husk.jit
    def step(x):
        calls.append(total.add_(layer(x)).clone())

    step(x)
    assert len(calls) == 1
    assert_close(total, layer(x))
    assert_close(calls[0], layer(x))


@pytest.mark.usefixtures("sketching")
def test_a_cache_of_the_program_keeps_values():
    base, x = torch.randn(4, 8), torch.randn(4, 8)
    table = functools.cache(lambda power: base**power)
    assert_close(husk.jit(lambda x: x * table(2))(x), x * base**2)
    assert_close(table(2), base**2)


@pytest.mark.usefixtures("sketching")
def test_an_error_is_eagers():
    table, fast = torch.randn(4, 8), husk.jit(torch.nn.functional.embedding)
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 4]), table)
    assert fast(torch.tensor([1, 3]), table).equal(table[[1, 3]])


def generate(model, batch, length):
    ids = torch.randint(3, 200, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return model.generate(ids, attention_mask=mask, max_new_tokens=3, pad_token_id=0)


@pytest.mark.usefixtures("sketching")
def test_requests_of_any_sizes_take_four_traces():
    # The first batch has as many rows as the cache has heads.
    model, sizes = tiny_llama(), [(2, 7), (1, 9), (3, 4), (1, 16), (4, 4), (5, 30), (1, 3)]
    expected = [generate(model, *own) for own in sizes]
    model.forward = husk.jit(model.forward)
    with retraces() as messages:
        for own, tokens in zip(sizes, expected, strict=True):
            assert generate(model, *own).equal(tokens)
    assert len(messages) == 3, messages


def serve():
    torch.manual_seed(0)  # Other weights might end the text at its first token.
    with torch.no_grad():
        model = tiny_llama(layers=1)
        model.forward = husk.jit(model.forward)
        generate(model, 1, 5)


def test_a_second_process_compiles_nothing(tmp_path):
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.serve()"]
    entries = []
    for seed in "12":
        variables = os.environ | {"HUSK_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        subprocess.run(command, cwd=Path(__file__).parent, env=variables, check=True)
        entries.append(set(tmp_path.iterdir()))
    assert entries[0] and entries[0] == entries[1]


def test_large_integers_are_told_apart():
    fast = husk.jit(lambda x, numbers: (x * (numbers[0] % 7), numbers[1] + 1, numbers[0]))
    for numbers in [(2**50, 2**50 + 1), (2**50 + 1, 2**50), (2**70, 2**70)]:
        scaled, *rest = fast(torch.ones(()), numbers)
        assert (scaled.item(), *rest) == (numbers[0] % 7, numbers[1] + 1, numbers[0])


@pytest.mark.parametrize("shapes", [{"input": {0: Dim("rows")}}, ({0: Dim.DYNAMIC},)])
def test_dynamic_shapes_free_a_size_at_once(shapes):
    layer = quantized_linear()
    fast = husk.jit(layer, dynamic_shapes=shapes)
    with retraces() as messages:
        for x in map(torch.randn, [(2, 256), (5, 256), (9, 256)]):
            assert_accurate(fast(x), layer, x)
    assert not messages


def test_dynamic_shapes_of_another_function():
    with pytest.raises(husk.HuskError, match=r"names \['y'\], but the arguments are \['x'\]"):
        husk.jit(lambda x: x, dynamic_shapes={"y": {0: Dim("rows")}})


def test_the_report_says_whose_the_memory_is():
    layer = quantized_linear()
    report, weight = husk.explain(layer, torch.randn(100, 256)), layer.weight
    parts = weight.qdata, weight.scale, weight.zero_point, layer.bias
    assert report.model_bytes == sum(part.nbytes for part in parts)
    assert "The model's own tensors take 0.0192 MB" in repr(report)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_wait_shows_on_a_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(progress, "DELAY", 0.01)
    screen.isatty = lambda: is_terminal
    layer, x = quantized_linear(outputs=48 + is_terminal), torch.randn(2, 256)
    assert_accurate(husk.jit(layer)(x), layer, x)
    assert ("husk: compiling" in screen.getvalue()) == is_terminal

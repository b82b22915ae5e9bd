"""torch.compile(backend="husk") gives eager's results, or says why it can't."""

import concurrent.futures
import copy
import shlex
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import husk
from support import assert_accurate, assert_close, quantized_linear, retraces, tiny_llama


def test_found_by_entry_point_without_an_import():
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='husk')(torch.ones(())))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "tensor(2.)\n"


def test_generate_compiles_a_fixed_number_of_times():
    model, prompt = tiny_llama(), torch.randint(0, 200, (1, 5))
    settings = {"do_sample": False, "min_new_tokens": 20, "max_new_tokens": 20}
    expected, logits = model.generate(prompt, **settings), model(prompt).logits
    report = husk.explain(model, prompt)
    assert (len(report.fused), report.unfused) == (2 * 7 + 1, [])

    model.forward = torch.compile(model.forward, backend="husk")
    with retraces() as messages:
        model.generate(prompt, do_sample=False, min_new_tokens=4, max_new_tokens=4)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(model.generate(prompt, **settings), expected)
    assert not messages
    assert_close(model(prompt).logits, logits)


@pytest.mark.parametrize("name", ["gptq_int4", "int8_function", "torchao_int4"])
def test_symbolic_rows(name):
    layer = quantized_linear(name)
    fast = torch.compile(layer, backend="husk", dynamic=True)
    fast(torch.randn(2, 256))
    with retraces() as messages, torch.compiler.set_stance("fail_on_recompile"):
        for rows in (3, 16, 37):
            x = torch.randn(rows, 256)
            assert_accurate(fast(x), layer, x)
    assert not messages


def write_through_views(x, y):
    x.t()[1].add_(y[:, 0])
    return x[0], x * 2


PROGRAMS = {
    "views": write_through_views,
    "scalars": lambda x, y: (x * 2 + 1.5) / x.shape[0] ** 2 + True,
    "lists": lambda x, y: torch.stack(torch.cat([x, y]).chunk(2)).max(0),
    "indexing": lambda x, y: x[torch.tensor([2, 0]), None, 1:] + y[:2, None, :3],
    "factories": lambda x, y: torch.full_like(x, -torch.inf) + torch.arange(x.shape[1]),
    "dtypes": lambda x, y: (x.bfloat16() * y.to(torch.int8), x > y, x * 2j),
    "attention": lambda x, y: nn.functional.scaled_dot_product_attention(
        x[None, None], y[None, None], y[None, None], is_causal=True
    ),
    "random": lambda x, y: nn.functional.dropout(x) + torch.rand_like(y),
    "out": lambda x, y: torch.mul(x, x, out=y),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_plain_programs_match_eager_exactly(name, dynamic):
    fast = torch.compile(PROGRAMS[name], backend="husk", dynamic=dynamic, fullgraph=True)
    for rows in (3, 3, 5):
        mine = torch.randn(rows, 4), torch.randn(rows, 4)
        eagers = copy.deepcopy(mine)
        with torch.random.fork_rng():
            expected = PROGRAMS[name](*eagers)
        torch.testing.assert_close((fast(*mine), mine), (expected, eagers), rtol=0, atol=0)


def test_running_statistics_move_once_a_call():
    norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    twin = copy.deepcopy(norm)
    torch.testing.assert_close(torch.compile(norm, backend="husk")(x), twin(x))
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())


def test_autocast():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = torch.compile(layer, backend="husk")
    for is_on in (True, False):
        with torch.autocast("cpu", enabled=is_on):
            torch.testing.assert_close(fast(x), layer(x), rtol=0, atol=0)


def test_fallback_warns_once_with_the_cause():
    def function(x):
        return sum(x[x > limit].sum() for limit in range(9))

    fast = torch.compile(function, backend="husk", fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            x = torch.randn(9)
            assert fast(x) == function(x)
    (message,) = (str(w.message) for w in caught if w.category is husk.HuskWarning)
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in message
    assert "more than 8 results depend on the data" in message


def test_an_error_of_the_program_is_eagers():
    fast = torch.compile(lambda x, index: x[index], backend="husk")
    fast(torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        fast(torch.ones(3), torch.tensor([7]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": "high"}, "unknown option 'speed'; the options are 'precision', 'cpu'"),
        ({"precision": "low"}, "the precisions are 'default', 'exact', 'fast'"),
        ({"precision": 1}, "takes a string"),
        ({"cpu": "abacus"}, "processor called 'abacus'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(husk.HuskError, match=message):
        torch.compile(lambda x: x + 1, backend="husk", options=options)(torch.ones(1))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_any_mode_is_accepted(mode):
    assert torch.compile(lambda x: x + 1, backend="husk", mode=mode)(torch.ones(())) == 2


def test_a_compiler_crash_names_the_line_and_a_command(tmp_path, monkeypatch):
    compiler = tmp_path / "broken compiler"
    compiler.write_text("#!/bin/sh\nkill -SEGV $$\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("HUSK_COMPILER", str(compiler))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def function(x):
        return x.sin()

    with pytest.raises(husk.CompileError, match="Segmentation fault") as raised:
        torch.compile(function, backend="husk")(torch.ones(2))
    assert str(raised.value).startswith(f"{__file__}:{function.__code__.co_firstlineno + 1}:")
    command = shlex.split(str(raised.value).splitlines()[-1])
    assert subprocess.run(command, check=False).returncode < 0
    # The saved program is sound, so the real compiler takes it.
    subprocess.run([husk._driver.tools.find_tool("husk-compile"), *command[1:]], check=True)


def test_several_threads():
    layer = quantized_linear()
    program = husk.export(layer, (torch.randn(2, 256),))
    inputs = list(torch.randn(64, 2, 256))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(program, inputs), strict=True):
            assert_accurate(result, layer, x)


def test_a_hook_that_is_added_later():
    model, x = nn.Sequential(quantized_linear()), torch.randn(1, 256)
    fast = torch.compile(model, backend="husk")
    fast(x)
    with model[0].register_forward_hook(lambda module, args, y: y + 100):
        assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))


def test_a_store_through_an_alias_is_declined():
    def function(x):
        same = x.contiguous()
        same.gain = 3
        return x + 1

    with pytest.warns(husk.HuskWarning, match="the tensor that contiguous gives back"):
        torch.compile(function, backend="husk")(x := torch.ones(2))
    assert x.gain == 3


def test_a_frame_that_dynamo_would_misread_is_declined():
    class Pairs(torch.Tensor):
        def __len__(self):
            return self.shape[0] // 2

    fast = torch.compile(lambda x: x * len(x), backend="husk")
    with pytest.warns(husk.HuskWarning, match=r"misread Pairs\.__len__; running through PyTorch"):
        assert fast(torch.ones(4).as_subclass(Pairs)).tolist() == [2] * 4

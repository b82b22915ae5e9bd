"""husk.jit, beyond what the corpus in conformance/ compares."""

import concurrent.futures
import contextlib
import copy
import cProfile
import itertools
import os
import subprocess
import sys
import threading
import warnings

import pytest
import subclasses as sc
import torch
from inputs import instance
from run import entries_into
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torchao.utils import TorchAOBaseTensor

import husk
from husk._calling.compiled import MAX_TRACES
from support import assert_close, quantized_linear, retraces, tiny_llama


def replayed(fast, *args, **kwargs):
    """Calls `fast`, which must not run its Python."""
    with entries_into(fast.__wrapped__) as entries:
        result = fast(*args, **kwargs)
    assert not entries
    return result


@contextlib.contextmanager
def warns_once(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(w.message) for w in caught if w.category is husk.HuskWarning)
    assert text in message


def test_decorators_keywords_and_containers():
    @husk.jit(options={"precision": "exact"})
    def function(pair, *rest, scale=1.0, **others):
        """Its own words."""
        return {"sum": pair["a"] + pair["b"][0] * scale + sum(rest) + len(others)}

    class Scaler:
        gain = 3.0

        @husk.jit
        def apply(self, x):
            return x * self.gain

    pair = {"a": torch.ones(1), "b": [torch.ones(1)]}
    assert function(pair)["sum"] == replayed(function, pair)["sum"] == 2
    assert function(pair, 1.0, 2.0, scale=2.0, other=None)["sum"] == 7
    assert function.__doc__ == "Its own words."
    assert Scaler().apply(torch.ones(())) == 3


def test_bad_arguments():
    with pytest.raises(husk.HuskError, match="a module or a function, not int"):
        husk.jit(3)
    with pytest.raises(husk.HuskError, match="unknown option 'speed'"):
        husk.jit(torch.sin, options={"speed": "high"})
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        husk.jit(lambda x: x)()


def test_a_jitted_module_is_that_module():
    model, x = nn.Sequential(quantized_linear(), nn.Dropout()), torch.randn(2, 256)
    fast = husk.jit(model).eval()
    assert not (model.training or fast.training)
    assert list(nn.Sequential(fast).state_dict()) == ["0.0.weight", "0.0.bias"]
    assert_close(fast(x), model(x))
    assert torch.equal(fast(x), replayed(fast, x))
    assert [product.name for product in husk.explain(fast, x).fused] == ["0.weight"]

    twin = copy.deepcopy(fast)
    model[0].bias += 1
    assert_close(fast(x), model(x))
    assert_close(twin(x) + 1, model(x))


def test_a_model_in_a_closure():
    model, x = quantized_linear(), torch.randn(2, 256)
    fast = husk.jit(lambda x: model(x))
    assert [product.name for product in husk.explain(fast, x).fused] == ["model.weight"]
    fast(x)
    model = quantized_linear()
    assert_close(replayed(fast, x), model(x))


def test_generate_traces_a_fixed_number_of_times():
    model, prompt = tiny_llama(), torch.randint(0, 200, (1, 5))
    settings = {"do_sample": False, "min_new_tokens": 20, "max_new_tokens": 20}
    expected = model.generate(prompt, **settings)
    model.forward = husk.jit(model.forward)
    with retraces() as messages:
        assert torch.equal(model.generate(prompt, **settings), expected)
    assert len(messages) == 2, messages


def test_sizes_and_integers_become_symbolic():
    def function(x, count):
        rows = x.shape[0]
        kind = "even" if rows % 2 == 0 else "odd"
        return x.reshape(rows * 2, -1)[:count] / rows, kind, count * 2**40, isinstance(rows, int)

    fast = husk.jit(function)
    for rows in (2, 3, 4, 5):
        fast(torch.ones(rows, 4), rows)
    for rows in (6, 7, 100):
        x = torch.randn(rows, 4)
        actual, expected = replayed(fast, x, rows), function(x, rows)
        assert torch.equal(actual[0], expected[0])
        assert actual[1:] == expected[1:]
    for x, count in [(torch.ones(1, 4), 1), (torch.ones(6, 4), 2**50), (torch.ones(6, 4), -1)]:
        assert fast(x, count)[1:] == function(x, count)[1:]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if type(x) is torch.Tensor else x - 1,
        lambda x: x * len(f"{x.shape[0]}{tuple(x.shape)}"),
        lambda x: x * {3: 1, 4: 2}.get(x.shape[0], 7),
        lambda x: sum(row for row in x),
    ],
)
def test_code_that_could_tell_a_symbolic_size(function):
    fast = husk.jit(function)
    for rows in (3, 4, 5, 12, 120):
        assert torch.equal(fast(torch.ones(rows)), function(torch.ones(rows)))


def test_a_symbolic_trace_leaves_no_fake_behind():
    class Appending(nn.Module):
        def forward(self, x):
            self.seen = torch.cat([self.seen, x])
            return self.seen.sum()

    model = Appending()
    model.seen, fast = torch.zeros(2), husk.jit(model)
    assert [float(fast(torch.ones(1))) for _ in range(4)] == [1, 2, 3, 4]
    assert replayed(fast, torch.ones(1)) == 5
    assert type(model.seen) is torch.Tensor


READS = {
    "item": lambda x: x * x.sum().item(),
    "bool": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "index": lambda x: x * [1, 2, 3][x.argmax()],
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * float(x.numpy().max()),
    "format": lambda x: x * len(f"{x[0]:.3g} {x}"),
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "nonzero": lambda x: x[x > 0],
    "nested": lambda x: torch.tensor([x[0], x[1]]),
}


@pytest.mark.filterwarnings("ignore::husk.HuskWarning")
@pytest.mark.parametrize("name", READS)
def test_values_are_never_frozen_and_effects_happen_once(name, capsys):
    def function(x, counter):
        counter.add_(1)
        noise = torch.rand(1)
        print("ran")
        return READS[name](x), noise

    fast, counter = husk.jit(function), torch.zeros(())
    for calls, x in enumerate([*torch.randn(4, 3), torch.ones(3), torch.ones(3)], 1):
        with torch.random.fork_rng():
            expected = READS[name](x), torch.rand(1)
        torch.testing.assert_close(fast(x, counter), expected, rtol=0, atol=0)
        assert counter == calls
        assert capsys.readouterr().out in ("", "ran\n")


class Counted(torch.Tensor):
    calls = 0


def count_on_the_class(x):
    Counted.calls += 1
    return x * Counted.calls


def reseed(x):
    torch.manual_seed(1)
    return x + torch.rand(())


TICKS = itertools.count(1)


@pytest.mark.parametrize(
    ("function", "expected", "reason"),
    [
        (count_on_the_class, [1, 2, 3], "changes the class Counted"),
        (lambda x: x * next(TICKS), [1, 2, 3], "TICKS is an iterator"),
        (lambda x: (x * 2 for _ in "a"), [2, 2, 2], "a new generator outlives the call"),
        (lambda x: x * x.untyped_storage().nbytes(), [4, 4, 4], "Tensor.untyped_storage"),
        (reseed, [1, 1, 1], "seeds the random numbers"),
    ],
)
def test_what_no_program_can_do_runs_eagerly(function, expected, reason):
    fast = husk.jit(function)
    with warns_once(reason):
        assert [int(*fast(torch.ones(1))) for _ in expected] == expected


def test_a_caught_error_that_only_some_values_cause():
    def function(x, index):
        x.add_(1)
        try:
            return x[index]
        except IndexError:
            return x[:1] * 10

    fast, x = husk.jit(function), torch.zeros(2)
    with warns_once("out of bounds"):
        assert [int(fast(x, torch.tensor([index]))) for index in (0, 1, 5, 0)] == [1, 2, 30, 4]


def test_an_unused_result_still_raises():
    fast = husk.jit(lambda x, index: (x[index], x + 1)[1])
    fast(torch.ones(2), torch.tensor([0]))
    with pytest.raises(IndexError):
        fast(torch.ones(2), torch.tensor([2]))


def test_classes_are_left_as_they_were():
    def function(x, fails):
        x.level = x.level
        return x.absent if fails else x * 2

    classes = (sc.Rewriting, torch.Tensor, FakeTensor, torch.SymInt, torch._C._DisableTorchDispatch)
    before = [dict(vars(cls)) for cls in classes]
    fast = husk.jit(function)
    for rows in (2, 3):
        fast(instance(sc.Rewriting, rows, level=1), False)
        with pytest.raises(AttributeError, match="'Rewriting' object has no attribute 'absent'"):
            fast(instance(sc.Rewriting, rows, level=1), True)
    assert [dict(vars(cls)) for cls in classes] == before
    assert sys.getprofile() is None


def test_a_profiler_goes_on_working():
    with cProfile.Profile() as profile:
        husk.jit(count := lambda x: x + 1)(torch.ones(1))
        assert sys.getprofile() is profile
    assert any(entry.code is count.__code__ for entry in profile.getstats())


def test_a_wrapper_that_holds_itself():
    box = sc.Box(torch.ones(2))
    box.payload = box
    with pytest.raises(RecursionError):
        husk.jit(lambda x: x + 1)(box)
    assert husk.jit(lambda x: x + 1)(torch.ones(())) == 2


def test_retracing_names_the_guard_and_stops():
    fast = husk.jit(lambda x: x * float(x.gain))
    with retraces() as messages, warns_once(f"traced {MAX_TRACES} times"):
        for gain in range(MAX_TRACES + 3):
            assert fast(instance(sc.Bare, 1, gain=str(gain))) == instance(sc.Bare, 1) * gain
    assert len(messages) == MAX_TRACES - 1
    assert messages[0].endswith("tracing again, since x changed in its entry 'gain'")


def test_retracing_names_a_condition_on_sizes():
    fast = husk.jit(lambda x, limit: x + 1 if x.shape[0] < limit else x - 1)
    with retraces() as messages:
        assert [int(fast(torch.ones(n), n + d)[0]) for n, d in [(2, 1), (3, 2), (4, -1)]] == [
            2,
            2,
            0,
        ]
    assert "no longer holds that x.size(0) < limit" in messages[1]


def test_torch_logs():
    code = (
        "import husk, torch; f = husk.jit(torch.sin); f(torch.ones(1)); f(torch.ones(1).double())"
    )
    environment = {**os.environ, "TORCH_LOGS": "husk"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert "argument 0 changed in its dtype" in done.stderr


@pytest.mark.parametrize("is_active", [False, True])
def test_fake_tensors(is_active):
    def function(x, weight):
        return (x @ weight).sum(0)

    fast = husk.jit(function)
    for call in (fast, lambda *args: replayed(fast, *args)):
        with (mode := FakeTensorMode()):
            x, weight = torch.empty(3, 8), sc.Quantized.from_float(torch.empty(8, 5))
        with mode if is_active else contextlib.nullcontext():
            result = call(x, weight)
        assert (result.fake_mode, result.shape) == (mode, (5,))
    assert "no values to pack" in husk.explain(function, x, weight).unfused[0].reason
    real = torch.randn(3, 8), sc.Quantized.from_float(torch.randn(8, 5))
    assert_close(fast(*real), function(*real))


def test_modes():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = husk.jit(layer)
    modes = [
        torch.enable_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ]
    for mode in modes:
        for call in (fast, lambda x: replayed(fast, x)):
            with mode():
                actual, expected = call(x), layer(x)
            assert torch.equal(actual, expected)
            assert actual.requires_grad == expected.requires_grad


def test_gradients_through_subclasses():
    def function(x):
        return (
            x.as_subclass(sc.Configured).stretch() * x.detach().as_subclass(sc.Configured)
        ).sum()

    fast, x = husk.jit(function), torch.randn(3, requires_grad=True)
    with torch.enable_grad():
        for result in (fast(x), replayed(fast, x)):
            assert torch.equal(torch.autograd.grad(result, x)[0], 2 * x)


def test_tables_that_torchao_copies():
    class Parent(TorchAOBaseTensor):
        def __new__(cls):
            return torch.Tensor._make_wrapper_subclass(cls, (1,))

    def register(cls, number):
        cls.implements(torch.ops.aten.neg.default)(lambda *_: torch.full((), number))

    register(Parent, 1)

    class Child(Parent):
        pass

    fast, results = husk.jit(lambda a, b: -a * 10 + -b), []
    for cls, number in [(Parent, 1), (Parent, 2), (Child, 3)]:
        register(cls, number)
        results.append(int(fast(Parent(), Child())))
    assert results == [11, 21, 23]


def test_inside_and_around_other_compilers():
    state = {"gain": 2.0}
    inner = husk.jit(lambda x: x * state["gain"])
    compiled = torch.compile(lambda x: inner(x) + 1, backend="husk", fullgraph=True)
    outer = husk.jit(lambda x: compiled(x) + inner(x))
    assert (compiled(torch.ones(())), outer(torch.ones(()))) == (3, 5)
    state["gain"] = 4.0
    assert (compiled(torch.ones(())), outer(torch.ones(()))) == (5, 9)


def test_threads_share_a_function_from_its_first_call():
    layer = quantized_linear()
    fast, start = husk.jit(lambda x: layer(x).relu()), threading.Barrier(4)

    def work(rows):
        start.wait()
        for x in torch.randn(10, rows, 256):
            with torch.no_grad():
                assert_close(fast(x), layer(x).relu())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (1, 2, 3, 4)))


def test_a_function_that_waits_for_other_threads():
    inner = husk.jit(torch.sin)

    def function(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(inner, x).result()

    fast = husk.jit(function)
    with warns_once("which a replay would not"):
        assert [fast(torch.zeros(())) for _ in range(3)] == [0] * 3


def test_the_trace_holds_hooks_accessors_and_operators():
    def function(a, b, c, d):
        a.gain = b.opt_missing
        del a.gain
        return c.step() + hasattr(a, "absent"), -d

    arguments = [instance(cls) for cls in (sc.Amplifier, sc.Defaulting, sc.Bottom, sc.MaxPlus)]
    traced = husk.export(function, arguments).mlir("traced")
    for text in (
        'husk.property "gain" get [] set [@Amplifier.gain.set] delete [@Amplifier.gain.delete]',
        'husk.delattr %arg0 "gain"',
        'husk.call_method super @Left %arg0 "step"',
        'husk.call_method special %arg3 "__neg__"',
        'husk.hasattr generic %arg0 "absent"',
    ):
        assert text in traced

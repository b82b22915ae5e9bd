"""What a function reads or does outside of Python's objects, a replay must not miss."""

import array
import collections
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import gc
import inspect
import io
import json
import logging
import math
import operator
import os
import queue
import random
import re
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import husk
from support import retraces

ONES = torch.ones(2)
LIST = torch.Tensor.tolist


def falls_back(cause):
    return pytest.warns(husk.HuskWarning, match=cause)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: time.perf_counter_ns(), "time.perf_counter_ns"),
        (lambda: random.random(), "Random.random"),
        (lambda: random.randrange(1 << 60), "Random.getrandbits"),
        (lambda: datetime.datetime.now().isoformat(), "datetime.now"),
        (lambda: os.urandom(8), "posix.urandom"),
        (lambda: float(np.random.rand()), "changes"),
        (functools.partial(time.perf_counter_ns), "may call time.perf_counter_ns"),
        (lambda: next(iter(LATER, None)), "may call time.perf_counter_ns"),
    ],
)
def test_a_value_that_is_new_each_time(read, cause):
    fast = husk.jit(lambda x: (x + 1, read()))
    with falls_back(cause):
        assert len({fast(ONES)[1] for _ in range(4)}) == 4


LATER = time.perf_counter_ns


def test_what_the_collector_runs_is_not_the_programs():
    def function(x):
        return x + len([[] for _ in range(5000)])

    times, fast = [], husk.jit(function)
    gc.callbacks.append(note := lambda *_: times.append(time.time()))
    before = list(gc.callbacks)
    try:
        assert [fast(ONES)[0] for _ in range(3)] == [5001] * 3
        assert times and gc.callbacks == before
    finally:
        gc.callbacks.remove(note)


def test_output_happens_once_in_each_call(capsys, tmp_path, caplog):
    results, text, path = queue.SimpleQueue(), io.StringIO(), tmp_path / "log"

    def append(x):
        with open(path, "a") as file:
            file.write("+")

    for effect, count in [
        (lambda x: print("+"), lambda: capsys.readouterr().out.count("+")),
        (lambda x: results.put(1), results.qsize),
        (lambda x: text.write("+"), text.tell),
        (append, lambda: len(path.read_text())),
        (lambda x: logging.getLogger("example").error("+"), lambda: caplog.messages.count("+")),
    ]:
        fast = husk.jit(lambda x, effect=effect: (effect(x), x + 1)[1])
        with falls_back("which a replay would not"):
            assert [fast(torch.zeros(size)).sum() for size in range(2, 7)] == [2, 3, 4, 5, 6]
        assert count() == 5


def test_a_counter_under_a_lock():
    lock, state = threading.Lock(), types.SimpleNamespace(calls=0)

    @husk.jit
    def count(x):
        with lock:
            state.calls += 1
        return x @ x

    x = torch.ones(100, 100)
    threads = [threading.Thread(target=lambda: [count(x) for _ in range(100)]) for _ in range(4)]
    with falls_back("lock"):
        for method in ("start", "join"):
            list(map(operator.methodcaller(method), threads))
    assert state.calls == 400


@pytest.mark.parametrize("compile_it", [husk.jit, lambda function: husk.export(function, (ONES,))])
def test_an_effect_that_happens_once_costs_one_more_trace(compile_it, capsys):
    note = functools.cache(lambda: print("first"))

    def function(x):
        note()
        warnings.warn("shown once", stacklevel=1)
        return x + 1

    with warnings.catch_warnings(record=True) as entries:
        warnings.filterwarnings("default", "shown once")
        fast = compile_it(function)
        fast(ONES), fast(ONES)
        with retraces() as messages:
            assert fast(ONES).tolist() == [2, 2]
    assert (messages, len(entries), capsys.readouterr().out) == ([], 1, "first\n")


def test_export_refuses_an_effect_that_comes_again():
    with pytest.raises(husk.UnsupportedError, match=r"calls time\.time"):
        husk.export(lambda x: x * time.time(), (ONES,))


def list_guarded_reads(patch):
    """Pairs of a function that reads something, and one that sets it."""
    module, mode = types.ModuleType("settings"), enum.Enum("Mode", "A").A
    name, logger, source = "".join(["ga", "in"]), logging.getLogger("example.level"), [0]
    cached, window = functools.cache(lambda: source[0]), [collections.deque()]
    cell, text = memoryview(bytearray(1)), io.StringIO()
    patch.setattr(torch.backends.mha, "_is_fastpath_enabled", True)
    patch.setattr(torch.backends.cudnn, "benchmark", False)
    return [
        (lambda: int(os.getenv("GAIN")), lambda n: patch.setenv("GAIN", str(n))),
        (lambda: len(os.environ), lambda n: patch.setenv(f"GAIN{n}", "")),
        (lambda: getattr(module, name), lambda n: setattr(module, name, n)),
        (lambda: vars(module)[name], lambda n: setattr(module, name, n)),
        (lambda: mode.gain, lambda n: setattr(mode, "gain", n)),
        (lambda: logger.isEnabledFor(2), logger.setLevel),
        (lambda: logger.level, logger.setLevel),
        (cached, lambda n: (source.__setitem__(0, n), cached.cache_clear(), cached())),
        (lambda: window[0].maxlen, lambda n: window.__setitem__(0, collections.deque(maxlen=n))),
        (lambda: cell[0], lambda n: cell.__setitem__(0, n)),
        (lambda: text.closed, lambda n: n == 3 and text.close()),
        (
            torch.backends.mha.get_fastpath_enabled,
            lambda n: torch.backends.mha.set_fastpath_enabled(n < 3),
        ),
        (
            lambda: torch.backends.cudnn.benchmark,
            lambda n: setattr(torch.backends.cudnn, "benchmark", n > 2),
        ),
    ]


@pytest.mark.parametrize("number", range(13))
def test_a_read_that_is_guarded(number, monkeypatch):
    read, change = list_guarded_reads(monkeypatch)[number]
    fast = husk.jit(lambda x: x * read())
    for value in (1, 2, 3):
        change(value)
        assert fast(ONES).tolist() == [read()] * 2
        with retraces() as messages:
            assert fast(ONES).tolist() == [read()] * 2
        assert not messages


def test_values_that_no_operator_reads():
    lstm, x = nn.LSTM(3, 4, batch_first=True), torch.randn(2, 5, 3)
    pack = functools.partial(nn.utils.rnn.pack_padded_sequence, batch_first=True)
    for function in (
        lambda x, at: lstm(pack(x, at))[1][0],
        lambda x, at: torch.tensor_split(x, at.flip(0), 1)[1],
        lambda x, at: x * sum(LIST(at)),
    ):
        fast = husk.jit(function)
        with falls_back("reads the values"):
            for at in map(torch.tensor, ([5, 2], [5, 2], [4, 3], [3, 1])):
                assert torch.equal(fast(x, at), function(x, at))

    fast = husk.jit(lstm)
    with falls_back("reads the values"):
        for lengths in ([5, 2], [5, 2], [4, 3]):
            assert torch.equal(fast(pack(x, lengths))[1][0], lstm(pack(x, lengths))[1][0])


def test_a_custom_operator_whose_size_depends_on_the_data():
    with torch.library._scoped_library("example", "FRAGMENT") as library:
        library.define("positive(Tensor x) -> Tensor")
        library.impl("positive", lambda x: x[x > 0], "CPU")
        fast = husk.jit(
            lambda x: x * len(torch.ops.example.positive(x)) + torch.ops.example.positive(x).sum()
        )
        with falls_back("returned the sizes"):
            results = [fast(torch.tensor(x)).tolist() for x in ([1.0, 1], [2.0, 2], [-1.0, 1])]
    assert results == [[4, 4], [8, 8], [0, 2]]


def test_a_setting_that_the_function_changes():
    def function(x):
        with torch.backends.mkldnn.flags(enabled=False):
            return x + 1

    fast = husk.jit(function)
    with falls_back("_set_mkldnn"):
        fast(ONES), fast(ONES)


def test_the_standard_library_that_is_pure():
    @dataclasses.dataclass
    class Point:
        x: int

        @functools.cached_property
        def double(self):
            return 2 * self.x

    def function(x):
        point = dataclasses.replace(copy.deepcopy(Point(1)), x=2)
        words = re.findall(r"\w+", json.dumps(dataclasses.asdict(point)) + repr(point))
        names = inspect.signature(lambda a, b=1: a).parameters
        return x * point.double + len(words) + len(names) + math.prod(sorted({3, 2}))

    fast = husk.jit(function)
    assert all(torch.equal(fast(ONES), function(ONES)) for _ in range(4))


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: np.random.default_rng(0), lambda own: int(own.integers(1 << 20))),
        (lambda: np.random.RandomState(0), lambda own: int(own.randint(1 << 20))),
        (lambda: np.random.PCG64(0), lambda own: int(own.random_raw()) % (1 << 20)),
        (lambda: np.zeros(2), lambda own: float(operator.iadd(own, 1)[0])),
        (lambda: bytearray(1), lambda own: own.append(1) or len(own)),
        (lambda: array.array("i"), lambda own: own.append(1) or len(own)),
        (threading.local, lambda own: setattr(own, "n", getattr(own, "n", 0) + 1) or own.n),
        (lambda: contextvars.ContextVar("n"), lambda own: own.set(own.get(0) + 1) and own.get()),
    ],
)
def test_a_trace_that_is_undone_leaves_no_state_changed(make, step):
    traced, plain = make(), make()
    with pytest.raises(husk.UnsupportedError):
        husk.export(lambda x: x + step(traced), (ONES,))
    assert step(traced) == step(plain)


def test_a_cache_never_keeps_a_symbolic_value():
    source = {"gain": 1}
    cached = functools.lru_cache(2)(lambda key: source["gain"] + key)
    fast = husk.jit(lambda x: x * cached(1) + source["gain"])
    for gain in (2, 3, 4):
        source["gain"] = gain
        cached.cache_clear()
        assert fast(ONES).tolist() == [2 * gain + 1] * 2
        assert type(cached(1)) is int and cached(1) == gain + 1


def test_an_export_fills_a_cache_with_real_tensors():
    table = functools.cache(lambda: torch.arange(2.0))
    shapes = ({0: torch.export.Dim.AUTO},)
    program = husk.export(lambda x: x + table(), (torch.ones(3, 2),), dynamic_shapes=shapes)
    assert type(table()) is torch.Tensor and not program.report().specialized
    assert program(torch.ones(5, 2)).tolist() == [[1, 2]] * 5


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_torchscript_is_traced_if_its_source_says_the_same():
    def plain(x: torch.Tensor):
        return torch.relu(x) * x.shape[0]

    def knowing(x: torch.Tensor):
        return x + 1 if torch.jit.is_scripting() else x

    scripts = {own: torch.jit.script(own) for own in (plain, knowing)}
    fast = husk.jit(lambda x, script: script(x))
    for size in (2, 3, 4, 4):
        assert fast(torch.ones(size), scripts[plain]).tolist() == [size] * size
    with falls_back("is written in C"):
        for _ in range(3):
            assert fast(ONES, scripts[knowing]).tolist() == [2, 2]


def test_a_native_library_counts_only_where_it_is_used():
    import mlx.core as mx

    def asks(x):
        return x.add(1).view(-1) * isinstance(x, mx.array)

    fast = husk.jit(asks)
    assert [fast(ONES).tolist() for _ in range(3)] == [[0, 0]] * 3
    fast = husk.jit(lambda x: x + mx.random.uniform().item())
    with falls_back("is written in C"):
        assert len({fast(ONES)[0].item() for _ in range(3)}) == 3

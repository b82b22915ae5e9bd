"""Threads, forks, interrupts, long runs, and what an import brings with it."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import husk
from husk._driver.tools import find_tool
from husk._trace import Snapshot
from husk._trace.patches import TRACE_LOCK
from support import assert_accurate, assert_close, quantized_linear, tiny_llama


def run_python(code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_eight_threads_on_one_model():
    model = tiny_llama()
    fast = husk.jit(lambda tokens: model(tokens, use_cache=False).logits)
    prompts = [torch.randint(200, (1, 2 + number % 5)) for number in range(64)]
    expected = [model(prompt).logits for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        for actual, wanted in zip(pool.map(torch.no_grad()(fast), prompts), expected, strict=True):
            assert_close(actual, wanted)


def test_eight_threads_differentiate():
    layer = quantized_linear()
    fast = husk.jit(layer)

    @torch.enable_grad()
    def differentiate(x, function=fast):
        return torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)[0]

    inputs = [torch.randn(4, 256) for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(differentiate, inputs))
    for x, actual in zip(inputs, results, strict=True):
        assert_close(actual, differentiate(x, layer))


@torch.no_grad()
def fork_while_another_thread_traces():
    torch.set_num_threads(1)
    layer, x = quantized_linear(), torch.randn(2, 256)
    fast = husk.jit(layer)
    fast(x)
    tracing = threading.Thread(target=husk.jit(tiny_llama()), args=[torch.tensor([[1]])])
    tracing.start()
    while not TRACE_LOCK.thread and tracing.is_alive():
        pass
    if not (child := os.fork()):
        signal.alarm(120)
        assert "__getattribute__" not in vars(torch.Tensor)
        for rows in (2, 5):  # An old program, and a new one.
            x = torch.randn(rows, 256)
            assert_accurate(fast(x), layer, x)
        os._exit(0)
    tracing.join()
    assert os.waitpid(child, 0)[1] == 0
    assert_accurate(fast(x), layer, x)


def test_a_fork_after_use():
    run_python("import test_robustness; test_robustness.fork_while_another_thread_traces()")


@pytest.mark.parametrize("compiles", [0, 1])
def test_ctrl_c_during_a_compile(compiles, tmp_path, monkeypatch):
    script, log = tmp_path / "compiler", tmp_path / "pids"
    script.write_text(
        f'#!/bin/sh\necho $$ >> "{log}"\n'
        f'[ $(wc -l < "{log}") -ne {compiles + 1} ] && exec "{find_tool("husk-compile")}" "$@"\n'
        "cat > /dev/null; kill -INT $PPID; exec sleep 600\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("HUSK_COMPILER", str(script))
    layer, x = quantized_linear(), torch.randn(2, 256)
    fast = husk.jit(layer)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(x)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not Path("/proc", log.read_text().split()[-1]).exists()
    assert_accurate(fast(x), layer, x)


def test_ctrl_c_during_a_symbolic_trace():
    state, members = {"last": torch.zeros(2), "stop": False}, dict(vars(torch.Tensor))

    def function(x):
        state["last"] = state["last"].sum() + x
        if state["stop"]:
            raise KeyboardInterrupt
        return state["last"]

    fast = husk.jit(function)
    fast(torch.ones(2))
    last, state["stop"] = state["last"], True
    with pytest.raises(KeyboardInterrupt):
        fast(torch.ones(3))
    assert state["last"] is last and dict(vars(torch.Tensor)) == members
    state["stop"] = False
    assert fast(torch.ones(3)).tolist() == [3, 3, 3]


def test_ctrl_c_waits_until_a_trace_is_undone(monkeypatch):
    def restore(snapshot):
        signal.raise_signal(signal.SIGINT)
        original(snapshot)

    state, original = {"x": torch.ones(2)}, Snapshot.restore
    fast = husk.jit(lambda state: state["x"] + 1)
    fast(state)
    longer = state["x"] = torch.ones(3)
    monkeypatch.setattr(Snapshot, "restore", restore)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fast(state)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert state["x"] is longer


def count_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("trains", [False, True])
def test_ten_thousand_calls_with_flat_memory(trains):
    fast = husk.jit(torch.nn.Sequential(quantized_linear(), torch.nn.SiLU()))

    def call(times):
        for number in range(times):
            with torch.set_grad_enabled(trains):
                result = fast(torch.randn(2 + number % 7, 256, requires_grad=trains))
                if trains:
                    result.sum().backward()
        return count_resident_bytes()

    before = call(500)
    assert call(10_000) - before < 500_000  # Not even one Python object a call.


def test_the_import_is_light():
    code = "import sys, husk; print(sorted({'torch', 'sympy', 'numpy'} & set(sys.modules)))"
    assert run_python(code) == "[]\n"


@pytest.mark.parametrize("imports", ["triton, husk, torch", "husk, torch; husk.jit; import triton"])
def test_beside_triton_and_without_cuda(imports):
    pytest.importorskip("triton")
    run_python(
        f"import {imports}\n"
        "codes = torch.ones(16, 64, dtype=torch.int8)\n"
        "report = husk.explain(lambda x: x @ codes.float().T, torch.ones(1, 64))\n"
        "assert report.fused and not torch.cuda.is_initialized()\n"
        "assert 'libLLVM' not in open('/proc/self/maps').read()"
    )


def test_another_torch_gets_the_command_to_rebuild():
    code = (
        "import importlib.metadata, husk\n"
        "importlib.metadata.version = lambda name: '2.0.1'\n"
        "try: husk.jit\n"
        "except husk.HuskError as error: print(error)"
    )
    assert "but 2.0.1 is installed" in (message := run_python(code))
    assert "--no-build-isolation" in message

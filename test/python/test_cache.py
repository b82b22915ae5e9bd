"""The disk cache of compiled programs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import husk
from husk._tools import find_tool
from support import assert_accurate, quantized_linear


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HUSK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def count_compiles(tmp_path, monkeypatch):
    log, wrapper = tmp_path / "log", tmp_path / "compiler"
    log.touch()
    wrapper.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{find_tool("husk-compile")}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("HUSK_COMPILER", str(wrapper))
    return lambda: log.stat().st_size


def run(**options):
    layer, x = quantized_linear(), torch.randn(2, 256)
    assert_accurate(husk.export(layer, (x,), options=options)(x), layer, x)


def test_other_weights_hit_and_other_options_miss(cache, count_compiles):
    run()
    cold = count_compiles()
    run()
    assert count_compiles() == cold > 0
    run(precision="exact")
    assert count_compiles() == 2 * cold
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + b"?"])
def test_damaged_entries_are_replaced(cache, count_compiles, damage):
    run()
    cold = count_compiles()
    for entry in cache.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    run()
    run()
    assert count_compiles() == 2 * cold


def test_a_folder_that_cannot_be_made(cache):
    cache.write_text("a file is in the way")
    run()
    assert cache.read_text() == "a file is in the way"


def test_concurrent_processes(cache):
    command = [sys.executable, "-c", "import test_cache; test_cache.run()"]
    children = [subprocess.Popen(command, cwd=Path(__file__).parent) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert [len(entry.name) for entry in cache.iterdir()] == [64, 64]

"""The disk cache of compiled programs."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import husk
from husk._driver import cache as _cache
from husk._driver.tools import find_tool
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
    entries = set(cache.iterdir())
    subprocess.check_call(command, cwd=Path(__file__).parent)
    assert set(cache.iterdir()) == entries and {len(entry.name) for entry in entries} == {64}


def test_programs_share_their_kernels(cache):
    layer, x = quantized_linear(), torch.randn(2, 256)
    husk.export(layer, (x,))
    first = {entry: entry.stat().st_ino for entry in cache.iterdir()}
    flipped = husk.export(lambda x: layer(x).flip(0), (x,))
    assert_accurate(flipped(x).flip(0), layer, x)
    now = {entry: entry.stat().st_ino for entry in cache.iterdir()}
    # Only the program that measures and the one that runs are new, and nothing is written again.
    assert len(first) > 2 and len(now) == len(first) + 2 and first.items() <= now.items()


def test_without_room_nothing_is_kept(cache, monkeypatch):
    monkeypatch.setenv("HUSK_CACHE_MB", "0")
    run()
    assert not cache.exists()


def test_entries_are_private_and_others_are_not_loaded(cache, monkeypatch):
    _cache.store(key := "a" * 64, b"code")
    assert (cache / key).stat().st_mode & 0o077 == 0 and _cache.load(key) == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert _cache.load(key) is None


def test_a_pipe_in_the_place_of_an_entry(cache):
    cache.mkdir()
    os.mkfifo(cache / ("a" * 64))
    assert _cache.load("a" * 64) is None


def test_the_entries_used_longest_ago_make_room(cache, monkeypatch):
    monkeypatch.setenv("HUSK_CACHE_MB", "1")
    cache.mkdir()
    (cache / "notes.txt").write_bytes(bytes(2_000_000))
    (cache / ".partial-of-a-crash").touch()
    os.utime(cache / ".partial-of-a-crash", (0, 0))
    for age, letter in enumerate("abc"):
        _cache.store(letter * 64, bytes(300_000))
        os.utime(cache / (letter * 64), (age, age))
    assert _cache.load("a" * 64)
    _cache.store("d" * 64, bytes(300_000))
    _cache.store("e" * 64, bytes(1_100_000))
    assert sorted(entry.name[0] for entry in cache.iterdir()) == ["a", "c", "d", "n"]


def test_a_limit_that_is_no_number(cache, monkeypatch):
    monkeypatch.setenv("HUSK_CACHE_MB", "2G")
    with pytest.raises(husk.HuskError, match="HUSK_CACHE_MB must be a number of megabytes"):
        run()


def test_a_read_only_cache_still_serves(cache, count_compiles, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    run()
    cold = count_compiles()
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    run()
    assert count_compiles() == cold
    run(precision="exact")


def test_a_full_disk_leaves_nothing_behind(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        _cache.store("a" * 64, bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache.iterdir())


def test_the_folder_is_not_listed_for_each_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("HUSK_CACHE_DIR", str(tmp_path))
    with mock.patch.object(_cache, "_shrink", wraps=_cache._shrink) as shrink:
        for number in range(50):
            _cache.store(f"{number:064x}", b"program")
    assert (shrink.call_count, len(list(tmp_path.iterdir()))) == (1, 50)

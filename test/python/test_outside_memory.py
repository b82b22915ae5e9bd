"""A weight that others can write is never stale."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.dlpack import to_dlpack

import husk
from support import assert_close

SHAPE = 1024, 1024


def lend(folder, convert=torch.Tensor.numpy):
    codes = torch.ones(SHAPE, dtype=torch.int8)
    return codes, convert(codes)


def lend_a_checkpoint(folder, convert=np.from_dlpack):
    safetensors.torch.save_file({"codes": torch.ones(SHAPE, dtype=torch.int8)}, folder / "codes")
    codes = safetensors.torch.load_file(folder / "codes")["codes"]
    return codes, convert(codes)


def take_from_numpy(folder, convert=torch.from_numpy):
    array = np.ones(SHAPE, np.int8)
    return convert(array), array


def map_shared(folder):
    array = np.memmap(folder / "codes", np.int8, "w+", shape=SHAPE)
    array[:] = 1
    codes = torch.from_file(str(folder / "codes"), shared=True, size=array.size, dtype=torch.int8)
    return codes.view(SHAPE), array


def map_privately(folder, convert=torch.from_numpy):
    np.save(folder / "codes", np.ones(SHAPE, np.int8))
    array = np.load(folder / "codes.npy", mmap_mode="c")
    return convert(array), array


def make_product(codes):
    scale = torch.rand(SHAPE[0], 1)
    return lambda x: x @ (codes * scale).T


@pytest.mark.parametrize(
    "make",
    [
        lend,
        lambda f: lend(f, np.from_dlpack),
        lambda f: lend(f, lambda codes: torch.from_dlpack(to_dlpack(codes[2:]))),
        lend_a_checkpoint,
        lambda f: lend_a_checkpoint(f, torch.Tensor.numpy),
        lambda f: lend_a_checkpoint(f, np.asarray),
        take_from_numpy,
        lambda f: take_from_numpy(f, torch.from_dlpack),
        map_shared,
        map_privately,
        lambda f: map_privately(f, lambda a: torch.frombuffer(a, dtype=torch.int8).view(SHAPE)),
    ],
)
def test_a_write_from_outside(make, tmp_path):
    (codes, array), x = make(tmp_path), torch.randn(2, SHAPE[1])
    product = make_product(codes)
    fast = husk.jit(product)
    with pytest.warns(husk.HuskWarning, match="others can write.*husk.freeze"):
        fast(x), fast(x)
    array[5] = 3
    assert_close(before := fast(x), product(x))

    husk.freeze(codes)
    fast(x)
    array[6] = 2
    assert torch.equal(fast(x), before)
    husk.refresh()
    assert_close(fast(x), product(x))


def test_an_export_between_calls():
    codes, x = torch.ones(64, 64, dtype=torch.int8), torch.randn(2, 64)
    fast = husk.jit(product := lambda x: x @ (codes * 0.5).T)
    fast(x), fast(x)
    array = np.from_dlpack(codes)
    fast(x)
    array[5] = 3
    assert_close(fast(x), product(x))


BEFORE_HUSK = """
import warnings, numpy as np, safetensors.torch, torch

def main():
    state = {"codes": torch.ones(1024, 1024, dtype=torch.int8)}
    torch.save(state, "a"), safetensors.torch.save_file(state, "b")
    makers = (
        state["codes"].clone,
        lambda: torch.load("a", mmap=True)["codes"],
        lambda: safetensors.torch.load_file("b")["codes"],
    )
    lent, kept = [], []
    for make in makers:
        for lend in torch.Tensor.numpy, np.from_dlpack, lambda codes: np.from_dlpack(codes[2:]):
            lent.append((codes := make(), lend(codes)))
        kept += [make(), viewed := make(), viewed[:], viewed.detach()]
    local = makers[1]()

    import husk

    x, fast = torch.randn(2, 1024), husk.jit(product := lambda x, codes: x @ (codes * 0.5).T)
    for codes, array in lent:
        fast(x, codes), fast(x, codes)
        array[5] = 3
        torch.testing.assert_close(fast(x, codes), product(x, codes), atol=0.05, rtol=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for codes in *kept, local:
            fast(x, codes)
    assert not caught, caught[0]

main()
"""


def test_exports_from_before_husk_was_loaded(tmp_path):
    subprocess.run([sys.executable, "-c", BEFORE_HUSK], cwd=tmp_path, check=True)


def test_a_small_part_in_outside_memory():
    codes, scale = torch.ones(SHAPE, dtype=torch.int8), np.ones((SHAPE[0], 1), np.float32)
    shared, x = torch.from_numpy(scale), torch.randn(2, SHAPE[1])
    fast = husk.jit(product := lambda x: x @ (codes * shared).T)
    for change in (lambda: scale.fill(2), lambda: codes[3].fill_(5), lambda: scale.fill(3)):
        fast(x), fast(x), fast(x)
        change()
        assert_close(fast(x), product(x))


def test_checkpoints_are_not_outside_memory(tmp_path):
    state, x = {"codes": torch.ones(SHAPE, dtype=torch.int8)}, torch.randn(2, SHAPE[1])
    torch.save(state, tmp_path / "a")
    safetensors.torch.save_file(state, tmp_path / "b")
    husk.save_state(state, tmp_path / "c")
    for loaded in (
        torch.load(tmp_path / "a"),
        torch.load(tmp_path / "a", mmap=True),
        safetensors.torch.load_file(tmp_path / "b"),
        husk.load_state(tmp_path / "c"),
        husk.load_state(tmp_path / "c", mmap=True),
    ):
        product = make_product(loaded["codes"])
        assert_close(husk.export(product, (x,))(x), product(x))  # A warning would fail the test.


def test_nothing_to_freeze():
    with pytest.raises(husk.HuskError, match="no tensor to freeze in a str"):
        husk.freeze("model")

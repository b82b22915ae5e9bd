"""A weight that others can write is never stale."""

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


def lend_a_checkpoint(folder):
    safetensors.torch.save_file({"codes": torch.ones(SHAPE, dtype=torch.int8)}, folder / "codes")
    codes = safetensors.torch.load_file(folder / "codes")["codes"]
    return codes, np.from_dlpack(codes)


def take_from_numpy(folder, convert=torch.from_numpy):
    array = np.ones(SHAPE, np.int8)
    return convert(array), array


def map_shared(folder):
    array = np.memmap(folder / "codes", np.int8, "w+", shape=SHAPE)
    array[:] = 1
    codes = torch.from_file(str(folder / "codes"), shared=True, size=array.size, dtype=torch.int8)
    return codes.view(SHAPE), array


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
        take_from_numpy,
        lambda f: take_from_numpy(f, torch.from_dlpack),
        map_shared,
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
    ):
        product = make_product(loaded["codes"])
        assert_close(husk.export(product, (x,))(x), product(x))  # A warning would fail the test.


def test_nothing_to_freeze():
    with pytest.raises(husk.HuskError, match="no tensor to freeze in a str"):
        husk.freeze("model")

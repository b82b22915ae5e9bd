"""A file that is damaged, or changes after it was loaded, gives the same results or an error."""

import os

import pytest
import safetensors.torch
import torch

import husk
from support import assert_close, quantized_linear


def flip_each_byte(path):
    """Leaves one byte changed during each step."""
    with open(path, "r+b", buffering=0) as file:
        for position, byte in enumerate(file.read()):
            os.pwrite(file.fileno(), bytes([byte ^ (1 << position % 8)]), position)
            yield
            os.pwrite(file.fileno(), bytes([byte]), position)


def test_each_flipped_byte_of_a_program_is_noticed(tmp_path):
    layer, x = quantized_linear(outputs=16, inputs=32), torch.randn(2, 32)
    husk.export(layer, (x,)).save(path := tmp_path / "layer.husk")
    expected, refused = husk.load(path)(x), 0
    for _ in flip_each_byte(path):
        try:
            assert husk.load(path)(x).equal(expected)
        except husk.FileError:
            refused += 1
    assert refused > 0.99 * path.stat().st_size


def describe(state):
    return {
        k: (v.tolist(), v.stride(), v.dtype) if torch.is_tensor(v) else v for k, v in state.items()
    }


def test_each_flipped_byte_of_a_state_is_noticed(tmp_path):
    whole, flat = torch.randn(3, 2), torch.arange(8, dtype=torch.int8)
    state = {"a": whole, "row": whole[1], "t": torch.randn(2, 3).T, "gain": 1.25}
    state |= {"left": flat[:2], "right": flat[5:], "name": "text"}
    husk.save_state(state, path := tmp_path / "state.safetensors")
    refused = 0
    for _ in flip_each_byte(path):
        try:
            assert describe(husk.load_state(path)) == describe(state)
        except husk.FileError:
            refused += 1
    assert refused > 0.9 * path.stat().st_size


def test_what_is_loaded_no_longer_needs_its_file(tmp_path):
    layer, x, weight = quantized_linear(outputs=512), torch.randn(2, 256), torch.randn(1 << 20)
    husk.export(layer, (x,)).save(program := tmp_path / "layer.husk")
    husk.save_state({"weight": weight}, state := tmp_path / "state.safetensors")
    loaded, tensors = husk.load(program), husk.load_state(state)
    for path in (program, state):
        path.write_bytes(b"")
    assert_close(loaded(x), layer(x))
    assert tensors["weight"].equal(weight)


def test_a_mapped_file_is_not_read(tmp_path):
    husk.save_state({"weight": torch.zeros(4)}, path := tmp_path / "state.safetensors")
    path.write_bytes(path.read_bytes()[:-2] + b"\x80\x3f")
    with pytest.raises(husk.FileError, match="'weight' is missing or does not match its checksum"):
        husk.load_state(path)
    assert husk.load_state(path, mmap=True)["weight"].tolist() == [0, 0, 0, 1]


def test_other_readers_see_each_part_of_a_shared_storage(tmp_path):
    fused, flat = torch.randn(6, 4), torch.randn(100, dtype=torch.complex64)
    state = {"fused": fused, "query": fused[:2], "columns": fused[:, 1:].T, "same": fused}
    state |= {"first": flat[:10], "second": flat[5:40].view(5, 7).conj()}
    state |= {"repeated": torch.randn(3).expand(2, 3)}
    husk.save_state(state, path := tmp_path / "state.safetensors")
    theirs, mine = safetensors.torch.load_file(path), husk.load_state(path)
    for name in state.keys() - {"same"}:
        assert theirs[name].equal(state[name])
    assert describe(mine) == describe(state)
    assert sum(name.startswith("husk.") for name in theirs) == 1  # That of "repeated".
    mine["fused"][0, 1], mine["first"][5] = 7, 1j
    assert (mine["query"][0, 1], mine["columns"][0, 0], mine["second"][0, 0]) == (7, 7, -1j)


def test_bools_over_other_bytes_and_edits_by_other_tools(tmp_path):
    flat, path = torch.arange(16, dtype=torch.uint8), tmp_path / "state.safetensors"
    husk.save_state({"a": flat[:12], "z": flat[4:].view(torch.bool)}, path)
    assert husk.load_state(path)["a"].equal(flat[:12])

    husk.save_state({"whole": flat, "part": flat[:2]}, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "husk.checksums"}
    safetensors.torch.save_file({"whole": flat, "part": flat[:2] + 7}, path, metadata)
    assert husk.load_state(path)["part"].tolist() == [7, 8]

"""Program.save, husk.save and husk.load."""

import json
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from subclasses import Bare, Quantized
from torch import nn
from torch.export import Dim

import formats
import husk
from husk._base.native import native
from support import assert_accurate, assert_close, host_has, quantized_linear

DATA = Path(__file__).parent / "data"


def reopened(program, folder, **options):
    program.save(folder / "model.husk")
    return husk.load(folder / "model.husk", **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, layer = tmp_path_factory.mktemp("saved") / "layer.husk", quantized_linear()
    shapes = {"input": {0: Dim("rows", min=1, max=40)}}
    husk.export(layer, (torch.randn(1, 256),), dynamic_shapes=shapes).save(path)
    return path, layer


def rewrite(path, target, change):
    """Lets `change` edit the header and the data."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), bytearray(content[end:])
    change(header, data)
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    target.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return target


def flip(name):
    def change(header, data):
        data[header[name]["data_offsets"][0] + 5] ^= 1

    return change


@pytest.mark.parametrize("rows", [1, 2, 17, 40])
def test_every_size_in_the_range_runs(saved, rows):
    path, layer = saved
    x = torch.randn(256, rows).T
    assert_accurate(husk.load(path)(x), layer, x)


def test_the_file_is_safetensors_with_the_weights_under_their_names(saved):
    path, layer = saved
    tensors = safetensors.torch.load_file(path)
    assert tensors["bias"].equal(layer.bias)
    assert tensors["weight"].nbytes < layer.weight.numel() * 0.7
    assert [product.name for product in husk.load(path).report().fused] == ["weight"]


def test_weights_can_be_mapped(saved):
    program = husk.load(saved[0], mmap=True)
    address = program._program.file.tensors["weight"].data_ptr()
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if line.endswith(str(saved[0]))]
    assert any(int(first, 16) <= address < int(end, 16) for first, end in ranges)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 256).double(), "input must be torch.float32, not torch.float64"),
        (torch.ones(256), "input must have 2 dimensions, not 1"),
        (torch.ones(41, 256), "dimension 0 of input must be from 1 to 40, not 41"),
        (torch.ones(2, 255), "dimension 1 of input must be 256, not 255"),
        (torch.ones(2, 256, device="meta"), "must be on cpu, but one is on meta"),
        ("text", "input must be a tensor"),
    ],
)
def test_a_wrong_input_is_named(saved, x, message):
    with pytest.raises(husk.HuskError, match=message):
        husk.load(saved[0])(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (flip("husk.code.0"), "'husk.code.0' does not match its checksum"),
        (flip("husk.manifest"), "manifest does not match its checksum"),
        (lambda header, _: header["bias"].update(dtype="I32"), "'bias' is missing, or has another"),
        (lambda header, _: header["__metadata__"].update({"husk.program": "3"}), "newer Husk"),
        (lambda header, _: header.pop("__metadata__"), "holds no Husk program"),
        (lambda _, data: data.pop(), "is truncated"),
        (lambda _, data: data.append(0), "leave bytes over"),
    ],
)
def test_a_damaged_file_is_refused(saved, tmp_path, change, message):
    with pytest.raises(husk.FileError, match=message):
        husk.load(rewrite(saved[0], tmp_path / "damaged.husk", change))


def test_damaged_weights_are_found_on_request(saved, tmp_path):
    assert native.ProgramFile(saved[0], True).find_damage() == []
    damaged = rewrite(saved[0], tmp_path / "damaged.husk", flip("weight"))
    assert native.ProgramFile(damaged, True).find_damage() == ["weight"]


@pytest.mark.skipif(not host_has("sse2") or host_has("fma4"), reason="needs x86 without FMA4")
def test_a_missing_cpu_feature_is_named(tmp_path):
    husk.export(quantized_linear(), (torch.ones(1, 256),), options={"cpu": "bdver1"}).save(
        tmp_path / "old.husk"
    )
    with pytest.raises(husk.DeviceError, match="fma4"):
        husk.load(tmp_path / "old.husk")


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path, program = tmp_path / "model.husk", husk.export(nn.Linear(512, 512), (torch.ones(512),))
    program.save(path)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(husk.FileError, match="can't be written: File too large"):
            program.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.husk").write_bytes(b"old")
    script = """if True:
        import resource, signal, sys, torch, husk
        program = husk.export(torch.nn.Linear(512, 512), (torch.ones(512),))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        program.save(sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"old"


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = quantized_linear(outputs=256)
        self.register_buffer("rows", torch.zeros(1000, 256))
        self.register_buffer("count", torch.tensor(1))
        self.total = torch.ones(256)

    def write(self, x):
        self.rows.index_copy_(0, self.count + torch.arange(x.shape[0]), self.layer(x))
        self.count += x.shape[0]
        self.total = self.total + x.sum(0)
        return x.shape[0] * 2

    def read(self, query):
        return {"scores": self.rows @ self.layer(query), "total": self.total}


def test_entry_points_share_weights_and_state(tmp_path):
    model, x, query = Memory(), torch.randn(3, 256), torch.randn(256)
    programs = {
        "write": husk.export(model.write, (x,), dynamic_shapes=({0: Dim("rows")},)),
        "read": husk.export(model.read, (query,)),
    }
    husk.save(programs, tmp_path / "memory.husk", attachments={"note": b"text"})
    loaded = husk.load(tmp_path / "memory.husk")
    assert loaded.attachments == {"note": b"text"}
    assert (tmp_path / "memory.husk").stat().st_size < model.rows.nbytes / 4
    assert len(loaded._manifest.packed) == 1

    for rows in (x, x[:1]):
        assert loaded["write"](rows) == model.write(rows)
        for name, expected in model.read(query).items():
            assert_close(loaded["read"](query=query)[name], expected)
    loaded.reset()
    assert not loaded["read"](query)["scores"].any()
    assert loaded["read"](query)["total"].equal(torch.ones(256))
    with pytest.raises(husk.HuskError, match="no entry point 'erase'"):
        loaded["erase"]

    threads = [threading.Thread(target=loaded, args=(torch.ones(2, 256),)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert loaded["read"](query)["total"].equal(torch.full((256,), 17.0))


def test_tied_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(512, 256), quantized_linear(outputs=512))
    model[0].weight = model[1].weight
    ids = torch.tensor([3, 500])
    loaded = reopened(husk.export(model, (ids,)), tmp_path)
    assert_close(loaded(ids), model(ids))
    assert len(loaded.report().fused) == 2
    assert loaded.report().packed_bytes < 512 * 256 * 0.7
    with pytest.raises(IndexError):
        loaded(torch.tensor([3, 512]))


def test_subclasses_travel_as_their_inner_tensors(tmp_path):
    def double(weight, factor):
        return weight.map_parts(lambda part: part * factor), weight.sum()

    old, new = (Quantized.from_float(torch.randn(3, 4)) for _ in range(2))
    program = husk.export(double, (old, 2))
    expected, total = double(new, 2)

    result, actual = reopened(program, tmp_path, classes=[Quantized])(new, 2)
    assert (type(result), result.shape, result.rectify) == (Quantized, (3, 4), False)
    assert result.codes.equal(expected.codes)
    assert_close(actual, total)

    loaded = reopened(program, tmp_path)
    fields, _ = loaded({"codes": new.codes, "scale": new.scale}, 2)
    assert fields["scale"].equal(expected.scale)
    with pytest.raises(husk.HuskError, match="factor must be 2, as in the example, not 3"):
        loaded(new, 3)
    new.rectify = True
    with pytest.raises(husk.HuskError, match=r"weight\.rectify must be False"):
        loaded(new, 2)


def test_a_weight_that_is_an_input_is_not_frozen(tmp_path):
    old, new = (formats.FORMATS["ternary"](torch.randn(64, 256)) for _ in range(2))
    x = torch.randn(2, 256)
    program = husk.export(lambda x, weight: nn.functional.linear(x, weight), (x, old))
    loaded = reopened(program, tmp_path)
    assert_close(loaded(x, new), x @ new.dequantize().T)


def test_a_write_to_an_input_reaches_the_caller(tmp_path):
    x = torch.ones(3, 2)
    loaded = reopened(husk.export(lambda a, b: a.add_(b), (x, x)), tmp_path)
    target = torch.zeros(2, 3).T
    assert loaded(target, 2 * x).equal(2 * x)
    assert target.equal(2 * x)


def test_what_a_file_cannot_do_is_refused(tmp_path):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    x, path = torch.ones(3), tmp_path / "model.husk"
    with pytest.raises(husk.UnsupportedError, match="changes 'calls'"):
        husk.export(Counting(), (x,)).save(path)
    assert not path.exists()

    def branch(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(husk.UnsupportedError, match="can't vary"):
        husk.export(branch, (x,), dynamic_shapes=({0: Dim("n")},)).save(path)
    with pytest.warns(husk.HuskWarning, match="will refuse a call unless the value read"):
        loaded = reopened(husk.export(branch, (x,)), tmp_path)
    assert loaded(x).equal(x + 1)
    with pytest.raises(husk.HuskError, match="not compiled for these inputs: it relies on"):
        loaded(-x)


def test_sizes_that_need_their_own_traces(tmp_path):
    shapes = ({0: Dim("n")},)
    padded = husk.export(lambda x: nn.functional.pad(x, (0, 3)), (torch.ones(4, 2),), None, shapes)
    assert reopened(padded, tmp_path)(torch.ones(11, 2)).shape == (11, 5)

    unrolled = husk.export(lambda x: sum(x.unbind()), (torch.ones(4),), None, shapes)
    with pytest.warns(husk.HuskWarning, match="a trace of its own for {'n': 8}"):
        loaded = reopened(unrolled, tmp_path)
    assert [int(loaded(torch.ones(n))) for n in (1, 2, 4, 8)] == [1, 2, 4, 8]
    for count in (0, 5):
        with pytest.raises(husk.HuskError, match="not compiled for these inputs"):
            loaded(torch.ones(count))


def test_the_default_dtype_of_the_caller_changes_no_result(tmp_path):
    x, counts = torch.randn(16), torch.arange(16)
    making = reopened(husk.export(lambda x: (x + torch.arange(16.0) / 7) * 2, (x,)), tmp_path)
    dividing = reopened(husk.export(lambda n, x: (n / 2 + x) * 2, (counts, x)), tmp_path)
    torch.set_default_dtype(torch.bfloat16)
    try:
        actual = making(x)
        with pytest.raises(husk.HuskError, match="traced with the default dtype Float"):
            dividing(counts, x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(actual, (x + torch.arange(16.0) / 7) * 2)


def test_order_and_aliasing_are_never_lost_in_silence(tmp_path):
    a, b, memory = torch.zeros(4), torch.ones(4), torch.zeros(12)
    joining = husk.export(lambda parts: torch.cat([*parts.values()]), ({"a": a, "b": b},))
    with pytest.raises(husk.HuskError, match="must have the items"):
        reopened(joining, tmp_path)({"b": b, "a": a})

    loaded = reopened(husk.export(lambda a, b: a.add_(1) + b, (a, b)), tmp_path)
    assert loaded(memory[4:8], memory[8:]).equal(b)
    with pytest.raises(husk.HuskError, match="writes to a, which overlaps b"):
        loaded(memory[4:8], memory[6:10])

    def point():
        model.total = model.rows[0]

    model = Memory()
    with pytest.raises(husk.UnsupportedError, match="changes 'total'"):
        reopened(husk.export(point, ()), tmp_path)


def test_results_of_every_kind_and_size(tmp_path):
    def describe(x):
        doubled = x * 2
        doubled.unit = "m"
        # A value that Python reads is no obstacle if it is a constant.
        return x.shape, None, doubled.as_subclass(Bare), doubled, bool(torch.arange(3).any())

    loaded = reopened(husk.export(describe, (torch.ones(3),), None, ({0: Dim("n")},)), tmp_path)
    for count in (0, 1, 5):
        shape, nothing, unknown, doubled, answer = loaded(torch.ones(count))
        assert (shape, nothing, doubled.unit, answer) == (torch.Size([count]), None, "m", True)
        assert type(unknown) is torch.Tensor
        assert unknown.tolist() == doubled.tolist() == [2] * count


def test_an_example_keeps_its_bits(tmp_path):
    z = torch.randn(3, dtype=torch.complex64).conj()
    loaded = reopened(husk.export(lambda z: (z + z.is_conj(), z), (z,)), tmp_path)
    total, same = loaded(z)
    assert total.equal(z + 1)
    assert same is z


def test_a_program_for_a_gpu_is_saved_without_one(tmp_path):
    layer, x = quantized_linear(dtype=torch.bfloat16), torch.randn(5, 256).bfloat16()
    loaded = reopened(husk.export(layer, (x,), target="cuda:sm_90"), tmp_path)
    assert loaded.target == "cuda:sm_90"
    result, launches = husk.testing.profile(loaded, x)
    assert launches
    assert_accurate(result, layer, x)
    with pytest.raises(husk.DeviceError, match="compiled for a GPU"):
        husk.load(tmp_path / "model.husk", "cpu")
    if not torch.cuda.is_available():
        with pytest.raises(husk.DeviceError):
            loaded(x)


@pytest.mark.skipif(not host_has("sse2"), reason="the file has x86 code")
def test_version_1_opens():
    """The file is kept as it is. Its calls were recorded from eager PyTorch."""
    calls = safetensors.torch.load_file(DATA / "version1.calls.safetensors")
    loaded = husk.load(DATA / "version1.husk")
    assert native.ProgramFile(DATA / "version1.husk", True).find_damage() == []
    for step in range(3):
        assert_close(loaded(calls[f"{step}.input"]), calls[f"{step}.output"])

"""`husk compile` leaves large weights in the checkpoint, and reads a few rows at a time."""

import mmap
import re
import resource
import signal
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torchao import quantization as ao

from checkpoints import DECODER, MODELS, command, create
from husk._base.native import native
from husk._cli import compilation, main, mappings, quantize, streaming, weights
from husk._driver.options import Options
from husk._frontend.exports import Export
from support import assert_close


@pytest.fixture
def deferring(monkeypatch):
    monkeypatch.setattr(weights, "MIN_DEFERRED", 1024)
    monkeypatch.setattr(weights, "BLOCK", 1500)  # Rows are left over.
    monkeypatch.setattr(compilation, "_SMALL", 0)


def read_weights(path):
    tensors = safetensors.torch.load_file(path)
    return {name: own for name, own in tensors.items() if not name.startswith("husk.")}


@pytest.mark.parametrize(
    ("name", "dtype", "flags"),
    [
        *((name, torch.bfloat16, ["--quantize", form]) for name, (_, _, form) in MODELS.items()),
        ("llama", torch.float32, ["--quantize", "int4", "--embeddings", "float"]),
        ("gpt2", torch.float16, []),
    ],
)
def test_the_file_has_the_same_weights(name, dtype, flags, tmp_path, capsys, request):
    create(name, tmp_path).to(dtype).save_pretrained(tmp_path)
    command(capsys, "compile", tmp_path, "-o", tmp_path / "whole.husk", *flags)
    request.getfixturevalue("deferring")
    with mock.patch.object(compilation, "Streaming", wraps=streaming.Streaming) as used:
        command(capsys, "compile", tmp_path, "-o", tmp_path / "streamed.husk", *flags)
    assert used.called
    expected, actual = (read_weights(tmp_path / f"{own}.husk") for own in ("whole", "streamed"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("deferring")
def test_weights_that_are_merged_as_they_load(tmp_path, capsys):
    """Those of experts have a tensor each in the checkpoint."""
    config = transformers.MixtralConfig(**DECODER, num_local_experts=2)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    load, held = transformers.MixtralForCausalLM.from_pretrained, weights.Weights()
    with held.deferring():
        model = load(tmp_path, dtype=torch.float32)
    held.adopt(model)
    assert native.is_hollow(model.lm_head.weight)
    ids = torch.randint(90, (2, 5))
    with held.eagerly():
        actual = model(ids).logits
    assert_close(actual, load(tmp_path, dtype=torch.float32)(ids).logits)


@torch.library.custom_op("husk_test::repeat_product", mutates_args=())
def repeat_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    raise AssertionError("its weight has no values")


repeat_product.register_fake(lambda x, weight: x.new_empty(len(x), 2 * len(weight)))


def test_a_custom_operator_takes_a_deferred_weight():
    weight = weights.Weights().defer_cast(torch.randn(4, 8).bfloat16(), torch.float32)
    source = Export.of(
        lambda x: repeat_product(x, weight), (torch.ones(3, 8),), {}, None, Options()
    )
    _, (variant,) = source.trace_apart(reads_values=True)
    assert re.search(
        r'repeat_product"\(.*-> !husk.tensor<3x8xf32>', variant.builds.emit("desugared")
    )


def test_a_deferred_weight_keeps_a_change():
    source, held = torch.randn(4, 8).bfloat16(), weights.Weights()
    weight, other = (held.defer_cast(source, torch.float32) for _ in range(2))
    with held.eagerly():
        weight[1:].mul_(2)
        product = torch.nn.functional.linear(other + 0, weight)
    assert_close(product, source.float() @ torch.cat([source[:1], 2 * source[1:]]).float().T)


def test_only_unchanged_files_lose_their_pages(tmp_path):
    (tmp_path / "data").write_bytes(b"\1" * (1 << 16))
    with (tmp_path / "data").open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    assert tensor.all() and mappings.lies_within(tensor, mappings.list_unchanged_files())
    mappings.release(tensor)
    assert tensor.all()
    tensor[5000] = 2
    assert not mappings.lies_within(tensor, mappings.list_unchanged_files())
    assert not mappings.lies_within(tensor.clone(), mappings.list_files())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 0)])
def test_integers_are_torchaos(bits, group, dtype):
    weight, rounds = torch.randn(16, 128).to(dtype), bits == 4 and dtype == torch.float32
    weight[3] = 0
    config = ao.IntxWeightOnlyConfig(
        getattr(torch, f"int{bits}"),
        ao.PerGroup(group) if group else ao.PerAxis(0),
        scale_dtype=torch.float16 if rounds else None,
    )
    layer = torch.nn.Linear(128, 16, bias=False)
    layer.weight.data = weight
    ao.quantize_(layer, config)
    expected = layer.weight.dequantize()
    actual = quantize._to_integers(weight, bits, group, rounds).dequantize()
    # torchao rounds the reciprocal of a float16 scale too, which moves some codes near a tie.
    assert (actual != expected).float().mean() <= 0.02 * rounds
    assert (actual - weight).norm() <= (expected - weight).norm() * (1 + 1e-6)


def test_a_scale_past_the_range_of_float16():
    weight = torch.randn(2, 32) * torch.tensor([[1], [1e7]])
    error = quantize._to_integers(weight, 4, 32, rounds=True).dequantize() - weight
    assert (error.abs() <= weight.abs().amax(1, keepdim=True) / 14).all()


@pytest.fixture
def old_file(tmp_path, deferring):
    create("llama", tmp_path / "model")
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "model.husk").write_bytes(b"old")
    yield lambda: main(["compile", str(tmp_path / "model"), "-o", str(path), "--quantize=int4"])
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (compilation.Export, "trace_pieces"),
        (streaming._Spool, "add"),
        (streaming.Streaming, "complete"),
        (compilation, "find_difference"),
    ],
)
def test_ctrl_c_leaves_the_old_file(old_file, owner, step, monkeypatch):
    monkeypatch.setattr(owner, step, lambda *_, **__: signal.raise_signal(signal.SIGINT))
    assert old_file() == 130


@pytest.mark.parametrize("room", [10_000, 150_000])
def test_a_full_disk_leaves_the_old_file(old_file, room, capsys):
    """The packed weights fit in the larger, but not the file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert old_file() == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "model.husk can't be written: File too large" in capsys.readouterr().err

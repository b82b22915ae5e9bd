"""Saved programs, the command and husk-run."""

import copy

import pytest
import torch

import husk
from checkpoints import command, create, run_apart
from cuda_formats import BF16
from device import DEVICE, IS_REAL, TARGET, make, needs_gpu, randint, randn
from husk._cli.quantize import quantize
from support import (
    ANY_ROWS,
    BOUNDS,
    assert_accurate,
    assert_close,
    error_in_norm,
    linear,
    quantized_linear,
)


def reopen(program, folder):
    program.save(folder / "model.husk")
    return husk.load(folder / "model.husk")


@pytest.mark.parametrize("traced_on", ["cpu", "gpu"])
def test_a_saved_product(traced_on, tmp_path):
    layer = quantized_linear(dtype=BF16)
    on_gpu = copy.deepcopy(layer).to(DEVICE)
    example = torch.zeros(2, 256, dtype=BF16)
    if traced_on == "cpu":
        program = husk.export(layer, (example,), None, ANY_ROWS, TARGET)
    else:
        program = husk.export(on_gpu, (example.to(DEVICE),), None, ANY_ROWS)
    loaded = reopen(program, tmp_path)
    assert loaded.target == TARGET
    for rows in (1, 20, 300):
        x = randn(rows, 256, dtype=BF16)
        assert_accurate(loaded(x), on_gpu, x)
    if IS_REAL:
        assert torch.equal(
            run_apart(tmp_path / "model.husk", {"input": x})["output"], loaded(x).cpu()
        )


@pytest.mark.parametrize("outputs", [37, 40])
def test_an_integer_product_that_was_traced_on_the_cpu(outputs, tmp_path):
    layer = linear(torch.randint(-128, 128, (100, outputs), dtype=torch.int8))
    example = torch.zeros(2, 100, dtype=torch.int8)
    program = husk.export(
        lambda x: torch._int_mm(x, layer.weight), (example,), None, ANY_ROWS, TARGET
    )
    loaded = reopen(program, tmp_path)
    for rows in (1, 17, 300):
        x = randint(-128, 128, (rows, 100), dtype=torch.int8)
        assert torch.equal(loaded(x).cpu(), x.cpu().int() @ layer.weight.int())


def compile_model(name, form, folder, capsys, dtype):
    model = create(name, folder).to(getattr(torch, dtype))
    path = folder / "model.husk"
    flags = ["--quantize", form, "--target", TARGET, "--dtype", dtype]
    assert command(capsys, "compile", folder, "-o", path, *flags)["unfused"] == 0
    quantize(model, form, "int8")
    return model, path


@pytest.mark.parametrize(
    ("name", "form", "dtype"),
    [
        pytest.param("llama", "int4", "float32", marks=pytest.mark.short),
        ("qwen2", "nf4", "float16"),
        ("gpt2", "int8", "bfloat16"),
    ],
)
def test_the_command_compiles_a_decoder(name, form, dtype, tmp_path, capsys):
    model, path = compile_model(name, form, tmp_path, capsys, dtype)
    loaded, ids = husk.load(path), torch.randint(96, (1, 12))
    expected = model(ids).logits
    for first, end in ((0, 7), (7, 8), (8, 9), (9, 12)):
        actual = loaded(ids[:, first:end].to(DEVICE)).cpu()
        # These large random weights magnify rounding.
        assert error_in_norm(actual, expected[:, end - 1]) <= 10 * BOUNDS[expected.dtype]
    if dtype == "float32":
        greedy = model.generate(torch.tensor([[2, 9, 5, 3]]), max_new_tokens=6, do_sample=False)
        assert (
            command(capsys, "generate", path, "w5 w1", "-n", 6)["tokens"] == greedy[0, 4:].tolist()
        )


def test_the_command_compiles_an_encoder(tmp_path, capsys):
    model, path = compile_model("bert", "fp8", tmp_path, capsys, "float32")
    mask = (torch.arange(9) < torch.randint(3, 8, (3, 1))).long()
    ids = torch.randint(96, (3, 9))
    actual = husk.load(path)(ids.to(DEVICE), mask.to(DEVICE))["last_hidden_state"]
    assert_close(actual.cpu(), model(ids, mask).last_hidden_state)


@needs_gpu
def test_a_saved_program_in_a_graph(tmp_path):
    layer, x = make(quantized_linear, dtype=BF16), randn(3, 256, dtype=BF16)
    loaded = reopen(husk.export(layer, (x,)), tmp_path)
    loaded(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = loaded(x)
    x.normal_()
    graph.replay()
    assert_accurate(result, layer, x)

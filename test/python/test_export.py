"""husk.export, and the IR that it shows."""

import copy
import re

import pytest
import torch
from subclasses import Box, Quantized

import husk
from support import assert_close, husk_opt, quantized_linear

OBJECT_OPS = re.compile(r"husk\.(class|instance|getattr|setattr|dispatch|call_method|new)\b[^ ]? ")


@pytest.fixture(scope="module")
def program():
    return husk.export(quantized_linear("gptq_int4"), (torch.randn(2, 256),))


@pytest.mark.parametrize("stage", ["traced", "desugared", "fused", "kernels"])
def test_every_stage_parses(program, stage):
    done = husk_opt(program.mlir(stage), "--verify-roundtrip")
    assert done.returncode == 0, done.stderr


def test_passes_remove_what_the_trace_holds(program):
    traced = program.mlir("traced")
    assert "husk.class @GPTQWeight bases [@QuantizedWeight]" in traced
    assert 'husk.dispatch __torch_dispatch__ "aten.t.default"' in traced
    assert re.search(r'husk.call_method %\w+ "dequantize"', traced)
    assert re.search(r'husk.getattr %\w+ "qweight"', traced)
    assert not OBJECT_OPS.search(program.mlir("desugared"))
    assert "husk.dequant_matmul" in husk_opt(traced, "--husk-desugar", "--husk-fuse").stdout
    assert "vector.fma" in program.mlir("kernels")


def test_renaming_an_attribute_gives_a_diagnostic(program):
    edited = program.mlir("traced").replace('"qweight" = @', '"renamed" = @')
    errors = husk_opt(edited, "--husk-desugar").stderr
    assert re.search(r"formats.py:\d+:0: error: AttributeError: .* attribute 'qweight'", errors)


def test_a_data_descriptor_shadows_an_attribute(program):
    traced = program.mlir("traced")
    weight, scale = re.search(r'getattr %\w+ "scale" : \((.*)\) -> (.*?) loc', traced).groups()
    getter = f"""
      func.func private @wrong(%w: {weight}) -> {scale} {{
        %0 = husk.load %w["scale"] : ({weight}) -> {scale}
        %1 = husk.op "aten::cos"(%0) : ({scale}) -> {scale}
        return %1 : {scale}
      }}
    """
    opening = "husk.class @GPTQWeight bases [@QuantizedWeight] {"

    def desugar(kind):
        member = f'husk.descriptor "scale" get [@wrong] {kind}'
        done = husk_opt(traced.replace(opening, f"{getter} {opening} {member}"), "--husk-desugar")
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "aten::cos" in desugar("set []")
    assert "aten::cos" not in desugar("")


def test_nested_wrappers():
    inner = Quantized.from_float(torch.randn(5, 8))
    weight, x = Quantized(Box(inner.codes), inner.scale), torch.randn(2, 8)
    program = husk.export(torch.nn.functional.linear, (x, weight))
    assert len(program.report().fused) == 1
    assert_close(program(x, weight).payload, torch.nn.functional.linear(x, weight).payload)


def test_names_are_data():
    name = 'we"ird\\ \n%0 }é'
    cls = type(name, (Box,), {})
    x = cls(torch.ones(2))
    setattr(x, name, torch.ones(2))
    result = husk.export(lambda x: x + getattr(x, name), (x,))(x)
    assert type(result) is cls
    assert result.payload.tolist() == [2, 2]


def test_keywords_and_containers():
    def function(pair, *, scale):
        return {"sum": pair["a"] + pair["b"][0] * scale}

    pair = {"a": torch.ones(2), "b": [torch.ones(2)]}
    program = husk.export(function, (pair,), {"scale": 2})
    assert program(pair, scale=2)["sum"].tolist() == [3, 3]
    assert program(pair, scale=3)["sum"].tolist() == [4, 4]


def test_exporting_has_no_effect():
    counter = torch.zeros(())
    program = husk.export(lambda count: count.add_(1), (counter,))
    assert counter == 0
    assert program(counter) is counter
    assert counter == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3, 256),), "dimension 0 of input must be 2, not 3"),
        ((torch.ones(2, 256).double(),), "input must be torch.float32"),
        ((1,), "input must be a tensor"),
        ((), "takes 1 positional arguments"),
    ],
)
def test_wrong_arguments(program, arguments, message):
    with pytest.raises(husk.HuskError, match=message):
        program(*arguments)


def test_wrong_requests(program):
    with pytest.raises(husk.HuskError, match="the stages are 'traced'"):
        program.mlir("optimized")
    with pytest.raises(husk.HuskError, match="unknown target 'tpu'"):
        husk.export(torch.sin, (torch.ones(1),), target="tpu")
    with pytest.raises(husk.HuskError, match="args must be a tuple"):
        husk.export(torch.sin, torch.ones(1))
    with pytest.raises(husk.HuskError, match=r"dynamic_shapes must be a dict with keys from \['x'"):
        husk.export(lambda x: x, (torch.ones(2),), dynamic_shapes={"y": {}})


def test_what_cannot_be_exported():
    def function(x):
        return x.tolist()

    with pytest.raises(husk.UnsupportedError, match=r"test_export.py:\d+: .*tolist"):
        husk.export(function, (torch.ones(2),))
    assert "tolist" in husk.explain(function, torch.ones(2)).fallback


def test_a_deep_copy_has_a_model_of_its_own():
    layer, x = quantized_linear(), torch.randn(2, 256)
    program = husk.export(layer, (x,))
    twin, expected = copy.deepcopy(program), program(x)
    layer.bias.add_(1)
    assert twin(x).equal(expected)
    assert not program(x).equal(expected)

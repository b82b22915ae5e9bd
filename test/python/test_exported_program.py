"""Program.to_exported_program, and the tools that take it."""

import onnx
import onnxruntime
import pytest
import torch
from subclasses import DampedLinear, Padded, Quantized
from torch import nn
from torch.export import Dim

import husk
from support import assert_close, linear, quantized_linear, tiny_llama

ROWS = ({0: Dim("rows")},)


class Table(Padded):
    def mix(self):
        return self[: len(self)].sum(0) / len(self)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(9, 256).as_subclass(Table)
        self.table.used = 4

    def forward(self, x):
        return x * self.table.mix()


MODELS = {
    "linear override": lambda: linear(torch.randn(8, 256).as_subclass(DampedLinear)),
    "length and method": Mixing,
    "int4": lambda: nn.Sequential(quantized_linear(), nn.GELU()),
}


def export(model):
    return husk.export(model, (torch.randn(3, 256),), dynamic_shapes=ROWS).to_exported_program()


def run_onnx(exported, path, *inputs):
    torch.onnx.export(exported, f=path, verbose=False)
    session = onnxruntime.InferenceSession(path)
    feeds = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feeds)[0])


@pytest.mark.parametrize("name", MODELS)
def test_overrides_reach_onnx_and_torchscript(name, tmp_path):
    model, x = MODELS[name](), torch.randn(7, 256)
    exported, expected = export(model), model(x).as_subclass(torch.Tensor)
    assert {type(tensor) for tensor in exported.state_dict.values()} == {torch.Tensor}
    assert_close(exported.module()(x), expected)
    assert_close(exported.module()(x[:1]), expected[:1])
    assert_close(run_onnx(exported, tmp_path / "model.onnx", x), expected)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
        assert_close(torch.jit.trace(exported.module(), (x[:3],))(x), expected)


def test_weights_stay_quantized_and_aotinductor_takes_them(tmp_path):
    model, x = MODELS["int4"](), torch.randn(7, 256)
    exported = export(model)
    assert exported.state_dict["0.weight.qdata"].dtype == torch.int8
    package = torch._inductor.aoti_compile_and_package(
        exported, package_path=str(tmp_path / "model.pt2")
    )
    assert_close(torch._inductor.aoti_load_package(package)(x), model(x))


def hide_int4():
    codes = torch.randint(16, (64, 256), dtype=torch.int32)
    packed, planes = torch._convert_weight_to_int4pack_for_cpu(codes, 1), torch.rand(8, 64, 2) / 50
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 32, planes)


def hide_int8():
    codes, scale = torch.randint(-99, 99, (16, 256), dtype=torch.int8), torch.rand(16) / 50
    return lambda x: torch._weight_int8pack_mm(x, codes, scale)


def hide_integers():
    codes = torch.randint(-99, 99, (256, 16), dtype=torch.int8)
    return lambda x: torch._int_mm((x * 9).to(torch.int8), codes).float() / 50


@pytest.mark.parametrize(
    "make", [hide_int4, hide_int8, hide_integers, lambda: quantized_linear(outputs=16)]
)
def test_onnx_takes_hidden_products_and_keeps_small_weights_quantized(make, tmp_path):
    model, x, path = make(), torch.randn(7, 256), tmp_path / "model.onnx"
    assert_close(run_onnx(export(model), path, x), model(x))
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert max(stored, key=lambda array: array.size).itemsize == 1


def test_a_size_of_one_is_refused_where_the_model_treats_it_apart():
    def function(x):
        return x.sum(0) * (2 if x.shape[0] == 1 else 1)

    program = husk.export(function, (torch.zeros(3, 2),), dynamic_shapes=ROWS)
    with pytest.warns(husk.HuskWarning, match="if dimension 0 of x is 1"):
        module = program.to_exported_program().module()
    assert module(torch.ones(2, 2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="dimension 0 of x can't be 1"):
        module(torch.ones(1, 2))


def test_a_llama_reaches_onnx(tmp_path):
    model, ids = tiny_llama(layers=1), torch.randint(200, (1, 9))
    program = husk.export(
        model, (ids[:, :4],), {"use_cache": False}, {"input_ids": {1: Dim("tokens")}}
    )
    exported, expected = program.to_exported_program(), model(ids).logits
    assert_close(exported.module()(ids, use_cache=False).logits, expected)
    assert_close(run_onnx(exported, tmp_path / "llama.onnx", ids), expected)


def test_subclass_arguments_results_and_state():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.calls = torch.zeros(3), torch.zeros(())

        def forward(self, weight):
            self.total = self.total + weight.sum(1)
            self.calls.add_(1)
            return weight.t(), self.total * self.calls

    model, weight = Summing(), Quantized.from_float(torch.randn(3, 4))
    module = husk.export(model, (weight,)).to_exported_program().module()
    for _ in range(2):
        expected = model(weight)
        fields, total = module({"codes": weight.codes, "scale": weight.scale})
        assert fields["codes"].equal(expected[0].codes)
        assert_close(total, expected[1])


def test_a_subclass_argument_has_symbolic_sizes(tmp_path):
    def make(rows):
        table = torch.randn(rows, 8).as_subclass(Table)
        table.used = 2
        return table

    def shift(table):
        table[:1].mul_(2)
        return table - table.mix()

    program = husk.export(shift, (make(4),), dynamic_shapes=ROWS)
    assert program.report().specialized is None
    program.save(tmp_path / "shift.husk")
    loaded, module = (
        husk.load(tmp_path / "shift.husk", classes=[Table]),
        program.to_exported_program().module(),
    )
    for run in (
        program,
        loaded,
        lambda table: module(table.as_subclass(torch.Tensor)).as_subclass(Table),
    ):
        table, twin = make(7), make(7)
        twin.copy_(table)
        actual, expected = run(table), shift(twin)
        assert type(actual) is Table
        assert_close(actual, expected)
        assert table.equal(twin)


def test_an_operator_with_an_undefined_result():
    model, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    assert_close(husk.export(model, (x,)).to_exported_program().module()(x)[0], model(x)[0])

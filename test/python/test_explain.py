"""`husk.explain` accounts for every low-bit tensor that a call reads."""

import pytest
import torch
from torch import nn

import husk
from support import quantized_linear


@torch.library.custom_op("husk_test::hidden_product", mutates_args=())
def hidden_product(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return x @ (codes.view(16, -1) * scales[:, None]).float().T


class Holder(nn.Module):
    def __init__(self, function, *sizes, dtype=torch.uint8):
        super().__init__()
        self.codes, self.function = torch.randint(9, sizes, dtype=dtype), function
        self.scales = torch.ones(16, dtype=torch.uint8)

    def forward(self, x):
        return self.function(self, x)


def route(own, x):
    return x @ own.codes[(x @ x.T).argmax(-1)].float()[0].T


def route_words(own, x):
    return x @ (own.codes[(x @ x.T).argmax(-1)] >> 4 & 15).float()[0].T


def print_first(own, x):
    print(end="")
    return hidden_product(x, own.codes, own.scales)


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (
            Holder(lambda own, x: hidden_product(x, own.codes, own.scales), 512, 1),
            "husk_test::hidden_product",
        ),
        (Holder(route, 4, 16, 32), "aten::index.Tensor"),
        (Holder(route_words, 4, 16, 32, dtype=torch.int32), "aten::index.Tensor"),
        (
            Holder(lambda own, x: (x[:, None] * own.codes.float()).sum(-1), 16, 32),
            "aten::mul.Tensor",
        ),
        (Holder(print_first, 512, 1), "husk_test::hidden_product"),
    ],
)
def test_an_unknown_use_is_an_unfused_row(model, op):
    report = husk.explain(model, torch.randn(1, 32))
    assert [(product.name, product.op) for product in report.unfused] == [("codes", op)]
    assert op in str(report)


def test_images_masks_and_indices_are_no_weights():
    mask, order = (
        torch.ones(4, 4, dtype=torch.bool),
        torch.arange(4, dtype=torch.int32).expand(4, 4),
    )
    report = husk.explain(lambda x: (x / 255 * mask)[order], torch.ones(4, 4, dtype=torch.uint8))
    assert report.summary() == "0 of 0 quantized products fused"


def test_a_subclass_without_a_handler_in_code_that_runs_in_python():
    class Codes(nn.Parameter):
        pass

    model = Holder(lambda own, x: x.new_tensor(x.tolist()) @ own.codes.data.float().T, 16, 32)
    model.codes = Codes(model.codes, requires_grad=False)
    assert [product.name for product in husk.explain(model, torch.ones(1, 32)).unfused] == ["codes"]


def test_a_weight_that_its_module_packs_anew_is_put_back():
    def repack(own, x):
        own.codes.data, own.is_packed = own.codes.data.flip(0)[:8], True
        return x

    model = Holder(repack, 16, 32)
    before = model.codes.clone()
    assert husk.explain(model, torch.ones(1)).fallback
    assert model.codes.equal(before)
    assert not hasattr(model, "is_packed")


def test_the_operators_that_are_left_to_libtorch(tmp_path):
    layer, x = quantized_linear(), torch.randn(3, 256)

    def function(x):
        return layer(x).cumsum(0).T.cumsum(0)[1:].sin() + torch.arange(3)

    expected = ["aten::cumsum", "aten::cumsum", "aten::sin", "aten::add.Tensor"]
    assert husk.explain(function, x).library_ops == expected
    husk.export(function, (x,)).save(tmp_path / "own.husk")
    assert husk.load(tmp_path / "own.husk").report().library_ops == expected

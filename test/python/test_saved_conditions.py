"""A saved program refuses, by name, a call that breaks what its trace has relied on."""

import pytest
import torch
from torch.export import Dim

import husk
from checkpoints import run_apart
from support import assert_close, quantized_linear


@pytest.fixture
def reopen(tmp_path):
    def run(function, *example, **options):
        husk.export(function, example, **options).save(tmp_path / "program.husk")
        return husk.load(tmp_path / "program.husk")

    return run


def test_autocast_must_be_as_it_was(reopen, tmp_path):
    layer, x = quantized_linear(), torch.randn(2, 256)
    plain = reopen(layer, x)
    with torch.autocast("cpu"), torch.no_grad():
        with pytest.raises(husk.HuskError, match="saved without autocast, and is called under"):
            plain(x)
        cast, expected = reopen(layer, x), layer(x)
        torch.testing.assert_close(cast(x), expected, atol=0.03, rtol=0.03)
    with pytest.raises(husk.HuskError, match="saved under autocast to bfloat16"):
        cast(x)
    assert run_apart(tmp_path / "program.husk", {"input": x})["output"].dtype == expected.dtype


def catch_a_view(x):
    try:
        return x.view(-1) * 2
    except RuntimeError:
        return x


def write_through_reshape(x):
    doubled = x * 2
    doubled.reshape(-1).add_(1)
    return doubled


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.contiguous().add_(1) * 2,
        lambda x: x.T.contiguous().add_(1),
        lambda x: x.flatten().zero_(),
        lambda x: x * x.stride(0),
        lambda x: x + 1 if x.sin().is_contiguous() else x,
        lambda x: x.as_strided((2,), (1,)) + 0,
        lambda x: x * torch.Tensor.stride(x)[0],
        write_through_reshape,
        catch_a_view,
    ],
)
@pytest.mark.parametrize("sizes", [None, ({0: Dim("n", min=2, max=9)},)])
@pytest.mark.filterwarnings("ignore::husk.HuskWarning")
def test_code_that_depends_on_strides_needs_those_of_the_trace(function, sizes, reopen):
    x = torch.randn(3, 3)
    loaded = reopen(function, x.clone(), dynamic_shapes=sizes)
    assert_close(loaded(torch.stack([x, x])[1]), function(x.clone()))
    with pytest.raises(husk.HuskError, match="depends on the strides of x"):
        loaded(x.T)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1) * 2,
        lambda x: x.contiguous().reshape(-1).cumsum(0),
        lambda x: (x @ x).view(-1).relu_(),
    ],
)
def test_other_code_takes_any_strides(function, reopen):
    mine = torch.randn(3, 3)
    theirs = mine.clone()
    assert_close(reopen(function, mine.clone())(mine.T), function(theirs.T))
    assert mine.equal(theirs)


def test_two_inputs_may_be_one_tensor_unless_the_code_can_tell(reopen):
    def can_tell(x, y):
        return x * 2 if x is y else x - y

    a, b = torch.randn(2, 3).unbind()
    assert reopen(lambda x, y: x + y, a, b)(a, a).equal(a + a)
    for function in (can_tell, lambda x, y: x * len({x, y})):
        with pytest.raises(husk.HuskError, match="whether x and y are one tensor"):
            reopen(function, a, b)(a, a)
    both = reopen(can_tell, a, a)
    assert both(b, b).equal(b * 2)
    assert both(a, b).equal(a - b)


def test_attributes_and_transforms_are_refused(reopen):
    loaded, x = reopen(lambda x: x * getattr(x, "_gain", 1), torch.ones(3)), torch.ones(3)
    x._gain = 2
    with pytest.raises(husk.HuskError, match="x must have the attributes"):
        loaded(x)
    with pytest.raises(husk.HuskError, match="functorch transform"):
        torch.vmap(loaded)(torch.ones(2, 3))


def test_no_size_of_a_file_depends_on_the_data(reopen):
    with pytest.raises(husk.UnsupportedError, match="no size can depend on the data"):
        reopen(lambda x: x[x > 0], torch.randn(5))

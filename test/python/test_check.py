"""husk.check and `husk check`."""

import json

import pytest
import torch
from subclasses import Bare, BiasedBox, BitAwareBox, Box, OpaqueBox, Quantized, Slotted

import formats
import husk
from husk._cli import main
from libraries import LIBRARIES, quantized
from test_state import describe, swapped

aten = torch.ops.aten


def answering(name, op, answer, **members):
    """A `Box` with its own handler for one operator."""

    def dispatch(cls, func, types, args=(), kwargs=None):
        if func is op:
            return answer(*args[:2])
        return Box.__torch_dispatch__.__func__(cls, func, types, args, kwargs)

    cls = type(
        name,
        (Box,),
        {"__torch_dispatch__": classmethod(dispatch), "__module__": __name__, **members},
    )
    return lambda: cls(torch.randn(3, 4))


def biased():
    tensor = BiasedBox(torch.randn(3))
    tensor.bias = 2
    return tensor


class Forgetful(Bare):
    def __getstate__(self):
        return {}

    def __deepcopy__(self, memo):
        return self.clone()


def forgetful():
    tensor = torch.ones(2).as_subclass(Forgetful)
    tensor.unit = "m"
    return tensor


class Curved(formats.QuantizedWeight):
    fields = ("codes", "scale")

    def dequantize(self):
        return (self.codes * self.scale).cumsum(1)


def curved():
    return Curved(
        (64, 64), codes=torch.randint(9, (64, 64), dtype=torch.int8), scale=torch.rand(64, 1)
    )


def sound():
    return Box(torch.randn(3, 4))


FAULTY = {
    "cycle": (swapped, {"cycle": "tensor.payload"}),
    "omitted": (biased, {"flatten": "'bias', which a handler reads", "swap_tensors": "'bias'"}),
    "round trip": (
        answering(
            "Doubling",
            None,
            None,
            __tensor_unflatten__=classmethod(lambda cls, inner, *_: cls(inner["payload"] * 2)),
        ),
        {"flatten": "changes 'payload'"},
    ),
    "same": (answering("Same", aten.detach.default, lambda x: x), {"detach": "the same object"}),
    "unwrapped": (
        answering("Unwrapping", aten.detach.default, lambda x: x.payload.detach()),
        {"detach": "loses the class", "parameter": "can't be a parameter"},
    ),
    "no copy": (
        answering("Deaf", aten.copy_.default, lambda x, _: x),
        {"load_state_dict": "'payload'"},
    ),
    "old scale": (
        lambda: formats.FORMATS["int8_function"](torch.randn(64, 256)),
        {"load_state_dict": "'scale'"},
    ),
    "forgetful": (forgetful, {"deepcopy": "'unit'", "torch.save": "'unit'"}),
    "conj": (lambda: Box(torch.randn(3, dtype=torch.complex64)), {"conj": "ignores the conj bit"}),
    "neg": (lambda: Box(torch._neg_view(torch.randn(3))), {"neg": "ignores the neg bit"}),
    "fusion": (curved, {"fusion": "cumsum"}),
}


@pytest.mark.parametrize("name", FAULTY)
def test_each_fault_is_found_and_the_tensor_left_alone(name):
    make, expected = FAULTY[name]
    tensor = make()
    before, findings = describe(tensor), husk.check(tensor)
    assert describe(tensor) == before
    assert {finding.kind for finding in findings} == expected.keys()
    for finding in findings:
        assert expected[finding.kind] in finding.cause
        assert finding.cure


SOUND = {
    "plain": lambda: torch.nn.Parameter(torch.ones(2)),
    "slots": lambda: torch.ones(2).as_subclass(Slotted),
    "box": sound,
    "opaque": lambda: OpaqueBox(torch.randn(3)),
    "bits": lambda: BitAwareBox(torch.randn(3, dtype=torch.complex64).conj()),
    "read-only": lambda: Quantized.from_float(torch.randn(64, 64)),
    **{
        name: lambda make=make: make(torch.randn(64, 256))
        for name, make in formats.FORMATS.items()
        if name != "int8_function"
    },
    **{
        name: lambda name=name: quantized(*LIBRARIES[name][:2])[0].weight
        for name in (
            "intx4",
            "int8",
            "int8_dynamic",
            "float8",
            "nf4",
            "nvfp4",
            "mxfp8",
            "int4_opaque",
        )
    },
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_subclass_has_no_findings(name):
    assert husk.check(SOUND[name]()) == []


def test_the_command(capsys):
    assert main(["check", "test_check:sound"]) == 0
    capsys.readouterr()
    assert main(["check", "test_check:curved", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["kind"] == "fusion"
    assert main(["check", "test_check:absent"]) == 1
    assert "absent" in capsys.readouterr().err

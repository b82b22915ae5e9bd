"""Self-check of the runner: `python -m pytest test_runner.py`."""

import copy
from pathlib import Path

import pytest
import run
import snapshot
import subclasses as sc
import torch
from inputs import instance, randn

CASES = run.discover(Path(__file__).parent)


def verdict(name, tool):
    return dict(run.run({name: CASES[name]}, lambda fn, _: tool(fn)))[name].verdict


def post(change):
    """Return a tool that passes the result of eager through `change`."""
    return lambda fn: lambda *args: change(fn(*args))


def then_on_first_argument(change):
    """Return a tool that runs eager and then applies `change` to the first argument."""

    def tool(fn):
        def call(*args):
            result = fn(*args)
            change(args[0])
            return result

        return call

    return tool


def frozen(fn):
    """A tool that keeps returning its first result."""
    results = []

    def call(*args):
        results.append(fn(*args))
        return copy.deepcopy(results[0])

    return call


def raising(error):
    def call(*args):
        raise error

    return lambda fn: call


def returns_nothing(fn):
    return lambda *args: None


def test_eager_is_all_ok():
    assert run.main(["--tool", "eager"]) == 0


def test_running_python_again_is_not_a_replay():
    cases = {"overrides.len": CASES["overrides.len"]}
    assert dict(run.run(cases, run.eager, require_replay=True))["overrides.len"].verdict == "reran"


def test_wrong_tool_is_flagged_on_every_case(capsys):
    assert run.main(["--tool", f"call:{__name__}.returns_nothing"]) == 1
    assert capsys.readouterr().out.endswith(f"0 ok, 0 reran, 0 refused, {len(CASES)} WRONG\n")


FAULTS = {
    "values": ("overrides.len", post(lambda y: y * 1.01)),
    "dtype": ("overrides.len", post(lambda y: y.double())),
    "shape": ("overrides.len", post(lambda y: y[None])),
    "type": ("overrides.len", post(lambda y: y.as_subclass(torch.Tensor))),
    "conj bit": ("math_bits.bits_on_outputs", post(lambda y: (*y[:2], y[2].resolve_conj()))),
    "neg bit": ("math_bits.neg_bit_input_mutated", post(lambda y: torch._neg_view(-y))),
    "output dict": (
        "torch_function.handler_propagates_attribute",
        post(lambda y: y.as_subclass(type(y))),
    ),
    "inner values": ("aliasing.inner_tensor_mutated_directly", post(lambda y: sc.Box(-y.payload))),
    "identity": ("aliasing.wrapper_inplace", post(lambda y: sc.Box(y.payload))),
    "storage": ("aliasing.wrapper_view_output", post(lambda y: y.clone())),
    "argument dict": (
        "attributes.dict_get_and_set",
        then_on_first_argument(lambda x: delattr(x, "fresh")),
    ),
    "argument slot": (
        "descriptors.slots",
        then_on_first_argument(lambda x: setattr(x, "offset", 4)),
    ),
    "argument data": ("overrides.len", then_on_first_argument(torch.zero_)),
    "rebound inner": (
        "aliasing.wrapper_inplace",
        then_on_first_argument(lambda x: setattr(x, "payload", x.payload.clone())),
    ),
    "frozen input": ("attributes.plain_tensor_shadow_method", frozen),
    "message": ("attributes.readonly_getset_raises", raising(AttributeError("other words"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_single_fault_is_wrong(fault):
    assert verdict(*FAULTS[fault]) == "WRONG"


@pytest.mark.parametrize("name", ["overrides.len", "attributes.readonly_getset_raises"])
def test_foreign_exception_is_refusal(name):
    assert verdict(name, raising(NotImplementedError())) == "refused"


def test_snapshot_runs_no_subclass_code():
    calls = []

    def spy(*args, **kwargs):
        calls.append(args)
        raise AssertionError("an override ran")

    hooks = ["getattribute", "getattr", "len", "bool", "iter", "getitem", "eq", "repr"]
    members = {f"__{hook}__": spy for hook in hooks} | {"shape": property(spy)}
    members |= {"__torch_function__": classmethod(spy), "__torch_dispatch__": classmethod(spy)}
    values = [instance(sc.Bare, note=1), sc.Box(randn())]
    for value in values:
        value.__class__ = type("Spy", (type(value),), members)

    facts = snapshot.Recorder({"values": values}).snapshot({"values": values})
    snapshot.rescale(values, 2.0)
    assert not calls
    assert torch.equal(facts["values[0] <values>"], randn())
    assert torch.equal(facts["values[1].payload <values>"], randn())


def test_cases_leave_shared_classes_alone():
    def state():
        return {
            cls: (dict(vars(cls)), dict(vars(cls).get("table", {})))
            for cls in vars(sc).values()
            if isinstance(cls, type)
        }

    before = state()
    list(run.run(CASES, run.eager))
    assert state() == before

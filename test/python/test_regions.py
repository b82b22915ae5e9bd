"""A function that runs in Python keeps the kernels beneath it."""

import gc
import inspect
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import husk
from husk._calling import compiled
from support import assert_close, quantized_linear, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore::husk.HuskWarning")


def count_products(function, *args):
    """How many products a call leaves to PyTorch."""
    with torch.profiler.profile() as profile:
        result = function(*args)
    return result, sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())


def assert_settles(function, *args):
    fast = husk.jit(function)
    for _ in range(12):
        result, products = count_products(fast, *args)
        assert_close(result, function(*args))
        if not products:
            return
    pytest.fail("its products stay unfused")


class Chatty(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, torch.zeros(())

    def forward(self, x):
        print(time.time(), x.flatten()[:1].tolist())
        self.calls += 1
        result = self.inner(x)
        return getattr(result, "logits", result)


def test_a_llama_that_prints():
    model, tokens = Chatty(tiny_llama()), torch.randint(200, (1, 5))
    report = husk.explain(model, tokens)
    assert (len(report.fused), report.unfused, report.regions) == (15, [], ["inner"])
    assert report.fused[-1].name == "inner.lm_head.weight"
    assert "calls time.time" in report.fallback in report.summary()
    assert model.calls == 0
    assert_settles(model, tokens)


def test_regions_within_regions():
    model = nn.Sequential(quantized_linear(outputs=256), Chatty(quantized_linear()))
    x = torch.randn(3, 256)
    assert husk.explain(model, x).regions == ["0", "1.inner"]
    assert_settles(model, x)


def test_a_product_in_the_function_itself():
    weight, x = quantized_linear().weight, torch.randn(3, 256)

    def function(x):
        return F.linear(x * sum(x[0, :2].tolist()), weight)

    assert [product.name for product in husk.explain(function, x).fused] == ["weight"]
    assert_settles(function, x)


def test_past_the_limit_of_traces(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_TRACES", 2)
    layer, x = quantized_linear(), torch.randn(3, 256)
    fast = husk.jit(lambda x, name: layer(x) * len(name))
    for length in range(1, 7):
        result, products = count_products(fast, x, "a" * length)
        assert_close(result, layer(x) * length)
    assert not products


def test_only_the_calling_thread_has_regions():
    layer, x = quantized_linear(), torch.randn(3, 256)

    @husk.jit
    def function(x):
        with ThreadPoolExecutor() as pool:
            return pool.submit(layer, x).result(), layer(x)

    for _ in range(6):
        (theirs, own), products = count_products(function, x)
        assert torch.equal(theirs, layer(x))
        assert_close(own, theirs)
    assert not products


def test_a_function_that_differentiates_twice():
    layer = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def penalty(x):
        (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    fast, x = husk.jit(penalty), torch.randn(3, requires_grad=True)
    with torch.enable_grad():
        for _ in range(5):
            assert_close(fast(x), penalty(x))


def test_neither_a_model_nor_its_class_is_kept_alive():
    class Model(Chatty):
        pass

    model = Model(quantized_linear())
    model.inner.forward = husk.jit(model.inner.forward)
    model.forward = husk.jit(model.forward)
    for _ in range(5):
        model(torch.randn(3, 256))
    references = [weakref.ref(held) for held in (model, model.inner, Model)]
    del model, Model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_compiled_module_is_the_module():
    layer, seen = nn.Linear(2, 2), []
    layer.register_load_state_dict_post_hook(lambda module, keys: seen.append("load"))
    fast, x = husk.jit(layer), torch.ones(2)
    assert fast.to("cpu") is fast.eval() is fast.float() is fast.requires_grad_() is fast
    outer = nn.Sequential(fast)
    outer.load_state_dict(outer.state_dict())
    outer.apply(seen.append)
    assert seen == ["load", layer, outer]

    plain = layer(x)
    fast.register_forward_hook(lambda module, args, y: y + 1)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 10):
        for call in (fast, fast, layer):
            assert_close(call(x), plain + 11)
        assert_close(fast.forward(x), plain)


def test_a_method_of_a_compiled_module_calls_the_compiled_one():
    model, ids = tiny_llama(), torch.tensor([[3, 9, 4]])
    fast, settings = husk.jit(model), {"max_new_tokens": 4, "do_sample": False}
    expected, plain = count_products(lambda: model.generate(ids, **settings))
    fast.generate(ids, **settings), fast.generate(ids, **settings)
    tokens, left = count_products(lambda: fast.generate(ids, **settings))
    assert torch.equal(tokens, expected)
    assert left == 0 < plain
    assert count_products(lambda: model.generate(ids, **settings))[1] == plain
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)

"""Compiled backward passes give eager's gradients, or say why they can't."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import husk
from formats import TernaryWeight
from husk._base.native import native
from libraries import LIBRARIES, quantized
from random_formats import RandomFormat
from support import (
    BOUNDS,
    FORMATS,
    assert_close,
    error_in_norm,
    quantized_linear,
    retraces,
    tiny_llama,
)

FRONT_ENDS = {"jit": husk.jit, "backend": lambda f, **kw: torch.compile(f, backend="husk", **kw)}
#: Eager has no derivative for these, or gives the input no gradient.
NOT_DIFFERENTIABLE = ("int4_opaque", "mxfp", "int8_dynamic", "intx_dynamic")


@pytest.fixture(autouse=True)
def grad_mode(fresh_state):
    with torch.enable_grad():
        yield


@pytest.fixture(params=FRONT_ENDS)
def compile(request):
    return FRONT_ENDS[request.param]


def make_layer(name):
    if name in FORMATS:
        return quantized_linear(name), torch.float32
    quantize, dtype, _ = LIBRARIES[name]
    with torch.no_grad():
        return quantized(quantize, dtype, outputs=64).requires_grad_(False), dtype


class Block(nn.Module):
    """An adapter beside a quantized layer, behind a trained one."""

    def __init__(self, name="nf4", dropout=0.0):
        super().__init__()
        self.base, dtype = make_layer(name)
        self.first, self.a, self.b = (
            nn.Linear(*sizes, dtype=dtype) for sizes in ((64, 256), (256, 4), (4, 64))
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        hidden = F.silu(self.first(x))
        return x + self.base(hidden) + self.b(self.a(self.dropout(hidden)))


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(*sizes, dtype=dtype, requires_grad=True)


def differentiate(function, x, *others):
    torch.manual_seed(1)
    result = function(x)
    return result, *torch.autograd.grad(result, [x, *others], torch.randn_like(result))


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def assert_same(fast, function, x, *others, bound=None):
    both = zip(differentiate(fast, x, *others), differentiate(function, x, *others), strict=True)
    for actual, expected in both:
        assert actual.dtype == expected.dtype
        assert error_in_norm(actual.detach(), expected.detach()) <= (bound or BOUNDS[x.dtype])


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


def find_backward(result):
    """The programs of the backward pass that has run for `result`."""
    (builds,) = result.grad_fn.gradients.backwards.values()
    return builds


def spy_on_packed_copies(monkeypatch):
    addresses, run = [], native.Executable.run

    def spy(executable, arguments):
        executable.prepare(arguments)
        _, copies = executable.pack(arguments, executable.list_sites())
        addresses.extend(packed.data_ptr() for packed in copies.values())
        return run(executable, arguments)

    monkeypatch.setattr(native.Executable, "run", spy)
    return addresses


@pytest.mark.parametrize(
    "name", [n for n in (*LIBRARIES, *FORMATS) if not n.startswith(NOT_DIFFERENTIABLE)]
)
def test_formats(name, monkeypatch):
    layer, dtype = make_layer(name)
    fast, x = husk.jit(layer), leaf(2, 9, 256, dtype=dtype)
    addresses = spy_on_packed_copies(monkeypatch)
    assert_same(fast, layer, x)
    with saved_tensors() as saved:
        result = fast(x)
    assert not [t for t in saved if t.is_floating_point() and t.numel() >= 64 * 256]
    result.sum().backward()
    assert find_backward(result).report().fused[0].kernel.startswith("transposed")
    # Its backward pass takes the weight apart and rounds its offsets anew.
    copies = 2 if name == "quanto_int4_bfloat16" else 1
    assert len(addresses) >= 2 and len(set(addresses)) <= copies


@pytest.mark.parametrize("name", ["nf4", "int8", "quanto_int4", "gptq_int4", "int8_function"])
def test_models_of_any_size(name, compile):
    block = Block(name)
    fast, dtype = compile(block), block.a.weight.dtype
    for step, rows in enumerate((3, 5, 200, 7)):
        with retraces() as messages:
            bound = 2 * BOUNDS[dtype]
            assert_same(fast, block, leaf(rows, 64, dtype=dtype), *trained(block), bound=bound)
        assert step < 2 or not messages


@pytest.mark.parametrize("seed", range(12))
def test_random_formats(seed):
    with torch.no_grad():
        model = RandomFormat(seed)
    x = leaf(7, model.in_features, dtype=model.dtype)
    result = husk.jit(model)(x)
    tangent = torch.randn_like(result)
    (actual,) = torch.autograd.grad(result, x, tangent)
    (exact,) = torch.autograd.grad(model(x, torch.float64), x, tangent.double())
    assert error_in_norm(actual, exact) <= BOUNDS[model.dtype], model
    assert len(find_backward(result).report().fused) == 1, model


def test_a_quantized_weight_that_requires_a_gradient_gets_eagers():
    quantize, dtype, _ = LIBRARIES["quanto_int8"]
    with torch.no_grad():
        model = quantized(quantize, dtype)
    assert model[0].weight.requires_grad
    assert_same(husk.jit(model), model, leaf(5, 256), *trained(model))


def test_a_trained_scale_is_unfused_and_right():
    codes, scale = torch.randint(-8, 8, (64, 256), dtype=torch.int8), leaf(64, 1)

    def function(x):
        return F.linear(x, codes * scale)

    with pytest.warns(husk.HuskWarning, match="the weight needs a gradient"):
        assert_same(husk.jit(function), function, leaf(3, 256), scale)


@pytest.mark.parametrize("name", ["nf4", "torchao_int4", "torchao_int8", "codebook4"])
def test_autocast(name, compile):
    block = Block(name)

    def under_autocast(function):
        return torch.autocast("cpu")(lambda x: function(x))

    both = under_autocast(compile(block)), under_autocast(block)
    for _ in range(2):
        assert_same(*both, leaf(16, 64), *trained(block), bound=BOUNDS[torch.bfloat16])


def test_accumulation_and_hooks(compile):
    block, batches = Block(), torch.randn(3, 4, 64)
    gradients, calls = [], []
    block.a.weight.register_hook(lambda gradient: calls.append(gradient) or 2 * gradient)
    for function in (block, compile(block)):
        block.zero_grad()
        # Two forward passes are alive at once.
        (function(batches[0]).square().sum() + function(batches[1]).sum()).backward()
        function(batches[2]).exp().mean().backward()
        gradients.append([parameter.grad for parameter in trained(block)])
    assert len(calls) == 4
    for expected, actual in zip(*gradients, strict=True):
        assert_close(actual, expected)


def test_an_input_with_a_history_of_its_own(compile):
    block, calls = Block(), []
    fast = compile(block)

    def around(function):
        def run(x):
            inner = x @ block.first.weight[:64]
            inner.register_hook(calls.append)
            return function(inner)

        return run

    assert_same(around(fast), around(block), leaf(3, 64), *trained(block))
    assert len(calls) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints(compile, is_inside, is_reentrant):
    blocks, x = nn.ModuleList(Block(dropout=0.5) for _ in range(3)), leaf(32, 64)

    def chain(parts):
        def run(x):
            for part in parts:
                x = checkpoint(part, x, use_reentrant=is_reentrant)
            return x

        return run

    def step(function):
        torch.manual_seed(1)
        blocks.zero_grad()
        x.grad = None
        function(x).square().sum().backward()
        return [x.grad, *(parameter.grad for parameter in trained(blocks))]

    fast = compile(chain(blocks)) if is_inside else chain(list(map(compile, blocks)))
    for _ in range(2):
        for actual, expected in zip(step(fast), step(chain(blocks)), strict=True):
            assert_close(actual, expected)
    with saved_tensors() as saved:
        fast(x)
    # Of what is as wide as `hidden`, only dropout's noise is kept.
    assert sum(tensor.shape == (32, 256) for tensor in saved) == 3 * is_inside


def test_cheap_values_are_computed_again():
    layer, x = make_layer("nf4")[0], leaf(8, 256)

    def gated(x):
        return F.silu(layer(x)) * layer(x * 2)

    counts = []
    for function in (gated, husk.jit(gated)):
        with saved_tensors() as saved:
            function(x)
        counts.append(sum(tensor.shape == (8, 64) for tensor in saved))
    assert counts == [3, 2]


def test_outputs_without_a_gradient_add_nothing(compile):
    block, spare = Block(), leaf(64)

    def function(x):
        y = block(x)
        return y.sum(), y / (spare * 0), *y.split(32, 1)

    fast, x = compile(function), leaf(3, 64)
    for chosen in (0, 2, 0):
        actual, expected = (
            torch.autograd.grad(f(x)[chosen].sum(), [x, spare], allow_unused=True)
            for f in (fast, function)
        )
        assert_close(actual[0], expected[0])
        assert actual[1] is None


def test_results_that_are_stored_or_changed_have_gradients():
    block, x = Block(), leaf(2, 3, 64)
    block.base.register_forward_hook(lambda module, _, y: setattr(module, "last", [y * 2]))

    def around(function):
        return lambda x: function(x).relu_() + block.base.last[0]

    fast = husk.jit(block)
    for _ in range(4):
        assert_same(around(fast), around(block), x, *trained(block))
        block.base.last = None


def test_a_write_to_what_is_saved_raises_as_in_eager():
    block, x = Block(), torch.randn(3, 64)
    for function in (lambda x: block(x).exp(), husk.jit(lambda x: block(x).exp())):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            function(x).add_(1).sum().backward()
        loss = function(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_a_write_to_a_weight_between_the_passes_is_an_error():
    layer = quantized_linear("ternary")
    result = husk.jit(layer)(leaf(3, 256))
    layer.weight.scale.mul_(2)
    with pytest.raises(husk.HuskError, match="written to since the forward pass"):
        result.sum().backward()


def test_nothing_outlives_the_backward_pass():
    block = Block()
    fast, x = husk.jit(block), torch.randn(3, 64)
    fast(x)
    gc.disable()
    try:
        x = torch.randn(3, 64)
        reference, loss = weakref.ref(x), fast(x).sum()
        del x
        assert reference() is not None
        loss.backward()
        assert reference() is None
    finally:
        gc.enable()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor, ctx.mask = factor, x > 0
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient.clamp(-0.5, 0.5) * ctx.mask, None


def test_functions_keep_their_own_backward(compile):
    def function(x):
        return Reversed.apply(x * 3, 2.0).sin()

    fast = compile(function)
    for rows in (3, 3, 4, 5):
        assert_same(fast, function, leaf(rows, 8))


def test_a_gradient_through_wrappers_that_the_program_makes():
    other = TwoTensor(torch.randn(4), torch.randn(4))

    class Unwrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, both):
            return both.a + both.b

        @staticmethod
        def backward(ctx, gradient):
            return TwoTensor(gradient, gradient * 2)

    class Wrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return TwoTensor(x.clone(), x.clone())

        @staticmethod
        def backward(ctx, both):
            return both.a - both.b

    def function(x):
        return Unwrap.apply((Wrap.apply(x) * other).tanh())

    fast = husk.jit(function)
    for _ in range(2):
        assert_same(fast, function, leaf(4))


COUNTS = {"calls": 0, "total": torch.zeros(())}


def count_in_python(gradient):
    COUNTS["calls"] += 1


def count_in_a_tensor(gradient):
    COUNTS["total"].add_(1)


def branch(gradient):
    if gradient.sum() > 0:
        gradient.neg()


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (count_in_python, "changes COUNTS"),
        (count_in_a_tensor, "writes to a tensor"),
        (branch, "backward pass needs the value of a tensor"),
    ],
)
def test_a_backward_with_effects_runs_eagerly_and_once(effect, reason):
    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            effect(gradient)
            return gradient * 3

    COUNTS.update(calls=0, total=torch.zeros(()))
    fast, x = husk.jit(lambda x: Noted.apply(x)), leaf(3)
    with pytest.warns(husk.HuskWarning, match=reason) as caught:
        for _ in range(3):
            fast(x).sum().backward()
    assert len(caught) == 1 and x.grad.tolist() == [9, 9, 9]
    assert COUNTS["calls"] + COUNTS["total"] == 3 * (effect is not branch)


def test_a_function_that_changes_the_history_of_an_input_runs_eagerly():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 5

    fast, x = husk.jit(lambda y: Doubled.apply(y).shape), leaf(3)
    with pytest.warns(husk.HuskWarning, match="autograd history of y"):
        for _ in range(2):
            fast(y := x * 1)
            assert torch.autograd.grad(y.sum(), x)[0].tolist() == [5, 5, 5]


def penalty(function, x):
    (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


def test_double_backward(compile):
    block, x = Block("torchao_int4"), leaf(3, 64)
    with pytest.raises(husk.HuskError, match=r"create_graph.*'gradients': 'eager'"):
        penalty(compile(block), x)
    torch._dynamo.reset()
    fast = compile(block, options={"gradients": "eager"})
    with pytest.warns(husk.HuskWarning, match="gradient") as caught:
        for _ in range(2):
            assert_close(penalty(fast, x), penalty(block, x))
    assert len([w for w in caught if w.category is husk.HuskWarning]) == 1

    dense = nn.Sequential(nn.Linear(64, 8), nn.Tanh())
    assert_close(penalty(compile(dense), x), penalty(dense, x))


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, y: (y.retain_grad(), loss.backward()),
        lambda loss, y: (y.register_hook(print), loss.backward()),
        lambda loss, y: torch.autograd.grad(loss + y.sum(), y),
    ],
)
def test_a_gradient_between_results_is_never_silently_missing(ask):
    block = Block()
    fast = husk.jit(lambda x: ((y := block(x)).square().sum(), y))
    with pytest.raises(husk.HuskError, match="one result with respect to another"):
        ask(*fast(torch.randn(3, 64)))
    _, y = fast(torch.randn(3, 64))
    y.retain_grad()
    y.sum().backward()
    assert y.grad.eq(1).all()


def test_batched_gradients_are_refused():
    x = leaf(3, 64)
    result = husk.jit(Block())(x)
    with pytest.raises(husk.HuskError, match="batched"):
        torch.autograd.grad(result, x, torch.ones(2, 3, 64), is_grads_batched=True)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_language_model_with_checkpoints(compile, attention):
    with torch.no_grad():
        model = tiny_llama().train()
    model.set_attn_implementation(attention)
    model.gradient_checkpointing_enable()
    model.model.embed_tokens.requires_grad_(False)
    fast = compile(model)
    for length in (9, 12, 7):
        tokens = torch.randint(200, (2, length))
        actual, expected = (
            torch.autograd.grad(f(tokens, labels=tokens).loss, trained(model))
            for f in (fast, model)
        )
        assert_close(torch.cat(actual), torch.cat(expected))


def test_a_trace_keeps_no_temporaries_of_a_dequantization():
    class Scaled(TernaryWeight):
        def scaled(self, values):
            return values * self.scale

        def dequantize(self):
            return self.scaled(super().dequantize())

    weight = Scaled.from_dense(torch.randn(37, 256))
    gc.collect()
    gc.disable()
    try:
        husk.jit(lambda x: F.linear(x, weight))(torch.randn(3, 256))
        assert not [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (37, 256)]
    finally:
        gc.enable()

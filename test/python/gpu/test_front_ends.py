"""Whole models under `husk.jit` and the backend."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import husk
from cuda_formats import BF16, F16, F32
from device import DEVICE, make, needs_gpu, randint, randn
from support import (
    BOUNDS,
    CACHE,
    assert_accurate,
    assert_close,
    error_in_norm,
    quantized_linear,
    retraces,
    tiny_llama,
)

FRONT_ENDS = {"jit": husk.jit, "backend": lambda function: torch.compile(function, backend="husk")}


def assert_close_logits(actual, expected):
    # Both sides round after every op.
    assert error_in_norm(actual, expected) <= 2 * BOUNDS[expected.dtype]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.short), F16, F32])
def test_a_llama_decodes_as_eager_does(dtype, front_end):
    model = make(tiny_llama, dtype=dtype)
    fast = FRONT_ENDS[front_end](model.forward)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for step, length in enumerate([5, 1, 1, 1, 1, 1]):
        tokens = randint(200, (1, length))
        with retraces() as messages:
            actual = fast(tokens, **{CACHE: caches[0]}).logits
        assert_close_logits(actual, model(tokens, **{CACHE: caches[1]}).logits)
        assert step < 3 or not messages


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_prompts_of_any_length_with_padding(front_end):
    model = make(tiny_llama, dtype=BF16)
    fast = FRONT_ENDS[front_end](model.forward)
    for length in (6, 9, 11, 16, 33, 70):
        tokens = randint(200, (2, length))
        mask = torch.ones_like(tokens)
        mask[0, -3:] = 0
        arguments = {"attention_mask": mask, "use_cache": False}
        with retraces() as messages:
            actual = fast(tokens, **arguments).logits
        assert_close_logits(actual, model(tokens, **arguments).logits)
        assert length != 11 or not messages


def test_generate_gives_eagers_tokens():
    model, prompt = make(tiny_llama), randint(200, (1, 7))
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)
    model.forward = husk.jit(model.forward)
    assert torch.equal(model.generate(prompt, max_new_tokens=8, do_sample=False), expected)


@pytest.mark.short
def test_a_batched_product_takes_any_size():
    def attend(a, b):
        return (a @ b.mT).softmax(-1) @ b

    size = {2: torch.export.Dim("size", min=2)}
    program = husk.export(attend, tuple(randn(2, 1, 3, 5, 8)), None, (size, size))
    assert program.report().specialized is None
    arguments = randn(1, 3, 9, 8), randn(1, 3, 9, 8)
    assert_close(program(*arguments), attend(*arguments))


@needs_gpu
@pytest.mark.parametrize("mask", [None, "causal", "given"])
@pytest.mark.parametrize(
    "kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
)
def test_each_kernel_of_attention_with_repeated_heads(kernel, mask):
    if (kernel, mask) == ("FLASH_ATTENTION", "given"):
        pytest.skip("flash attention takes no mask")

    def attend(query, keys, allowed):
        keys = keys[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)
        heads = F.scaled_dot_product_attention(
            query.transpose(1, 2), keys, keys, allowed, is_causal=mask == "causal"
        )
        return heads.transpose(1, 2).flatten(2)

    fast = husk.jit(attend)
    with sdpa_kernel(getattr(SDPBackend, kernel)), retraces() as messages:
        for length in (12, 20, 21, 40, 64):
            allowed = randn(length, length) > -1 if mask == "given" else None
            arguments = randn(2, length, 8, 64, dtype=BF16), randn(2, 2, length, 64, dtype=BF16)
            assert_close(fast(*arguments, allowed), attend(*arguments, allowed))
    assert not [message for message in messages if "stay fixed" in message]


@pytest.mark.short
def test_every_kind_of_write_to_a_weight_is_seen():
    layer, x = make(quantized_linear, dtype=F16), randn(3, 256, dtype=F16)
    other, fast = make(quantized_linear, dtype=F16), husk.jit(layer)
    for write in (
        lambda: None,
        lambda: layer.weight.scale.mul_(2),
        lambda: layer.weight.qdata.data[3].zero_(),
        lambda: layer.load_state_dict(copy.deepcopy(other.state_dict())),
    ):
        write()
        for _ in range(3):
            assert_accurate(fast(x), layer, x)


@pytest.mark.short
def test_a_write_to_a_mapped_checkpoint_is_seen(tmp_path):
    torch.save(torch.ones(64, 256, dtype=torch.int8), tmp_path / "codes")
    codes, x = torch.load(tmp_path / "codes", mmap=True), randn(3, 256)

    def product(x):
        return x @ (codes.to(x.device) * 0.5).T

    fast = husk.jit(product)
    for row in range(3):
        codes.data[row] = 5
        assert_close(fast(x), product(x))


def test_random_numbers_are_eagers():
    layer, x = make(quantized_linear, dtype=F16), randn(3, 256, dtype=F16)

    def noisy(x):
        return F.dropout(layer(x)) + torch.randn(len(x), 64, device=x.device)

    results = []
    for function in (noisy, husk.jit(noisy)):
        torch.manual_seed(1)
        results.append(torch.cat([function(x[:rows]) for rows in (3, 3, 2, 2)]))
    assert error_in_norm(*results) <= BOUNDS[F16]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operator_with_a_kernel_for_gpus_alone(mode):
    def normalize(x, weight):
        return F.rms_norm(x, [64], weight) + 1

    fast, weight = husk.jit(normalize), randn(64, dtype=BF16)
    with mode():
        for rows in (2, 2, 300, 400):
            x = randn(rows, 64, dtype=BF16)
            assert torch.equal(fast(x, weight), normalize(x, weight))


@needs_gpu
def test_autocast():
    layer, x = make(quantized_linear), randn(3, 256)
    fast = husk.jit(layer)
    with torch.autocast("cuda", BF16):
        for _ in range(2):
            assert_close(fast(x), layer(x))


@needs_gpu
def test_a_model_that_moves_between_the_devices():
    layer, x = quantized_linear(dtype=BF16), torch.randn(3, 256, dtype=BF16)
    fast = husk.jit(layer)
    for device in ("cpu", DEVICE, "cpu", DEVICE):
        layer.to(device)
        assert_accurate(fast(x.to(device)), layer, x.to(device))


@needs_gpu
def test_a_weight_that_stays_on_the_cpu():
    codes, scale = torch.randint(-8, 8, (64, 256), dtype=torch.int8), torch.rand(64, 1).half()

    def offloaded(x):
        return F.linear(x, codes.to(x.device) * scale.to(x.device))

    x = randn(3, 256, dtype=F16)
    assert_close(husk.jit(offloaded)(x), offloaded(x))


@needs_gpu
def test_packing_leaves_the_weight_on_the_gpu(tmp_path):
    layer, x = (
        make(quantized_linear, outputs=4096, inputs=4096, dtype=BF16),
        randn(1, 4096, dtype=BF16),
    )
    program = husk.export(layer, (x,))
    layer.weight.qdata.neg_().clamp_(max=7)
    with torch.profiler.profile() as profile:
        assert_accurate(program(x), layer, x)
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    events = json.loads(path.read_text())["traceEvents"]
    copied = sum(event["args"]["bytes"] for event in events if "Memcpy DtoH" in event["name"])
    assert 0 < copied < layer.weight.qdata.nbytes / 100

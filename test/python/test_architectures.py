"""Mixtures of experts, hybrids and speech, through `husk.jit` and through a saved file."""

import copy
import functools
import warnings

import pytest
import torch
import transformers

import husk
from architectures import (
    DECODERS,
    WITH_ENCODER,
    WITH_EXPERTS,
    create,
    create_quantized,
    draw_source,
)
from checkpoints import command, run_apart
from husk._cli import weights
from husk._cli.quantize import quantize
from husk.testing import simulate
from support import error_in_norm, retraces

pytestmark = pytest.mark.filterwarnings("error::husk.HuskWarning")


def generate(model, source, count=6):
    """Whisper's own `generate` has more to do than this."""
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return transformers.GenerationMixin.generate(model, source, **settings)


def write(append, new, count):
    return [int(new := append(new).argmax(1, keepdim=True)) for _ in range(count)]


def compile_folder(capsys, folder, *flags):
    path = folder / "model.husk"
    result = command(capsys, "compile", folder, "-o", path, "--quantize=int4", *flags)
    assert result["fused"]
    assert not result["unfused"]
    return husk.load(path)


@pytest.mark.parametrize("name", DECODERS | WITH_ENCODER)
def test_twenty_prompt_lengths_take_few_traces(name, sketching):
    model = create_quantized(name)
    twin = copy.deepcopy(model)
    twin.forward = husk.jit(twin.forward)
    with retraces() as messages:
        for length in range(9, 49, 2):
            source = draw_source(name, length)
            assert generate(twin, source).equal(generate(model, source))
    assert len(messages) < 4, messages
    inputs = (
        {"decoder_input_ids": torch.ones(1, 2, dtype=torch.int64)} if name in WITH_ENCODER else {}
    )
    report = husk.explain(model, source, **inputs)
    assert not report.unfused
    routed = [product for product in report.fused if product.kernel.startswith("routed")]
    assert len(routed) == (2 if name == "deepseek_v3" else 4) * (name in WITH_EXPERTS)


@pytest.mark.parametrize("name", [*DECODERS, "mamba"])
def test_a_saved_decoder_writes_eagers_tokens(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(weights, "MIN_DEFERRED", 1024)
    create(name).save_pretrained(tmp_path)
    loaded, model = compile_folder(capsys, tmp_path, "--context=200"), create_quantized(name)
    for length in 1, 7, 150:
        loaded.reset()
        prompt = draw_source(name, length)
        assert write(loaded, prompt, 12) == generate(model, prompt, 12)[0, length:].tolist()
    apart = run_apart(tmp_path / "model.husk", {"input_ids": prompt})["output"]
    assert error_in_norm(apart, model(prompt).logits[:, -1]) < 1e-3


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_in_the_simulator(name, tmp_path, capsys):
    create(name).save_pretrained(tmp_path)
    flags = "--context=16", "--target=cuda:sm_90", "--dtype=float32"
    run = functools.partial(simulate, compile_folder(capsys, tmp_path, *flags))
    new = draw_source(name, 9)
    expected = generate(create_quantized(name), new, 3)[0, 9:].tolist()
    assert write(run, new, 3) == expected


@pytest.mark.parametrize("name", WITH_ENCODER)
def test_an_encoder_decoder_reads_each_token_once(name, tmp_path, capsys):
    create(name).save_pretrained(tmp_path)
    loaded, model = compile_folder(capsys, tmp_path, "--context=32"), create_quantized(name)
    for length in 20, 4:
        loaded["start"](source := draw_source(name, length))
        expected = generate(model, source, 12)
        logits = torch.cat([loaded["append"](token) for token in expected[:, :-1].split(1, 1)])
        assert (
            error_in_norm(logits, model(source, decoder_input_ids=expected[:, :-1]).logits[0])
            < 1e-3
        )
        assert logits.index_fill(1, torch.tensor(1), -torch.inf).argmax(1).equal(expected[0, 1:])
        assert loaded.lengths == [12]


def test_a_window_takes_only_its_own_memory(tmp_path, capsys):
    create("gemma3_text").save_pretrained(tmp_path)
    zeros = compile_folder(capsys, tmp_path, "--context=100")._manifest.zeros
    assert sorted(own.type.shape[2] for own in zeros if len(own.type.shape) == 4) == [
        8,
        8,
        100,
        100,
    ]


@pytest.mark.parametrize("form", ["int4", "int8", "nf4", "fp8"])
@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_experts_are_quantized_and_routers_are_not(name, form):
    dense = create(name)
    quantize(model := copy.deepcopy(dense), form, "float")
    for (path, weight), original in zip(model.named_parameters(), dense.parameters(), strict=True):
        if weight.dim() == 3:
            bound = 0.12 if form.endswith("4") else 0.04
            assert 0 < error_in_norm(weight.dequantize(), original) < bound
        elif "router" in path or ".gate." in path:
            assert weight.equal(original)
    ids = draw_source(name, 5)
    assert error_in_norm(husk.jit(model)(ids).logits, model(ids).logits) < 1e-3
    assert not husk.explain(model, ids).unfused


@pytest.mark.parametrize("way", ["batched_mm", "eager", "backend"])
def test_the_other_ways_in_which_transformers_runs_experts(way):
    model = create_quantized("mixtral")
    if way != "backend":
        model.set_experts_implementation(way)
    compiled = torch.compile(model, backend="husk") if way == "backend" else husk.jit(model)
    with warnings.catch_warnings(action="ignore" if way == "eager" else None):
        for _ in range(4):
            ids = draw_source("mixtral", 6)
            assert error_in_norm(compiled(ids).logits, model(ids).logits) < 1e-3
    report = husk.explain(model, ids)
    assert not report.unfused
    assert len(report.fused) >= 14


def test_a_lora_on_the_attention_gets_eagers_gradients():
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(create("qwen3_moe"), settings).eval()
    for layer in model.modules():
        if hasattr(layer, "gate_up_proj"):
            layer.get_input_embeddings = layer.get_output_embeddings = lambda: None
            quantize(layer, "int4", "float")
    trained, compiled = [p for p in model.parameters() if p.requires_grad], husk.jit(model)
    with torch.enable_grad():
        for _ in range(3):
            ids = draw_source("qwen3_moe", 12)
            expected = torch.autograd.grad(model(ids, labels=ids).loss, trained)
            with torch.profiler.profile() as profile:
                actual = torch.autograd.grad(compiled(ids, labels=ids).loss, trained)
            assert max(map(error_in_norm, actual, expected)) < 1e-3
    assert not any("grouped_mm" in event.name for event in profile.events())

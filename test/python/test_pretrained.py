"""Checkpoints in safetensors stay packed, and give what their own libraries decode."""

import contextlib
import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import husk
from checkpoints import command
from quantized_files import SIZES, WRITERS, compressed, edit_config, save_tensors, write_checkpoint
from support import assert_accurate, assert_close, error_in_norm

IDS = torch.tensor([[5, 9, 44, 7, 23, 61, 8]])
LAYER = "model.layers.0.mlp.down_proj"
#: These libraries round to bfloat16, or add the offset to a product that is not rounded.
_ROUNDED = {"ct_nvfp4": 2**-7, "ct_mxfp4": 0} | {f"mlx{n}": 2**-22 for n in range(2, 9)}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    dense, bits = write_checkpoint(tmp_path, WRITERS[name])
    model = husk.from_pretrained(tmp_path)
    for key in bits:
        weight, expected = model.get_parameter(key), dense.get_parameter(key)
        assert isinstance(weight, husk.formats.PackedTensor) and not weight.requires_grad
        assert error_in_norm(weight.dequantize(), expected) <= _ROUNDED.get(name, 0)

    layer = model.get_submodule(LAYER)
    for place in (contextlib.nullcontext(), husk.testing.simulated_gpu()):
        with place:
            fast = husk.jit(layer)
            for x in (torch.randn(1, 512), torch.randn(9, 512)):
                assert_accurate(fast(x), layer, x)
            (product,) = husk.explain(layer, x).fused
        assert product.bits <= 1.1 * bits[f"{LAYER}.weight"], product
        assert not product.reason, product


@pytest.mark.parametrize("name", ["gptq4_desc_act", "nf4_double", "ct_fp8_blocks", "mlx3"])
def test_whole_models(tmp_path, capsys, name):
    dense, bits = write_checkpoint(tmp_path, WRITERS[name])
    model = husk.from_pretrained(tmp_path)
    assert model.name_or_path == str(tmp_path)
    settings = {"max_new_tokens": 4, "do_sample": False}
    model.forward = husk.jit(model.forward)
    assert model.generate(IDS, **settings).equal(dense.generate(IDS, **settings))
    written = command(capsys, "compile", tmp_path, "-o", tmp_path / "m.husk", "--context", "16")
    assert (written["fused"], written["unfused"]) == (len(bits), 0)
    assert_close(husk.load(tmp_path / "m.husk")(IDS), dense(IDS).logits[:, -1])


@pytest.mark.parametrize(
    ("form", "preset"),
    [
        ("int-quantized", "W8A8"),
        *(("float-quantized", own) for own in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
    ],
)
def test_inputs_are_rounded_as_compressed_tensors_does(tmp_path, form, preset):
    write_checkpoint(tmp_path, compressed(form, preset, keeps_inputs=True))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model, x = husk.from_pretrained(tmp_path), torch.randn(2, 3, 512)
    assert_close(model(IDS).logits, theirs(IDS).logits)
    layer = model.get_submodule(LAYER)
    assert_close(husk.jit(layer)(x), theirs.get_submodule(LAYER)(x))
    report = husk.explain(layer, x)
    assert len(report.fused) == 1 and not report.library_ops, report.library_ops


def test_transposed_layers(tmp_path):
    config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=96)
    dense = transformers.GPT2LMHeadModel(config).eval()
    dense.save_pretrained(tmp_path)
    tensors, (write, settings) = (
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
        WRITERS["gptq4"],
    )
    for prefix in ("transformer.h.0.attn.c_proj.", "transformer.h.0.mlp.c_fc."):
        parts, weight = write(tensors.pop(prefix + "weight").T)
        tensors |= {prefix + end: own for end, own in parts.items()}
        dense.get_parameter(prefix + "weight").copy_(weight.T)
    save_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config=settings)
    model = husk.from_pretrained(tmp_path)
    assert_close(husk.jit(model)(IDS).logits, dense(IDS).logits)
    assert len(husk.explain(model, IDS).fused) == 2


def assert_routed(model, dense):
    """Both weights of the experts are fused, whole."""
    assert_close(husk.jit(model)(IDS).logits, dense(IDS).logits)
    report = husk.explain(model, IDS)
    assert not report.unfused
    assert len([own for own in report.fused if "experts" in own.name]) == 2


@pytest.mark.parametrize("name", ["awq", "gptq4", "gptq4_desc_act", "fp8"])
def test_a_tensor_for_each_expert(tmp_path, name):
    config = transformers.Qwen3MoeConfig(
        **SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128
    )
    dense, _ = write_checkpoint(tmp_path, WRITERS[name], transformers.Qwen3MoeForCausalLM(config))
    model = husk.from_pretrained(tmp_path)
    experts = model.model.layers[0].mlp.experts
    assert all(isinstance(own, husk.formats.PackedTensor) for own in experts.parameters())
    assert_close(model(IDS).logits, dense(IDS).logits)
    assert_routed(model, dense)


def test_mxfp4_experts(tmp_path):
    sizes = SIZES | {"intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2}
    dense = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes)).eval()
    dense.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    names = [name for name in tensors if name.endswith("_proj")]
    for name in names:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    save_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = husk.from_pretrained(tmp_path)
    assert len(names) == 2
    assert all(model.get_parameter(n).dequantize().equal(dense.get_parameter(n)) for n in names)
    assert_routed(model, dense)


def test_gptq_adds_one_to_whole_words_of_zeros():
    ones = torch.ones(1, 8)
    weight = husk.formats.GPTQTensor(
        (8, 8),
        torch.float32,
        qweight=0 * ones.int(),
        qzeros=torch.tensor([[0x2F]], dtype=torch.int32),
        scales=ones,
        g_idx=None,
        bits=4,
        group=8,
        version=1,
    )
    assert weight.dequantize()[:3, 0].tolist() == [0, -4, -1]


def test_shards_and_a_byte_order_mark(tmp_path):
    dense, _ = write_checkpoint(tmp_path, WRITERS["awq"])
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_tensors(tmp_path, {n: t for n, t in tensors.items() if places[n] == shard}, shard)
    (tmp_path / "model.safetensors").unlink()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}), "utf-8-sig")
    assert_close(husk.from_pretrained(tmp_path)(IDS).logits, dense(IDS).logits)

    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(husk.FileError, match=f"{shard.name} is cut short"):
        husk.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(husk.FileError, match=f"lacks the file {shard.name}"):
        husk.from_pretrained(tmp_path)


def test_a_checkpoint_of_floats_and_the_arguments_of_transformers(tmp_path):
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    dense.save_pretrained(tmp_path / "inner")
    model = husk.from_pretrained(tmp_path, subfolder="inner", use_cache=False, dtype=torch.float64)
    assert model.dtype == torch.float64 and not model.config.use_cache
    assert_close(model(IDS).logits.float(), dense(IDS).logits)


def test_no_code_of_the_checkpoint_is_run(tmp_path):
    write_checkpoint(tmp_path, WRITERS["awq"])
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(husk.FileError, match="custom code"):
        husk.from_pretrained(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq4", {"quant_method": "exl3"}, "quant_method is exl3"),
        ("gptq4", {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ("gptq4", {"rotation": "hadamard"}, "rotation is hadamard"),
        ("gptq4", {"bits": 8}, r"qzeros is torch.int32 of .* ask for"),
        ("gptq4", {"group_size": "128"}, "group_size is 128, and a value of type int"),
        ("awq", {"version": "gemv"}, "version is gemv"),
        ("awq", {"group_size": 64}, "qzeros is"),
        ("nf4", {"load_in_8bit": True}, "load_in_8bit is True"),
        ("fp8", {"activation_scheme": "static"}, "activation_scheme is static"),
        ("ct_w4", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("ct_w4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct_w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct_fp8", None, "does not handle: .*weight_scale"),
    ],
)
def test_what_can_not_run_exactly_is_refused(tmp_path, name, changes, message):
    write_checkpoint(tmp_path, WRITERS[name])
    edit_config(tmp_path, quantization_config=changes and WRITERS[name][1] | changes)
    with pytest.raises(husk.FileError, match=message):
        husk.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "end", "value", "message"),
    [
        ("gptq4_desc_act", "g_idx", None, "lacks the tensor .*g_idx"),
        ("gptq4", "g_idx", torch.full((512,), 4, dtype=torch.int32), "names a group"),
        ("gptq4", "bias", torch.ones(256), "does not handle: .*bias"),
        ("fp8", "weight_scale_inv", None, "lacks the tensors that scale it"),
        ("fp8", "input_scale", torch.ones(1), "does not handle: .*input_scale"),
    ],
)
def test_wrong_tensors_are_refused(tmp_path, name, end, value, message):
    write_checkpoint(tmp_path, WRITERS[name])
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors") | {
        f"{LAYER}.{end}": value
    }
    save_tensors(tmp_path, {key: own for key, own in tensors.items() if own is not None})
    with pytest.raises(husk.FileError, match=message):
        husk.from_pretrained(tmp_path)

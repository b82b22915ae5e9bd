"""GGUF's types decode as the `gguf` package has it, and its files run as their models do."""

import contextlib
import copy
import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import husk
from checkpoints import command
from gguf_files import ARCHITECTURES, make_blocks, write_file, write_model
from husk._checkpoints.gguf_tokenizer import describe_tokenizer
from support import assert_accurate, assert_close, error_in_norm, linear

KINDS = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
IDS = torch.tensor([[5, 9, 44, 7, 23, 61, 8, 90, 12]])


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", KINDS)
def test_types(tmp_path, kind, place):
    blocks = make_blocks(kind, 128, 1024)
    path = write_file(tmp_path / "w.gguf", "llama", {}, {"w": (blocks, kind)})
    weight = husk.formats.read_gguf(path)["w"]
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert np.array_equal(weight.dequantize().numpy(), expected)

    layer = linear(weight)
    with husk.testing.simulated_gpu() if place == "cuda" else contextlib.nullcontext():
        fast = husk.jit(layer)
        for x in (torch.randn(1, 1024), torch.randn(9, 1024)):
            assert_accurate(fast(x), layer, x)
        (product,) = husk.explain(layer, x).fused
    # One has five codes in a byte.
    assert product.bits <= (1.1 if kind == "TQ1_0" else 1.05) * 8 * blocks.size / expected.size, (
        product
    )


def test_plain_types_and_the_order_of_sizes(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    brain = gguf.quantize(values, gguf.GGMLQuantizationType.BF16), "BF16"
    tensors = {"single": values, "half": values.astype(np.float16), "brain": brain}
    read = husk.formats.read_gguf(write_file(tmp_path / "w.gguf", "llama", {}, tensors))
    assert [own.dtype for own in read.values()] == [torch.float32, torch.float16, torch.bfloat16]
    assert all(np.array_equal(own.float().numpy(), values) for own in read.values())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(tmp_path, architecture):
    dense = write_model(tmp_path / "m.gguf", architecture)
    model = husk.from_pretrained(tmp_path, gguf_file="m.gguf")
    assert type(model) is type(dense)
    matrices = [p for name, p in model.named_parameters() if p.dim() > 1 and ".gate." not in name]
    assert all(isinstance(own, husk.formats.PackedTensor) for own in matrices)
    assert_close(model(IDS).logits, dense(IDS).logits)
    assert error_in_norm(husk.jit(model)(IDS).logits, dense(IDS).logits) < 1e-3
    assert not husk.explain(model, IDS).unfused or "moe" in architecture


def test_scaled_rotations(tmp_path):
    rotation = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    rotation |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    plain = write_model(tmp_path / "m.gguf", "llama")
    dense = write_model(tmp_path / "m.gguf", "llama", sizes={"rope_parameters": rotation})
    divisors = plain.model.rotary_emb.inv_freq / dense.model.rotary_emb.inv_freq
    write_model(tmp_path / "m.gguf", "llama", extra={"rope_freqs.weight": divisors.numpy()})
    assert_close(husk.from_pretrained(tmp_path / "m.gguf")(IDS).logits, dense(IDS).logits)

    for kind in ("linear", "yarn"):
        rotation = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
        changes = {"llama.rope.scaling.type": kind, "llama.rope.scaling.factor": 4.0}
        path = tmp_path / f"{kind}.gguf"
        dense = write_model(path, "llama", changes=changes, sizes={"rope_parameters": rotation})
        assert_close(husk.from_pretrained(path)(IDS).logits, dense(IDS).logits)


def test_shards(tmp_path):
    dense = write_model(tmp_path / "m.gguf", "llama", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    for path in (first, second):
        assert_close(husk.from_pretrained(path)(IDS).logits, dense(IDS).logits)
    second.unlink()
    with pytest.raises(husk.FileError, match=f"{second.name} is missing"):
        husk.from_pretrained(first)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_the_commands(tmp_path, capsys, architecture):
    dense = write_model(tmp_path / "m.gguf", architecture, "Q4_1")
    written = command(capsys, "compile", tmp_path / "m.gguf", "-o", tmp_path / "m.husk")
    assert written["fused"] and not written["unfused"]
    assert error_in_norm(husk.load(tmp_path / "m.husk")(IDS), dense(IDS).logits[:, -1]) < 1e-3

    reply = command(capsys, "generate", tmp_path / "m.husk", "w3 w17", "-n", "5")
    tokens = gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.tokens"].contents()
    prompt = torch.tensor(
        [[tokens.index(f"▁{word}") for word in ("user", "w3", "w17", "assistant")]]
    )
    settings = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 1}
    expected = dense.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    assert reply["tokens"] == expected[0, 4:].tolist()


def test_experts_generate_in_another_process(tmp_path, capsys):
    write_model(tmp_path / "m.gguf", "qwen3moe")
    assert not command(capsys, "compile", tmp_path / "m.gguf", "-o", tmp_path / "m.husk")["unfused"]
    arguments = ["generate", str(tmp_path / "m.husk"), "w3", "-n", "3"]
    apart = subprocess.check_output([sys.executable, "-m", "husk", *arguments, "--json"])
    assert json.loads(apart)["tokens"] == command(capsys, *arguments)["tokens"]


def test_a_model_can_be_cast_copied_and_saved(tmp_path):
    dense = write_model(tmp_path / "m.gguf", "llama", "Q5_1")
    model = copy.deepcopy(husk.from_pretrained(tmp_path / "m.gguf", dtype="bfloat16"))
    assert model(IDS).logits.dtype == torch.bfloat16
    assert model.to("meta").lm_head.weight.blocks.is_meta

    husk.save_state(husk.from_pretrained(tmp_path / "m.gguf").state_dict(), tmp_path / "state")
    other = transformers.AutoModelForCausalLM.from_config(dense.config).requires_grad_(False)
    other.load_state_dict(husk.load_state(tmp_path / "state"), assign=True)
    assert other.lm_head.weight.kind == "Q5_1"
    assert_close(other(IDS).logits, dense(IDS).logits)
    with pytest.raises(NotImplementedError, match="is packed"):
        other.lm_head.weight.mul_(2)
    with pytest.raises(NotImplementedError, match="is packed"):
        other.lm_head.weight.data = dense.lm_head.weight * 2
    other.lm_head.weight.data = other.model.embed_tokens.weight.data
    assert other.lm_head.weight.dequantize().equal(dense.model.embed_tokens.weight)


def test_inference_mode(tmp_path):
    dense = write_model(tmp_path / "m.gguf", "qwen3")
    before = husk.from_pretrained(tmp_path / "m.gguf")
    with torch.inference_mode():
        assert before.lm_head.weight.t().dequantize().equal(dense.lm_head.weight.T)
        for model in (before, husk.from_pretrained(tmp_path / "m.gguf")):
            assert error_in_norm(husk.jit(model)(IDS).logits, dense(IDS).logits) < 1e-3
            assert not husk.explain(model, IDS).unfused


def test_words_are_cut_by_the_pattern_that_the_file_names():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, "12", "123", "1234", "Ġa", "Ġab", "<s>"]
    settings = {"model": "gpt2", "tokens": tokens, "merges": ["1 2", "12 3", "123 4", "Ġ a"]}
    settings |= {"token_type": [1] * (len(tokens) - 1) + [3], "bos_token_id": len(tokens) - 1}

    def cut(pattern):
        metadata = {f"tokenizer.ggml.{k}": v for k, v in (settings | {"pre": pattern}).items()}
        tokenizer = tokenizers.Tokenizer.from_str(describe_tokenizer(metadata)["json"])
        return [tokens[number] for number in tokenizer.encode("1234 ab<s>").ids]

    assert cut("llama-bpe") == ["<s>", "123", "4", "Ġab", "<s>"]
    assert cut("qwen2") == cut("smollm") == [*"1234", "Ġa", "b", "<s>"]
    assert cut("gpt-2") == ["1234", "Ġa", "b", "<s>"]


REFUSED = {
    "general.architecture is mamba": {"changes": {"general.architecture": "mamba"}},
    "llama.attention.clamp_kqv is 8": {"changes": {"llama.attention.clamp_kqv": 8.0}},
    "llama.rope.scaling.type is longrope": {"changes": {"llama.rope.scaling.type": "longrope"}},
    "llama.rope.dimension_count is 8": {"changes": {"llama.rope.dimension_count": 8}},
    "lacks the setting llama.block_count": {"changes": {"llama.block_count": None}},
    "claims 1000000000 layers": {"changes": {"llama.block_count": 10**9}},
    "claims .* weights": {"changes": {"llama.feed_forward_length": 10**9}},
    "model.layers.2": {"changes": {"llama.block_count": 3}},
    "blk.0.attn_sinks.weight": {"extra": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}},
    "q_norm": {"extra": {"blk.0.attn_q_norm.weight": np.zeros(16, np.float32)}},
    "odd has the type Q8_K": {"extra": {"odd": (np.zeros((1, 292), np.uint8), "Q8_K")}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_can_not_run_exactly_is_refused(tmp_path, message):
    write_model(tmp_path / "m.gguf", "llama", **REFUSED[message])
    with pytest.raises(husk.FileError, match=message):
        husk.from_pretrained(tmp_path / "m.gguf")


def test_damaged_files(tmp_path):
    write_model(path := tmp_path / "m.gguf", "llama")
    whole = path.read_bytes()
    listed = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    damaged = [whole[:size] for size in (0, 3, 20, listed + 30, len(whole) // 2, len(whole) - 40)]
    for place in (8, 16, 24, listed, listed + 8):
        damaged += [
            whole[:place] + struct.pack("<Q", n) + whole[place + 8 :] for n in (2**40, 2**64 - 1)
        ]
    for data in [*damaged, json.dumps({"error": "not found"}).encode()]:
        path.write_bytes(data)
        with pytest.raises(husk.FileError, match=r"m\.gguf can't be read as a GGUF file"):
            husk.from_pretrained(path)

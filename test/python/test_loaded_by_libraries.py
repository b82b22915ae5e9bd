"""Layers that quantization libraries make themselves are fused, and keep their numbers."""

import copy

import aqlm
import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from gguf import GGMLQuantizationType
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from torch import nn

import husk
from gguf_files import make_blocks
from quantized_files import WRITERS, write_checkpoint
from support import error_in_norm, retraces


def of_bitsandbytes(kind, is_nested, dtype=torch.float32):
    layer = bnb.nn.Linear4bit(
        512, 64, compute_dtype=dtype, compress_statistics=is_nested, quant_type=kind
    )
    return layer.to(dtype).to("cpu")


def of_hqq(bits, axis=1):
    config = BaseQuantizeConfig(nbits=bits, group_size=64, axis=axis)
    return HQQLinear(nn.Linear(512, 64), config, compute_dtype=torch.float32, device="cpu")


def of_aqlm(books, bits):
    layer = aqlm.QuantizedLinear(512, 64, 8, 1, books, bits, dtype=torch.float32)
    for weight in (layer.codebooks, layer.scales, layer.bias):
        weight.normal_()
    layer.codes.random_(-(2 ** (bits - 1)), 2 ** (bits - 1))
    return layer


def of_diffusers(kind):
    layer = GGUFLinear(512, 64, compute_dtype=torch.float32)
    blocks = torch.from_numpy(make_blocks(kind, 64, 512))
    layer.weight = GGUFParameter(blocks, quant_type=GGMLQuantizationType[kind])
    return layer


LAYERS = {
    "nf4": lambda: of_bitsandbytes("nf4", True),
    "fp4": lambda: of_bitsandbytes("fp4", False),
    "nf4 in training": lambda: of_bitsandbytes("nf4", True, torch.bfloat16),
    **{f"hqq{bits}": lambda bits=bits: of_hqq(bits) for bits in (2, 3, 4)},
    "hqq along outputs": lambda: of_hqq(4, 0),
    "aqlm 1x16": lambda: of_aqlm(1, 16),
    "aqlm 2x7": lambda: of_aqlm(2, 7),
    **{kind: lambda kind=kind: of_diffusers(kind) for kind in ("Q4_K", "Q6_K", "Q8_0")},
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    layer = LAYERS[name]().train("training" in name)
    x = torch.randn(2, 5, 512, dtype=torch.bfloat16 if "training" in name else torch.float32)
    expected = layer(x)
    for fast in (husk.jit(layer), torch.compile(layer, backend="husk")):
        for _ in range(2):
            assert error_in_norm(fast(x), expected) < 1e-2
    report = husk.explain(layer, x)
    assert report.fused and not report.unfused, report


def test_a_model_that_transformers_loads(tmp_path):
    _, bits = write_checkpoint(tmp_path, WRITERS["nf4_double"])
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(9)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    fast = husk.jit(model)
    for _ in range(3):
        assert error_in_norm(fast(ids).logits, expected) < 2e-2
    assert len(husk.explain(model, ids).fused) == len(bits)


def train(model, folder):
    """Gives the loss of each step."""
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.randint(96, (2, length), generator=generator) for length in (9, 14, 11, 23, 6, 17)
    ]
    settings = {"per_device_train_batch_size": 1, "logging_steps": 1, "num_train_epochs": 1}
    settings |= {"bf16": True, "use_cpu": True, "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(
        folder, learning_rate=3e-3, save_strategy="no", **settings
    )
    trainer = transformers.Trainer(
        model, arguments, lambda own: own[0], [{"input_ids": own, "labels": own} for own in rows]
    )
    with torch.enable_grad():
        trainer.train()
    return torch.tensor([step["loss"] for step in trainer.state.log_history[:-1]])


@pytest.mark.parametrize(
    "load", [transformers.AutoModelForCausalLM.from_pretrained, husk.from_pretrained]
)
def test_qlora(tmp_path, load):
    _, bits = write_checkpoint(tmp_path, WRITERS["nf4_double"])
    model = peft.prepare_model_for_kbit_training(load(tmp_path))
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    expected = train(copy.deepcopy(model), tmp_path / "eager")
    fast = husk.jit(model)
    with retraces() as again:
        losses = train(fast, tmp_path / "fast")
    assert error_in_norm(losses, expected) < 1e-2
    assert len(again) < 3, again
    ids = torch.arange(9)[None]
    with torch.enable_grad(), torch.autocast("cpu"):
        report = husk.explain(model, input_ids=ids, labels=ids)
    assert len(report.fused) >= len(bits) and not report.unfused, report

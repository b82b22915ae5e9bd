"""Converts models with llama.cpp's own tools, and compares Husk with llama.cpp on the files."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import sentencepiece
import tokenizers
import torch
import transformers

import husk
from bench import llama
from bench.models import DEFAULT_MODEL
from environment import ROOT
from husk._checkpoints.gguf_tokenizer import describe_tokenizer
from husk._checkpoints.settings import RefusalError
from husk.formats._gguf_file import read_contents

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "head_dim": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_ROTATION = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_ROTATION |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 8}
_SEEDED: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "gemma3_text": _GEMMA,
    "gemma2": _GEMMA,
    "qwen2": {},
    "llama": {"rope_parameters": _ROTATION},
    "granite": {"attention_multiplier": 0.25, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "qwen3_moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
    "olmoe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 4,
        "eos_token_id": 2,
    },
}
_ODD = [
    "  two  spaces\n\n\ttab ",
    "I'LL we'd 1234567 3.14",
    "Grüße, 世界 🦙 नमस्ते",
    "a<|im_end|>b<s> c</s>",
]


def list_texts() -> list[str]:
    pages = [path.read_text() for path in sorted((ROOT / "docs").glob("*.md"))]
    return [*_ODD, *(part for page in pages for part in page.split("\n\n"))]


def count_other_tokens(path: Path, described: dict[str, Any]) -> int:
    """The texts that llama.cpp cuts in another way."""
    ours, theirs = tokenizers.Tokenizer.from_str(described["json"]), llama.Vocabulary(path)
    return sum(ours.encode(text).ids != theirs.encode(text) for text in list_texts())


def write_seeded(kind: str, folder: Path, real: Path) -> Path:
    folder.mkdir()
    # transformers would give Qwen2 a pattern that the converter does not know with these words.
    if has_pieces := kind.startswith(("gemma", "qwen2")):
        with (folder / "tokenizer.model").open("wb") as file:
            settings: dict[str, Any] = {
                "vocab_size": 1024,
                "model_type": "bpe",
                "byte_fallback": True,
            }
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(list_texts()), model_writer=file, minloglevel=2, **settings
            )
    else:
        transformers.AutoTokenizer.from_pretrained(real).save_pretrained(folder)
    count = 1024 if has_pieces else 49152
    config = transformers.AutoConfig.for_model(kind, vocab_size=count, **_SIZES | _SEEDED[kind])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.dim() == 1 else 0.04)
    model.save_pretrained(folder)
    return folder


def judge(source: Path, folder: Path) -> Iterator[tuple[str, bool]]:
    def measure(actual: torch.Tensor, expected: torch.Tensor) -> float:
        return float((actual - expected).norm() / expected.norm())

    floats, saved = folder / "f32.gguf", folder / "model.husk"
    llama.convert(source, floats)
    ids = torch.arange(40)[None] * 23 + 10
    original = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    error = measure(husk.from_pretrained(floats)(ids).logits, original(ids).logits)
    yield f"F32: off the original by {error:.1e}", error < 1e-4
    for kind in ("Q4_K_M", "Q8_0"):
        llama.quantize(floats, path := folder / f"{kind}.gguf", torch.get_num_threads(), kind)
        command: list[Any] = [sys.executable, "-m", "husk"]
        subprocess.run([*command, "compile", path, "-o", saved, "--context=128"], check=True)
        program, dense = husk.load(saved), husk.from_pretrained(path)
        for weight in dense.parameters():
            torch.utils.swap_tensors(weight, torch.nn.Parameter(weight * 1))
        logits, peer = program(ids)[0], llama.Llama(path, 128, 2)
        peer.append(ids[0].tolist())
        errors = (
            measure(logits, dense(ids).logits[0, -1]),
            measure(logits, peer.get_logits(len(logits))),
        )
        others = count_other_tokens(path, json.loads(program.attachments["model"])["tokenizer"])
        asked = [
            *command,
            "generate",
            saved,
            "Name a colour.",
            "-n",
            "12",
            "--temperature=0",
            "--json",
        ]
        reply = json.loads(subprocess.run(asked, check=True, capture_output=True).stdout)["text"]
        yield (
            f"{kind}: off the dense decoding by {errors[0]:.1e}, and llama.cpp by {errors[1]:.1e}; "
            f"{others} texts with other tokens; {reply!r}",
            errors[0] < 1e-3 and errors[1] < 0.15 and not others,
        )


def judge_vocabularies() -> Iterator[tuple[str, bool]]:
    for path in sorted(llama.find_source().glob("models/ggml-vocab-*.gguf")):
        try:
            others = count_other_tokens(path, describe_tokenizer(read_contents(path).metadata))
            yield f"{path.name}: {others} texts with other tokens", not others
        except RefusalError as error:
            yield f"{path.name}: refused, since {str(error)[:50]}", True


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev sweep gguf", description=__doc__)
    names = ["vocabularies", DEFAULT_MODEL, *_SEEDED]
    parser.add_argument("names", nargs="*", default=names, help=f"(default: {' '.join(names)})")
    chosen, faults = parser.parse_args().names, 0
    transformers.logging.disable_progress_bar()
    patterns = ["*.json", "*.txt", "model.safetensors"]
    real = Path(huggingface_hub.snapshot_download(DEFAULT_MODEL, allow_patterns=patterns))
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            source = write_seeded(name, Path(folder, "source"), real) if name in _SEEDED else real
            verdicts = judge_vocabularies() if name == names[0] else judge(source, Path(folder))
            for text, is_right in verdicts:
                print(f"{name} {text}" + " WRONG" * (not is_right), flush=True)
                faults += not is_right
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()

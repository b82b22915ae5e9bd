"""Quantizes a language model to int4, and generates text with eager PyTorch and with Husk."""

import argparse
import collections
import sys
import time
from typing import Any

import torch
import transformers

import husk
from bench.models import DEFAULT_MODEL, GROUP, quantize_int4, seeded_llama


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer, which is None for the seeded model."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        is_seq2seq = config.is_encoder_decoder
        kind = (
            transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
        )
        model = kind.from_pretrained(name, dtype=torch.float32).eval()
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        problem = f"Can't get {name}: {str(error).splitlines()[0]}"
    if name != DEFAULT_MODEL:
        sys.exit(problem)
    print(f"{problem}\nWith no model hub, this uses a seeded model of the same shape.")
    return seeded_llama(), None


def encode(tokenizer: Any, prompt: str) -> dict[str, torch.Tensor]:
    if tokenizer is None:
        ids = torch.tensor([list(prompt.encode()) or [0]])
    elif tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )["input_ids"]
    else:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def generate(
    model: Any, tokenizer: Any, inputs: dict[str, torch.Tensor], count: int
) -> tuple[str, float]:
    """The text, and the seconds that it took."""
    start = time.perf_counter()
    ids = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    seconds = time.perf_counter() - start
    new = ids[0, -count:]
    return tokenizer.decode(new, skip_special_tokens=True) if tokenizer else str(
        new.tolist()
    ), seconds


def print_fusion(report: husk.Report) -> None:
    print(f"\n{report.summary()}")
    results = collections.Counter(
        (product.shape, product.format or f"unfused: {product.reason}")
        for product in (*report.fused, *report.unfused)
    )
    for ((rows, columns), result), count in results.items():
        print(f"  {count:4} of {rows:6} x {columns:<5} {result}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev demo", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    transformers.logging.set_verbosity_error()
    model, tokenizer = load(arguments.model)
    quantize_int4(model)
    print(f"{arguments.model} in int4, groups of {GROUP}, on {torch.get_num_threads()} threads")

    inputs = encode(tokenizer, arguments.prompt)
    one_pass = dict(inputs)
    if model.config.is_encoder_decoder:
        one_pass["decoder_input_ids"] = inputs["input_ids"].clone()
    print_fusion(husk.explain(model, **one_pass))
    expected = model(**one_pass).logits
    text, eager = generate(model, tokenizer, inputs, arguments.tokens)
    print(f"\neager: {eager / arguments.tokens * 1e3:.1f} ms a token\n  {text}", flush=True)

    # `generate` calls an encoder by itself, and not through the model's forward.
    for module in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        module.forward = torch.compile(module.forward, backend="husk")
    print("\nCompiling for the prompt, the first token and all later ones...", flush=True)
    _, cold = generate(model, tokenizer, inputs, arguments.tokens)
    text, warm = generate(model, tokenizer, inputs, arguments.tokens)
    print(
        f"Husk: {warm / arguments.tokens * 1e3:.1f} ms a token, {eager / warm:.1f}x eager, "
        f"after {cold - warm:.0f} s of compiling\n  {text}",
        flush=True,
    )
    error = (model(**one_pass).logits - expected).norm() / expected.norm()
    print(f"\nThe logits differ from eager's by {error:.1e} in norm.")


if __name__ == "__main__":
    main()

"""Quantizes a language model to int4, and generates text with eager PyTorch and with Husk."""

import argparse
import collections
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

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


class Run(NamedTuple):
    text: str
    seconds: float
    #: Those of the first new token.
    logits: torch.Tensor


def generate(model: Any, tokenizer: Any, inputs: dict[str, torch.Tensor], count: int) -> Run:
    start = time.perf_counter()
    output = model.generate(
        **inputs,
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new = output.sequences[0, -count:].tolist()
    seconds = time.perf_counter() - start
    text = tokenizer.decode(new, skip_special_tokens=True) if tokenizer else str(new)
    return Run(text, seconds, output.logits[0])


def print_fusion(report: husk.Report) -> None:
    print(f"\n{report.summary()}")
    results = collections.Counter(
        (product.shape, product.format or f"unfused: {product.reason}")
        for product in (*report.fused, *report.unfused)
    )
    for ((rows, columns), result), count in results.items():
        print(f"  {count:4} of {rows:6} x {columns:<5} {result}")


def compare(arguments: argparse.Namespace) -> dict[str, Any]:
    device, count = "cpu" if arguments.simulate else arguments.device, arguments.tokens
    model, tokenizer = load(arguments.model)
    quantize_int4(model.to(device))
    place = f"{torch.get_num_threads()} threads"
    if arguments.device == "cuda":
        place = "a simulated GPU" if arguments.simulate else torch.cuda.get_device_name()
    print(f"{arguments.model} in int4, groups of {GROUP}, on {place}")

    inputs = {name: ids.to(device) for name, ids in encode(tokenizer, arguments.prompt).items()}
    one_pass = dict(inputs)
    if model.config.is_encoder_decoder:
        one_pass["decoder_input_ids"] = inputs["input_ids"].clone()
    print_fusion(husk.explain(model, **one_pass))
    if device == "cuda":
        generate(model, tokenizer, inputs, 2)  # PyTorch loads its kernels.
    eager = generate(model, tokenizer, inputs, count)
    print(f"\neager: {eager.seconds / count * 1e3:.1f} ms a token\n  {eager.text}", flush=True)

    # `generate` calls an encoder by itself, and not through the model's forward.
    for module in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        module.forward = husk.jit(module.forward)
    print("\nCompiling for the prompt and for the tokens after it...", flush=True)
    cold = warm = generate(model, tokenizer, inputs, count)
    if arguments.simulate:
        print(f"Husk, in the simulator: {cold.seconds:.0f} s in all\n  {cold.text}")
    else:
        warm = generate(model, tokenizer, inputs, count)
        print(
            f"Husk: {warm.seconds / count * 1e3:.1f} ms a token, "
            f"{eager.seconds / warm.seconds:.1f}x eager, "
            f"after {cold.seconds - warm.seconds:.0f} s of compiling\n  {warm.text}"
        )
    error = float((warm.logits - eager.logits).norm() / eager.logits.norm())
    print(f"\nThe logits differ from eager's by {error:.1e} in norm.")
    runs = {"eager": eager, "husk": warm}
    results = {name: {"text": run.text, "seconds": run.seconds} for name, run in runs.items()}
    return {"place": place, "tokens": count, "error": error, **results}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev demo", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument(
        "--tokens", type=int, help="how many to generate (default: 40, or 2 simulated)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="(default: cpu)")
    parser.add_argument("--simulate", action="store_true", help="run the CUDA kernels on the CPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    arguments.device = arguments.device or ("cuda" if arguments.simulate else "cpu")
    if arguments.tokens is None:
        arguments.tokens = 2 if arguments.simulate else 40
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if arguments.simulate and arguments.device != "cuda":
        parser.error("--simulate is for --device cuda")
    if arguments.device == "cuda" and not (arguments.simulate or torch.cuda.is_available()):
        sys.exit(
            "PyTorch finds no GPU here. To run a few tokens through the CUDA kernels on the CPU, "
            "pass --simulate."
        )

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    simulation = husk.testing.simulated_gpu() if arguments.simulate else contextlib.nullcontext()
    with torch.no_grad(), simulation:
        results = compare(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

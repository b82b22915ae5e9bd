"""`husk generate`."""

import argparse
import importlib
import io
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers

import husk
from husk._calling.simulation import is_simulating
from husk._cli import print_result
from husk._cli.sampling import Sampler, choose_settings, make_sampler
from husk.errors import HuskError

#: The most tokens of a prompt in one call, which bounds its memory.
PROMPT_CHUNK = 512


def run(arguments: argparse.Namespace) -> int:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    program = _load(arguments)
    about = json.loads(program.attachments.get("model", b"{}"))
    if about.get("kind") not in ("decoder", "encoder-decoder"):
        raise HuskError(f"{arguments.file} is not what `husk compile` makes of a language model")
    if not about["tokenizer"]:
        raise HuskError(f"{arguments.file} has no tokenizer; compile a folder that has one")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(about["tokenizer"]["json"]),
        **about["tokenizer"]["settings"],
    )
    prompt = _tokenize(tokenizer, arguments)
    if not 0 < len(prompt) < about["context"]:
        raise HuskError(
            f"the prompt has {len(prompt)} tokens, and must have from 1 to {about['context'] - 1}; "
            "`husk compile --context` sets that limit"
        )

    first = len(prompt) if about["kind"] == "decoder" else 1
    settings = choose_settings(about.get("generation", {}), arguments, first)
    sample = make_sampler(settings, arguments.seed, prompt, first, about["ends"])
    stops = settings.get("stop_strings") or []
    stops = [stops] if isinstance(stops, str) else stops
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    written: list[int] = []
    times, reason = [time.perf_counter()], "context"
    for token in _generate(program, about, prompt, sample):
        times.append(time.perf_counter())
        written.append(token)
        if not arguments.json:
            streamer.put(torch.tensor([token]))
        text = tokenizer.decode(written) if stops else ""
        has_ended = token in about["ends"] or any(stop in text for stop in stops)
        if has_ended or len(written) == settings["max_new_tokens"]:
            reason = "end" if has_ended else "max_tokens"
            break

    speed = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
    if arguments.json:
        fields = {"text": tokenizer.decode(written, skip_special_tokens=True), "tokens": written}
        fields |= {"stop": reason, "prompt_tokens": len(prompt)}
        fields |= {"prompt_seconds": times[1] - times[0], "tokens_per_second": speed}
        print_result(arguments, fields, "")
        return 0
    streamer.end()
    if reason == "context":
        print(f"husk: the context of {about['context']} tokens is full", file=sys.stderr)
    if speed and sys.stderr.isatty():
        print(f"{len(written)} tokens, {speed:.0f} a second", file=sys.stderr)
    return 0


def _load(arguments: argparse.Namespace) -> husk.LoadedProgram:
    try:
        return husk.load(arguments.file, mmap=arguments.mmap)
    except husk.FileError:
        # Experts run through an operator of this module, which takes seconds to import.
        importlib.import_module("transformers.integrations.moe")
        return husk.load(arguments.file, mmap=arguments.mmap)


def _read_prompt() -> str:
    """Without what an editor adds: a byte order mark, and a line end after the last line."""
    try:
        text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise HuskError(f"the prompt on standard input is not UTF-8: {error}") from None
    if "\0" in text:
        raise HuskError("the prompt on standard input has a null character; save it as UTF-8")
    return text.removesuffix("\n")


def _tokenize(tokenizer: Any, arguments: argparse.Namespace) -> list[int]:
    text = _read_prompt() if arguments.prompt == "-" else arguments.prompt
    text = text.encode(errors="replace").decode()
    if arguments.raw or not tokenizer.chat_template:
        if arguments.system:
            raise HuskError("--system needs a chat template")
        return list(tokenizer(text)["input_ids"])
    messages = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    messages.append({"role": "user", "content": text})
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def _generate(
    program: husk.LoadedProgram,
    about: dict[str, Any],
    prompt: list[int],
    sample: Sampler,
) -> Iterator[int]:
    device = "cpu" if program.target == "cpu" or is_simulating() else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise husk.DeviceError(f"the program is for {program.target}, and PyTorch finds no GPU")

    def as_ids(tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=device)

    if about["kind"] == "encoder-decoder":
        encoded, tokens = program["encode"](as_ids(prompt)), [about["start"] or 0]
        while len(tokens) < about["context"]:
            tokens.append(sample(tokens, program["decode"](as_ids(tokens), encoded)))
            yield tokens[-1]
        return
    tokens, new = list(prompt), prompt
    while len(tokens) < about["context"]:
        for first in range(0, len(new), PROMPT_CHUNK):
            logits = program(as_ids(new[first : first + PROMPT_CHUNK]))
        new = [sample(tokens, logits)]
        tokens += new
        yield new[0]

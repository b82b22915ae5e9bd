"""`husk generate`."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers
import torch
import transformers

import husk
from husk._cli import print_result
from husk._simulation import is_simulating
from husk.errors import HuskError

#: The most tokens of a prompt in one call, which bounds its memory.
_CHUNK = 512


def run(arguments: argparse.Namespace) -> int:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    program = husk.load(arguments.file)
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

    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    written: list[int] = []
    times, reason = [time.perf_counter()], "context"
    for token in _generate(program, about, prompt, _make_sampler(arguments)):
        times.append(time.perf_counter())
        written.append(token)
        if not arguments.json:
            streamer.put(torch.tensor([token]))
        if token in about["ends"] or len(written) == arguments.max_tokens:
            reason = "end" if token in about["ends"] else "max_tokens"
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


def _tokenize(tokenizer: Any, arguments: argparse.Namespace) -> list[int]:
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    text = text.encode(errors="replace").decode()
    if arguments.raw or not tokenizer.chat_template:
        if arguments.system:
            raise HuskError("--system needs a chat template")
        return list(tokenizer(text)["input_ids"])
    messages = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    messages.append({"role": "user", "content": text})
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def _make_sampler(arguments: argparse.Namespace) -> Callable[[list[int], torch.Tensor], int]:
    generator = torch.Generator()
    generator.seed() if arguments.seed is None else generator.manual_seed(arguments.seed)
    # Asking for a part of the distribution is asking to sample.
    temperature = arguments.temperature or float(bool(arguments.top_k or arguments.top_p))
    settings = (
        (transformers.RepetitionPenaltyLogitsProcessor, arguments.repetition_penalty),
        (transformers.TemperatureLogitsWarper, temperature and max(temperature, 1e-5)),
        (transformers.TopKLogitsWarper, arguments.top_k),
        (transformers.TopPLogitsWarper, arguments.top_p),
    )
    processors = [make(value) for make, value in settings if value]

    def sample(tokens: list[int], logits: torch.Tensor) -> int:
        logits = logits.float().cpu()
        for processor in processors:
            logits = processor(torch.tensor([tokens]), logits)
        if not temperature:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(-1), 1, generator=generator))

    return sample


def _generate(
    program: husk.LoadedProgram,
    about: dict[str, Any],
    prompt: list[int],
    sample: Callable[[list[int], torch.Tensor], int],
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
        for first in range(0, len(new), _CHUNK):
            logits = program(as_ids(new[first : first + _CHUNK]))
        new = [sample(tokens, logits)]
        tokens += new
        yield new[0]

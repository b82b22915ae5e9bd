"""Writes replies with a file of `husk compile`."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import husk
from husk._calling.simulation import is_simulating
from husk._cli.sampling import Sampler, choose_settings, make_sampler
from husk._cli.text import Reply, Tokenizer
from husk.errors import HuskError


@dataclasses.dataclass
class Outcome:
    """Its fields are what `--json` prints."""

    text: str
    tokens: list[int]
    stop: str
    prompt_tokens: int
    #: Those of them that were in the cache already.
    cached_tokens: int
    prompt_seconds: float
    prompt_tokens_per_second: float
    tokens_per_second: float | None

    def describe_speed(self) -> str:
        read = self.prompt_tokens - self.cached_tokens
        text = f"prompt: {read} tokens, {self.prompt_tokens_per_second:.0f} a second; "
        speed = f", {self.tokens_per_second:.0f} a second" if self.tokens_per_second else ""
        return f"{text}reply: {len(self.tokens)} tokens{speed}"


class Writer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        if arguments.threads:
            torch.set_num_threads(arguments.threads)
        self._arguments, self._program = arguments, husk.load(arguments.file, mmap=arguments.mmap)
        about = self._about = json.loads(self._program.attachments.get("model", b"{}"))
        if about.get("kind") == "speech":
            raise HuskError(
                f"{arguments.file} listens to speech; call its entry points from Python"
            )
        if about.get("kind") not in ("decoder", "encoder-decoder"):
            raise HuskError(
                f"{arguments.file} is not what `husk compile` makes of a language model"
            )
        if not about["tokenizer"]:
            raise HuskError(f"{arguments.file} has no tokenizer; compile a folder that has one")
        self.tokenizer, self.is_decoder = Tokenizer(about["tokenizer"]), about["kind"] == "decoder"
        self._device = "cpu" if self._program.target == "cpu" or is_simulating() else "cuda"
        if self._device == "cuda" and not torch.cuda.is_available():
            raise husk.DeviceError(
                f"the program is for {self._program.target}, and PyTorch finds no GPU"
            )
        self._generator = torch.Generator()
        self._generator.seed() if arguments.seed is None else self._generator.manual_seed(
            arguments.seed
        )
        #: What a decoder has in its cache.
        self._cached: list[int] = []

    @property
    def context(self) -> int:
        return int(self._about["context"])

    def check(self, prompt: list[int], name: str = "prompt") -> None:
        if not 0 < len(prompt) < self.context:
            raise HuskError(
                f"the {name} has {len(prompt)} tokens, and must have from 1 to "
                f"{self.context - 1}; `husk compile --context` sets that limit"
            )

    def write(
        self, prompt: list[int], is_interrupted: Callable[[], bool] = lambda: False
    ) -> Outcome:
        """Prints the reply as it comes, and then the speed, unless the result is to be JSON."""
        arguments, about = self._arguments, self._about
        first = len(prompt) if self.is_decoder else 1
        settings = choose_settings(about.get("generation", {}), arguments, first)
        sample = make_sampler(settings, self._generator, prompt, first, about["ends"])
        ends = settings.get("stop_strings") or []
        ends = [ends] if isinstance(ends, str) else ends
        # Python 3.11's argparse makes an empty list of `--stop=--`.
        reply = Reply(self.tokenizer, [stop or "--" for stop in arguments.stop])
        written, reason, times = list(prompt) * self.is_decoder, "context", [time.perf_counter()]
        kept = self._keep_prefix(prompt)
        for token in (self._continue if self.is_decoder else self._answer)(prompt, sample):
            times.append(time.perf_counter())
            reply.add(token)
            self._show(reply.take())
            written.append(token)
            reasons = {
                "stop": reply.is_stopped,
                "end": token in about["ends"] or self.tokenizer.completes(written, ends),
                "max_tokens": len(reply.tokens) == settings["max_new_tokens"],
                "interrupt": is_interrupted(),
            }
            if any(reasons.values()):
                reason = next(name for name, holds in reasons.items() if holds)
                break
        reply.finish()
        self._show(reply.take(is_last=True) + "\n")

        seconds = times[1] - times[0]
        speed = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
        outcome = Outcome(
            reply.text,
            reply.tokens,
            reason,
            len(prompt),
            kept,
            seconds,
            (len(prompt) - kept) / seconds,
            speed,
        )
        if not arguments.json:
            if reason == "context":
                print(f"husk: the context of {self.context} tokens is full", file=sys.stderr)
            print(outcome.describe_speed(), file=sys.stderr)
        return outcome

    def _show(self, text: str) -> None:
        if text and not self._arguments.json:
            print(text, end="", flush=True)

    def _as_ids(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._device)

    def _keep_prefix(self, prompt: list[int]) -> int:
        """A template may spell an earlier reply with other tokens than the model wrote."""
        pairs = list(zip(self._cached, prompt[:-1], strict=False))
        count = next((at for at, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if self._cached and self._program.lengths:
            self._program.truncate(count)
        elif count < len(self._cached):  # A file of version 1 does not count its tokens.
            self._program.reset()
            count = 0
        del self._cached[count:]
        return count

    def _continue(self, prompt: list[int], sample: Sampler) -> Iterator[int]:
        new = prompt[len(self._cached) :]
        while len(self._cached) + len(new) < self.context:
            logits = self._program(self._as_ids(new))
            self._cached += new
            new = [sample(self._cached, logits)]
            yield new[0]

    def _answer(self, prompt: list[int], sample: Sampler) -> Iterator[int]:
        program, tokens = self._program, [self._about["start"] or 0]
        has_cache = "start" in program.entries
        encoded: Any = program["start" if has_cache else "encode"](self._as_ids(prompt))
        while len(tokens) < self.context:
            if has_cache:
                logits = program["append"](self._as_ids(tokens[-1:]))
            else:
                logits = program["decode"](self._as_ids(tokens), encoded)
            tokens.append(sample(tokens, logits))
            yield tokens[-1]

"""`husk chat`."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import signal
import sys
import threading
from collections.abc import Iterator

from husk._cli import warn
from husk._cli.text import Message, read_lines
from husk._cli.writer import Outcome, Writer
from husk.errors import HuskError


def run(arguments: argparse.Namespace) -> int:
    writer, is_typed = Writer(arguments), sys.stdin.isatty()
    if not (writer.is_decoder and writer.tokenizer.template):
        raise HuskError(f"{arguments.file} is no decoder with a chat template; use `husk generate`")
    system = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    turns: list[Message] = []
    for line in filter(str.strip, _ask() if is_typed else read_lines()):
        question = {"role": "user", "content": line.removesuffix("\n")}
        if is_typed:
            try:
                writer.check(writer.tokenizer.encode_chat([*system, question]))
            except HuskError as error:
                warn(f"{error}. The conversation is as it was")
                continue
            turns = _make_room(writer, system, turns, question)
        prompt = writer.tokenizer.encode_chat([*system, *turns, question])
        writer.check(prompt, "conversation")
        outcome = _write_until_interrupted(writer, prompt) if is_typed else writer.write(prompt)
        turns += [question, {"role": "assistant", "content": outcome.text}]
        if arguments.json:
            print(json.dumps(dataclasses.asdict(outcome)), flush=True)
    return 0


def _make_room(
    writer: Writer, system: list[Message], turns: list[Message], question: Message
) -> list[Message]:
    """If the conversation is too long, the last turns that leave half of the context free."""

    def count(first: int) -> int:
        return len(writer.tokenizer.encode_chat([*system, *turns[first:], question]))

    if count(0) < writer.context:
        return turns
    fitting = (at for at in range(0, len(turns), 2) if 2 * count(at) <= writer.context)
    first = next(fitting, len(turns))
    warn(f"the context is full, so the model forgets {first // 2} of {len(turns) // 2} turns")
    return turns[first:]


def _write_until_interrupted(writer: Writer, prompt: list[int]) -> Outcome:
    """Ctrl-C ends the reply between two tokens, where the cache is whole."""
    interrupted = threading.Event()
    usual = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        return writer.write(prompt, interrupted.is_set)
    finally:
        signal.signal(signal.SIGINT, usual)


def _ask() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It lets `input` edit a line, and recall earlier ones.
    terminal = sys.stdout if sys.stdout.isatty() else sys.stderr
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.redirect_stdout(terminal):
                line = input("> ")
            yield line
    print(file=terminal)

"""`husk chat`."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import sys
from collections.abc import Iterator

from husk._cli import warn
from husk._cli.text import read_lines
from husk._cli.writer import Writer
from husk.errors import HuskError


def run(arguments: argparse.Namespace) -> int:
    writer, is_typed = Writer(arguments), sys.stdin.isatty()
    if not (writer.is_decoder and writer.tokenizer.template):
        raise HuskError(f"{arguments.file} is no decoder with a chat template; use `husk generate`")
    messages = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
    for line in filter(str.strip, _ask() if is_typed else read_lines()):
        question = {"role": "user", "content": line.removesuffix("\n")}
        prompt = writer.tokenizer.encode_chat([*messages, question])
        try:
            writer.check(prompt)
        except HuskError as error:
            if not is_typed:
                raise
            warn(f"{error}. The conversation is as it was")
            continue
        outcome = writer.write(prompt)
        messages += [question, {"role": "assistant", "content": outcome.text}]
        if arguments.json:
            print(json.dumps(dataclasses.asdict(outcome)), flush=True)
    return 0


def _ask() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It lets `input` edit a line, and recall earlier ones.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()

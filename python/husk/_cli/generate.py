"""`husk generate`."""

import argparse
import dataclasses

from husk._cli import print_result
from husk._cli.text import read_lines
from husk._cli.writer import Writer
from husk.errors import HuskError


def run(arguments: argparse.Namespace) -> int:
    writer, text = Writer(arguments), arguments.prompt
    if text == "-":  # An editor adds a line end after the last line.
        text = "".join(read_lines()).removesuffix("\n")
    if arguments.raw or not writer.tokenizer.template:
        if arguments.system:
            raise HuskError("--system needs a chat template")
        prompt = writer.tokenizer.encode(text)
    else:
        messages = [{"role": "system", "content": arguments.system}] * bool(arguments.system)
        prompt = writer.tokenizer.encode_chat([*messages, {"role": "user", "content": text}])
    writer.check(prompt)
    outcome = writer.write(prompt)
    if arguments.json:
        print_result(arguments, dataclasses.asdict(outcome), "")
    return 0

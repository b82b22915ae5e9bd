"""The `husk` command."""

import argparse
import importlib
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from husk._driver.tools import find_cmake_package
from husk.errors import HuskError

_TRUST = "A .husk file holds native code, and must be trusted like a shared library."
_EXIT_CODES = "Exits with 0 on success, 1 on a failure or a finding, and 2 on wrong arguments."


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    arguments = parser.parse_args(argv)
    try:
        if arguments.cmake_dir:
            print(find_cmake_package())
            return 0
        if not arguments.command:
            parser.error("a command is needed")
        # Importing torchao makes PyTorch log deprecations that a user can do nothing about.
        logging.getLogger("torch.utils._pytree").addFilter(lambda r: r.levelno > logging.WARNING)
        # Each module waits for torch, which --help should not.
        return int(importlib.import_module(f"husk._cli.{arguments.command}").run(arguments))
    except HuskError as error:
        print(f"husk: {error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f"husk: {error}; run: pip install 'torch-husk[models]'", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, UnicodeEncodeError) as error:  # As from output that can't be written.
        print(f"husk: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


def print_result(arguments: argparse.Namespace, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields, indent=2) if arguments.json else text, flush=True)


def warn(message: str) -> None:
    print(f"husk: {message}", file=sys.stderr)


def _within(kind: type, low: float, high: float = float("inf")) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            limits = f"from {low} to {high}" if high < float("inf") else f"at least {low}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


def _filled(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="husk",
        description=f"Compiles quantized PyTorch models into one file, and runs it. {_TRUST}",
        epilog=_EXIT_CODES,
    )
    parser.add_argument(
        "--cmake-dir", action="store_true", help="print the folder of the C++ API's CMake package"
    )
    commands = parser.add_subparsers(dest="command", metavar="command")
    for name, summary, example, add_arguments in _COMMANDS:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"Example: husk {name} {example}",
        )
        add_arguments(command.add_argument)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_compile(add: Callable[..., object]) -> None:
    add("model", help="a name on the Hugging Face hub, a folder, or a .gguf file")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the .husk file to write")
    add(
        "--quantize",
        choices=("int4", "int8", "nf4", "fp8"),
        help="the format for float weights (default: keep the checkpoint's own)",
    )
    add(
        "--embeddings",
        choices=("int8", "int4", "float"),
        default="int8",
        help="with --quantize, the format of the token embeddings and their head (default: int8)",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="of activations (default: float32 on the CPU, bfloat16 on a GPU, and a quantized "
        "checkpoint's own)",
    )
    add(
        "--context", type=_within(int, 4), metavar="N", help="the most tokens (default: up to 2048)"
    )
    add(
        "--batch",
        type=_within(int, 1, 256),
        default=1,
        metavar="N",
        help="the most sequences that a decoder holds, and decodes at once (default: 1)",
    )
    add(
        "--cache-format",
        choices=("float", "int8"),
        default="float",
        help="of keys and values (default: the activations' float type)",
    )
    add("--precision", choices=("default", "exact", "fast"), default="default", help="of products")
    add("--target", default="cpu", help="cpu (the default), or a GPU such as cuda:sm_90")
    add("--cpu", default="native", help="the oldest processor to run on, such as haswell")


def _add_generate(add: Callable[..., object]) -> None:
    _add_chat(add)
    add("prompt", help="the text to answer or to go on from; - reads it from standard input")
    add("--raw", action="store_true", help="do not apply the model's chat template")


def _add_chat(add: Callable[..., object]) -> None:
    add("file", type=Path, help=f"what `husk compile` made of a language model. {_TRUST}")
    add(
        "--stop",
        type=_filled,
        action="append",
        default=[],
        metavar="TEXT",
        help="end a reply before this text; may be repeated",
    )
    add("--system", metavar="TEXT", help="the system message of the chat")
    add(
        "-n",
        "--max-tokens",
        type=_within(int, 1),
        metavar="N",
        help="(default: the model's, or 128)",
    )
    add("--temperature", type=_within(float, 0), help="0 is greedy (default: the model's setting)")
    add("--top-k", type=_within(int, 1), metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=_within(float, 0, 1), metavar="P", help="or from those that add up to P")
    add("--repetition-penalty", type=_within(float, 0.01), metavar="R", help="1 is none")
    add("--seed", type=_within(int, 0, 2**63), help="makes sampling repeatable")
    add("--mmap", action="store_true", help="map the file, and do not verify its weights")
    add("--threads", type=_within(int, 1, 4096), metavar="N", help="(default: PyTorch's choice)")


def _add_inspect(add: Callable[..., object]) -> None:
    add("file", type=Path, help="a .husk file; none of its code is run")
    add("--verify", action="store_true", help="also check the weights against their checksums")


def _add_check(add: Callable[..., object]) -> None:
    add("factory", metavar="module:factory", help="a function of no arguments that gives a tensor")


_COMMANDS = (
    (
        "compile",
        "compile a transformers model into one file",
        "HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 -o smol.husk",
        _add_compile,
    ),
    ("generate", "write text with such a file", 'smol.husk "Name a colour."', _add_generate),
    ("chat", "talk with such a file, a line for each turn", "smol.husk", _add_chat),
    ("inspect", "list a file's signature, formats, kernels and sizes", "smol.husk", _add_inspect),
    ("check", "find the faults of a tensor subclass", "my_format:example", _add_check),
)

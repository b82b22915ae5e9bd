"""`husk compile`."""

import argparse
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

import husk
from husk._cli import print_result
from husk._cli.entry_points import find_entry_points
from husk._cli.quantize import quantize
from husk._files.variants import exporting
from husk._gpus import apply_target
from husk._native import native
from husk._options import Options
from husk.errors import HuskError
from husk.loaded import read_report

_CONTEXT = 2048


def run(arguments: argparse.Namespace) -> int:
    start, path = time.perf_counter(), arguments.output
    # What would fail at the end should fail before the wait.
    apply_target(arguments.target, Options())
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise HuskError(
            f"{path} can't be written: it is a folder, or its own is missing or read-only"
        )
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    with torch.no_grad():
        model = _load(arguments)
        if arguments.quantize:
            quantize(model, arguments.quantize, arguments.embeddings)
        options = {"precision": arguments.precision, "cpu": arguments.cpu}
        tokenizer = _describe_tokenizer(arguments.model)
        kind = compile_model(model, path, arguments.context, arguments.target, options, tokenizer)

    report, size = read_report(native.ProgramFile(path)), path.stat().st_size
    seconds = time.perf_counter() - start
    fields = {"path": str(path), "kind": kind, "bytes": size, "seconds": seconds}
    fields |= {"fused": len(report.fused), "unfused": len(report.unfused)}
    text = f"Wrote {path}, {size / 1e6:.1f} MB, in {seconds:.0f} s: {report.summary()}"
    if report.unfused:
        text += "\n`husk inspect` says why the others are not."
    print_result(arguments, fields, text)
    return 0


def compile_model(
    model: Any,
    path: Path,
    context: int | None = None,
    target: str = "cpu",
    options: dict[str, str] | None = None,
    tokenizer: dict[str, Any] | None = None,
) -> str:
    """Gives the kind of the model."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if context and limit and context > limit:
        raise HuskError(
            f"the model takes at most {limit} tokens, so the context can't be {context}"
        )
    context = context or min(limit or _CONTEXT, _CONTEXT)
    kind, entries = find_entry_points(model, context)
    generation = getattr(model, "generation_config", None)
    ends = getattr(generation, "eos_token_id", None)
    about = {
        "kind": kind,
        "context": context,
        "start": getattr(generation, "decoder_start_token_id", None),
        "ends": [ends] if isinstance(ends, int) else ends or [],
        "tokenizer": tokenizer,
    }
    with _show_progress(len(entries) + 1) as progress, exporting():
        programs = {}
        for name, entry in entries.items():
            programs[name] = husk.export(
                entry.function, entry.example, None, entry.dynamic_shapes, target, options=options
            )
            progress.update()
        husk.save(programs, path, attachments={"model": json.dumps(about).encode()})
    return kind


@contextlib.contextmanager
def _show_progress(steps: int) -> Iterator[Any]:
    """Its clock goes on during a long step."""
    is_done = threading.Event()

    def tick() -> None:
        while not is_done.wait(1):
            progress.refresh()

    with tqdm(desc="Compiling", total=steps, disable=None, leave=False) as progress:
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield progress
        finally:
            is_done.set()


def _load(arguments: argparse.Namespace) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(arguments.model, trust_remote_code=False)
        is_quantized = bool(getattr(config, "quantization_config", None))
        if is_quantized and arguments.quantize:
            raise HuskError(f"{arguments.model} is already quantized; leave --quantize out")
        default = "auto" if is_quantized else "float32" if arguments.target == "cpu" else "bfloat16"
        named = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        cls: Any = named if is_model else transformers.AutoModel
        return cls.from_pretrained(arguments.model, dtype=arguments.dtype or default).eval()
    except HuskError:
        raise
    except Exception as error:  # The hub, the disk and each format raise their own.
        raise HuskError(f"{arguments.model} can't be loaded: {error}") from error


def _describe_tokenizer(name: str) -> dict[str, Any] | None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception:  # `husk generate` says that there is none.
        return None
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        return None  # transformers makes an empty one where the files are missing.
    settings = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    return {"json": backend.to_str(), "settings": settings}

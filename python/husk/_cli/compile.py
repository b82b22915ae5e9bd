"""`husk compile`."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from husk._base.native import native
from husk._cli import checkpoint, print_result
from husk._cli.compilation import Compilation
from husk._cli.entry_points import Plan, get_start_token, list_plans
from husk._cli.quantize import quantize
from husk._cli.sampling import check_settings
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk._files.manifest import read_report
from husk.errors import FileError, HuskError, HuskWarning

_CONTEXT = 2048


def run(arguments: argparse.Namespace) -> int:
    start, path = time.perf_counter(), arguments.output
    # What would fail at the end should fail before the wait.
    apply_target(arguments.target, Options())
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise HuskError(
            f"{path} can't be written: it is no regular file, or its folder is missing or read-only"
        )
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    default = "float32" if arguments.target == "cpu" else "bfloat16"
    options = {"precision": arguments.precision, "cpu": arguments.cpu}
    Options.parse(options)  # It raises before the model is loaded.
    with torch.no_grad(), checkpoint.opened(arguments.model) as source:
        model = checkpoint.load_model(
            source, arguments.model, arguments.dtype, default, bool(arguments.quantize)
        )
        inputs = checkpoint.load_preprocessing(source, model)
        try:
            if arguments.quantize:
                quantize(model, arguments.quantize, arguments.embeddings)
            kind = compile_model(model, path, arguments.context, arguments.target, options, inputs)
        except HuskError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            cause = (
                str(error).removeprefix("husk: ") if isinstance(error, HuskWarning) else repr(error)
            )
            raise HuskError(f"a {type(model).__name__} can't be compiled: {cause}") from error

    report, size = read_report(native.ProgramFile(path, True)), path.stat().st_size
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
    inputs: checkpoint.Preprocessing | None = None,
) -> str:
    """Writes `path` only if the program gives what the model does. Gives the kind of the model."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else None
    if context and limit and context > limit:
        raise HuskError(
            f"the model takes at most {limit} tokens, so the context can't be {context}"
        )
    context = context or min(limit or _CONTEXT, _CONTEXT)
    inputs = inputs or checkpoint.Preprocessing()
    plans, path = list_plans(model, context, inputs), path.resolve()
    # Beside `path`, so that one rename puts the file in its place.
    with _show_progress(), tempfile.TemporaryDirectory(prefix=".husk-", dir=path.parent) as folder:
        draft, about = Path(folder, path.name), _describe(model, plans[0], inputs)
        Compilation(model, plans, draft, about, options or {}).run(target)
        _keep(draft, path)
    return plans[0].kind


def _describe(model: Any, plan: Plan, inputs: checkpoint.Preprocessing) -> dict[str, Any]:
    generation = getattr(model, "generation_config", None)
    settings = json.loads(generation.to_json_string()) if generation else {}
    check_settings(settings)
    ends = settings.get("eos_token_id")
    return {
        "kind": plan.kind,
        "context": plan.context,
        "start": get_start_token(model),
        "ends": [ends] if isinstance(ends, int) else ends or [],
        "tokenizer": inputs.tokenizer,
        "generation": settings,
    }


def _keep(draft: Path, path: Path) -> None:
    try:
        if path.exists():
            shutil.copymode(path, draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise FileError(f"{path} can't be written: {error}") from None


@contextlib.contextmanager
def _show_progress() -> Iterator[None]:
    """A clock that goes on during a long step."""
    is_done = threading.Event()

    def tick() -> None:
        while not is_done.wait(1):
            progress.refresh()

    with tqdm(
        bar_format="Compiling and checking: {elapsed}", disable=None, leave=False
    ) as progress:
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()

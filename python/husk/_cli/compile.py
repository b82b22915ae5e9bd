"""`husk compile`."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from husk._base.native import native
from husk._base.progress import showing_progress
from husk._checkpoints.source import opened
from husk._cli import checkpoint, print_result
from husk._cli.cache_layers import Room
from husk._cli.compilation import Compilation
from husk._cli.entry_points import Plan, get_start_token, list_plans
from husk._cli.quantize import quantize
from husk._cli.sampling import check_settings
from husk._cli.weights import Weights
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk._files.manifest import read_report
from husk._trace import heap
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
    heap.reuse_blocks()
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    default = "float32" if arguments.target == "cpu" else "bfloat16"
    options = {"precision": arguments.precision, "cpu": arguments.cpu}
    Options.parse(options)  # It raises before the model is loaded.
    with torch.no_grad(), opened(arguments.model) as source:
        weights = Weights()
        with weights.deferring():
            model, inputs = checkpoint.load(
                source, arguments.dtype, default, bool(arguments.quantize)
            )
        weights.adopt(model)
        try:
            if arguments.quantize:
                quantize(model, arguments.quantize, arguments.embeddings, weights)
            kind = _compile(model, weights, inputs, arguments, options)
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


def _compile(
    model: Any,
    weights: Weights,
    inputs: checkpoint.Preprocessing,
    arguments: argparse.Namespace,
    options: dict[str, str],
) -> str:
    """Writes the file only if it gives what the model does. Gives the kind of the model."""
    context, path = arguments.context, arguments.output.resolve()
    config = model.config.get_text_config()
    limits = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions")
    )
    limit = next((own for own in limits if isinstance(own, int) and own > 0), None)
    if context and limit and context > limit:
        raise HuskError(
            f"the model takes at most {limit} tokens, so the context can't be {context}"
        )
    context = context or min(limit or _CONTEXT, _CONTEXT)
    room = Room(context, arguments.batch, arguments.cache_format == "int8")
    with weights.eagerly(has_values=not model.can_generate()):
        plans = list_plans(model, room, inputs)
    # Beside `path`, so that one rename puts the file in its place.
    folder = tempfile.TemporaryDirectory(prefix=".husk-", dir=path.parent)
    with folder, showing_progress("Compiling and checking"):
        draft, about = Path(folder.name, path.name), _describe(model, plans[0], inputs)
        Compilation(model, weights, plans, room, draft, about, options).run(arguments.target)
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

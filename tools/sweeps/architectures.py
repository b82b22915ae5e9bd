"""Compiles a tiny model of each causal architecture, and compares 20 steps with eager."""

import argparse
import collections
import contextlib
import io
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import husk
from husk._cli import main as run_command
from husk._cli import weights
from sweeps.tiny_models import create, takes_tokens

PROMPT, STEPS, MAX_ERROR = 5, 20, 2e-3
FAULTS = ("wrong", "traceback", "not built")


def _expect(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    """Without a cache, so that this shares nothing with the command's own check."""
    lengths = range(PROMPT, PROMPT + STEPS + 1)
    return [model(ids[:, :length], use_cache=False).logits[0, -1] for length in lengths]


def judge(model_type: str) -> tuple[str, str, str]:
    """Gives the architecture, its verdict, and why."""
    ids = torch.randint(3, 100, (1, PROMPT + STEPS), generator=torch.Generator().manual_seed(1))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model = create(model_type)
            expected = _expect(model, ids) if takes_tokens(model_type) else []
            model.save_pretrained(folder)
        except Exception as error:
            return model_type, "not built", repr(error)
        path, said = Path(folder, "model.husk"), io.StringIO()
        try:
            with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
                if run_command(["compile", folder, "-o", str(path), "--context", "48"]):
                    return model_type, "wrong" if path.exists() else "refused", said.getvalue()
            if not expected:
                return model_type, "wrong", "eager takes no tokens, but the file does"
            loaded = husk.load(path)
            actual = [loaded(part)[0] for part in ids.split([PROMPT] + [1] * STEPS, 1)]
        except Exception:
            return model_type, "traceback", traceback.format_exc()
    worst = max(float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True))
    return model_type, "right" if worst <= MAX_ERROR else "wrong", f"off by {worst:.1e}"


def _start_worker() -> None:
    torch.set_num_threads(1)
    weights.MIN_DEFERRED = 1024  # A tiny model then takes the way of a real one.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev sweep architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama (default: all)")
    names = parser.parse_args().names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    counts: collections.Counter[str] = collections.Counter()
    with multiprocessing.get_context("spawn").Pool(None, _start_worker, (), 30) as pool:
        for name, verdict, reason in pool.imap_unordered(judge, names):
            counts[verdict] += 1
            reason = reason if verdict in FAULTS else " ".join(reason.split())[:300]
            print(f"{name:28} {verdict:10} {reason}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()

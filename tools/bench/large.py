"""`husk compile` on a checkpoint of Llama 3 8B's shape, beside llama.cpp."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bench import llama
from bench.kernels import make_readers
from bench.models import seeded_llama
from bench.processes import Cost
from bench.saved import CONTEXT, PROMPT, Saved, compile_apart, race
from bench.shapes import describe_8b, draw_weights, list_shapes, write_gguf
from bench.timing import print_goal, print_table, side_by_side, time_once

DISK = 50e9


def write_checkpoint(folder: Path, layers: int) -> None:
    """With a file for each weight. Those that `folder` has already stay."""
    config = describe_8b(layers)
    config.save_pretrained(folder)
    shapes = list_shapes(config)
    missing = {name: shape for name, shape in shapes.items() if not _path(folder, name).exists()}
    for name, weight in zip(missing, draw_weights(missing), strict=True):
        safetensors.torch.save_file({name: weight}, _path(folder, name), {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: _path(folder, name).name for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def run(options: dict[str, Any], release: Path | None) -> None:
    if (free := shutil.disk_usage(tempfile.gettempdir()).free) < DISK:
        print(
            f"\nThe 8B model is left out: {free / 1e9:.0f} GB of disk are under {DISK / 1e9:.0f}."
        )
        return
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name, "checkpoint"), Path(name, "model.husk")
        costs: dict[int, tuple[Cost, int]] = {}
        write_checkpoint(folder, 32)
        for layers in (2, 16, 32):
            path.unlink(missing_ok=True)
            write_checkpoint(folder, layers)
            costs[layers] = compile_apart(folder, path, options), path.stat().st_size
        rows = [
            [
                str(layers),
                f"{c.seconds:.0f}",
                *(f"{n / 1e6:.0f}" for n in (c.private, c.resident, size)),
            ]
            for layers, (c, size) in costs.items()
        ]
        heading = ["layers", "seconds", "MB not mapped", "MB resident", "MB of file"]
        print_table("husk compile --quantize int4, with Llama 3 8B's shape", [heading, *rows])
        print_goal("GB that are not a file's mapping", costs[32][0].private / 1e9, most=4)
        growth = costs[16][0].resident - costs[2][0].resident
        print_goal("growth over the file's", growth / (costs[16][1] - costs[2][1]), most=1.5)
        try:
            _compare(folder, path, costs[32][0].seconds, options, release)
        except ImportError as error:
            print(f"Left out: {error}")


def _compare(
    folder: Path, path: Path, seconds: float, options: dict[str, Any], release: Path | None
) -> None:
    floats, quantized = folder.with_name("bf16.gguf"), folder.with_name("q4_0.gguf")
    config, threads = describe_8b(32), torch.get_num_threads()
    shapes = list_shapes(config)
    weights = (safetensors.torch.load_file(_path(folder, name))[name] for name in shapes)
    llama.find_source()
    write_gguf(config, floats, "BF16", weights)
    shutil.rmtree(folder)
    peer = time_once(lambda: llama.quantize(floats, quantized, threads))
    floats.unlink()
    print(f"  llama.cpp quantizes the same weights in {peer:.0f} s")
    if release:
        seeded_llama().save_pretrained(folder)
        small = compile_apart(folder, path.with_stem("small"), options, release=release).seconds
        print(f"  The release compiles 135M parameters in {small:.0f} s")
        print_goal("time over the sum of those", seconds / (peer + small), most=1)
    runners = {"Husk": Saved(path), "llama.cpp": llama.Llama(quantized, CONTEXT, threads)}
    times = race(runners, rounds=3, steps=8)
    rows = [[name, f"{t * 1e3:.0f}", f"{p * 1e3:.0f}"] for name, (p, t) in times.items()]
    print_table("The 8B model in 4 bits", [["", "ms a token", f"ms for {PROMPT}"], *rows])
    print_goal(
        "decoding: speed over llama.cpp", times["llama.cpp"][1] / times["Husk"][1], least=1.2
    )
    del runners
    # A token reads one row of the embeddings, which have a byte a weight, and all of the rest.
    size = path.stat().st_size - config.vocab_size * config.hidden_size
    readers = {name: own.call for name, own in make_readers(size, 1).items()}
    reading = min(side_by_side(readers, rounds=3).values())
    print(f"  Only reading a token's {size / 1e6:.0f} MB takes {reading * 1e3:.0f} ms")

"""One Q4_K_M file of a 1B Llama's shape, in Husk and in llama.cpp."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import husk
from bench import llama
from bench.processes import run_apart
from bench.saved import CONTEXT, PROMPT, Saved, race
from bench.shapes import describe_1b, write_gguf
from bench.timing import print_goal, print_table, read_memory


def write_file(folder: Path) -> Path:
    llama.find_source()
    floats = write_gguf(describe_1b(), folder / "bf16.gguf", "BF16")
    llama.quantize(floats, path := folder / "q4_k_m.gguf", torch.get_num_threads(), "Q4_K_M")
    floats.unlink()
    return path


def generate(path: Path) -> None:
    """Prints the most memory that is not a file's mapping, above that of the imports."""
    load, jit, _ = husk.from_pretrained, husk.jit, transformers.LlamaForCausalLM
    before, sizes = read_memory("RssAnon"), []
    model = load(path)
    model.forward = jit(model.forward)

    def note(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sizes.append(read_memory("RssAnon") - before)
        return scores

    model.generate(
        torch.arange(32)[None], min_new_tokens=32, max_new_tokens=32, logits_processor=[note]
    )
    print(max(sizes), before)


def run(options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as name:
        try:
            path = write_file(Path(name))
        except ImportError as error:
            print(f"The GGUF file is left out: {error}")
            return
        runners: dict[str, Any] = {}
        for precision in ("default", "fast"):
            saved, flags = Path(name, f"{precision}.husk"), options | {"precision": precision}
            arguments = (f"--{key}={value}" for key, value in flags.items())
            cost = run_apart("-m", "husk", "compile", path, "-o", saved, *arguments)
            print(f"husk compile: {cost.seconds:.0f} s, and {cost.private / 1e9:.1f} GB")
            runners[f"Husk, {precision}"] = Saved(saved)
        runners["llama.cpp"] = llama.Llama(path, CONTEXT, torch.get_num_threads())
        times = race(runners, rounds=5, steps=16)
        rows = [[name, f"{t * 1e3:.1f}", f"{p * 1e3:.0f}"] for name, (p, t) in times.items()]
        print_table("A 1B Llama in Q4_K_M", [["", "ms a token", f"ms for {PROMPT}"], *rows])
        own, fast, peer = times.values()
        print_goal("decoding: speed over llama.cpp", peer[1] / own[1], least=1.2)
        print_goal("prompt: speed over llama.cpp", peer[0] / own[0], least=1)
        print_goal("prompt, fast: speed over llama.cpp", peer[0] / fast[0], least=1)

        cost = run_apart("-m", "bench.downloaded", path)
        held, imports = map(int, cost.output.split())
        print(f"  husk.jit: {cost.seconds:.0f} s, peak {(cost.private - imports) / 1e9:.1f} GB")
        print_goal("memory while generating, over the file", held / path.stat().st_size, most=1.2)


if __name__ == "__main__":
    generate(Path(sys.argv[1]))

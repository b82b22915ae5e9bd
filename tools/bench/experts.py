"""A model of OLMoE's shape in Q4_0 beside llama.cpp, whose fork lacks that model."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from bench import llama
from bench.peers import DEFAULT, compile_file, find_speed, measure_errors, race, report
from bench.shapes import describe_olmoe, write_gguf
from bench.timing import print_goal

_PROMPT, _CONTEXT, _FEW, _PEER = 512, 768, "Husk, 16 experts", "llama.cpp"


def run(options: dict[str, Any]) -> None:
    runners: dict[str, Any] = {}
    errors: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (DEFAULT, 64), (_FEW, 16):
            path = write_gguf(describe_olmoe(count), Path(folder, f"{count}.gguf"), "Q4_0")
            own: dict[str, Any] = {}
            if name == DEFAULT:
                own[_PEER] = llama.Llama(path, _CONTEXT, torch.get_num_threads())
            own[name] = compile_file(path, DEFAULT, _CONTEXT, options)
            errors |= measure_errors(own, path)
            runners |= own
        times = race(runners, (_PROMPT,), rounds=5)
    report("OLMoE's shape in Q4_0, with 8 of 64 experts", times, errors)
    token, prompt = ("token", 0), ("prompt", _PROMPT)
    print_goal("a token: over llama.cpp", find_speed(times, DEFAULT, token, _PEER), 1.2)
    print_goal("a prompt: over llama.cpp", find_speed(times, DEFAULT, prompt, _PEER), 1)
    print_goal("a token: time over that with 16", find_speed(times, _FEW, token, DEFAULT), most=1.1)

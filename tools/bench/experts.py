"""A model of OLMoE's shape in Q4_0 beside llama.cpp, whose fork lacks that model."""

import tempfile
from pathlib import Path
from typing import Any

from bench.peers import DEFAULT, FAST, compare, compile_file, find_speed, race
from bench.shapes import describe_olmoe, write_gguf
from bench.timing import print_goal

_PROMPT = 512


def run(options: dict[str, Any]) -> None:
    try:
        title = "OLMoE's shape in Q4_0: 8 of 64 experts"
        times, _ = compare(
            title, describe_olmoe(64), (_PROMPT,), ["llama.cpp", DEFAULT, FAST], options
        )
    except ImportError as error:
        print(f"The experts are left out: {error}")
        return
    print_goal(
        "a token: over llama.cpp", find_speed(times, DEFAULT, ("token", 0), "llama.cpp"), 1.2
    )
    for name in DEFAULT, FAST:
        speed = find_speed(times, name, ("prompt", _PROMPT), "llama.cpp")
        print_goal(f"{name}, a prompt: over llama.cpp", speed, 1)

    runners = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in (16, 64):
            path = write_gguf(describe_olmoe(count), Path(folder, "q4_0.gguf"), "Q4_0")
            runners[str(count)] = compile_file(path, DEFAULT, _PROMPT, options)
    few, many = (own["token", 0] * 1e3 for own in race(runners, (), rounds=9).values())
    print_goal(f"a token with 64 experts ({many:.1f} ms) over one with 16", many / few, most=1.1)

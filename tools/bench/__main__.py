"""Measures Husk beside its fastest peers, in one run."""

import argparse
import functools
import os
import re
import tempfile
from pathlib import Path

import torch

from bench import (
    decoding,
    downloaded,
    experts,
    formats,
    kernels,
    large,
    lora,
    peers,
    saved,
    serving,
    starting,
    state,
)
from environment import install_release

SUITES = {
    "model": decoding.run,
    "kernels": kernels.run,
    "formats": formats.run,
    "saved": saved.run,
    "gguf": downloaded.run,
    "peers": peers.run,
    "experts": experts.run,
    "serving": serving.run,
    "lora": lora.run,
    "state": state.run,
}
#: These also take the package of a release to compare with.
COMPARING = {"start": starting.run, "large": large.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("--only", choices=[*SUITES, *COMPARING], help="run one suite")
    parser.add_argument("--threads", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--cpu", default="native", help="the processor to generate kernels for")
    parser.add_argument(
        "--release", metavar="COMMIT", help="also build that Husk, and compare its compile times"
    )
    arguments = parser.parse_args()
    release = install_release(arguments.release) if arguments.release else None
    suites = SUITES | {n: functools.partial(run, release=release) for n, run in COMPARING.items()}

    torch.set_num_threads(arguments.threads)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{name[1] if name else 'Unknown processor'}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{arguments.threads} threads, torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory() as caches, torch.no_grad():
        # Empty caches make every first call a cold one.
        os.environ["HUSK_CACHE_DIR"] = os.path.join(caches, "husk")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches, "inductor")
        for suite in [arguments.only] if arguments.only else suites:
            suites[suite]({"cpu": arguments.cpu})
            torch._dynamo.reset()


if __name__ == "__main__":
    main()

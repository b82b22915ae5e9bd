"""Measures Husk beside its fastest peers, in one run."""

import argparse
import os
import re
import tempfile
from pathlib import Path

import torch

from bench import decoding, kernels, lora, saved, state

SUITES = {
    "model": decoding.run,
    "kernels": kernels.run,
    "saved": saved.run,
    "large": saved.run_large,
    "lora": lora.run,
    "state": state.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("--only", choices=SUITES, help="run one suite")
    parser.add_argument("--threads", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--cpu", default="native", help="the processor to generate kernels for")
    arguments = parser.parse_args()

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
        for suite in [arguments.only] if arguments.only else SUITES:
            SUITES[suite]({"cpu": arguments.cpu})
            torch._dynamo.reset()


if __name__ == "__main__":
    main()

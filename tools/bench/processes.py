"""Runs Python in a process of its own, with this Husk or with a release."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.timing import read_memory


@dataclasses.dataclass
class Cost:
    output: str
    seconds: float
    #: The peaks of the resident size, and of its part that is not a file's mapping.
    resident: int
    private: int


def run_apart(*arguments: object, release: Path | None = None, **variables: str) -> Cost:
    """Its cache is empty, unless `variables` name one."""
    paths = [*([str(release)] if release else []), *sys.path]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        settings = {"HUSK_CACHE_DIR": cache, "OMP_NUM_THREADS": str(torch.get_num_threads())}
        settings |= {"PYTHONPATH": os.pathsep.join(paths), **variables}
        # Without `site`, an editable install does not come before the release.
        command = [sys.executable, *["-S"] * bool(release), *map(str, arguments)]
        start, resident, private = time.perf_counter(), 0, 0
        with subprocess.Popen(command, env=os.environ | settings, stdout=output) as child:
            while child.poll() is None:
                status = f"/proc/{child.pid}/status"
                resident = max(resident, read_memory("VmHWM", status))
                private = max(private, read_memory("RssAnon", status))
                time.sleep(0.02)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        output.seek(0)
        return Cost(output.read(), time.perf_counter() - start, resident, private)

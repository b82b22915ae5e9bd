"""Installs, tests and times Husk on this machine's GPU. It needs nothing from a network."""

import argparse
import collections
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
SITE = HERE / "site"
NEEDED = ("torch", "transformers", "pip", "pytest", "pytest-xdist")
#: A worker takes a few gigabytes of the machine's memory, and of the GPU's.
MAX_WORKERS = 12
_DESCRIBE = """
import json, husk, torch
layer, x = torch.ones(64, 64, dtype=torch.int8), torch.ones(1, 64)
assert husk.explain(lambda x: x @ layer.float(), x).fused
print(json.dumps(torch.cuda.get_device_name() if torch.cuda.is_available() else None))
"""


def run_python(*arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[bytes]:
    """With the kit's packages before the machine's own."""
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    environment = dict(os.environ)
    for name, folders in (
        ("PYTHONPATH", [SITE, HERE / "tools"]),
        ("LD_LIBRARY_PATH", [Path(torch.origin).with_name("lib")]),  # For husk-run.
    ):
        environment[name] = os.pathsep.join(map(str, filter(None, [*folders, os.getenv(name)])))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, check=False, **options)


def find_versions() -> dict[str, str]:
    versions = {"python": "{}.{}".format(*sys.version_info)}
    for name in NEEDED:
        try:
            versions[name] = importlib.metadata.version(name).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            sys.exit(f"The kit needs {name}, which {sys.executable} lacks.")
    for name, built in json.loads((HERE / "husk-kit.json").read_text()).items():
        if versions[name] != built:
            sys.exit(
                f"The kit is for {name} {built}, but this is {versions[name]}. Write another with "
                f"`tools/dev gpu-kit --{name} {versions[name]}`."
            )
    return versions


def write_results(arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


def install(arguments: argparse.Namespace, rest: list[str]) -> int:
    """unpack Husk and the other wheels into the kit's own folder"""
    shutil.rmtree(SITE, ignore_errors=True)
    flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
    done = run_python("-m", "pip", "install", *flags, "--target", SITE, *HERE.glob("wheels/*.whl"))
    if not done.returncode:
        done = run_python("-c", _DESCRIBE, stdout=subprocess.PIPE)
    if done.returncode:
        shutil.rmtree(SITE, ignore_errors=True)
        return done.returncode
    gpu = json.loads(done.stdout)
    print(f"Husk is in {SITE}. PyTorch finds {gpu or 'no GPU'}.")
    write_results(arguments, {"gpu": gpu, **find_versions()})
    return 0


def test(arguments: argparse.Namespace, rest: list[str]) -> int:
    """run the tests of CUDA; other arguments go to pytest"""
    if arguments.simulate:
        os.environ["HUSK_SIMULATE"] = "1"
    elif run_python("-c", "import torch; exit(not torch.cuda.is_available())").returncode:
        sys.exit("PyTorch finds no GPU here. To run the kernels on the CPU, pass --simulate.")
    cores, start = len(os.sched_getaffinity(0)), time.perf_counter()
    workers = min(cores, MAX_WORKERS)
    os.environ["OMP_NUM_THREADS"] = str(cores // workers)
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        flags = [f"--numprocesses={workers}", "--maxschedchunk=1", "--max-worker-restart=100"]
        flags += [f"--junitxml={report}", "--quiet", "--tb=short", "--show-capture=stderr", *rest]
        status = run_python("-m", "pytest", "test/python/gpu", *flags, cwd=HERE).returncode
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else iter(())
    counts: collections.Counter[str] = collections.Counter()
    failures = {}
    for case in cases:
        outcome = next((part for part in case if part.tag in ("failure", "error", "skipped")), None)
        counts["passed" if outcome is None else outcome.tag] += 1
        if outcome is not None and outcome.tag != "skipped":
            failures[f"{case.get('classname')}::{case.get('name')}"] = outcome.text
    write_results(
        arguments, {**counts, "seconds": time.perf_counter() - start, "failures": failures}
    )
    return status


def _run_tool(module: str, arguments: argparse.Namespace, rest: list[str]) -> int:
    flags = ["--simulate"] * arguments.simulate + [f"--json={arguments.json}"] * bool(
        arguments.json
    )
    return run_python("-m", module, *flags, *rest).returncode


def bench(arguments: argparse.Namespace, rest: list[str]) -> int:
    """time products and a whole model beside their peers; --tune finds the best schedules"""
    return _run_tool("bench.gpu", arguments, rest)


def demo(arguments: argparse.Namespace, rest: list[str]) -> int:
    """generate text with eager PyTorch and with Husk; --model takes a folder"""
    return _run_tool("bench.demo", arguments, ["--device=cuda", *rest])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = parser.add_subparsers(required=True, metavar="command")
    for command in (install, test, bench, demo):
        own = choices.add_parser(
            command.__name__,
            help=command.__doc__,
            add_help=command in (install, test),
            allow_abbrev=False,
        )
        own.add_argument("--simulate", action="store_true", help="run the kernels on the CPU")
        own.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
        own.set_defaults(command=command)
    arguments, rest = parser.parse_known_args()
    if rest and arguments.command is install:
        parser.error(f"install does not take {' '.join(rest)}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"{arguments.json} can't be written: it is a folder, or its own is missing")
    find_versions()
    if arguments.command is not install and not SITE.is_dir():
        sys.exit(f"Husk is not installed yet. Run:\n  python3 {sys.argv[0]} install")
    return int(arguments.command(arguments, rest))


if __name__ == "__main__":
    sys.exit(main())

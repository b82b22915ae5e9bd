"""Runs the corpus of subclass programs in conformance/."""

import json
import subprocess
import sys
from pathlib import Path

RUNNER = Path(__file__).parent / "conformance" / "run.py"


def verdicts(folder, tool, *flags):
    report = folder / "report.json"
    command = [sys.executable, RUNNER, "--tool", tool, "--json", report, *flags]
    subprocess.run(command, check=False)
    cases = json.loads(report.read_text())["cases"]
    report.unlink()
    assert len(cases) >= 108
    return {name: result["verdict"] for name, result in cases.items()}


def test_the_backend_passes_whatever_dynamo_does(tmp_path):
    ceiling, actual = verdicts(tmp_path, "compile:eager"), verdicts(tmp_path, "compile:husk")
    assert [name for name in ceiling if ceiling[name] == "ok" != actual[name]] == []


def test_jit_replays_every_case(tmp_path):
    actual = verdicts(tmp_path, "call:husk.jit", "--require-replay")
    assert {name: verdict for name, verdict in actual.items() if verdict != "ok"} == {}


def test_the_backend_declines_the_subclasses_that_dynamo_misreads(tmp_path):
    actual = verdicts(tmp_path, "compile-breaks:husk")
    wrong = [name for name, verdict in actual.items() if verdict.lower() == "wrong"]
    # These two files are about what any program can reach, and not about its subclasses.
    assert [name for name in wrong if not name.startswith(("reach.", "spellings."))] == []

"""The GPU bundle builds and runs by itself, here against the simulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

TOOLS = Path(__file__).parents[2] / "tools"
#: Runs a script as on a machine that has none of these.
WITHOUT = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['husk', 'torchao', 'optimum']));"
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def write_bundle(*arguments):
    command = [sys.executable, "-m", "bundle", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(TOOLS)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_bundle_checks_its_kernels(tmp_path, monkeypatch):
    # ccache then finds what an earlier run has built.
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("CXXFLAGS", f"-ffile-prefix-map={tmp_path}=.")
    folder, results = tmp_path / "a bundle", tmp_path / "results.json"
    only = "tile_packed|nf4$|int8_dynamic|int4_opaque$|int3_g20"
    written = write_bundle(folder, "--size=1024", "--only", only)
    assert written.returncode == 0, written.stderr

    # One case gets a wrong oracle.
    spoilt = torch.load(folder / "cases" / "check-nf4.pt")
    spoilt["expected"][100:] *= 1.01
    torch.save(spoilt, folder / "cases" / "check-spoilt.pt")

    command = [sys.executable, "-c", WITHOUT, folder / "run.py", "--simulate", "--json", results]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "FAILED check-spoilt: with 200 rows the error is 0.007" in done.stdout, done.stderr
    assert done.stdout.endswith("7 of 8 cases passed on the simulator\n"), done.stdout
    assert done.returncode == 1
    assert json.loads(results.read_text())["check-tile_packed"]["error"] < 1e-2


def test_another_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is no bundle" in write_bundle(tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

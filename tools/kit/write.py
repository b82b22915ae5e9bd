"""Writes a folder that installs, tests and times Husk on a machine with a GPU and no network."""

import argparse
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import BUILD, PYTHON, ROOT, digest, is_current, run

CARRIED = ROOT / "third_party" / "kit-requirements.txt"
OLDEST = ROOT / "third_party" / "oldest-requirements.txt"
CONTENTS = ["test/python", "tools/bench", "pyproject.toml", "LICENSE"]
MANIFEST = "husk-kit.json"


@dataclasses.dataclass(frozen=True)
class Releases:
    """Those of the other machine. By default they are the oldest that are tested."""

    python: str = "3.12"
    torch: str = "2.11.0"

    @property
    def build(self) -> Path:
        """It lies beside the usual one, so that ccache has all of the compiler already."""
        return BUILD.with_name(f"python{self.python}-torch{self.torch}")

    def make_environment(self) -> Path:
        """Gives the Python of an environment like the other machine's."""
        folder = self.build.with_name(f"{self.build.name}-venv")
        python, stamp = folder / "bin" / "python", folder / "requirements.stamp"
        if not is_current(stamp, OLDEST.read_text()):
            run(PYTHON, "-m", "pip", "install", "--quiet", "uv")
            uv: list[str | Path] = [PYTHON, "-m", "uv", "--quiet"]
            # pyenv's shims run only the release that is asked for.
            run(*uv, "venv", "--clear", "--python", self.python, folder, PYENV_VERSION=self.python)
            wanted: list[str | Path] = [f"torch=={self.torch}", "scikit-build-core", "-r", OLDEST]
            run(*uv, "pip", "install", "--python", python, *wanted)
            stamp.write_text(digest(OLDEST.read_text()))
        return python


def write_kit(folder: Path, releases: Releases) -> int:
    """Gives its size in bytes. The old kit stays until the new one is whole."""
    pip: list[str | Path] = [releases.make_environment(), "-m", "pip", "--quiet"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "kit")
        flags = ["--no-build-isolation", f"--config-settings=build-dir={releases.build}"]
        run(*pip, "wheel", "--no-deps", "--wheel-dir", draft / "wheels", *flags, ROOT)
        run(*pip, "download", "--no-deps", "--dest", draft / "wheels", "-r", CARRIED)
        for name in CONTENTS:
            if (ROOT / name).is_dir():
                ignored = shutil.ignore_patterns("__pycache__")
                shutil.copytree(ROOT / name, draft / name, ignore=ignored)
            else:
                shutil.copy(ROOT / name, draft)
        shutil.copy(Path(__file__).with_name("run.py"), draft)
        (draft / MANIFEST).write_text(json.dumps(dataclasses.asdict(releases)))
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft.rename(folder)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _can_replace(folder: Path) -> bool:
    is_empty = folder.is_dir() and not any(folder.iterdir())
    return not folder.exists() or is_empty or (folder / MANIFEST).is_file()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-kit", description=__doc__)
    parser.add_argument("folder", type=Path, help="a kit that is there already is replaced")
    for name in ("python", "torch"):
        default = getattr(Releases, name)
        parser.add_argument(f"--{name}", default=default, help=f"its release (default: {default})")
    arguments = parser.parse_args()
    releases, folder = Releases(arguments.python, arguments.torch), arguments.folder.resolve()
    if not re.fullmatch(r"3\.\d+", releases.python):
        parser.error(f"--python takes a release such as 3.12, not {releases.python!r}")
    if not re.fullmatch(r"\d+\.\d+\.\d+", releases.torch):
        parser.error(f"--torch takes a release such as 2.11.0, not {releases.torch!r}")
    if not _can_replace(folder):
        parser.error(f"{folder} exists, and is no kit")
    try:
        size = write_kit(folder, releases)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    print(f"Wrote {size / 2**20:.1f} MiB. On a machine with a GPU, run:")
    for command in ("install", "test", "bench"):
        print(f"  python3 {arguments.folder}/run.py {command}")


if __name__ == "__main__":
    main()

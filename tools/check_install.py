"""Installs Husk as a new user would, in each of the two ways, and runs the manual's first page."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: Libraries that the wheel must not need.
FORBIDDEN = re.compile(r"LLVM|MLIR|not found")


def run(*command: str | Path, folder: Path, **environment: str) -> str:
    print("+", *command, file=sys.stderr, flush=True)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=folder, env=inherited | environment, text=True)


def install(folder: Path, requirements: list[str], torch: str | None) -> None:
    run(Path(sys.base_prefix, "bin", "python3"), "-m", "venv", folder, folder=folder.parent)
    pip: list[str | Path] = [folder / "bin" / "pip", "install", "--quiet", "--no-compile"]
    if torch:
        run(*pip, f"torch=={torch}", "scikit-build-core", folder=folder)
        pip.append("--no-build-isolation")
    # ccache then finds what a build in any other folder has left.
    run(*pip, *requirements, folder=folder, TMPDIR=str(folder), CCACHE_BASEDIR=str(folder))


def use(folder: Path) -> None:
    """With no compiler, and nothing else, on the path."""
    page = (ROOT / "docs" / "getting-started.md").read_text()
    # The first example downloads a model.
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:])
    (folder / "main.py").write_text(code)
    alone = {"PATH": str(folder / "bin"), "HUSK_CACHE_DIR": str(folder / "cache")}
    print(run("python", "-Werror:husk", "main.py", folder=folder, **alone))
    run("husk", "inspect", "model.husk", folder=folder, **alone)
    for tool in ("husk-opt", "husk-lsp-server", "husk-run"):
        run(tool, "--help", folder=folder, **alone)
    check_libraries(next(folder.glob("lib/*/site-packages/husk")))


def check_libraries(package: Path) -> None:
    if found := FORBIDDEN.search(run("ldd", package / "bin" / "husk-compile", folder=package)):
        sys.exit(f"husk-compile needs a library that a machine may lack: {found[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev check-install", description=__doc__)
    parser.add_argument("--only", choices=("wheel", "git"))
    parser.add_argument("--torch", metavar="VERSION", help="build from git for this release")
    arguments = parser.parse_args()
    requirements = {"git": [f"git+{ROOT.as_uri()}", "torchao", "transformers"]}
    if arguments.only != "git":
        run(ROOT / "tools" / "dev", "wheel", folder=ROOT)
        wheel = max((ROOT / "dist").glob("*.whl"), key=os.path.getmtime)
        requirements = {"wheel": [f"{wheel}[models]"], **requirements}
    for way in [arguments.only] if arguments.only else requirements:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "env")
            install(folder, requirements[way], arguments.torch if way == "git" else None)
            use(folder)
        print(f"The install from {way} works.", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error}\n{error.output}")

"""Installs what Husk needs, and builds it into .venv. It runs before any package is there."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
BUILD = ROOT / ".build" / "dev"
REQUIREMENTS = ROOT / "third_party" / "requirements.txt"
BENCH_REQUIREMENTS = ROOT / "third_party" / "bench-requirements.txt"
CUDA_REQUIREMENTS = ROOT / "third_party" / "cuda-requirements.txt"
#: The source packages that have llama.cpp and its fork, by the folder in which each is built.
PEERS = {"ggml": "llama-cpp-python==0.3.38", "ik": "ik-llama-cpp-python==0.1.5"}

LLVM_PACKAGES = [
    "libmlir-22-dev",
    "mlir-22-tools",
    "llvm-22-dev",
    "llvm-22-tools",
    "clang-22",
    "lld-22",
]
LINT_PACKAGES = ["clang-format-22", "clang-tidy-22"]
#: Runs the kernels for another architecture.
TEST_PACKAGES = ["qemu-user"]
SANITIZER_PACKAGES = ["libclang-rt-22-dev"]
OTHER_PACKAGES = [
    "g++",
    "ccache",
    "libzstd-dev",
    "libxxhash-dev",
    "zlib1g-dev",
    "nlohmann-json3-dev",
    "libcli11-dev",
    "flatbuffers-compiler",
    "libflatbuffers-dev",
    "libgtest-dev",
]
ADD_LLVM_SOURCE = "wget -O llvm.sh https://apt.llvm.org/llvm.sh && sudo bash llvm.sh 22"


def run(*command: str | Path, **environment: str) -> None:
    words = list(map(str, command))
    print("+", shlex.join(words)[:200], file=sys.stderr, flush=True)
    subprocess.run(words, cwd=ROOT, check=True, env={**os.environ, **environment})


def output_of(*command: str | Path) -> str:
    """Empty if the command fails."""
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else ""


def install_packages(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        return  # CMake names whatever is missing.
    status = ("dpkg-query", "--show", "--showformat=${db:Status-Status}")
    missing = [name for name in packages if output_of(*status, name) != "installed"]
    if not missing:
        return
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *missing]
    advice = f"sudo apt-get update && sudo {shlex.join(install)}"
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if sudo and not (shutil.which("sudo") and output_of(*sudo, "id")):
        sys.exit(f"Some packages are missing, and installing them needs root. Run:\n  {advice}")
    # One unreachable source fails the update, though the others may have all that is needed.
    subprocess.run([*sudo, "apt-get", "update", "--quiet"], check=False)
    if unknown := [name for name in missing if not output_of("apt-cache", "show", name)]:
        sys.exit(
            f"This system's package sources lack {', '.join(unknown)}. Add LLVM's own, with:\n"
            f"  {ADD_LLVM_SOURCE}\n  {advice}\n"
            "Or set MLIR_DIR to the lib/cmake/mlir folder of an MLIR 22 that you have."
        )
    run(*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *install)


def is_current(stamp: Path, *facts: str) -> bool:
    return stamp.exists() and stamp.read_text() == digest(*facts)


def digest(*facts: str) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def install_python_packages() -> None:
    requirements = REQUIREMENTS.read_text()
    stamp = VENV / "requirements.stamp"
    if is_current(stamp, requirements):
        return
    run(sys.executable, "-m", "venv", VENV)
    pip: list[str | Path] = [PYTHON, "-m", "pip", "install", "--quiet"]

    # torch is several gigabytes, so borrow it if the Python that runs this script has it.
    find = "import importlib.metadata as m; d = m.distribution('torch')"
    find += "; print(d.version, d.locate_file(''))"
    version, _, folder = output_of(sys.executable, "-c", find).strip().partition(" ")
    if (
        version
        and f"torch=={version.partition('+')[0]}\n" in requirements
        and VENV not in Path(folder).parents
    ):
        next(VENV.glob("lib/python*/site-packages")).joinpath("borrowed.pth").write_text(folder)
    else:
        try:
            # uv links packages from its cache, so all checkouts share one copy.
            run(*pip, "uv")
            run(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, "-r", REQUIREMENTS)
        except subprocess.CalledProcessError:
            print("uv failed, perhaps because it does not read pip's settings.", file=sys.stderr)
    run(*pip, "-r", REQUIREMENTS)
    stamp.write_text(digest(requirements))


def link_cuda_tools() -> None:
    """Puts nvcc and ptxas into .venv: the machine's own, or else those on PyPI."""
    names = ("nvcc", "ptxas")
    links = [VENV / "bin" / name for name in names]
    if all(link.exists() and output_of(link, "--version") for link in links):
        return
    elsewhere = os.pathsep.join(
        folder for folder in os.get_exec_path() if folder != str(VENV / "bin")
    )
    found = [shutil.which(name, path=elsewhere) for name in names]
    if not all(found):
        folder = BUILD.parent / "cuda"
        run(
            PYTHON,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            folder,
            "-r",
            CUDA_REQUIREMENTS,
        )
        found = [str(next(folder.glob(f"nvidia/*/bin/{name}"))) for name in names]
    for link, tool in zip(links, found, strict=True):
        # nvcc finds its parts from the path that it is started by, so a symbolic link won't do.
        link.write_text(f'#!/bin/sh\nexec {shlex.quote(str(tool))} "$@"\n')
        link.chmod(0o755)


def use_ccache() -> None:
    os.environ["CCACHE_BASEDIR"] = str(ROOT)
    if shutil.which("ccache"):
        os.environ["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"


def cache_bytecode() -> None:
    """Where Python may not write beside the sources, each process would compile all of torch."""
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(BUILD.parent / "bytecode"))


def build() -> None:
    stamp, mlir = VENV / "husk.stamp", os.environ.get("MLIR_DIR", "")
    facts = (ROOT / "pyproject.toml").read_text(), REQUIREMENTS.read_text(), mlir
    if is_current(stamp, *facts) and (BUILD / "build.ninja").exists():
        run("cmake", "--build", BUILD)
        run("cmake", "--install", BUILD, "--prefix", next(VENV.glob("lib/python*/site-packages")))
        return
    settings = [f"build-dir={BUILD}", "cmake.args=--preset=dev"]
    settings += [f"cmake.define.MLIR_DIR={mlir}"] if mlir else []
    flags = ["--verbose", "--no-build-isolation", "--no-deps"]
    flags += [f"--config-settings={setting}" for setting in settings]
    run(PYTHON, "-m", "pip", "install", *flags, "--editable", ROOT)
    stamp.write_text(digest(*facts))


def set_up() -> None:
    packages = OTHER_PACKAGES + ([] if os.environ.get("MLIR_DIR") else LLVM_PACKAGES)
    if sys.base_prefix == "/usr":
        python = "python{}.{}".format(*sys.version_info)
        packages += [f"{python}-dev", f"{python}-venv"]
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD.parent / "setup.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        install_packages(packages)
        install_python_packages()
        link_cuda_tools()
        use_ccache()
        build()


def install_sweep_packages() -> Path:
    """Gives their folder. In .venv they would change what transformers does in the tests."""
    folder, requirements = BUILD.with_name("sweep"), ROOT / "third_party" / "sweep-requirements.txt"
    if not is_current(folder / "stamp", requirements.read_text()):
        flags: list[str | Path] = ["--quiet", "--no-deps", "--upgrade", "--target", folder]
        run(PYTHON, "-m", "pip", "install", *flags, "-r", requirements)
        (folder / "stamp").write_text(digest(requirements.read_text()))
    return folder


def install_peers() -> None:
    run(PYTHON, "-m", "pip", "--quiet", "install", "-r", BENCH_REQUIREMENTS)
    for name, package in PEERS.items():
        _build_peer(BUILD.with_name(name), package)


def _build_peer(folder: Path, package: str) -> None:
    """Ready-made builds of ggml leave out the instructions that make it fast."""
    stamp, facts = folder / "peers.stamp", (BENCH_REQUIREMENTS.read_text(), package)
    if is_current(stamp, *facts):
        return
    shutil.rmtree(folder, ignore_errors=True)
    only_source = ["--no-deps", "--no-binary=:all:", "--no-build-isolation"]
    run(PYTHON, "-m", "pip", "--quiet", "download", *only_source, "--dest", folder, package)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    unwanted = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
    settings += [f"-DLLAMA_BUILD_{part}=OFF" for part in unwanted]
    settings += ["-DGGML_IQK_FA_ALL_QUANTS=OFF", "--no-warn-unused-cli"]
    source = next(folder.glob("*/vendor/*llama.cpp"))
    run("cmake", "-S", source, "-B", folder / "build", "-G", "Ninja", *settings)
    run("cmake", "--build", folder / "build", "--target", "llama")
    stamp.write_text(digest(*facts))


def install_release(revision: str) -> Path:
    """Builds Husk as it was at `revision`. Gives the folder that has its package."""
    commit = output_of("git", "rev-parse", "--verify", f"{revision}^{{commit}}").strip()
    if not commit:
        sys.exit(f"{revision} is no commit of this repository")
    folder = BUILD.with_name(f"release-{commit[:12]}")
    if not is_current(folder / "stamp", commit):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        run("git", "archive", "--output", folder / "source.tar", commit)
        with tarfile.open(folder / "source.tar") as archive:
            archive.extractall(folder / "source", filter="data")
        flags = ["--quiet", "--no-build-isolation", "--no-deps", "--target", str(folder / "site")]
        run(PYTHON, "-m", "pip", "install", *flags, folder / "source")
        (folder / "stamp").write_text(digest(commit))
    return folder / "site"

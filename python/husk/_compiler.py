"""Runs husk-compile as a child process."""

import functools
import hashlib
import os
import platform
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

from husk import _cache
from husk._options import Options
from husk._tools import find_tool
from husk.errors import CompileError

_MAX_LOG_LINES = 30
_DIAGNOSTIC = re.compile(r"^(.+?:\d+):\d+: (?:error: |note: called from)", re.MULTILINE)


def compile_module(text: str, emit: str, options: Options, source_line: str) -> bytes:
    """What `husk-compile --emit=...` makes of the traced module `text`.

    `source_line` is blamed for a failure that has no better place.
    """
    compiler = Path(os.environ.get("HUSK_COMPILER") or find_tool("husk-compile"))
    command = [str(compiler), f"--emit={emit}", *options.flags()]
    if emit in ("desugared", "fused", "kernels"):
        command.append("--mlir-print-local-scope")
    try:
        identity = compiler.stat()
        facts = [*command, identity.st_size, identity.st_mtime_ns, _describe_processor(), text]
        if os.path.isfile(options.tuning):
            facts.append(Path(options.tuning).read_bytes())
        key = hashlib.sha256(repr(facts).encode()).hexdigest()
        if (cached := _cache.load(key)) is not None:
            return cached
        child = _run(command, text)
    except OSError as error:
        raise _failure(command, text, f"it could not be started: {error}", source_line) from error

    if child.returncode == 0:
        _cache.store(key, child.stdout)
        return child.stdout
    log = child.stderr.decode(errors="replace").strip()
    if child.returncode < 0:
        log = f"it died of the signal '{signal.strsignal(-child.returncode)}'\n{log}".strip()
    places = [place for place in _DIAGNOSTIC.findall(log) if not place.startswith("<stdin>")]
    log = "\n".join(log.splitlines()[:_MAX_LOG_LINES])
    raise _failure(command, text, log, places[-1] if places else source_line)


def _run(command: list[str], text: str) -> subprocess.CompletedProcess[bytes]:
    """`subprocess.run`, which after Ctrl-C does not wait for the child that it has killed."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            output, log = child.communicate(text.encode())
        finally:
            child.kill()
            child.wait()
    return subprocess.CompletedProcess(command, child.returncode, output, log)


def _failure(command: list[str], text: str, log: str, source_line: str) -> CompileError:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="husk-", suffix=".mlir", delete=False) as file:
            file.write(text)
        advice = "To reproduce:\n  " + shlex.join([*command, file.name, "-o", os.devnull])
    except OSError as error:
        advice = f"The program could not be saved to reproduce this: {error}"
    return CompileError(f"{source_line}: the compiler failed: {log}\n{advice}")


@functools.cache
def _describe_processor() -> str:
    """What "native" stands for. A home folder, and so a cache, may serve several machines."""
    fields = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implem", "CPU part")
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return platform.node()
    return "\n".join(line for line in first.splitlines() if line.startswith(fields))

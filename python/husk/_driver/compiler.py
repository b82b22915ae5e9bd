"""Runs husk-compile as a child process."""

import functools
import hashlib
import os
import platform
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

from husk._base import schema
from husk._base.native import native
from husk._driver import cache
from husk._driver.options import Options
from husk._driver.tools import find_tool
from husk.errors import CompileError

STAGES = ("traced", "desugared", "fused", "kernels")
Measured = tuple[schema.Measurement, ...]
_MAX_LOG_LINES = 30


def compile_program(
    text: str, measurements: Measured, options: Options, source_line: str
) -> schema.Compiled:
    output = compile_module(text, measurements, "program", options, source_line)
    return native.decode(schema.Compiled, output)


def compile_module(
    text: str, measurements: Measured, emit: str, options: Options, source_line: str
) -> bytes:
    """What `husk-compile --emit=...` makes of the traced module `text`.

    `source_line` is blamed for a failure.
    """
    data = text.encode()
    if measurements:
        data = native.encode(schema.Measurements(weights=measurements, ir=data))
    compiler = Path(os.environ.get("HUSK_COMPILER") or find_tool("husk-compile"))
    command = [str(compiler), f"--emit={emit}", *options.flags()]
    command += ["--mlir-print-local-scope"] * (emit in STAGES)
    command += ["--mlir-print-debuginfo"] * (emit == "traced")
    try:
        identity = compiler.stat()
        facts = [*command, identity.st_size, identity.st_mtime_ns, _describe_processor()]
        if os.path.isfile(options.tuning):
            facts.append(Path(options.tuning).read_bytes())
        key = hashlib.sha256(repr(facts).encode() + data).hexdigest()
        if (cached := cache.load(key)) is not None:
            return cached
        child = _run([*command, f"--kernel-cache={cache.open_folder()}"], data)
    except OSError as error:
        raise _failure(command, data, f"it could not be started: {error}", source_line) from error

    if child.returncode == 0:
        cache.store(key, child.stdout)
        return child.stdout
    log = child.stderr.decode(errors="replace").strip()
    if child.returncode < 0:
        log = f"it died of the signal '{signal.strsignal(-child.returncode)}'\n{log}".strip()
    log = "\n".join(log.splitlines()[:_MAX_LOG_LINES])
    raise _failure(command, data, log, source_line)


def _run(command: list[str], data: bytes) -> subprocess.CompletedProcess[bytes]:
    """`subprocess.run`, which after Ctrl-C does not wait for the child that it has killed."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            output, log = child.communicate(data)
        finally:
            child.kill()
            child.wait()
    return subprocess.CompletedProcess(command, child.returncode, output, log)


def _failure(command: list[str], data: bytes, log: str, source_line: str) -> CompileError:
    try:
        with tempfile.NamedTemporaryFile(prefix="husk-", suffix=".input", delete=False) as file:
            file.write(data)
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

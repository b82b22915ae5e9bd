"""A folder of compiled programs and kernels that any number of processes can share.

An entry appears by an atomic rename and starts with its own checksum, so a reader needs no lock
and never sees half of one. Processes that miss at the same time each compile, and the last rename
wins. The cache only saves time: where it can't be used, Husk compiles.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from pathlib import Path

from husk.errors import HuskError

_DEFAULT_MEGABYTES = 1000
_PARTIAL = ".partial-"
#: After this long, a partial entry is that of a process that has died.
_PARTIAL_SECONDS = 3600
#: The folder may be one that also holds the user's own files.
_ENTRY = re.compile("[0-9a-f]{64}")
#: By folder and limit: how many bytes this process may add before it looks again.
_allowances: dict[tuple[Path, int], int] = {}


def folder() -> Path:
    if explicit := os.environ.get("HUSK_CACHE_DIR"):
        return Path(explicit)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "husk")


def _find_limit() -> int:
    given = os.environ.get("HUSK_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not given.isdecimal():
        raise HuskError(f"HUSK_CACHE_MB must be a number of megabytes, not {given!r}")
    return int(given) * 10**6


def open_folder() -> str:
    """For husk-compile, which keeps single kernels there. Empty if it is not to."""
    with contextlib.suppress(OSError):
        if _find_limit():
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            return str(folder())
    return ""


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    try:
        with open(os.open(folder() / key, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            # Entries hold machine code, so another user's are not to be run.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            data = file.read() or b""
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
    except OSError:
        return None
    size = hashlib.sha256().digest_size
    return data[size:] if data[:size] == _checksum(key, data[size:]) else None


def store(key: str, content: bytes) -> None:
    data = _checksum(key, content) + content
    if not open_folder():
        return
    limit = _find_limit()
    with contextlib.suppress(OSError):
        if len(data) > limit:
            _shrink(limit)
            return
        _make_room(len(data), limit)
        descriptor, temporary = tempfile.mkstemp(prefix=_PARTIAL, dir=folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(temporary, folder() / key)
        except BaseException:
            os.unlink(temporary)
            raise


def _make_room(size: int, limit: int) -> None:
    """Listing thousands of entries takes longer than a small compilation, so it is done only when
    the room that was found is used up, or other processes may have used much of it."""
    place = folder(), limit
    _allowances[place] = _allowances.get(place, 0) - 2 * size  # Its kernels are there too.
    if _allowances[place] < 0:
        _allowances[place] = min(_shrink(limit - size), limit // 16)


def _shrink(room: int) -> int:
    """Keeps the entries used last that fit in `room` bytes, and gives what is left of that. Others
    may be removing some too."""
    entries = []
    for path in folder().iterdir():
        with contextlib.suppress(OSError):
            status = path.lstat()
            if _ENTRY.fullmatch(path.name) and status.st_uid == os.geteuid():
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif (
                path.name.startswith(_PARTIAL) and status.st_mtime < time.time() - _PARTIAL_SECONDS
            ):
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
    return max(room, 0)

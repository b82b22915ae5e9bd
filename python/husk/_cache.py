"""A folder of compiled programs that any number of processes can share.

An entry appears by an atomic rename and starts with its own checksum, so a reader needs no lock
and never sees half of one. Processes that miss at the same time each compile, and the last rename
wins. The cache only saves time: where it can't be used, Husk compiles.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def folder() -> Path:
    if explicit := os.environ.get("HUSK_CACHE_DIR"):
        return Path(explicit)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "husk")


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    try:
        with open(folder() / key, "rb") as file:
            # Entries hold machine code, so another user's are not to be run.
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(key, content) else None


def store(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix=".partial-", dir=folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(temporary, folder() / key)
        except BaseException:
            os.unlink(temporary)
            raise

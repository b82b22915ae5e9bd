"""Finds the executables that come with the package, and starts them as console scripts."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NoReturn

import husk
from husk.errors import HuskError


def find_tool(name: str) -> Path:
    # An editable install has two folders: the sources, and what was built.
    for folder in husk.__path__:
        if (path := Path(folder, "bin", name)).is_file():
            return path
    raise HuskError(f"{name} is missing from the installation; in a checkout, run tools/dev setup")


def find_cmake_package() -> Path:
    return find_tool("husk-run").parents[1] / "lib" / "cmake" / "Husk"


def _become(name: str) -> NoReturn:
    os.execv(find_tool(name), [name, *sys.argv[1:]])


def husk_opt() -> NoReturn:
    _become("husk-opt")


def husk_compile() -> NoReturn:
    _become("husk-compile")


def husk_lsp_server() -> NoReturn:
    _become("husk-lsp-server")


def husk_run() -> NoReturn:
    # torch need not lie beside Husk, where the executable looks for it.
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        folders = os.environ.get("LD_LIBRARY_PATH"), str(Path(torch.origin).with_name("lib"))
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    _become("husk-run")

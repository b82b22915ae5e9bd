"""Tells the user's code from that of Python, PyTorch and Husk.

Any other package, such as transformers or torchao, counts as the user's, and so does
`husk.formats`.
"""

import functools
import importlib.util
import os
import sys
import sysconfig

_PACKAGES = ("torch", "husk", "sympy", "mpmath", "numpy")
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def _find_folders(*packages: str) -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(
        folder + os.sep for spec in specs for folder in spec.submodule_search_locations or ()
    )


_ACTING = (*_find_folders("torch", "husk", "sympy", "mpmath"), "<eval_with_key>")
_FORMATS = tuple(folder + "formats" + os.sep for folder in _find_folders("husk"))
_PREFIXES = (*_ACTING, *_find_folders("numpy"), "<frozen ")


@functools.lru_cache(4096)
def is_users(filename: str) -> bool:
    if filename.startswith(_PREFIXES):
        return filename.startswith(_FORMATS)
    return not filename.startswith(_STANDARD) or "-packages" in filename


@functools.lru_cache(4096)
def is_helper(filename: str) -> bool:
    """Whether it is Python's or NumPy's, which act for whoever calls them."""
    return not is_users(filename) and not filename.startswith(_ACTING)


def is_users_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    if package in _PACKAGES:
        return f"{name}.".startswith("husk.formats.")
    # A user's own module may have the name of a standard one, such as `test`.
    filename = getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.stdlib_module_names or bool(filename and is_users(filename))

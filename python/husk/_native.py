"""Loads the extension, after the torch that it links against."""

import importlib.metadata

import torch

from husk.errors import HuskError

_REBUILD = "rebuild it with tools/dev setup, or pip install --no-build-isolation"

try:
    import husk._C as native
except ImportError as error:
    raise HuskError(
        f"Husk's runtime does not load with torch {torch.__version__} ({error}); {_REBUILD}"
    ) from error

# libtorch's C++ interface changes with every release.
if (_installed := importlib.metadata.version("torch")) != native.TORCH_VERSION:
    raise HuskError(
        f"Husk was built for torch {native.TORCH_VERSION} but {_installed} is installed; {_REBUILD}"
    )

__all__ = ["native"]

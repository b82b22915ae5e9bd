"""Loads the extension, after the torch that it links against."""

import importlib.metadata

import torch

from husk.errors import HuskError

_REBUILD = """To rebuild it for this torch, run tools/dev setup in a checkout, or:
  pip install scikit-build-core
  pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <Husk's source>"""

try:
    import husk._C as native
except ImportError as error:
    raise HuskError(
        f"Husk's runtime does not load with torch {torch.__version__}, and was probably built for "
        f"another ({error}). {_REBUILD}"
    ) from error

# libtorch's C++ interface changes with every release, but not with a suffix such as "+cpu".
_built, _installed = (
    version.partition("+")[0]
    for version in (native.TORCH_VERSION, importlib.metadata.version("torch"))
)
if _built != _installed:
    raise HuskError(f"Husk was built for torch {_built} but {_installed} is installed. {_REBUILD}")

__all__ = ["native"]

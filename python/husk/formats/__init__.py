"""The quantized formats of checkpoints, each a tensor with a `dequantize` in plain PyTorch.

The compiler knows none of them, and treats this package as it does a user's code.
"""

from husk.formats._base import Joined, PackedTensor
from husk.formats._floats import BitsAndBytesTensor, BlockScaledTensor, FP4Tensor
from husk.formats._gguf import GGUFTensor
from husk.formats._gguf_file import read_gguf
from husk.formats._inputs import QuantizedInputs
from husk.formats._integers import AWQTensor, GPTQTensor, MLXTensor, PackQuantizedTensor

__all__ = [
    "AWQTensor",
    "BitsAndBytesTensor",
    "BlockScaledTensor",
    "FP4Tensor",
    "GGUFTensor",
    "GPTQTensor",
    "Joined",
    "MLXTensor",
    "PackQuantizedTensor",
    "PackedTensor",
    "QuantizedInputs",
    "read_gguf",
]

"""ggml's products, as llama.cpp sets them up: built natively, and repacked where they can be."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

#: Where `tools/dev bench` builds it.
LIBRARY = Path(__file__).resolve().parents[2] / ".build/ggml/build/bin/libggml-cpu.so"
_F32 = 0
_CONTEXT_BYTES = 1 << 20
_IGNORE_MESSAGE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _load() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise ImportError("ggml has not been built")
    library = ctypes.CDLL(str(LIBRARY))
    if (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and not library.ggml_cpu_has_avx2()
    ):
        raise ImportError("ggml was built without AVX2")
    library.ggml_log_set(_IGNORE_MESSAGE, None)
    return library


def _call(name: str, *arguments: Any) -> c_void_p:
    function = getattr(_load(), f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _find_repacking() -> c_void_p:
    """The type of buffer that interleaves the rows of the weights that are put into it."""
    registry = _call("backend_cpu_reg")
    address = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    list_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
    types = list_types(_call("backend_reg_dev_get", registry, c_size_t(0)))
    index = 0
    while types[index]:
        found = c_void_p(types[index])
        if ctypes.string_at(_call("backend_buft_name", found)) == b"CPU_REPACK":
            return found
        index += 1
    raise ImportError("ggml was built without repacking")


def _new_context() -> c_void_p:
    return _call("init", _Parameters(_CONTEXT_BYTES, None, True))


def _transfer(direction: str, target: c_void_p, tensor: Tensor) -> None:
    address, size = c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
    _call(f"backend_tensor_{direction}", target, address, c_size_t(0), size)


def quantize(weight: Tensor, kind: str) -> Tensor:
    """The blocks of each row."""
    number = gguf.GGMLQuantizationType[kind]
    blocks = torch.empty(gguf.quant_shape_to_byte_shape(weight.shape, number), dtype=torch.uint8)
    addresses, sizes = (c_void_p(t.data_ptr()) for t in (weight, blocks)), (0, *weight.shape)
    _call("quantize_chunk", int(number), *addresses, *map(c_int64, sizes), None)
    return blocks


class Weights:
    """Copies of a weight whose rows are `blocks` of the type `kind`."""

    @classmethod
    def of_codes(cls, codes: Tensor, scales: Tensor, copies: int) -> "Weights":
        """In Q4_0, with `codes` from -8 to 7, and one of `scales` for each 32 of them."""
        low, high = (codes + 8).byte().view(-1, 2, 16).unbind(1)
        blocks = torch.cat([scales.half().view(-1, 1).view(torch.uint8), low | high << 4], 1)
        return cls(blocks.view(len(codes), -1), "Q4_0", copies)

    def __init__(self, blocks: Tensor, kind: str, copies: int) -> None:
        number = gguf.GGMLQuantizationType[kind]
        self._rows, columns = gguf.quant_shape_from_byte_shape(blocks.shape, number)
        sizes, source = (c_int64(columns), c_int64(self._rows)), (c_int64(columns), c_int64(1))
        device = _call("backend_reg_dev_get", _call("backend_cpu_reg"), c_size_t(0))
        for memory in (_find_repacking(), _call("backend_cpu_buffer_type")):
            context = _new_context()
            self._tensors = [
                _call("new_tensor_2d", context, int(number), *sizes) for _ in range(copies)
            ]
            _call("backend_alloc_ctx_tensors_from_buft", context, memory)
            row = _call("new_tensor_2d", context, _F32, *source)
            product = _call("mul_mat", context, self._tensors[0], row)
            if (_call("backend_dev_supports_op", device, product).value or 0) & 1:
                break
        for tensor in self._tensors:
            _transfer("set", tensor, blocks)
        self._backend = _call("backend_cpu_init")
        _call("backend_cpu_set_n_threads", self._backend, torch.get_num_threads())

    def bind(self, inputs: list[Tensor]) -> Callable[[], Tensor]:
        """Multiplies each of `inputs` by a copy, all in one graph, and gives the last result."""
        context = _new_context()
        graph = _call("new_graph", context)
        sources = [
            _call("new_tensor_2d", context, _F32, *map(c_int64, reversed(x.shape))) for x in inputs
        ]
        for weight, source in zip(self._tensors, sources, strict=False):
            product = _call("mul_mat", context, weight, source)
            _call("build_forward_expand", graph, product)
        _call("backend_alloc_ctx_tensors", context, self._backend)
        for source, x in zip(sources, inputs, strict=True):
            _transfer("set", source, x)
        result = torch.empty(len(inputs[-1]), self._rows)

        def run() -> Tensor:
            _call("backend_graph_compute", self._backend, graph)
            _transfer("get", product, result)
            return result

        return run

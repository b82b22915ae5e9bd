"""llama.cpp, built natively, on a Llama that it has quantized."""

import ctypes
import importlib
import math
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from bench.ggml import LIBRARY

_IGNORE_MESSAGE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(
    lambda *_: None
)


def find_source() -> Path:
    """That of the llama.cpp which `tools/dev bench` has built."""
    source = next(LIBRARY.parents[2].glob("*/vendor/llama.cpp"), None)
    if not source or not LIBRARY.with_name("libllama.so").exists():
        raise ImportError("llama.cpp has not been built")
    return source


def convert(folder: Path, path: Path) -> None:
    """To float32, with llama.cpp's converter."""
    script = find_source() / "convert_hf_to_gguf.py"
    command = [sys.executable, str(script), str(folder), f"--outfile={path}", "--outtype=f32"]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise RuntimeError(done.stderr[-2000:])


def write_gguf(
    config: Any,
    shapes: dict[str, torch.Size],
    weights: Iterable[torch.Tensor],
    path: Path,
    form: str,
) -> None:
    """For timing only: it leaves out the permutation that llama.cpp's rotary embedding needs."""
    find_source()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = [gguf.GGMLQuantizationType[form if len(s) == 2 else "F32"] for s in shapes.values()]
    for (name, shape), kind in zip(shapes.items(), kinds, strict=True):
        sizes = gguf.quants.quant_shape_to_byte_shape(shape, kind)
        own = names.get_name(name, try_suffixes=(".weight",)) or name
        writer.add_tensor_info(own, sizes, numpy.dtype("uint8"), math.prod(sizes), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for weight, kind in zip(weights, kinds, strict=True):
        if kind.name == "BF16":
            writer.write_tensor_data(weight.view(torch.uint8).numpy())
        else:
            writer.write_tensor_data(gguf.quants.quantize(weight.float().numpy(), kind))
    writer.close()


def _start() -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LIBRARY.parent)
    sys.path.append(str(find_source().parents[1]))
    api = importlib.import_module("llama_cpp")
    api.llama_log_set(ctypes.cast(_IGNORE_MESSAGE, api.llama_log_callback), None)
    api.llama_backend_init()
    return api


def quantize(source: Path, path: Path, threads: int, kind: str = "Q4_0") -> None:
    """All that `llama-quantize SOURCE PATH KIND` does."""
    api = _start()
    settings = api.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
    if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError("llama.cpp failed to quantize")


class Llama:
    """With llama.cpp's default settings."""

    def __init__(self, path: Path, context: int, threads: int) -> None:
        api = self._api = _start()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = context, threads, threads
        self._context = api.llama_init_from_model(model, settings)

    def reset(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def append(self, tokens: list[int]) -> None:
        """Computes the logits of the last."""
        array = (self._api.llama_token * len(tokens))(*tokens)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp failed to decode")

    def get_logits(self, count: int) -> torch.Tensor:
        return torch.tensor(self._api.llama_get_logits_ith(self._context, -1)[:count])


class Vocabulary:
    def __init__(self, path: Path) -> None:
        api = self._api = _start()
        settings = api.llama_model_default_params()
        settings.vocab_only = True
        self._own = api.llama_model_get_vocab(api.llama_model_load_from_file(bytes(path), settings))

    def encode(self, text: str) -> list[int]:
        """With the tokens that start a text, and any special ones that it spells."""
        data = text.encode()
        room = (self._api.llama_token * (3 * len(data) + 8))()
        count = self._api.llama_tokenize(self._own, data, len(data), room, len(room), True, True)
        return list(room[:count])

"""llama.cpp and its fork ik_llama.cpp, built natively, on whole models."""

import ctypes
import importlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from bench.ggml import LIBRARY

#: The most tokens that either takes in a call.
_BATCH = 2048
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


def _load(api: Any, path: Path, settings: Any) -> Any:
    if not (model := api.llama_model_load_from_file(bytes(path), settings)):
        raise RuntimeError(f"{api.__name__} failed to load {path.name}")
    return model


class Llama:
    """With llama.cpp's default settings."""

    def __init__(self, path: Path, context: int, threads: int) -> None:
        api = self._api = _start()
        model = _load(api, path, api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = context, threads, threads
        self._context = api.llama_init_from_model(model, settings)

    def reset(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def append(self, tokens: list[int]) -> None:
        """Computes the logits of the last."""
        for first in range(0, len(tokens), _BATCH):
            piece = tokens[first : first + _BATCH]
            array = (self._api.llama_token * len(piece))(*piece)
            if self._api.llama_decode(self._context, self._describe(array)):
                raise RuntimeError("llama.cpp failed to decode")

    def _describe(self, tokens: Any) -> Any:
        return self._api.llama_batch_get_one(tokens, len(tokens))

    def get_logits(self, count: int) -> torch.Tensor:
        return torch.tensor(self._api.llama_get_logits_ith(self._context, -1)[:count])


class Fork(Llama):
    """ik_llama.cpp, with its weights repacked as `--run-time-repack` does, which is its fastest."""

    def __init__(self, path: Path, context: int, threads: int) -> None:
        folder = LIBRARY.parents[3] / "ik"
        if not (library := folder / "build/src/libllama.so").exists():
            raise ImportError("ik_llama.cpp has not been built")
        os.environ["IK_LLAMA_CPP_LIB_PATH"] = str(library)
        sys.path.append(str(next(folder.glob("*/ik_llama_cpp")).parent))
        api = self._api = importlib.import_module("ik_llama_cpp._ctypes_api")
        api._lib.llama_log_set(_IGNORE_MESSAGE, None)
        api.llama_backend_init()
        loading, settings = api.llama_model_default_params(), api.llama_context_default_params()
        loading.repack_tensors, loading.use_mmap = True, False
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = context, threads, threads
        model = _load(api, path, loading)
        self._context, self._length = api.llama_init_from_model(model, settings), 0

    def reset(self) -> None:
        self._api.llama_kv_cache_clear(self._context)
        self._length = 0

    def _describe(self, tokens: Any) -> Any:
        first, self._length = self._length, self._length + len(tokens)
        return self._api.llama_batch(len(tokens), tokens, all_pos_0=first, all_pos_1=1)


PEERS = {"llama.cpp": Llama, "ik_llama.cpp": Fork}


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

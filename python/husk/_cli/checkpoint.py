"""Loads a checkpoint for `husk compile`, with what makes the model's inputs."""

import dataclasses
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from husk._checkpoints import contents, loading
from husk._checkpoints.source import Source
from husk._cli import warn
from husk.errors import HuskError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.*")


@dataclasses.dataclass
class Preprocessing:
    """How a model's inputs are made."""

    #: The tokenizer as `husk generate` rebuilds it, and the names of what it gives.
    tokenizer: dict[str, Any] | None = None
    input_names: list[str] | None = None
    image_size: tuple[int, int] | None = None


def load(
    source: Source, dtype: str | None, default: str, quantizes: bool
) -> tuple[Any, Preprocessing]:
    """A checkpoint in safetensors that is quantized has its own `default`."""
    with loading.naming(source.name, source.place):
        held = contents.read(source)
        if held.is_quantized and quantizes:
            raise HuskError(f"{source.name} is already quantized; leave --quantize out")
        dtype = dtype or ("auto" if held.is_quantized and not source.gguf else default)
        model = loading.load_model(source, held, warn, dtype=dtype)
    if held.metadata:
        return model, _build_tokenizer(held.metadata)
    if model.main_input_name == "pixel_values":
        return model, Preprocessing(image_size=_find_image_size(source))
    return model, _load_tokenizer(source.place)


def _build_tokenizer(metadata: dict[str, Any]) -> Preprocessing:
    from husk._checkpoints.gguf_tokenizer import describe_tokenizer

    try:
        return Preprocessing(describe_tokenizer(metadata))
    except Exception as error:  # The library of tokenizers raises nothing more exact.
        warn(f"the file will have no tokenizer, since the checkpoint's can't be used: {error}")
        return Preprocessing()


def _load_tokenizer(source: str) -> Preprocessing:
    if Path(source).is_dir() and not any(any(Path(source).glob(f)) for f in _TOKENIZER_FILES):
        return Preprocessing()
    if (path := Path(source, "tokenizer.json")).is_file():
        try:
            tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # It raises nothing more exact.
            raise HuskError(f"the checkpoint's {path.name} is damaged: {error}") from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
        described = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # Such as one that needs code from the repository.
        warn(f"the file will have no tokenizer, since the checkpoint's can't be used: {error!r}")
        return Preprocessing()
    settings = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    return Preprocessing({"json": described, "settings": settings}, tokenizer.model_input_names)


def _find_image_size(source: Source) -> tuple[int, int] | None:
    """That of a square picture after the checkpoint's processor, if it has one."""
    settings = source.read_json("preprocessor_config.json") or {}
    size = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = size or (settings.get("do_resize", True) and settings.get("size"))
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    sides = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
    if size and (len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides)):
        raise HuskError(f"preprocessor_config.json gives no height and width, but {sides}")
    return (sides[0], sides[1]) if size else None

"""Loads what a transformers checkpoint holds, and says so if it can't."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from husk._cli import warn
from husk.errors import HuskError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.*")
#: The text that transformers reads. A folder may hold much else.
_TEXT_FILES = """*config.json *.index.json tokenizer.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt chat_template.json *.jinja""".split()  # noqa: SIM905


@dataclasses.dataclass
class Preprocessing:
    """How a model's inputs are made."""

    #: The tokenizer as `husk generate` rebuilds it, and the names of what it gives.
    tokenizer: dict[str, Any] | None = None
    input_names: list[str] | None = None
    image_size: tuple[int, int] | None = None


@contextlib.contextmanager
def opened(name: str) -> Iterator[str]:
    """Gives the name to load from. For a folder that is a view of it whose text is plain UTF-8,
    since transformers would misread or skip a file that starts with a byte order mark."""
    if not Path(name).is_dir():
        yield name
        return
    with tempfile.TemporaryDirectory() as view:
        for path in Path(name).iterdir():
            if (
                path.is_file()
                and not path.name.startswith(".")
                and any(map(path.match, _TEXT_FILES))
            ):
                Path(view, path.name).write_text(_read_text(path), "utf-8")
            else:
                Path(view, path.name).symlink_to(path.absolute())
        yield view


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
        if "\0" in text:
            raise ValueError("it has a null character, as UTF-16 would")
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError, RecursionError) as error:
        kind = "JSON" if path.suffix == ".json" else "text"
        raise HuskError(f"{path} can't be read as {kind} in UTF-8: {error}") from None
    return text


def load_model(source: str, name: str, dtype: str | None, default: str, quantizes: bool) -> Any:
    """`name` is what the user calls `source`. A quantized checkpoint has its own `default`."""
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        is_quantized = bool(getattr(config, "quantization_config", None))
        if is_quantized and quantizes:
            raise HuskError(f"{name} is already quantized; leave --quantize out")
        named = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        cls: Any = named if is_model else transformers.AutoModel
        model, found = cls.from_pretrained(
            source,
            dtype=dtype or ("auto" if is_quantized else default),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are listed.
        )
    except HuskError:
        raise
    except Exception as error:  # The hub, the disk and each format raise their own.
        cause = f"{error} is unknown or missing" if isinstance(error, KeyError) else error
        raise HuskError(f"{name} can't be loaded: {cause}".replace(source, name)) from error
    if missing := found["missing_keys"]:
        raise HuskError(
            f"{name} lacks weights that a {type(model).__name__} needs: {_list(missing)}"
        )
    if mismatched := [entry[0] for entry in found["mismatched_keys"]]:
        raise HuskError(
            f"in {name}, these do not have the configuration's sizes: {_list(mismatched)}"
        )
    if unused := found["unexpected_keys"]:
        warn(f"a {type(model).__name__} does not use these weights of {name}: {_list(unused)}")
    return model.eval()


def _list(names: Any) -> str:
    return ", ".join(sorted(names)[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def load_preprocessing(source: str, model: Any) -> Preprocessing:
    if model.main_input_name == "pixel_values":
        return Preprocessing(image_size=_find_image_size(source))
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


def _find_image_size(source: str) -> tuple[int, int] | None:
    """That of a square picture after the checkpoint's processor, if it has one."""
    try:
        path = transformers.utils.cached_file(source, "preprocessor_config.json")
    except OSError:
        return None
    settings = json.loads(_read_text(Path(path))) if path else {}
    size = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = size or (settings.get("do_resize", True) and settings.get("size"))
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    sides = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
    if size and (len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides)):
        raise HuskError(f"preprocessor_config.json gives no height and width, but {sides}")
    return (sides[0], sides[1]) if size else None

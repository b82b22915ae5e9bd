"""Finds and reads the files of a checkpoint, in a folder or on the hub."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from husk.errors import FileError
from husk.formats._gguf_file import list_shards

#: The text that transformers reads. A folder may hold much else.
_TEXT_FILES = """*config.json *.index.json tokenizer.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt chat_template.json *.jinja""".split()  # noqa: SIM905
_WEIGHTS = "model.safetensors"


@dataclasses.dataclass
class Source:
    #: What the user calls it, and what to give transformers.
    name: str
    place: str
    #: The arguments of transformers that say which files to fetch, and how.
    hub: dict[str, Any]
    gguf: Path | None = None

    def find(self, name: str) -> Path | None:
        path = transformers.utils.cached_file(
            self.place, name, _raise_exceptions_for_missing_entries=False, **self.hub
        )
        return Path(path) if path else None

    def require(self, name: str) -> Path:
        if not (path := self.find(name)):
            raise FileError(f"{self.name} lacks the file {name}")
        return path

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return json.loads(_read_text(path)) if path else None

    def map_tensors(self) -> dict[str, torch.Tensor]:
        """Those of all its safetensors files."""
        index = self.read_json(f"{_WEIGHTS}.index.json") if not self.find(_WEIGHTS) else None
        names = sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]
        if outside := [name for name in names if Path(name).is_absolute() or ".." in name]:
            raise FileError(f"{self.name} names a shard that is not its own: {outside[0]}")
        tensors: dict[str, torch.Tensor] = {}
        for name, path in [(name, self.require(name)) for name in names]:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    own = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            except (safetensors.SafetensorError, OSError) as error:
                raise FileError(
                    f"in {self.name}, {name} is cut short or damaged: {error}"
                ) from None
            if twice := tensors.keys() & own.keys():
                raise FileError(f"in {self.name}, {name} has {min(twice)}, as another shard does")
            tensors |= own
        return tensors


@contextlib.contextmanager
def opened(name: str, gguf_file: str | None = None, **hub: Any) -> Iterator[Source]:
    """A folder is seen through a view of it whose text is plain UTF-8, since transformers would
    misread or skip a file that starts with a byte order mark."""
    source, path = Source(name, name, hub), Path(name)
    folder = path / hub.get("subfolder", "")
    if path.is_file() or (path.suffix == ".gguf" and not path.is_dir() and not gguf_file):
        source.gguf = path
    elif gguf_file and path.is_dir():
        source.gguf = folder / gguf_file
    elif gguf_file:
        source.gguf, *_ = [source.require(shard) for shard in list_shards(gguf_file)]
    if source.gguf or not path.is_dir():
        yield source
        return
    if not (folder / "config.json").exists() and (found := sorted(folder.glob("*.gguf"))):
        raise FileError(f"{name} has no config.json; name one of its GGUF files, as {found[0]}")
    with tempfile.TemporaryDirectory() as view:
        for own in folder.iterdir():
            if own.is_file() and not own.name.startswith(".") and any(map(own.match, _TEXT_FILES)):
                Path(view, own.name).write_text(_read_text(own), "utf-8")
            else:
                Path(view, own.name).symlink_to(own.absolute())
        yield Source(name, view, {})


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
        if "\0" in text:
            raise ValueError("it has a null character, as UTF-16 would")
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError, RecursionError) as error:
        kind = "JSON" if path.suffix == ".json" else "text"
        raise FileError(f"{path} can't be read as {kind} in UTF-8: {error}") from None
    return text

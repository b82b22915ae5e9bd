"""`husk.from_pretrained`."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from husk._checkpoints import contents
from husk._checkpoints.contents import Contents
from husk._checkpoints.settings import RefusalError
from husk._checkpoints.source import Source, opened
from husk.errors import FileError, HuskError, HuskWarning
from husk.formats import PackedTensor, QuantizedInputs

_HUB = "cache_dir force_download local_files_only proxies revision subfolder token".split()  # noqa: SIM905
#: The tensors that change what a quantized layer computes.
_FACTORS = re.compile(r"[._](scales?(_inv|_2)?|zero_point|qzeros|g_idx|absmax|SCB)$")


def from_pretrained(
    name_or_path: str | os.PathLike[str], gguf_file: str | None = None, **kwargs: Any
) -> Any:
    """A transformers model whose quantized weights stay as they are in the checkpoint's files.

    `name_or_path` is a name on the Hugging Face hub, a folder or a `.gguf` file. `gguf_file` picks
    a file of the first two. The other arguments are those of transformers' own `from_pretrained`,
    such as `dtype`, `device_map` and `revision`. No code of the checkpoint's is run.

    Raises `FileError` for a checkpoint that Husk can't run exactly.
    """
    name = os.fspath(name_or_path)
    hub = {key: kwargs.pop(key) for key in _HUB if key in kwargs}
    notes: list[str] = []
    with naming(name), opened(name, gguf_file, **hub) as source, naming(name, source.place):
        model = load_model(source, contents.read(source), notes.append, **kwargs)
    for note in notes:
        warnings.warn(f"husk: {note}", HuskWarning, stacklevel=2)
    return model


@contextlib.contextmanager
def naming(name: str, place: str = "") -> Iterator[None]:
    """Gives any error the name of the checkpoint, and not that of its view."""
    try:
        yield
    except (HuskError, ModuleNotFoundError):
        raise
    except RefusalError as error:
        raise FileError(f"{name} can't be run: {error}") from None
    except Exception as error:  # The hub, the disk and each format raise their own.
        cause = f"{error} is unknown or missing" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{name} can't be loaded: {cause.replace(place or name, name)}") from error


def load_model(source: Source, held: Contents, warn: Callable[[str], None], **options: Any) -> Any:
    if held.weights is not None and (clash := options.keys() & {"quantization_config", "config"}):
        raise HuskError(f"{source.name} is already quantized, and takes no {min(clash)}")
    for key in options.keys() - {"dtype", "torch_dtype", "quantization_config"}:
        if hasattr(held.config, key):
            setattr(held.config, key, options.pop(key))
    options = {"config": held.config, "generation_config": held.generation} | options
    options |= {"trust_remote_code": False, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # So that they are listed.
    if held.weights is None:
        model, found = held.cls.from_pretrained(source.place, **source.hub, **options)
    else:
        _check_size(held)
        model, found = held.cls.from_pretrained(None, state_dict=dict(held.weights), **options)
    model.name_or_path = model.config.name_or_path = source.name
    _check_names(source.name, model, held, found, warn)
    _finish_packed(model, held, found["unexpected_keys"], warn)
    if held.divisors is not None:
        rotation = model.model.rotary_emb
        rotation.inv_freq = rotation.inv_freq / held.divisors.to(rotation.inv_freq.device)
        rotation.original_inv_freq = rotation.inv_freq.clone()
    return model.eval()


def _check_size(held: Contents) -> None:
    """transformers would fill what is missing with random numbers, however much is claimed."""
    with torch.device("meta"):
        claimed = held.cls(held.config).num_parameters()
    given = sum(weight.numel() for weight in (held.weights or {}).values())
    if claimed > 2 * given + (1 << 26):
        raise RefusalError(f"its configuration claims {claimed} weights, and it has {given}")


def _check_names(
    name: str, model: Any, held: Contents, found: dict[str, Any], warn: Callable[[str], None]
) -> None:
    kind, weights = type(model).__name__, held.weights or {}
    if missing := found["missing_keys"]:
        raise FileError(f"{name} lacks weights that a {kind} needs: {_list(missing)}")
    if mismatched := [entry[0] for entry in found["mismatched_keys"]]:
        raise FileError(
            f"in {name}, these do not have the configuration's sizes: {_list(mismatched)}"
        )
    # Some writers give each layer a bias of zeros.
    unused = [key for key in found["unexpected_keys"] if not _is_zero_bias(key, weights)]
    modules = dict(model.named_modules())
    if needed := [
        key
        for key in unused
        if held.metadata
        or (key.rpartition(".")[0] in modules and (weights or _FACTORS.search(key)))
    ]:
        raise RefusalError(f"it has tensors that Husk does not handle: {_list(needed)}")
    if unused:
        warn(f"a {kind} does not use these weights of {name}: {_list(unused)}")


def _is_zero_bias(name: str, weights: dict[str, torch.Tensor]) -> bool:
    return name.endswith(".bias") and name in weights and not weights[name].any()


def _finish_packed(
    model: Any, held: Contents, unused: Collection[str], warn: Callable[[str], None]
) -> None:
    packed = {name: p for name, p in model.named_parameters() if isinstance(p, PackedTensor)}
    for name, weight in packed.items():
        weight.requires_grad_(False)
        is_linear = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        if isinstance(getattr(weight, "first", weight), QuantizedInputs) and not is_linear:
            raise RefusalError(f"it quantizes the inputs of {name}, which is no Linear's weight")
    given = [(n, w) for n, w in (held.weights or {}).items() if isinstance(w, PackedTensor)]
    dense = {n for n, p in model.named_parameters() if not isinstance(p, PackedTensor)}
    kept = sum(
        p.numel()
        for _, p in model.named_parameters(remove_duplicate=False)
        if isinstance(p, PackedTensor)
    )
    if not unused and kept < sum(weight.numel() for _, weight in given):
        if any(isinstance(weight, QuantizedInputs) for _, weight in given):
            raise RefusalError("transformers rearranges weights whose inputs are quantized")
        warn(
            "transformers rearranges some quantized weights, which are now floats: "
            + _list(dense - (held.weights or {}).keys() or dense)
        )


def _list(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)

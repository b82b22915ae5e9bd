"""The entry points that each kind of transformers model gets."""

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

from husk._cli import warn
from husk._cli.caches import Cache, ShiftingCache, StaticCache
from husk._cli.checkpoint import Preprocessing
from husk.errors import HuskError

_TYPES = "token_type_ids"


@dataclasses.dataclass
class EntryPoint:
    #: It takes the model first.
    function: Callable[..., Any]
    example: tuple[torch.Tensor, ...]
    dynamic_shapes: tuple[dict[int, Any], ...]
    optional: tuple[str, ...] = ()

    def bind(self, model: Any) -> Callable[..., Any]:
        """As a method, so that the weights keep their names."""
        return types.MethodType(self.function, model)


@dataclasses.dataclass
class Plan:
    kind: str
    context: int
    entries: dict[str, EntryPoint]
    cache: type[Cache] | None = None


def list_plans(model: Any, context: int, inputs: Preprocessing) -> list[Plan]:
    """The ways to call `model`, the fastest first."""
    batch, tokens = Dim("batch", min=1), Dim("tokens", min=1, max=context)
    ids = torch.ones(2, 3, dtype=torch.int64)
    size = inputs.image_size or getattr(model.config, "image_size", None)
    if model.main_input_name == "pixel_values" and size:
        sides = (size, size) if isinstance(size, int) else size
        images = torch.zeros(2, getattr(model.config, "num_channels", 3), *sides, dtype=model.dtype)
        return [
            Plan("image encoder", context, {"main": EntryPoint(_see, (images,), ({0: batch},))})
        ]
    if model.main_input_name != "input_ids":
        raise HuskError(
            f"the command has no example of a {type(model).__name__}'s {model.main_input_name}; "
            "give one to husk.export, and save the program"
        )
    if not model.can_generate():
        entry = _plan_text_encoder(model, inputs, ids, {0: batch, 1: tokens})
        return [Plan("text encoder", context, {"main": entry})]
    if model.config.is_encoder_decoder:
        example = ids[:1].clone(), _encode(model, ids[:1])
        shapes = {1: Dim("written", min=1, max=context)}, {1: tokens}
        entries = {
            "encode": EntryPoint(_encode, (ids[:1],), ({1: tokens},)),
            "decode": EntryPoint(_decode, example, shapes),
        }
        return [Plan("encoder-decoder", context, entries)]
    entries = {"main": EntryPoint(_append, (ids[:1, :1].clone(),), ({1: tokens},))}
    return [Plan("decoder", context, entries, cache) for cache in (StaticCache, ShiftingCache)]


def get_start_token(model: Any) -> int | None:
    """The one that the decoder of an encoder-decoder reads first."""
    settings = getattr(model, "generation_config", None)
    if settings is None:
        return None
    start: int | None = settings.decoder_start_token_id
    return settings.bos_token_id if start is None else start


def _plan_text_encoder(
    model: Any, inputs: Preprocessing, ids: torch.Tensor, sizes: Any
) -> EntryPoint:
    taken = inspect.signature(model.forward).parameters.keys()
    given = set(inputs.input_names or ()) & taken
    if others := given - {"input_ids", "attention_mask", _TYPES}:
        warn(f"the file will not take the tokenizer's {', '.join(sorted(others))}")
    example = ids, ids.clone()
    if _TYPES not in given and not (
        _TYPES in taken and getattr(model.config, "type_vocab_size", 0) > 1
    ):
        return EntryPoint(_read, example, (sizes,) * 2)
    zeros = torch.zeros_like(ids)
    without, with_zeros = (
        next(iter(own.values()))
        for own in (_read(model, *example), _read_pairs(model, *example, zeros))
    )
    optional = (_TYPES,) * torch.equal(without, with_zeros)
    return EntryPoint(_read_pairs, (*example, zeros), (sizes,) * 3, optional)


def _see(model: Any, pixel_values: torch.Tensor) -> dict[str, Any]:
    return dict(model(pixel_values=pixel_values))


def _read(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, Any]:
    return dict(model(input_ids=input_ids, attention_mask=attention_mask))


def _read_pairs(
    model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor
) -> dict[str, Any]:
    return dict(
        model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
    )


def _encode(model: Any, input_ids: torch.Tensor) -> Any:
    return model.get_encoder()(input_ids=input_ids).last_hidden_state


def _decode(model: Any, decoder_input_ids: torch.Tensor, encoded: torch.Tensor) -> Any:
    outputs = model(
        encoder_outputs=(encoded,), decoder_input_ids=decoder_input_ids, use_cache=False
    )
    return outputs.logits[:, -1]


def _append(model: Any, input_ids: torch.Tensor) -> Any:
    return model.attention_cache.append(model, input_ids)

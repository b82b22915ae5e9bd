"""The entry points that each kind of transformers model gets."""

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim
from transformers import cache_utils

from husk.errors import HuskError


@dataclasses.dataclass
class EntryPoint:
    #: It is bound to the model, so that the weights keep their names.
    function: Callable[..., Any]
    example: tuple[torch.Tensor, ...]
    dynamic_shapes: tuple[dict[int, Any], ...]


def find_entry_points(model: Any, context: int) -> tuple[str, dict[str, EntryPoint]]:
    """The kind of `model`, and its entry points."""
    batch, tokens = Dim("batch", min=1), Dim("tokens", min=1, max=context)
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)
    text = {0: batch, 1: tokens}

    def bind(function: Callable[..., Any]) -> Callable[..., Any]:
        return types.MethodType(function, model)

    if model.main_input_name == "pixel_values" and hasattr(model.config, "image_size"):
        size = model.config.image_size
        sides = (size, size) if isinstance(size, int) else size
        images = torch.zeros(2, getattr(model.config, "num_channels", 3), *sides, dtype=model.dtype)
        return "image encoder", {"main": EntryPoint(bind(_see), (images,), ({0: batch},))}
    if model.main_input_name != "input_ids":
        raise HuskError(
            f"the command has no example of a {type(model).__name__}'s {model.main_input_name}; "
            "give one to husk.export, and save the program"
        )
    if not model.can_generate():
        return "text encoder", {"main": EntryPoint(bind(_read), (ids, mask), (text, text))}
    if model.config.is_encoder_decoder:
        example = ids[:1].clone(), _encode(model, ids[:1])
        shapes = {1: Dim("written", min=1, max=context)}, {1: tokens}
        return "encoder-decoder", {
            "encode": EntryPoint(bind(_encode), (ids[:1],), ({1: tokens},)),
            "decode": EntryPoint(bind(_decode), example, shapes),
        }
    model.attention_cache = _Cache(model, context)
    return "decoder", {"main": EntryPoint(bind(_append), (ids[:1, :1].clone(),), ({1: tokens},))}


def _see(model: Any, pixel_values: torch.Tensor) -> dict[str, Any]:
    return dict(model(pixel_values=pixel_values))


def _read(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, Any]:
    return dict(model(input_ids=input_ids, attention_mask=attention_mask))


def _encode(model: Any, input_ids: torch.Tensor) -> Any:
    return model.get_encoder()(input_ids=input_ids).last_hidden_state


def _decode(model: Any, decoder_input_ids: torch.Tensor, encoded: torch.Tensor) -> Any:
    outputs = model(
        encoder_outputs=(encoded,), decoder_input_ids=decoder_input_ids, use_cache=False
    )
    return outputs.logits[:, -1]


def _append(model: Any, input_ids: torch.Tensor) -> Any:
    """The logits of the token that follows these and all earlier ones."""
    state = model.attention_cache
    positions = state.length + torch.arange(input_ids.shape[1])
    cache = cache_utils.Cache(
        layers=[_Layer(k, v, state.length, positions) for k, v in state.layers]
    )
    extras = {state.keyword: cache, **state.extras}
    logits = model(input_ids=input_ids, position_ids=positions[None], **extras).logits
    state.length.add_(input_ids.shape[1])
    return logits[:, -1]


class _Cache:
    """The keys and values of every layer, in tensors of fixed sizes."""

    def __init__(self, model: Any, context: int) -> None:
        parameters = inspect.signature(model.forward).parameters
        self.keyword = "cache" if "cache" in parameters else "past_key_values"
        self.extras: dict[str, Any] = (
            {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        )
        self.extras["attention_mask"] = torch.ones(1, context, dtype=torch.bool)
        self.length = torch.zeros((), dtype=torch.int64)
        probe = cache_utils.DynamicCache()
        model(input_ids=torch.zeros(1, 1, dtype=torch.int64), **{self.keyword: probe})
        if not probe.layers or any(layer.keys is None for layer in probe.layers):
            raise HuskError(
                f"a {type(model).__name__} keeps other state than keys and values; "
                "export it with husk.export"
            )
        self.layers = [
            [t.new_zeros(*t.shape[:2], context, t.shape[3]) for t in (layer.keys, layer.values)]
            for layer in probe.layers
        ]


class _Layer(cache_utils.StaticLayer):  # type: ignore[misc]
    """Shares its length and the new positions with the other layers."""

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, length: torch.Tensor, new: torch.Tensor
    ) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.cumulative_length, self._new = keys, values, length, new
        self.is_initialized = True

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.index_copy_(2, self._new, keys), self.values.index_copy_(
            2, self._new, values
        )

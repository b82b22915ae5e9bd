"""The entry points that each kind of transformers model gets."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

from husk._cli import warn
from husk._cli.cache_layers import RingLayer, Room, ShiftingLayer, StaticLayer
from husk._cli.caches import Cache, OwnCache, RecurrentCache, SourceCache, TokenCache
from husk._cli.checkpoint import Preprocessing
from husk._files.saving import Role
from husk.errors import HuskError

_TYPES = "token_type_ids"
#: The settings of a model that listens to a spectrogram of fixed size.
_SPECTRUM = "num_mel_bins", "max_source_positions"


@dataclasses.dataclass
class EntryPoint:
    #: It takes the model first.
    function: Callable[..., Any]
    example: tuple[torch.Tensor, ...]
    dynamic_shapes: tuple[dict[int, Any], ...]
    optional: tuple[str, ...] = ()
    role: Role = Role.PLAIN

    def bind(self, model: Any) -> Callable[..., Any]:
        """As a method, so that the weights keep their names."""
        return types.MethodType(self.function, model)


@dataclasses.dataclass
class Plan:
    kind: str
    context: int
    entries: dict[str, EntryPoint]
    cache: Callable[[Any], Cache] | None = None
    #: What a user should be told if this is the plan that is taken.
    drawback: str = ""
    #: Whether it is only for a model that has no cache, or whose `generate` is not its `forward`.
    follows_forward: bool = False


def list_plans(model: Any, room: Room, inputs: Preprocessing) -> list[Plan]:
    """The ways to call `model`, the fastest first."""
    context, config = room.context, model.config
    batch, tokens = Dim("batch", min=1), Dim("tokens", min=1, max=context)
    ids = torch.ones(2, 3, dtype=torch.int64)
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    if room.sequences > 1 and not is_decoder:
        raise HuskError(f"--batch is for decoders, and a {type(model).__name__} is none")
    if room.is_int8 and not model.can_generate():
        raise HuskError(f"a {type(model).__name__} has no cache; leave --cache-format out")
    size = inputs.image_size or getattr(config, "image_size", None)
    if model.main_input_name == "pixel_values" and size:
        sides = (size, size) if isinstance(size, int) else size
        images = torch.zeros(2, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)
        return [
            Plan("image encoder", context, {"main": EntryPoint(_see, (images,), ({0: batch},))})
        ]
    if (
        config.is_encoder_decoder
        and model.can_generate()
        and all(hasattr(config, name) for name in _SPECTRUM)
    ):
        # The encoder's convolutions halve the frames.
        sizes = 1, config.num_mel_bins, 2 * config.max_source_positions
        source = EntryPoint(_listen, (torch.zeros(sizes, dtype=model.dtype),), ({},))
        return _plan_encoder_decoder(model, room, "speech", source, _start_listening)
    if model.main_input_name != "input_ids":
        raise HuskError(
            f"the command has no example of a {type(model).__name__}'s {model.main_input_name}; "
            "give one to husk.export, and save the program"
        )
    if not model.can_generate():
        entry = _plan_text_encoder(model, inputs, ids, {0: batch, 1: tokens})
        return [Plan("text encoder", context, {"main": entry})]
    if is_decoder:
        return _plan_decoder(model, room)
    source = EntryPoint(_encode, (ids[:1],), ({1: tokens},))
    return _plan_encoder_decoder(model, room, "encoder-decoder", source, _start)


def _plan_decoder(model: Any, room: Room) -> list[Plan]:
    ids, sizes = torch.ones(1, 1, dtype=torch.int64), {1: Dim("tokens", min=1, max=room.context)}
    entries = {"main": EntryPoint(_append, (ids,), (sizes,), role=Role.APPENDS)}
    if room.sequences > 1:
        rows, numbers = (
            {0: Dim("batch", min=1, max=room.sequences)},
            torch.zeros(1, dtype=torch.int64),
        )
        entries = {
            "main": EntryPoint(
                _append_to, (ids, numbers), (sizes | rows, rows), ("sequences",), Role.APPENDS
            ),
            "clear": EntryPoint(_clear, (numbers.clone(),), (rows,), role=Role.RESTARTS),
        }

    def plan(cache: Any, drawback: str = "", follows_forward: bool = False, **options: Any) -> Plan:
        make = functools.partial(cache, room=room, **options)
        return Plan("decoder", room.context, entries, make, drawback, follows_forward)

    return [
        *(plan(OwnCache, kind=own) for own in (RingLayer, StaticLayer, ShiftingLayer)),
        plan(RecurrentCache, "goes on from its state only with one token, so a prompt is slow"),
        plan(OwnCache, "", True),
        plan(OwnCache, "", True, numbers_positions=False),
        plan(TokenCache, "has no cache that works, so each token computes the whole context", True),
    ]


def _plan_encoder_decoder(
    model: Any, room: Room, kind: str, source: EntryPoint, start: Callable[..., Any]
) -> list[Plan]:
    ids, encoded = torch.ones(1, 3, dtype=torch.int64), source.function(model, *source.example)
    written = {1: Dim("written", min=1, max=room.context)}
    (lengths,) = source.dynamic_shapes
    plain = {"encode": source, "decode": EntryPoint(_decode, (ids, encoded), (written, lengths))}
    cached = {
        "start": dataclasses.replace(source, function=start, role=Role.RESTARTS),
        "append": EntryPoint(_append, (ids[:, :1].clone(),), (written,), role=Role.APPENDS),
    }
    largest = torch.Size((1, room.context if lengths else encoded.size(1), encoded.size(2)))
    cache = functools.partial(SourceCache, room=room, encoded=largest)
    drawback = "does not work with a cache of fixed size, so each step reads all tokens so far"
    return [
        Plan(kind, room.context, plain | cached, cache),
        Plan(kind, room.context, plain, None, drawback),
    ]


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


def _listen(model: Any, input_features: torch.Tensor) -> Any:
    return model.get_encoder()(input_features=input_features).last_hidden_state


def _start(model: Any, input_ids: torch.Tensor) -> None:
    model.attention_cache.start(model, _encode(model, input_ids))


def _start_listening(model: Any, input_features: torch.Tensor) -> None:
    model.attention_cache.start(model, _listen(model, input_features))


def _decode(model: Any, decoder_input_ids: torch.Tensor, encoded: torch.Tensor) -> Any:
    outputs = model(
        encoder_outputs=(encoded,), decoder_input_ids=decoder_input_ids, use_cache=False
    )
    return outputs.logits[:, -1]


def _append(model: Any, input_ids: torch.Tensor) -> Any:
    return model.attention_cache.append(model, input_ids)


def _append_to(model: Any, input_ids: torch.Tensor, sequences: torch.Tensor) -> Any:
    return model.attention_cache.append(model, input_ids, sequences)


def _clear(model: Any, sequences: torch.Tensor) -> None:
    model.attention_cache.clear(sequences)

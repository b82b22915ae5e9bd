"""Finds what a model keeps from one token to the next, and holds it in tensors of fixed sizes."""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from husk._cli.cache_layers import (
    History,
    RingLayer,
    Room,
    ShiftingLayer,
    StaticLayer,
    Step,
    make_zeros,
)
from husk.errors import HuskError

Path = tuple[Any, ...]
_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
#: The tokens after the last two of the calls by which a cache is found.
_PROBED = 3, 4
_SHARED = (type, History, torch.nn.Module, transformers.PreTrainedConfig)


class UnsuitedError(HuskError):
    """This way to keep a cache is for other models."""


def _rebuild(value: Any, visit: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of all containers and objects, with what `visit` makes of each from the inside out."""
    if type(value) in (list, tuple):
        value = type(value)(_rebuild(own, visit, (*path, at)) for at, own in enumerate(value))
    elif isinstance(value, dict):
        value = value.copy()
        for key in value:
            value[key] = _rebuild(value[key], visit, (*path, key))
    elif hasattr(value, "__dict__") and not (
        isinstance(value, (Tensor, *_SHARED)) or callable(value)
    ):
        fields, value = _rebuild(vars(value), visit, path), object.__new__(type(value))
        vars(value).update(fields)
    return visit(path, value)


def _list_parts(cache: Any) -> dict[Path, Any]:
    parts: dict[Path, Any] = {}

    def note(path: Path, value: Any) -> Any:
        parts[path] = value
        return value

    _rebuild(cache, note)
    return parts


def _remember(cache: Any) -> dict[Path, Any]:
    return _list_parts(_rebuild(cache, lambda _, own: own.clone() if torch.is_tensor(own) else own))


def _enter(part: Any, step: Step) -> Any:
    if isinstance(part, StaticLayer):
        part.enter(step)
    return part


class Cache(abc.ABC):
    #: The most tokens in one call of the model, if that is less than the context.
    longest: int | None = None

    def __init__(self, model: Any, room: Room) -> None:
        self.room = room
        self.length = torch.zeros((room.sequences,), dtype=torch.int64)

    @property
    def is_positional(self) -> bool:
        """Whether a smaller `length` is all that it takes to forget the last tokens."""
        return True

    def list_histories(self) -> tuple[Tensor, ...]:
        """The tensors with a place for each token, from which the runtime erases forgotten ones."""
        return ()

    def append(self, model: Any, input_ids: Tensor, sequences: Tensor | None = None) -> Any:
        """The logits of the token that follows these and all earlier ones."""
        starts = self.length if sequences is None else self.length.index_select(0, sequences)
        start = starts[0] if sequences is None or sequences.size(0) == 1 else starts[:, None]
        count = input_ids.size(1)
        logits = self._advance(
            model, input_ids, Step(start, start + torch.arange(count), sequences)
        )
        if sequences is None:
            self.length.add_(count)
        else:
            self.length.index_copy_(0, sequences, starts + count)
        return logits

    def clear(self, sequences: Tensor) -> None:
        self.length.index_fill_(0, sequences, 0)

    @abc.abstractmethod
    def _advance(self, model: Any, input_ids: Tensor, step: Step) -> Any: ...


class TokenCache(Cache):
    """For a model without a cache that works. Each call computes the whole context."""

    def __init__(self, model: Any, room: Room) -> None:
        super().__init__(model, room)
        self.tokens = torch.zeros(room.sequences, room.context, dtype=torch.int64)

    def _advance(self, model: Any, input_ids: Tensor, step: Step) -> Any:
        sequences = torch.arange(input_ids.size(0)) if step.sequences is None else step.sequences
        self.tokens[sequences[:, None], step.positions] = input_ids
        last = step.positions[..., -1].expand(input_ids.size(0))
        mask = (torch.arange(self.room.context) <= last[:, None]).long()
        logits = model(
            input_ids=self.tokens[sequences] * mask, attention_mask=mask, use_cache=False
        ).logits
        return logits[torch.arange(input_ids.size(0)), last]


class OwnCache(Cache):
    """The model makes its own cache for a few tokens. Keys and values that grow get room for the
    context, a number that counts the tokens becomes their count, and any other tensor that can
    change is state that starts as zeros."""

    def __init__(
        self,
        model: Any,
        room: Room,
        kind: type[StaticLayer] = StaticLayer,
        numbers_positions: bool = True,
    ) -> None:
        super().__init__(model, room)
        self.parameters = set(inspect.signature(model.forward).parameters)
        self.parameters -= set() if numbers_positions else {"position_ids"}
        self.kind, self.mask = kind, torch.ones(room.sequences, room.context, dtype=torch.bool)
        self.keyword = next((name for name in _KEYWORDS if name in self.parameters), "")
        self.states: dict[Path, Tensor] = {}
        self.counters: set[Path] = set()
        #: Those of the layers that have keys.
        self.kinds: set[type[StaticLayer]] = set()
        if (cache := self._probe(model, None)) is None:
            raise UnsuitedError(f"a {type(model).__name__} keeps no cache")
        before = _remember(cache)
        cache = _rebuild(
            self._probe(model, cache), lambda at, own: self._fix_layer(before.get(at), own)
        )
        if kind is not StaticLayer and kind not in self.kinds:
            raise UnsuitedError(f"a {type(model).__name__} has no such layer")
        # What else had grown may take its size from those layers now.
        before = _remember(cache := self._probe_fixed(model, cache, _PROBED[0] - 1))
        cache = _rebuild(self._probe_fixed(model, cache, _PROBED[0]), self._empty_layer)
        self.template = _rebuild(cache, lambda at, own: self._fix_part(at, before.get(at), own))

    @property
    def is_positional(self) -> bool:
        return self.kinds <= {StaticLayer} and not self.states

    def list_histories(self) -> tuple[Tensor, ...]:
        return self._list_held(moves=False)

    def _list_held(self, moves: bool) -> tuple[Tensor, ...]:
        """The keys and values of the layers in which tokens do or do not leave their positions."""
        return tuple(
            tensor
            for layer in _list_parts(self.template).values()
            if isinstance(layer, StaticLayer)
            and isinstance(layer, (RingLayer, ShiftingLayer)) == moves
            for history in layer.histories
            for tensor in history.tensors
        )

    def _probe(self, model: Any, cache: Any, **given: Any) -> Any:
        """The model's cache after one more token, if it has one."""
        if not self.keyword:
            return None
        outputs = self._call(model, torch.ones(1, 1, dtype=torch.int64), cache, **given)
        return getattr(outputs, self.keyword, None)

    def _call(self, model: Any, ids: Tensor, cache: Any, **given: Any) -> Any:
        given |= {"logits_to_keep": 1} if "logits_to_keep" in self.parameters else {}
        return model(input_ids=ids, use_cache=True, **{self.keyword: cache}, **given)

    def _probe_fixed(self, model: Any, cache: Any, start: int) -> Any:
        step = Step(torch.tensor(start), torch.tensor([start]), None)
        return self._probe(
            model, _rebuild(cache, lambda _, own: _enter(own, step)), **self._place(step, 1)
        )

    def _fix_layer(self, before: Any, layer: Any) -> Any:
        old, new = (getattr(own, "keys", None) for own in (before, layer))
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape != new.shape):
            return layer
        has_window = (
            getattr(layer, "is_sliding", False) and 0 < layer.get_max_length() < self.room.context
        )
        kind = StaticLayer if self.kind is RingLayer and not has_window else self.kind
        self.kinds.add(kind)
        return kind.convert(layer, self.room.context)

    def _empty_layer(self, path: Path, layer: Any) -> Any:
        if isinstance(layer, StaticLayer):
            layer.make_room(self.room)
        return layer

    def _fix_part(self, path: Path, old: Any, new: Any) -> Any:
        is_tensor = isinstance(old, Tensor) and isinstance(new, Tensor)
        is_number = type(old) is type(new) is int or (
            is_tensor and old.shape == new.shape == () and not new.is_floating_point()
        )
        if is_number and (int(old), int(new)) == _PROBED:
            self.counters.add(path)
        elif is_tensor and old.shape == new.shape:
            if new.is_floating_point() or not new.equal(old):
                rows = [self.room.sequences * size for size in new.shape[:1]]
                self.states[path] = make_zeros((*rows, *new.shape[1:]), new.dtype)
                return None
        elif is_tensor or (is_number and old != new):
            name = ".".join(map(str, path))
            raise HuskError(
                f"its cache changes {name} in a way that the command can't save; use husk.jit, or "
                "husk.export with state of your own"
            )
        return new

    def clear(self, sequences: Tensor) -> None:
        super().clear(sequences)
        for state in *self.states.values(), *self._list_held(moves=True):
            state.index_fill_(0, sequences, 0)

    def _advance(self, model: Any, input_ids: Tensor, step: Step) -> Any:
        sequences = step.sequences
        given = {
            path: state if sequences is None else state.index_select(0, sequences)
            for path, state in self.states.items()
        }

        def fill(path: Path, value: Any) -> Any:
            if path in self.counters:
                return step.start.flatten()[0].clone()
            return given[path] if path in given else _enter(value, step)

        placing = self._place(step, input_ids.size(0))
        outputs = self._call(model, input_ids, _rebuild(self.template, fill), **placing)
        parts = _list_parts(getattr(outputs, self.keyword)) if self.states else {}
        for path, state in self.states.items():
            if sequences is not None:
                state.index_copy_(0, sequences, parts[path])
            elif parts[path] is not state:
                state.copy_(parts[path])
        return outputs.logits[:, -1]

    def _place(self, step: Step, rows: int) -> dict[str, Tensor]:
        """The arguments that tell the model where its tokens are."""
        mask, context = self.mask[: 1 if step.sequences is not None else rows], self.room.context
        if self.kind is ShiftingLayer:
            mask = (torch.arange(context) + step.positions[..., -1:] + 1 >= context).long()
        elif step.start.dim():
            mask = torch.arange(context) <= step.start
        placing = {"attention_mask": mask.view(-1, context)} if self.kinds else {}
        if "position_ids" in self.parameters:
            placing["position_ids"] = step.positions if step.start.dim() else step.positions[None]
        return placing


class RecurrentCache(OwnCache):
    """For a model whose recurrent state may be taken up only by a call with a single token."""

    longest = 1

    def __init__(self, model: Any, room: Room) -> None:
        super().__init__(model, room)
        if not self.states:
            raise UnsuitedError(f"a {type(model).__name__} has no recurrent state")


class SourceCache(OwnCache):
    """That of an encoder-decoder, whose state is what its decoder has made of the source."""

    def __init__(self, model: Any, room: Room, encoded: torch.Size) -> None:
        """`encoded` is the largest that the encoder gives. It is only looked at for its sizes."""
        self.encoded = torch.zeros((), dtype=model.dtype).expand(encoded)
        self.source_mask = torch.zeros(encoded[:2], dtype=torch.bool)
        super().__init__(model, room)

    @property
    def is_positional(self) -> bool:
        return self.kinds <= {StaticLayer}

    def start(self, model: Any, encoded: Tensor) -> None:
        ids = torch.zeros(1, 1, dtype=torch.int64)
        outputs = model(decoder_input_ids=ids, encoder_outputs=(encoded,), use_cache=True)
        parts = _list_parts(getattr(outputs, self.keyword))
        for path, state in self.states.items():
            state.zero_()[tuple(map(slice, parts[path].shape))] = parts[path]
        self.source_mask.copy_(torch.arange(self.encoded.size(1)) < encoded.size(1))
        self.length.zero_()

    def _call(self, model: Any, ids: Tensor, cache: Any, **given: Any) -> Any:
        given |= {self.keyword: cache, "encoder_outputs": (self.encoded,)}
        return model(decoder_input_ids=ids, use_cache=True, **given)

    def _place(self, step: Step, rows: int) -> dict[str, Tensor]:
        return {"attention_mask": self.source_mask}

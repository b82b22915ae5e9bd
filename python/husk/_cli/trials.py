"""The inputs on which a file is compared with its model."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers

import husk
from husk._base.internals import tree_leaves
from husk._cli.cache_layers import Room
from husk._cli.entry_points import EntryPoint, Plan, get_start_token
from husk._cli.layers import list_settings

#: The settings that may name a length at which a model starts to do something else.
_THRESHOLD = re.compile(r"window|chunk|position|seq|length|threshold|floor|topk|block_size|ratio")
_PROMPT, _BEFORE, _AFTER = 5, 2, 4
#: The most tokens in a trial of a model that has an encoder.
_UNCACHED = 512
#: Gives the logits after each of some lengths of a row of tokens.
_Oracle = Callable[[torch.Tensor, range], list[torch.Tensor]]


@dataclasses.dataclass
class Trial:
    #: For each result, what it is, and for a decoder how many tokens it follows.
    labels: list[str]
    expect: Callable[[], list[torch.Tensor]]
    observe: Callable[[husk.LoadedProgram], list[torch.Tensor]]
    lengths: range | None = None
    #: The same, with one pass over the model's weights.
    quick: "Trial | None" = None


def list_trials(model: Any, plan: Plan, room: Room, follows_forward: bool = False) -> list[Trial]:
    """The first is a short one. By default a decoder is compared with its `generate`."""
    generator = torch.Generator().manual_seed(0)
    if plan.kind == "image encoder":
        sizes = plan.entries["main"].example[0].shape[1:]
        batches = (torch.randn(n, *sizes, generator=generator).to(model.dtype) for n in (1, 3))
        return [_call(model, plan.entries["main"], [x], f"a batch of {len(x)}") for x in batches]
    ids = _draw_tokens(model, (3, plan.context), generator)
    if plan.kind == "text encoder":
        shapes = (3, min(9, plan.context)), (1, min(_UNCACHED, plan.context))
        return [_encode(model, plan.entries["main"], ids[:n, :length]) for n, length in shapes]
    settings = list_settings(model.config.to_dict())
    limits = {n for key, n in settings if type(n) is int and _THRESHOLD.search(key)}
    end = plan.context if plan.kind == "decoder" else min(plan.context, _UNCACHED)
    spans = [range(min(_PROMPT, end), min(_PROMPT + _AFTER, end + 1))]
    for limit in [*sorted(n for n in limits if _PROMPT < n < end), end]:
        if spans[-1].stop < (stop := min(limit + _AFTER, end) + 1):
            spans.append(range(max(stop - 1 - _AFTER - _BEFORE, 1), stop))
    if plan.kind != "decoder":
        (example,) = plan.entries["encode"].example
        sound = torch.randn(example.shape, generator=generator).to(model.dtype)
        sources = (sound if plan.kind == "speech" else ids[1:2, : max(s[0], 3)] for s in spans)
        return [_answer(model, ids[:1], *pair) for pair in zip(sources, spans, strict=True)]

    oracle = functools.partial(_forward if follows_forward else _generate, model)
    trials = [_decode(oracle, ids[:1], span) for span in spans]
    read, first = ids[:1, : spans[0][-1]], spans[0][0] - 1
    trials[0].quick = dataclasses.replace(
        trials[0],
        expect=lambda: model(input_ids=read, use_cache=False).logits[:, first:].unbind(1),
    )
    # In some models `generate` numbers the positions in another way than they were trained in.
    prompt = ids[:1, : spans[0][0]]
    trials.append(
        Trial(
            ["a call of the model without `generate`"],
            lambda: [model(input_ids=prompt, use_cache=False).logits[:, -1]],
            lambda file: trials[0].observe(file)[:1],
        )
    )
    if room.sequences > 1:
        # The longest crosses the last length that the configuration names.
        longest = spans[max(len(spans) - 2, 0)]
        trials.append(_decode_together(oracle, ids[: room.sequences], longest))
    return trials


def _draw_tokens(model: Any, sizes: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    """None of them has a special meaning."""
    settings = list_settings(model.config.to_dict())
    special = tree_leaves([value for key, value in settings if re.search(r"token_(id|index)", key)])
    count = getattr(model.config.get_text_config(), "vocab_size", None)
    allowed = torch.arange(count or model.get_input_embeddings().num_embeddings)
    numbers = torch.tensor([n for n in special if type(n) is int], dtype=torch.int64)
    allowed = allowed[~torch.isin(allowed, numbers)]
    return allowed[torch.randint(len(allowed), sizes, generator=generator)]


def _call(model: Any, entry: EntryPoint, inputs: list[torch.Tensor], label: str) -> Trial:
    def join(outputs: Any) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]

    names = list(inspect.signature(entry.bind(model)).parameters)
    keywords = dict(zip(names, inputs, strict=True))
    return Trial([label], lambda: join(dict(model(**keywords))), lambda file: join(file(*inputs)))


def _encode(model: Any, entry: EntryPoint, ids: torch.Tensor) -> Trial:
    """With padding, and with a second sentence if the model takes types."""
    batch, length = ids.shape
    places = torch.arange(length).expand(batch, -1)
    mask = (places < length - torch.arange(batch)[:, None]).long()
    types = (places > length // 2).long() * (getattr(model.config, "type_vocab_size", 2) > 1)
    inputs = [ids.contiguous(), mask, types][: len(entry.example)]
    return _call(model, entry, inputs, f"{batch} x {length} tokens")


def _feed(
    append: Callable[[torch.Tensor], Any], ids: torch.Tensor, span: range
) -> list[torch.Tensor]:
    # A prompt that follows other tokens takes another way than a first one.
    *_, logits = map(append, ids[:, : span[0]].split(span[0] // 2 + 1, 1))
    return [logits, *(append(ids[:, length - 1 : length]) for length in span[1:])]


def _decode(oracle: _Oracle, ids: torch.Tensor, span: range) -> Trial:
    def observe(file: husk.LoadedProgram) -> list[torch.Tensor]:
        file.reset()
        return _feed(file, ids, span)

    expect = functools.partial(oracle, ids, span)
    return Trial([f"{length} tokens" for length in span], expect, observe, span)


def _decode_together(oracle: _Oracle, ids: torch.Tensor, longest: range) -> Trial:
    """Sequences of different lengths, in another order than their numbers."""
    spans = [longest, *(range(n, n + len(longest)) for n in (1, max(longest[0] // 2, 1)))][
        : len(ids)
    ]
    sequences = torch.arange(len(ids)).flip(0)

    def observe(file: husk.LoadedProgram) -> list[torch.Tensor]:
        file.reset()
        file(ids[:, :1], sequences)
        file["clear"](sequences)
        prompts = [file(ids[n, None, : s[0]], sequences[n, None]) for n, s in enumerate(spans)]
        ends = torch.tensor(spans).T[1:, :, None]
        return [torch.cat(prompts), *(file(ids.gather(1, own - 1), sequences) for own in ends)]

    def expect() -> list[torch.Tensor]:
        each = (oracle(ids[n, None], span) for n, span in enumerate(spans))
        return list(map(torch.cat, zip(*each, strict=True)))

    return Trial(["sequences of different lengths in one call"], expect, observe)


def _answer(model: Any, ids: torch.Tensor, source: torch.Tensor, span: range) -> Trial:
    """That of an encoder-decoder, with the cache if the file has one, and once without."""
    ids = torch.cat([ids.new_tensor([[get_start_token(model) or 0]]), ids], 1)[:, : span[-1]]

    def observe(file: husk.LoadedProgram) -> list[torch.Tensor]:
        encoded = file["encode"](source)
        if "start" not in file.entries:
            return [file["decode"](ids[:, :length], encoded) for length in (*span, span[-1])]
        file["start"](source)
        return [*_feed(file["append"], ids, span), file["decode"](ids, encoded)]

    def expect() -> list[torch.Tensor]:
        logits = model(source, decoder_input_ids=ids, use_cache=False).logits
        return [logits[:, length - 1] for length in (*span, span[-1])]

    return Trial([f"{length} tokens" for length in span], expect, observe, span)


def _forward(model: Any, ids: torch.Tensor, span: range) -> list[torch.Tensor]:
    return [model(input_ids=ids[:, :length], use_cache=False).logits[:, -1] for length in span]


def _generate(model: Any, ids: torch.Tensor, span: range) -> Any:
    """The logits that the model's own `generate` gets, when it is made to write `ids`."""

    def force(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token = ids[:, min(written.shape[1], ids.shape[1] - 1), None]
        return torch.zeros_like(scores).scatter_(1, token, 1)

    prompt = ids[:, : span[0]]
    own = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=len(span),
        output_logits=True,
        return_dict_in_generate=True,
    )
    try:
        mask = torch.ones_like(prompt)
        return list(model.generate(prompt, attention_mask=mask, logits_processor=[force]).logits)
    finally:
        model.generation_config = own

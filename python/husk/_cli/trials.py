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
from husk._cli.entry_points import EntryPoint, Plan, get_start_token
from husk._cli.generate import PROMPT_CHUNK
from husk._cli.layers import list_settings

#: The settings that may name a length at which a model starts to do something else.
_THRESHOLD = re.compile(r"window|chunk|position|seq|length|threshold|floor|topk|block_size|ratio")
_PROMPT, _BEFORE, _AFTER = 5, 2, 4
#: The most tokens in a trial of a file without a cache.
_UNCACHED = 512


@dataclasses.dataclass
class Trial:
    #: For each result, what it is, and for a decoder how many tokens it follows.
    labels: list[str]
    expect: Callable[[], list[torch.Tensor]]
    observe: Callable[[husk.LoadedProgram], list[torch.Tensor]]
    lengths: range | None = None
    #: The same, with one pass over the model's weights.
    quick: "Trial | None" = None


def list_trials(model: Any, plan: Plan) -> list[Trial]:
    """The first is a short one."""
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
    # A file without a cache reads all tokens at each step, and has no state to go wrong.
    end = plan.context if plan.cache else min(plan.context, _UNCACHED)
    spans = [range(min(_PROMPT, end), min(_PROMPT + _AFTER, end + 1))]
    for limit in [*sorted(n for n in limits if _PROMPT < n < end), end]:
        if spans[-1].stop < (stop := min(limit + _AFTER, end) + 1):
            spans.append(range(max(stop - 1 - _AFTER - _BEFORE, 1), stop))
    trials = [_decode(model, plan, ids[:1], ids[1:2, : max(s[0], 3)], s) for s in spans]
    if plan.cache:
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


def _decode(model: Any, plan: Plan, ids: torch.Tensor, source: torch.Tensor, span: range) -> Trial:
    if not plan.cache:
        ids = torch.cat([ids.new_tensor([[get_start_token(model) or 0]]), ids], 1)

    def observe(file: husk.LoadedProgram) -> list[torch.Tensor]:
        if not plan.cache:
            encoded = file["encode"](source)
            return [file["decode"](ids[:, :length], encoded) for length in span]
        file.reset()
        # A prompt that follows other tokens takes another way than a first one.
        for part in ids[:, : span[0]].split(min(PROMPT_CHUNK, span[0] // 2 + 1), 1):
            logits = file(part)
        return [logits, *(file(ids[:, length - 1 : length]) for length in span[1:])]

    expect = functools.partial(_generate, model, ids, None if plan.cache else source, span)
    return Trial([f"{length} tokens" for length in span], expect, observe, span)


def _generate(model: Any, ids: torch.Tensor, source: torch.Tensor | None, span: range) -> Any:
    """The logits that the model's own `generate` gets, when it is made to write `ids`."""

    def force(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token = ids[:, min(written.shape[1], ids.shape[1] - 1), None]
        return torch.zeros_like(scores).scatter_(1, token, 1)

    prompt = ids[:, : span[0]]
    inputs = (
        {"input_ids": prompt}
        if source is None
        else {"input_ids": source, "decoder_input_ids": prompt}
    )
    own = model.generation_config
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=len(span),
        decoder_start_token_id=int(ids[0, 0]) if source is not None else None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    try:
        mask = torch.ones_like(inputs["input_ids"])
        return list(model.generate(**inputs, attention_mask=mask, logits_processor=[force]).logits)
    finally:
        model.generation_config = own

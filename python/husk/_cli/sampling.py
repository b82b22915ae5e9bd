"""Chooses each token as the checkpoint's settings and the command's options say."""

import argparse
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from husk._base.internals import tree_leaves
from husk._cli import warn
from husk.errors import HuskError

Sampler = Callable[[list[int], torch.Tensor], int]
#: The settings that the command can't follow, with the value that asks for nothing.
_UNFOLLOWED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "watermarking_config": None,
    "max_time": None,
}
#: What transformers takes for a checkpoint that samples, and names no `top_k`.
_TOP_K = 50
_KINDS: dict[str, tuple[type, ...]] = {
    r"do_sample|remove_invalid_values": (bool, int),
    r".*_token_id|bad_words_ids|.*(suppress|new)_tokens|.*ngram_size|(min|max)_length|top_k": (
        int,
    ),
    r"temperature|.*(_p|_penalty|_cutoff)|top_h": (float, int),
}


def check_settings(stored: dict[str, Any]) -> None:
    """transformers takes any JSON, and would read the text "false" as true."""
    for name, value in stored.items():
        kinds = next((own for pattern, own in _KINDS.items() if re.fullmatch(pattern, name)), None)
        if kinds is None:
            continue
        for leaf in tree_leaves(value):
            if leaf is not None and (type(leaf) not in kinds or not math.isfinite(leaf)):
                raise HuskError(
                    f"the setting {name} needs a value of type {kinds[0].__name__}, not {leaf!r}"
                )


def choose_settings(
    stored: dict[str, Any], arguments: argparse.Namespace, first: int
) -> dict[str, Any]:
    """`first` tokens come before the new ones. A `temperature` of 0 takes the likeliest token."""
    settings = {name: value for name, value in stored.items() if value is not None}
    if others := [name for name, off in _UNFOLLOWED.items() if settings.get(name, off) != off]:
        warn(f"the command does not follow the model's {', '.join(others)}")
    if settings.get("do_sample"):
        settings = {"temperature": 1.0, "top_k": _TOP_K} | settings
    else:
        # Asking for a part of the distribution is asking to sample.
        settings["temperature"] = float(bool(arguments.top_k) or arguments.top_p is not None)
    given = {
        n: getattr(arguments, n) for n in ("temperature", "top_k", "top_p", "repetition_penalty")
    }
    given["max_new_tokens"] = arguments.max_tokens
    if "min_new_tokens" in settings:
        settings.pop("min_length", None)
    room = max(settings.get("max_length", 0) - first, 0)
    return (
        {"max_new_tokens": room or 128}
        | settings
        | {n: v for n, v in given.items() if v is not None}
    )


def _list_processors(
    settings: dict[str, Any], prompt: list[int], first: int, ends: list[int]
) -> Iterator[Any]:
    """In the order of transformers' `generate`. `first` tokens come before the first new one."""
    t, source = transformers, torch.tensor([prompt])
    is_forced = first == 1 and "forced_bos_token_id" in settings
    last = first + settings["max_new_tokens"]
    penalties: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": t.SequenceBiasLogitsProcessor,
        "encoder_repetition_penalty": lambda own: t.EncoderRepetitionPenaltyLogitsProcessor(
            float(own), source
        ),
        "repetition_penalty": lambda own: t.RepetitionPenaltyLogitsProcessor(float(own)),
        "no_repeat_ngram_size": t.NoRepeatNGramLogitsProcessor,
        "encoder_no_repeat_ngram_size": lambda n: t.EncoderNoRepeatNGramLogitsProcessor(n, source),
        "bad_words_ids": lambda words: t.NoBadWordsLogitsProcessor(words, ends or None),
        "min_length": lambda n: t.MinLengthLogitsProcessor(n, ends),
        "min_new_tokens": lambda n: t.MinNewTokensLengthLogitsProcessor(first, n, ends),
        "forced_bos_token_id": t.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: t.ForcedEOSTokenLogitsProcessor(last, token),
        "remove_invalid_values": lambda _: t.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda own: t.ExponentialDecayLengthPenalty(
            own, ends, first
        ),
        "suppress_tokens": t.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda own: t.SuppressTokensAtBeginLogitsProcessor(
            own, first + is_forced
        ),
    }
    warpers: dict[str, Callable[[Any], Any]] = {
        "temperature": lambda own: t.TemperatureLogitsWarper(max(float(own), 1e-5)),
        "top_h": t.TopHLogitsWarper,
        "top_k": t.TopKLogitsWarper,
        "top_p": t.TopPLogitsWarper,
        "min_p": t.MinPLogitsWarper,
        "typical_p": lambda mass: mass < 1 and t.TypicalLogitsWarper(mass),
        "epsilon_cutoff": t.EpsilonLogitsWarper,
        "eta_cutoff": t.EtaLogitsWarper,
    }
    for name, make in (penalties | (warpers if settings["temperature"] else {})).items():
        # Any other 0 turns its setting off.
        if settings.get(name) or (name in settings and name.endswith(("_id", "top_p"))):
            try:
                yield from filter(None, [make(settings[name])])
            except (ValueError, TypeError) as error:
                raise HuskError(f"the model's {name} can't be used: {error}") from None


def make_sampler(
    settings: dict[str, Any], seed: int | None, prompt: list[int], first: int, ends: list[int]
) -> Sampler:
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    processors = list(_list_processors(settings, prompt, first, ends))

    def sample(tokens: list[int], logits: torch.Tensor) -> int:
        logits = logits.float().cpu()
        written = torch.tensor([tokens]) if processors else None
        for processor in processors:
            try:
                logits = processor(written, logits)
            except (ValueError, IndexError) as error:
                raise HuskError(
                    f"the settings of {type(processor).__name__} are wrong: {error}"
                ) from None
        if not settings["temperature"]:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(-1), 1, generator=generator))

    return sample

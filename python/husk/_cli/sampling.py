"""Chooses each token as the checkpoint's settings and the command's options say."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from husk._base.internals import tree_leaves
from husk._cli import warn
from husk._cli.logits import FILTERS, PENALTIES, Place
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
    r"stop_strings": (str,),
}


def check_settings(stored: dict[str, Any]) -> None:
    """transformers takes any JSON, and would read the text "false" as true."""
    for name, value in stored.items():
        kinds = next((own for pattern, own in _KINDS.items() if re.fullmatch(pattern, name)), None)
        if kinds is None:
            continue
        for leaf in tree_leaves(value):
            is_finite = type(leaf) is not float or math.isfinite(leaf)
            if leaf is not None and not (type(leaf) in kinds and is_finite):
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


def _choose(table: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    # Any other 0 turns its setting off.
    return [n for n in table if settings.get(n) or (n in settings and n.endswith(("_id", "top_p")))]


def weigh(
    logits: torch.Tensor, settings: dict[str, Any], place: Place
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that may be chosen, and their logits."""
    logits, name = logits.flatten().to("cpu", torch.float32, copy=True), "temperature"
    try:
        if settings["temperature"] < 0:
            raise ValueError(f"it can't be {settings['temperature']}")
        for name in _choose(PENALTIES, settings):
            PENALTIES[name](logits, settings[name], place)
        if not settings["temperature"]:
            return logits.argmax(0, keepdim=True), logits[:1]
        tokens, logits = torch.arange(len(logits)), logits / max(settings["temperature"], 1e-5)
        for name in _choose(FILTERS, settings):
            if not 0 <= settings[name] <= (math.inf if name == "top_k" else 1):
                raise ValueError(f"it can't be {settings[name]}")
            kept = FILTERS[name](logits, settings[name])
            tokens, logits = tokens[kept], logits[kept]
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise HuskError(f"the model's {name} can't be used: {error}") from None
    return tokens, logits


def make_sampler(
    settings: dict[str, Any],
    generator: torch.Generator,
    prompt: list[int],
    first: int,
    ends: list[int],
) -> Sampler:
    """`first` tokens come before the first new one."""
    last, free = (
        first + settings["max_new_tokens"],
        first + (first == 1 and "forced_bos_token_id" in settings),
    )

    def sample(written: list[int], logits: torch.Tensor) -> int:
        tokens, kept = weigh(logits, settings, Place(written, first, last, prompt, ends, free))
        if len(tokens) == 1:
            return int(tokens)
        # A draw over the whole vocabulary gives a seed the tokens that it has in transformers.
        chances = torch.zeros(logits.numel()).index_put_((tokens,), kept.softmax(0))
        if chances.isnan().any():
            raise HuskError("no token can be chosen: the logits are NaN, or all are suppressed")
        return int(torch.multinomial(chances, 1, generator=generator))

    return sample

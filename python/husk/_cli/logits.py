"""What the settings of `generation_config.json` do to the logits of one token.

They mean what they do in transformers, whose import would take longer than most replies.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass
class Place:
    """Where a token is to be chosen."""

    #: All before it, of which `first` came before the reply, and at most `last` may be in all.
    tokens: list[int]
    first: int
    last: int
    prompt: list[int]
    ends: list[int]
    #: The place of the first token that is not forced.
    free: int


def _add_biases(logits: Tensor, pairs: Any, at: Place) -> None:
    for (*before, token), bias in pairs:
        if len(before) < len(at.tokens) and at.tokens[len(at.tokens) - len(before) :] == before:
            logits[token] += bias


def _ban_words(logits: Tensor, words: Any, at: Place) -> None:
    banned = (word for word in words if len(word) > 1 or word[0] not in at.ends)
    _add_biases(logits, [(word, -math.inf) for word in banned], at)


def _penalize(logits: Tensor, penalty: float, tokens: list[int]) -> None:
    if penalty <= 0:
        raise ValueError(f"it must be positive, not {penalty}")
    seen = logits[places := torch.tensor(tokens)]
    logits[places] = torch.where(seen < 0, seen * penalty, seen / penalty)


def _ban_repeats(logits: Tensor, size: int, source: list[int], at: Place) -> None:
    if size < 0:
        raise ValueError(f"it must be positive, not {size}")
    before = at.tokens[max(len(at.tokens) - size + 1, 0) :]
    places = range(size - 1, len(source))
    _ban(logits, [source[n] for n in places if source[n - size + 1 : n] == before])


def _ban(logits: Tensor, tokens: Any, holds: bool = True) -> None:
    if holds:
        logits[[token for token in tokens if 0 <= token < len(logits)]] = -math.inf


def _force(logits: Tensor, tokens: Any, holds: bool) -> None:
    if holds:
        logits.fill_(-math.inf)[tokens] = 0


def _favour_ends(logits: Tensor, setting: Any, at: Place) -> None:
    start, factor = setting
    if (past := len(at.tokens) - at.first - start) > 0:
        logits[at.ends] += logits[at.ends].abs().nan_to_num(posinf=0) * (factor**past - 1)


#: Each changes all logits in place, in this order.
PENALTIES: dict[str, Callable[[Tensor, Any, Place], object]] = {
    "sequence_bias": _add_biases,
    "encoder_repetition_penalty": lambda own, n, at: _penalize(own, 1 / n, at.prompt),
    "repetition_penalty": lambda own, n, at: _penalize(own, n, at.tokens),
    "no_repeat_ngram_size": lambda own, n, at: _ban_repeats(own, n, at.tokens, at),
    "encoder_no_repeat_ngram_size": lambda own, n, at: _ban_repeats(own, n, at.prompt, at),
    "bad_words_ids": _ban_words,
    "min_length": lambda own, n, at: _ban(own, at.ends, len(at.tokens) < n),
    "min_new_tokens": lambda own, n, at: _ban(own, at.ends, len(at.tokens) < at.first + n),
    "forced_bos_token_id": lambda own, token, at: _force(own, token, len(at.tokens) == 1),
    "forced_eos_token_id": lambda own, token, at: _force(own, token, len(at.tokens) + 1 == at.last),
    "remove_invalid_values": lambda own, _, at: own.nan_to_num_(),
    "exponential_decay_length_penalty": _favour_ends,
    "suppress_tokens": lambda own, tokens, at: _ban(own, tokens),
    "begin_suppress_tokens": lambda own, tokens, at: _ban(own, tokens, len(at.tokens) == at.free),
}


def _entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(0))  # type: ignore[no-any-return]


def _keep_entropy(logits: Tensor, share: float) -> Tensor:
    top = logits.topk(min(100, len(logits)))
    terms = _entropy(top.values)
    return top.indices[: max(int((terms.cumsum(0) <= share * terms.sum()).sum()), 1)]


def _keep_mass(logits: Tensor, order: Tensor, mass: float) -> Tensor:
    """The first of `order` whose probabilities add up to `mass`."""
    return (
        order[: int((logits.softmax(0)[order].cumsum(0) < mass).sum()) + 1] if mass < 1 else order
    )


def _keep_typical(logits: Tensor, mass: float) -> Tensor:
    distances = (logits.log_softmax(0) + _entropy(logits).sum()).abs()
    return _keep_mass(logits, distances.argsort(), mass)


def _keep_above(logits: Tensor, least: float) -> Tensor:
    probabilities = logits.softmax(0)
    return probabilities >= min(least, float(probabilities.max()))


#: Each picks among the logits that are left, in this order. All but `top_k` take a fraction.
FILTERS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "top_h": _keep_entropy,
    "top_k": lambda own, k: own >= own.topk(min(k, len(own))).values[-1],
    "top_p": lambda own, p: _keep_mass(own, own.argsort(descending=True), p),
    "min_p": lambda own, p: _keep_above(own, p * float(own.softmax(0).max())),
    "typical_p": _keep_typical,
    "epsilon_cutoff": _keep_above,
    "eta_cutoff": lambda own, e: _keep_above(
        own, min(e, math.sqrt(e) / float(_entropy(own).sum().exp()))
    ),
}

"""Builds the tokenizer of a GGUF file, which splits text as llama.cpp does."""

from typing import Any

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitting

from husk._checkpoints.gguf_config import select
from husk._checkpoints.settings import RefusalError, Settings

_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _spell_words(digits: int) -> str:
    return (
        rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|"
        + _SPACES
    )


_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
#: A file only names the patterns that cut text into words. For each group of names: the patterns,
#: and whether a word that is a token is taken whole, and a text starts with a token of its own.
_SPLITTINGS = {
    "llama3 llama-v3 llama-bpe falcon3 pixtral": ([_spell_words(3)], True),
    "dbrx smaug-bpe": ([_spell_words(3)], False),
    "qwen2 deepseek-r1-qwen stablelm2": ([_spell_words(1)], False),
    "smollm starcoder refact": ([r"\p{N}", _GPT2], False),
    "gpt-2 olmo mpt": ([_GPT2], False),
    "tekken": ([_CASED + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES], True),
}
_BY_NAME = {name: own for names, own in _SPLITTINGS.items() for name in names.split()}
#: llama.cpp ends a reply at these too, since files often name only the end of a text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_ENDS |= {"<|end_of_text|>", "</s>"}


def _build_bytes(settings: Settings, numbers: dict[str, int]) -> tuple[Tokenizer, bool]:
    patterns, is_whole = _BY_NAME[settings.choose("pre", _BY_NAME)]
    merges = [tuple(merge.split(" ", 1)) for merge in settings.take("merges", list)]
    tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=is_whole))
    steps = [splitting.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = splitting.Sequence(
        [*steps, splitting.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, is_whole


def _build_pieces(settings: Settings, numbers: dict[str, int]) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours whose union has the best score."""
    scores = settings.take("scores", list)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(numbers, key=lambda token: -scores[numbers[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in numbers and token[cut:] in numbers
    ]
    tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
    has_prefix = settings.take("add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return tokenizer, True


def find_special(metadata: dict[str, Any]) -> dict[str, int]:
    """The numbers of those among "bos", "eos", "unknown" and the like that the file has."""
    settings, count = (
        select(metadata, "tokenizer.ggml"),
        len(metadata.get("tokenizer.ggml.tokens", ())),
    )
    usual = {"bos": 1, "eos": 2} if settings.take("model", str, "") == "llama" else {}
    roles = "bos", "eos", "eot", "eom", "unknown", "padding"
    numbers = {role: settings.take(f"{role}_token_id", int, usual.get(role, -1)) for role in roles}
    return {role: number for role, number in numbers.items() if 0 <= number < count}


def list_ends(metadata: dict[str, Any]) -> list[int]:
    named = [n for role, n in find_special(metadata).items() if role in ("eos", "eot", "eom")]
    tokens = enumerate(metadata.get("tokenizer.ggml.tokens", ()))
    return list(dict.fromkeys(named + [number for number, token in tokens if token in _ENDS]))


def describe_tokenizer(metadata: dict[str, Any]) -> dict[str, Any]:
    """Its JSON, and the settings that transformers keeps beside that."""
    settings, special = select(metadata, "tokenizer.ggml"), find_special(metadata)
    builders = {"gpt2": _build_bytes, "llama": _build_pieces}
    build, tokens = builders[settings.choose("model", builders)], settings.take("tokens", list)
    tokenizer, has_start = build(settings, {token: number for number, token in enumerate(tokens)})

    kinds = settings.take("token_type", list, [gguf.TokenType.NORMAL] * len(tokens))
    hidden = gguf.TokenType.CONTROL, gguf.TokenType.UNKNOWN
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != gguf.TokenType.USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (*hidden, gguf.TokenType.USER_DEFINED) or token in _ENDS
        ]
    )
    starts = ["bos"] * settings.take("add_bos_token", bool, has_start)
    ends = ["eos"] * settings.take("add_eos_token", bool, False)
    if missing := {*starts, *ends} - special.keys():
        raise RefusalError(f"it lacks the setting tokenizer.ggml.{min(missing)}_token_id")
    tokenizer.post_processor = processors.TemplateProcessing(
        [*starts, "$A", *ends], special_tokens=[(role, special[role]) for role in starts + ends]
    )
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
    described = {name: tokens[special[role]] for role, name in names.items() if role in special}
    template = select(metadata, "tokenizer").take("chat_template", str, None)
    return {"json": tokenizer.to_str(), "settings": {"chat_template": template, **described}}

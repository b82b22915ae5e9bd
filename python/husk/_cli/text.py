"""Between text and tokens, with the tokenizer and the chat template in a file."""

import datetime
import io
import json
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers

from husk.errors import HuskError

Message = dict[str, str]


class _Generation(jinja2.ext.Extension):
    """The tag with which a template marks what the model writes, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _spell_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Tokenizer:
    def __init__(self, described: dict[str, Any]) -> None:
        self._own = tokenizers.Tokenizer.from_str(described["json"])
        self._own.no_truncation()
        self._own.no_padding()
        self._special = dict(described["settings"])
        template = self._special.pop("chat_template", None)
        self.template = template.get("default") if isinstance(template, dict) else template
        known = {token.content for token in self._own.get_added_tokens_decoder().values()}
        names = (own for own in self._special.values() if isinstance(own, str))
        self._own.add_special_tokens([name for name in names if name not in known])

    def encode(self, text: str) -> list[int]:
        return list(self._own.encode(_mend(text)).ids)

    def encode_chat(self, messages: list[Message]) -> list[int]:
        """With the start of the model's reply."""
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        jinja.filters["tojson"] = _spell_json
        given = {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            text = jinja.from_string(self.template or "", given | self._special).render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program.
            raise HuskError(f"the model's chat template fails: {error}") from None
        return list(self._own.encode(_mend(text), add_special_tokens=False).ids)

    def decode(self, tokens: list[int], shows_special: bool = False) -> str:
        return str(self._own.decode(tokens, skip_special_tokens=not shows_special))

    def completes(self, tokens: list[int], texts: list[str]) -> bool:
        """Whether the last of `tokens` completes one of `texts`."""
        if not texts:
            return False
        tail = tokens[-2 - max(len(text.encode()) for text in texts) :]
        before, after = (self.decode(own, shows_special=True) for own in (tail[:-1], tail))
        return any(after.count(text) > before.count(text) for text in texts)


def _mend(text: str) -> str:
    """An argument that was not UTF-8 has lone surrogates."""
    return text.encode(errors="replace").decode()


class Reply:
    """The text of the tokens so far, up to the first of `stops`."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self.tokens: list[int] = []
        self.text, self.is_stopped = "", False
        #: The tokens before and after the last piece of text, and the characters that were taken.
        self._earlier = self._read = self._taken = 0

    def add(self, token: int) -> None:
        """A token's text depends on the one before, and a character may take several."""
        decode = self._tokenizer.decode
        self.tokens.append(token)
        if not decode(self.tokens[self._earlier :]).endswith("\ufffd"):
            self.finish()
        if self._stops and not decode([token]):  # A special token is not shown, but may be a stop.
            self._cut(self.text + decode([token], shows_special=True))

    def finish(self) -> None:
        decode = self._tokenizer.decode
        known = len(decode(self.tokens[self._earlier : self._read]))
        if not self.is_stopped and (new := decode(self.tokens[self._earlier :])[known:]):
            self.text, self._earlier, self._read = self.text + new, self._read, len(self.tokens)
        self._cut(self.text)

    def _cut(self, text: str) -> None:
        if places := [at for stop in self._stops if (at := text.find(stop, self._taken)) >= 0]:
            self.text, self.is_stopped = self.text[: min(places)], True

    def take(self, is_last: bool = False) -> str:
        """What is new, without an end that may become a stop."""
        first, text = self._taken, self.text
        places = range(first, len(text)) if not is_last else ()
        held = (at for at in places if any(stop.startswith(text[at:]) for stop in self._stops))
        self._taken = next(held, len(text))
        return text[first : self._taken]


def read_lines() -> Iterator[str]:
    """Those of standard input, without a byte order mark."""
    stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")
    try:
        for line in stream:
            if "\0" in line:
                raise HuskError(
                    "the prompt on standard input has a null character; save it as UTF-8"
                )
            yield line
    except UnicodeDecodeError as error:
        raise HuskError(f"the prompt on standard input is not UTF-8: {error}") from None
    finally:
        stream.detach()

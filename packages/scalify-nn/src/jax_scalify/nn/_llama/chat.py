"""From messages to tokens by a model's own chat template, and from tokens back to text."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jax_scalify.nn._llama.files import ModelFiles, library

Message = dict[str, Any]

# Unicode keeps these two out of all text. The first stands inside whatever a message holds that
# looks like a special token, and the tokenizer gets the two sides apart.
_BREAK = "\ufdd0"
_ANSWER = "\ufdd1"
_MOST_CHARACTERS_IN_A_TOKEN = 64
_LONGEST_MARKER = 16  # characters that are sought to find where an answer ends
# Transformers' own tags, which mark the answers in some templates and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Chat:
    """A model's tokenizer, with its special tokens and its chat template.

    Attributes:
        template: The template's text, or None if the model has none.
        named_tokens: The texts of "bos_token", "eos_token" and the like.
        description: The content of tokenizer.json.
    """

    def __init__(self, files: ModelFiles, vocabulary: int) -> None:
        self._tokenizer = files.tokenizer()
        self._files = files
        self._vocabulary = vocabulary
        self.description = files.optional_json("tokenizer.json")
        settings = files.optional_json("special_tokens_map.json")
        settings |= files.optional_json("tokenizer_config.json")
        self.named_tokens = _named_tokens(settings)
        self.template = _template(files, settings)
        self._compiled: Any = None
        added = self.description.get("added_tokens") or []
        special = [each["content"] for each in added if each.get("special")]
        texts = sorted((text for text in special if len(text) > 1), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def token(self, name: str) -> int | None:
        """The number of "bos_token", "eos_token" or the like."""
        if name in self.named_tokens:
            return self._tokenizer.token_to_id(self.named_tokens[name])
        stated = self._files.config().get(f"{name}_id")
        return stated if type(stated) is int and 0 <= stated < self._vocabulary else None

    def stop_tokens(self) -> set[int]:
        """The tokens with which the model ends a text or an answer."""
        found = [self.token("eos_token")]
        for settings in (self._files.config(), self._files.optional_json("generation_config.json")):
            stated = settings.get("eos_token_id")
            found += stated if isinstance(stated, list) else [stated]
        return {token for token in found if type(token) is int}

    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        return opening_tokens(self._tokenizer, "a")

    def text_tokens(self, text: str) -> list[int]:
        """The tokens of plain text. What looks like a special token stays text."""
        return self._encode(self._escaped(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens after which the model is to answer."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def example(self, messages: list[Message], most: int) -> tuple[np.ndarray, np.ndarray]:
        """The first tokens of a conversation, and whether each is a part of an answer.

        An answer includes the token that ends it.
        """
        text = self._render(messages, add_generation_prompt=False)
        spans = self._answers(messages, text)
        text = text[: most * _MOST_CHARACTERS_IN_A_TOKEN]
        tokens = self._encode(text)[:most]
        is_answer = np.zeros(len(tokens), bool)

        def tokens_before(position: int) -> int:
            return _shared_length(self._encode(text[:position]), tokens)

        for start, end in spans:
            first = tokens_before(start)
            if first == len(tokens):
                break
            is_answer[first : tokens_before(end)] = True
        return np.array(tokens, np.int32), is_answer

    def _answers(self, messages: list[Message], text: str) -> list[tuple[int, int]]:
        """Where each answer lies in `text`, found by what the template puts around a stand-in."""
        hollow = []
        for message in messages:
            is_answer = message["role"] == "assistant"
            hollow.append({"role": "assistant", "content": _ANSWER} if is_answer else message)
        before, *pieces = self._render(hollow, add_generation_prompt=False).split(_ANSWER)
        spans: list[tuple[int, int]] = []
        position = 0
        for after in pieces:
            # A template may put other text before a stand-in than before an answer that thinks.
            start = position + _shared_length(before, text[position : position + len(before)])
            closing = self._special.search(after)
            if closing is not None and not after[: closing.start()].strip():
                marker, counted = after[: closing.end()], closing.end()
            else:
                marker, counted = after[:_LONGEST_MARKER], 0
            is_last = len(spans) == len(pieces) - 1 and text.endswith(after)
            position = len(text) - len(after) if is_last else text.find(marker, start)
            if position < start:
                raise ValueError("the chat template does not show where its answers end")
            spans.append((start, position + counted))
            before = after
        return spans

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value.replace(_BREAK, "").replace(_ANSWER, "")
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return value

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in text.split(_BREAK):
            tokens += self._tokenizer.encode(piece, add_special_tokens=False).ids
        if max(tokens, default=0) >= self._vocabulary:
            raise ValueError(
                f"the tokenizer gives the token {max(tokens)}, and the model has "
                f"{self._vocabulary}. Copy the model again."
            )
        return tokens

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        safe = [each if each["content"] is _ANSWER else self._escaped(each) for each in messages]
        if self._compiled is None:
            self._compiled = _compile(self.template or "")
        try:
            return self._compiled.render(
                messages=safe, add_generation_prompt=add_generation_prompt, **self.named_tokens
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses it: {error}") from None


def opening_tokens(tokenizer: Any, text: str) -> list[int]:
    """The special tokens before a text. Many models predict poorly without them."""
    whole = list(tokenizer.encode(text, add_special_tokens=True).ids)
    own = list(tokenizer.encode(text, add_special_tokens=False).ids)
    for start in range(len(whole)):
        if whole[start : start + len(own)] == own:
            return whole[:start]
    return []


def _shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    found = {}
    for name, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            found[name] = text
    return found


def _template(files: ModelFiles, settings: dict[str, Any]) -> str | None:
    """The chat template, from the first of the places in which Transformers looks for it."""
    path = files.folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text("utf-8-sig")
    stated = files.optional_json("chat_template.json").get("chat_template")
    stated = stated or settings.get("chat_template")
    if isinstance(stated, list):
        named = {
            each.get("name"): each.get("template") for each in stated if isinstance(each, dict)
        }
        stated = named.get("default")
    return stated if isinstance(stated, str) and stated else None


def _compile(template: str) -> Any:
    """The template in a sandbox, since it comes with the model, and with Transformers' helpers."""
    jinja2 = library("jinja2")
    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def as_condition(tag: re.Match[str]) -> str:
        return tag[1] + ("endif" if tag[2] else "if true") + tag[3]

    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = datetime.datetime.now().strftime
    try:
        return environment.from_string(_GENERATION_TAG.sub(as_condition, template))
    except (jinja2.TemplateError, RecursionError) as error:
        raise ValueError(
            f"the model's chat template is not valid Jinja: {error}. Copy the model again."
        ) from None

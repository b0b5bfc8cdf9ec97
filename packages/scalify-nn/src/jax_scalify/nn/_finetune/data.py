"""The examples to train on and those that are held out, in batches of one shape."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jax_scalify.nn._commands import about
from jax_scalify.nn._finetune import records
from jax_scalify.nn._llama.chat import Chat, Message

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 128  # examples
_FEWEST_TOKENS = 20
_LENGTH_MULTIPLE = 16  # which FP8 kernels need
_CHARACTERS_AT_ONCE = 2**20


class Batch(NamedTuple):
    """Tokens, and whether the loss counts each. One example has one axis, and a batch two."""

    tokens: np.ndarray
    is_counted: np.ndarray


@dataclass(frozen=True)
class Data:
    """The examples of one file.

    Attributes:
        training: Those to train on.
        held_out: Those to measure on.
        length: The number of tokens to which each is padded.
        cut: How many conversations reach the end of the context, and so may be cut short.
    """

    training: list[Batch]
    held_out: list[Batch]
    length: int
    cut: int

    @classmethod
    def read(cls, path: Path, content: str, chat: Chat, context: int) -> Self:
        cut = 0
        if records.is_json_lines(path, content):
            groups = list(_examples_of_lines(path, content, chat, context))
            cut = sum(len(group) == 1 and len(group[0].tokens) == context for group in groups)
            training, held_out = _split_lines(path, groups)
        else:
            training, held_out = _split_text(path, content, chat, context)
        longest = max(len(each.tokens) for each in training + held_out)
        # The model reads all tokens but the last.
        length = math.ceil((longest - 1) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE + 1
        return cls(training, held_out, min(length, context + 1), cut)

    def batch(self, step: int, size: int, seed: int, rows: int) -> Batch:
        """The `size` examples of a step, with empty ones after them up to `rows`."""
        count = len(self.training)
        places = (divmod(step * size + i, count) for i in range(size))
        chosen = [self.training[_order(count, seed, epoch)[i]] for epoch, i in places]
        return self._padded(chosen, rows)

    def held_out_batches(self, rows: int) -> Iterator[Batch]:
        for start in range(0, len(self.held_out), rows):
            yield self._padded(self.held_out[start : start + rows], rows)

    def _padded(self, examples: Sequence[Batch], rows: int) -> Batch:
        tokens = np.zeros((rows, self.length), np.int32)
        is_counted = np.zeros(tokens.shape, bool)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)] = example.tokens
            is_counted[row, : len(example.tokens)] = example.is_counted
        return Batch(tokens, is_counted)


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _examples_of_lines(path: Path, content: str, chat: Chat, context: int) -> Iterator[list[Batch]]:
    """The examples of each line: one for a conversation, and the windows of a text."""
    end = chat.token("eos_token")
    for number, line in records.numbered_lines(content):
        with about(f"line {number} of {path}"):
            record = records.parse(line)
            if isinstance(record, str):
                tokens = _text_tokens(record, chat)
                if end is not None:
                    tokens = np.append(tokens, np.int32(end))
                examples = _windows(tokens, chat, context)
                if not examples:
                    raise ValueError("its text has only one token. Remove it.")
            else:
                examples = [_conversation(record, chat, context)]
        yield examples


def _conversation(messages: list[Message], chat: Chat, context: int) -> Batch:
    if chat.template is None:
        raise ValueError(
            "it is a conversation, and the model has no chat template. Give an instruction-tuned "
            "model, or plain text."
        )
    tokens, is_answer = chat.example(messages, context)
    if not is_answer[1:].any():
        raise ValueError(
            f"none of its answers starts within {context} tokens. Shorten it, or raise --context."
        )
    return Batch(tokens, is_answer)


def _text_tokens(text: str, chat: Chat) -> np.ndarray:
    """The tokens of a text, which the tokenizer gets in pieces that end with a line."""
    pieces = []
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_AT_ONCE) + 1 or len(text)
        pieces.append(np.array(chat.text_tokens(text[start:end]), np.int32))
        start = end
    return np.concatenate(pieces)


def _windows(tokens: np.ndarray, chat: Chat, context: int) -> list[Batch]:
    """A text in windows, each of which starts as the tokenizer starts a text."""
    opening = np.array(chat.opening(), np.int32)
    size = max(context - len(opening), 1)
    rows = (np.concatenate([opening, tokens[i : i + size]]) for i in range(0, len(tokens), size))
    return [Batch(row, np.broadcast_to(True, row.shape)) for row in rows if len(row) > 1]


def _split_text(path: Path, text: str, chat: Chat, context: int) -> tuple[list, list]:
    """The end of a text is held out."""
    tokens = _text_tokens(text, chat)
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(
            f"{path} has only {len(tokens)} tokens, and at least {_FEWEST_TOKENS} are needed. Give "
            "more text."
        )
    count = min(int(len(tokens) * _HELD_OUT_SHARE), _MOST_HELD_OUT * context)
    return _windows(tokens[:-count], chat, context), _windows(tokens[-count:], chat, context)


def _split_lines(path: Path, groups: list[list[Batch]]) -> tuple[list, list]:
    """Lines from all over the file are held out, and no copy of them is trained on."""
    keys = [hash(b"".join(each.tokens.tobytes() for each in group)) for group in groups]
    distinct = dict(zip(keys, groups, strict=True))
    if len(distinct) < 2:
        raise ValueError(
            f"{path} has only one distinct example, and one must be held out. Give more lines."
        )
    count = min(math.ceil(len(distinct) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    in_order = list(distinct)
    chosen = {in_order[(2 * i + 1) * len(distinct) // (2 * count)] for i in range(count)}
    held_out = [each for key in in_order if key in chosen for each in distinct[key]]
    pairs = zip(keys, groups, strict=True)
    training = [each for key, group in pairs if key not in chosen for each in group]
    return training, held_out[:_MOST_HELD_OUT]

"""Windows of tokens: some to measure a model on, and others to calibrate it on."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_scalify.nn._files.packing import ceil_div
from jax_scalify.nn._llama.chat import opening_tokens

_SHORTEST = 16
_SHARED_RUN = 32  # tokens in a row, which two texts do not share by chance
_PIECES = 16
_CHARACTERS_FOR_A_TOKEN = 64  # far more than any text needs
_FEWEST_TOKENS_SOUGHT = 2**14


def windows(
    tokenizer: Any, text: str, name: str, context: int, wanted: int, vocabulary: int
) -> np.ndarray:
    """`text` in windows of `context` tokens, or in one shorter window.

    Each window starts as the tokenizer starts a text. Of a text that has far more than `wanted`
    tokens, only pieces from all over it are tokenized.
    """
    text = _thinned(text, wanted)
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    if len(tokens) < _SHORTEST:
        raise ValueError(
            f"{name} has only {len(tokens)} tokens, and at least {_SHORTEST} are needed. Give "
            "more text."
        )
    start = opening_tokens(tokenizer, text.lstrip()[:100])
    largest = max(tokens.max(), *start, 0)
    if largest >= vocabulary:
        raise ValueError(
            f"its tokenizer gives the token {largest}, and it has {vocabulary}. Copy the model "
            "again."
        )
    size = min(max(context - len(start), 1), len(tokens))
    rows = tokens[: len(tokens) // size * size].reshape(-1, size)
    starts = np.tile(np.array(start, np.int32), (len(rows), 1))
    return np.hstack([starts, rows])


def _thinned(text: str, wanted: int) -> str:
    """`text`, or evenly spaced pieces of it that hold well over `wanted` tokens."""
    length = max(wanted, _FEWEST_TOKENS_SOUGHT) * _CHARACTERS_FOR_A_TOKEN // _PIECES
    if len(text) <= _PIECES * length:
        return text
    starts = np.linspace(0, len(text) - length, _PIECES, dtype=int)
    return "\n\n".join(text[start : start + length] for start in starts)


def spread(rows: np.ndarray, tokens: int) -> np.ndarray:
    """Enough windows for so many tokens, from all over the text."""
    count = min(len(rows), ceil_div(tokens, rows.shape[1]))
    return rows[np.linspace(0, len(rows) - 1, count, dtype=int)]


def unseen(rows: np.ndarray, held_out: np.ndarray, name: str) -> np.ndarray:
    """The windows that share no passage with those of `held_out`."""
    run = min(_SHARED_RUN, rows.shape[1] - 1, held_out.shape[1] - 1)

    def passages(row: np.ndarray) -> set[bytes]:
        return {each.tobytes() for each in sliding_window_view(row, run)}

    seen: set[bytes] = set()
    for row in held_out:
        seen |= passages(row)
    kept = rows[[seen.isdisjoint(passages(row)) for row in rows]]
    if len(kept) == 0:
        raise ValueError(
            f"all of {name} overlaps the text that the model is measured on. Give more text, or "
            "another --eval-text."
        )
    return kept

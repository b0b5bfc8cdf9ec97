"""A command's text: a file in any Unicode encoding, or Python's own documentation."""

import re
from pathlib import Path

import chardet

from jax_scalify.nn._files.limit import read_within_limit

# Legacy encodings cannot be told apart with certainty, so the user must name those.
_UNICODE = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
# Python's universal newlines would make two lines of CR CR LF, which Windows writes when it
# converts CR LF again. The look-behind tries each run of CR only once, so that time stays linear.
_LINE_END = re.compile(r"(?<!\r)\r++\n|\r")
_BYTE_ORDER_MARK = "\ufeff"


def python_documentation() -> str:
    """The text behind `help()`.

    Topics overlap, so each paragraph is kept once: held-out text must be unseen.
    """
    from pydoc_data.topics import topics

    paragraphs = []
    for topic in topics.values():
        paragraphs += topic.strip().split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(
    path: Path, encoding: str | None = None, without: str | None = "for Python's documentation"
) -> str:
    """The text of a file, the same whatever its encoding, byte order mark and line endings.

    Args:
        path: A file or a pipe of at most 1 GiB.
        encoding: The name of its encoding. By default it is UTF-8, UTF-16 or UTF-32.
        without: What giving no file is good for, in the words of an error message, or None
            if a file is needed.

    Raises:
        ValueError: If the file cannot be read, is too large, or holds no text.
    """
    or_none = "" if without is None else f", or none {without}"
    text = _decode(path, _read_bytes(path, or_none), encoding)
    # Files that were joined together carry a byte order mark at each seam.
    text = _LINE_END.sub("\n", text.replace(_BYTE_ORDER_MARK, ""))
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it{or_none}.")
    if "\0" in text:
        # Some binary files are valid Unicode, such as a tar archive or an array of small integers.
        line = _last_line(text.partition("\0")[0])
        raise ValueError(
            f"{path} holds binary data, such as the NUL character on line {line}. "
            "Unpack it, or export it as plain text."
        )
    return text


def _read_bytes(path: Path, or_none: str) -> bytearray:
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Give one text file.")
    try:
        return read_within_limit(path, "Give a part of it, such as its first million lines.")
    except FileNotFoundError:
        raise ValueError(f"{path} does not exist. Give a text file{or_none}.") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None


def _decode(path: Path, raw: bytearray, encoding: str | None) -> str:
    if not encoding:
        found = chardet.detect(raw, include_encodings=_UNICODE, no_match_encoding="utf-8")
        # chardet names no encoding for ASCII with many control codes, such as a log in colour.
        encoding = found["encoding"] or "utf-8"
    try:
        return raw.decode(encoding)
    except LookupError:
        raise ValueError(
            f"{encoding!r} is not a text encoding. Give one such as utf-8 or cp1252."
        ) from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise ValueError(
            f"{path} is not valid {encoding.upper()}: line {_last_line(before)} has the byte "
            f"0x{error.object[error.start]:02x}. If it is text, save it as UTF-8, or name its "
            "encoding, as in --encoding cp1252. If it is binary data, unpack it, or export it as "
            "plain text."
        ) from None


def _last_line(text: str) -> int:
    """The number of the line on which `text` ends."""
    return _LINE_END.sub("\n", text).count("\n") + 1

"""The lines of a JSON Lines file, each of which is a conversation or a text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_scalify.nn._llama.chat import Message

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = (
    '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'
)
_DEEPEST = 32  # lists and objects inside each other


def is_json_lines(path: Path, content: str) -> bool:
    """Whether a file is meant as JSON Lines, by its name or by how it starts, as a pipe must."""
    start = "".join(content.lstrip()[:40].split())
    return path.suffix.lower() in _SUFFIXES or start.startswith(('{"', '[{"'))


def numbered_lines(content: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Only a line feed ends one, since JSON may hold other breaks."""
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            yield number, line


def parse(line: str) -> list[Message] | str:
    """The messages on a line, or its text. A ValueError says what is wrong with it."""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON ({error.msg}, at column {error.colno}). Put each example whole "
            f"on one line, as in {_EXAMPLE}"
        ) from None
    except RecursionError:
        raise _too_deep() from None
    _check_text(record, _DEEPEST)
    if isinstance(record, list):
        return _messages(record)
    if isinstance(record, dict):
        if "messages" in record:
            return _messages(record["messages"])
        if record.keys() >= {"prompt", "completion"}:
            turns = {"user": record["prompt"], "assistant": record["completion"]}
            return _messages([{"role": role, "content": text} for role, text in turns.items()])
        if isinstance(record.get("text"), str) and record["text"].strip():
            return record["text"]
    raise ValueError(
        f'it has no "messages", no "prompt" and "completion", and no "text". Write it as {_EXAMPLE}'
    )


def _too_deep() -> ValueError:
    return ValueError(f"it is nested more than {_DEEPEST} deep. Write it as {_EXAMPLE}")


def _check_text(value: Any, room: int) -> None:
    if isinstance(value, str):
        if value != value.encode("utf-8", "ignore").decode():
            raise ValueError("it holds half of a surrogate pair, as a cut emoji does. Remove that.")
    elif isinstance(value, list | dict):
        if not room:
            raise _too_deep()
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_text(item, room - 1)


def _messages(stated: object) -> list[Message]:
    if not isinstance(stated, list) or not all(isinstance(each, dict) for each in stated):
        raise ValueError(f'its "messages" are no list of objects. Write it as {_EXAMPLE}')
    messages = [_message(number, each) for number, each in enumerate(stated, 1)]
    answers = [each for each in messages if each["role"] == "assistant"]
    if not any(each["content"].strip() or each.get("tool_calls") for each in answers):
        raise ValueError('it has no answer to learn. Add a message with the role "assistant".')
    return messages


def _message(number: int, stated: dict[str, Any]) -> Message:
    if stated.get("role") not in _ROLES:
        raise ValueError(
            f'message {number} has the "role" {stated.get("role")!r}. Use one of '
            f"{', '.join(_ROLES)}."
        )
    content = stated.get("content")
    if content is None and stated.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'message {number} has no text as its "content". Give it a string.')
    return stated | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)

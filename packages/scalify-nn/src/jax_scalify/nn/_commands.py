"""What the commands share: the types of their flags, their errors, and printing users' text."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator

# The exit statuses.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

MODEL_HELP = "a name on the Hugging Face hub, or a folder"
_LARGEST = 2**31 - 1  # JAX holds seeds and step counts in 32 bits.


def integer(lowest: int) -> Callable[[str], int]:
    """The type of a flag that takes a whole number from `lowest` on."""

    def integer(value: str) -> int:
        if not lowest <= int(value) <= _LARGEST:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {_LARGEST}, got {value}")
        return int(value)

    return integer


def number(is_valid: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    """The type of a flag that takes a finite number. `wanted` says which are valid."""

    def number(value: str) -> float:
        with contextlib.suppress(ValueError):
            if math.isfinite(float(value)) and is_valid(float(value)):
                return float(value)
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {value}")

    return number


positive_number = number(lambda x: x > 0, "a positive number")


def fail(command: str, message: str, status: int) -> int:
    print(f"scalify {command}: error: {printable(message)}", file=sys.stderr)
    return status


def run_job(command: str, job: Callable[[], int | None], interrupted: str) -> int:
    """Run a command's work, and turn what a user can cause into a message and an exit status."""
    try:
        return job() or 0
    except KeyboardInterrupt:
        return fail(command, interrupted, INTERRUPTED)
    except (ValueError, ImportError) as error:
        return fail(command, str(error), BAD_INPUT)
    except BrokenPipeError:
        raise
    except OSError as error:
        return fail(command, str(error), FAILED)


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` before the message of any ValueError, which can then speak of "it"."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def printable(text: str) -> str:
    """`text` without control codes, and without what the terminal cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return "".join(map(_shown, text)).encode(encoding, "replace").decode(encoding)


def _shown(character: str) -> str:
    is_control = character < " " or "\x7f" <= character <= "\x9f"
    if is_control and not character.isspace():
        return "\N{REPLACEMENT CHARACTER}"
    return character

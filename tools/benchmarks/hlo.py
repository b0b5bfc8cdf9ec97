"""Reading the text of a program that XLA has compiled."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

ENTRY = "ENTRY"
_HEAD = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8 * (self.dtype == "pred")

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    op: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(x.size * x.bits / 8 for x in self.results)

    def called(self, key: str) -> str:
        """The name of the computation that the attribute `key` holds."""
        return re.findall(key + r"=%([^\s,]+)", self.attributes)[0]


Computation = dict[str, Instruction]
Program = dict[str, Computation]


def parse(text: str) -> Program:
    program: Program = {}
    current: Computation = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if head := _HEAD.match(line):
            current = program[ENTRY if head[1] else head[2]] = {}
        elif found := _LINE.match(line):
            name, result, op, operands, attributes = found.groups("")
            current[name] = Instruction(
                name, list(_arrays(result)), op, re.findall(r"%([^\s,]+)", operands), attributes
            )
    return program


def _arrays(text: str) -> Iterator[Array]:
    for dtype, lengths in re.findall(r"\b([a-z]\w*)\[([\d,]*)\]", text):
        yield Array(dtype, tuple(int(n) for n in lengths.split(",") if n))

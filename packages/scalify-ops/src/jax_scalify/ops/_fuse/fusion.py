"""What the search for one kind of subgraph finds."""

from collections.abc import Callable
from dataclasses import dataclass

from .._program.edits import Edits, Node


@dataclass(frozen=True)
class Fusion:
    """A subgraph that has a faster form, or one that looks so and stays as written.

    Attributes:
        products: The matmuls in it.
        outcome: What becomes of it or why nothing does, in the words that `explain` shows.
        add_to: Writes the faster form into a table of edits. It is None if the subgraph stays.
    """

    products: tuple[Node, ...]
    outcome: str
    add_to: Callable[[Edits], None] | None = None

"""What is known of a program before it runs.

Each finding is worked out on the graph when it is first asked for.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

from .._jaxpr.dataflow import Graph, Node
from .._plugins.hooks import Role
from .._plugins.registry import contributions
from .._plugins.tables import RULES
from ..typing import AnyArray
from .adapters import TrackedActivations
from .cache_analysis import entries_of
from .outgrown import read_as_stored
from .precision import PrecisionAnalysis
from .state import Following, StateAnalysis, Storage
from .widths import Widths


class Analysis:
    """The findings on one program.

    Args:
      graph: the program.
      arguments: the array behind each node that is an argument. Without them, all results count as
        state.
    """

    def __init__(self, graph: Graph, arguments: Mapping[Node, AnyArray] | None = None) -> None:
        self.graph = graph
        self._arguments = arguments
        self.widths = Widths(graph, _roles())
        self.precision = PrecisionAnalysis(graph, self._states, self.widths)
        self.activations = TrackedActivations(graph, arguments or {}, self.widths)

    @cached_property
    def outputs(self) -> dict[Node, int]:
        """The results of the program, each with its position."""
        return {y: index for index, y in enumerate(self.graph.outputs)}

    @cached_property
    def state(self) -> StateAnalysis:
        return StateAnalysis(self.graph, self._arguments or {})

    @cached_property
    def followings(self) -> list[Following | None]:
        """What each result follows."""
        return [self.state.following(y) for y in self.graph.outputs]

    def _states(self) -> list[Node]:
        if self._arguments is None:
            return self.graph.outputs
        pairs = zip(self.graph.outputs, self.followings, strict=True)
        return [y for y, following in pairs if following is not None]

    def reads_as_stored(self, argument: Node) -> bool:
        """Whether kernels are to read an FP16 argument as it lies."""
        return argument in self._read_as_stored and not self.state.may_have_outgrown(argument)

    @cached_property
    def _read_as_stored(self) -> set[Node]:
        return read_as_stored(self.graph)

    @cached_property
    def stored_later(self) -> set[Node]:
        """The values whose entries end up in a result of the program, or in the carry of a loop."""
        return entries_of(self.graph, self.graph.outputs, also_carries=True)

    @cached_property
    def stored_as_state(self) -> set[Node]:
        """The values whose entries end up in a result that keeps the storage of its argument."""
        pairs = zip(self.graph.outputs, self.followings, strict=True)
        states = [y for y, found in pairs if found is not None and found.storage is Storage.SAME]
        return entries_of(self.graph, states)


def _roles() -> Callable[[str], Role | None]:
    """A function that gives the role which the rule of a primitive claims."""
    rules = contributions(RULES)

    def role(name: str) -> Role | None:
        if name not in rules:
            return None
        return getattr(rules[name].value, "role", None)

    return role

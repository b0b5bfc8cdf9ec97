"""Finding attention in a graph, and the edit that fuses it.

The search starts at each exponential. It goes forward to the matmul that applies it, and back to
the one that it comes from. What lies between is read as a formula, which must be a softmax.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scalify import internal
from jax_scalify.internal import FLOAT32, dataflow, kinds
from jax_scalify.typing import Operand

from .._attention.definition import Arrays, Attention
from .._attention.formula import ARRAY, BAND, CAST, Term, X
from .._attention.plan import plan_for
from .._attention.primitive import attend
from .._program.edits import Edits, Node, Step
from .axes import (
    LAYOUTS,
    Axis,
    Cut,
    NeedsCutError,
    arranged,
    broadcast_view,
    factors_of,
    length,
)
from .fusion import Fusion
from .layout import Layout, find_layout
from .reading import ELEMENTWISE, NotFusedError, Reader, Source, sources_of
from .softmax import SUM, Softmax, find_softmax
from .surroundings import Surroundings

# Smaller scores lie in memory at little cost, and a few queries, as in decoding, gain nothing.
FEWEST_SCORES = 256 * 256
SHORTEST = 64
_DOT = "dot_general"
_ENTRY_BY_ENTRY = LAYOUTS | ELEMENTWISE
_GATES = LAYOUTS | {CAST, "select_n", "mul"}
_FARTHEST = 100  # how many operations may lie between a product and the exponential


def is_large_attention(rows: object, columns: object) -> bool:
    """Whether attention with so many queries and keys is worth fusing."""
    if not isinstance(rows, int) or not isinstance(columns, int):
        return False
    return min(rows, columns) >= SHORTEST and rows * columns >= FEWEST_SCORES


def attention_products(graph: dataflow.Graph, is_gate: Callable[[Node], bool]) -> set[Node]:
    """The matmuls on both sides of what looks like a softmax, whether or not that is fused.

    A softmax that is multiplied by what `is_gate` holds for is a gated activation, and is left out.
    """
    found: set[Node] = set()
    for mixer, path in _all_candidates(graph):
        factors = (x for node in path if node.op == "mul" for x in node.operands)
        if not any(x not in path and x.size == path[0].size and is_gate(x) for x in factors):
            found.update((mixer, path[-1]))
    return found


def attention_fusions(graph: dataflow.Graph) -> list[Fusion]:
    """Each attention of a program, with its faster form or the reason why it has none."""
    candidates = list(_all_candidates(graph))
    if not candidates:
        return []
    around = Surroundings(graph)
    found = []
    taken: set[Node] = set()
    for eqn, body in around.fused:
        products = tuple(node for node in body.nodes if node.op == _DOT)
        q, k = body.inputs[:2]
        form = _form(eqn.params["of"].attention, (q.shape[-2], k.shape[-2]))
        found.append(Fusion(products, form, add_to=lambda _: None))
        taken.update(products)
    for mixer, path in candidates:
        products = path[-1], mixer
        if not taken.isdisjoint(products):
            continue
        taken.update(products)
        try:
            fused = _fused(around, path, mixer)
        except NotFusedError as reason:
            found.append(Fusion(products, str(reason)))
        else:
            found.append(Fusion(products, fused.form, fused.add_to))
    return found


def _all_candidates(graph: dataflow.Graph) -> Iterator[tuple[Node, list[Node]]]:
    for node in graph.nodes:
        if node.op == "exp" and node.is_float and node.phase != "backward":
            yield from _candidates(node)


def _candidates(exponential: Node) -> Iterator[tuple[Node, list[Node]]]:
    """The matmuls that apply a softmax of `exponential`, each with the path back to its scores."""
    back = next(_paths_to_products(exponential, is_forward=False), None)
    if back is None:
        return
    if not _is_summed(exponential, back):
        return
    for ahead in _paths_to_products(exponential, is_forward=True):
        mixer = ahead[-1]
        if mixer.phase != "backward" and mixer.operands[0] is not mixer.operands[1]:
            yield mixer, [*ahead[-2:0:-1], *back]


def _is_summed(exponential: Node, back: list[Node]) -> bool:
    """Whether `exponential`, or another one of the same scores, is summed as in a softmax."""

    def is_near(node: Node) -> bool:
        return _is_as_large(exponential, node) and abs(node.order - exponential.order) < _FARTHEST

    near = dataflow.reach(back, lambda x: x.users, is_near)
    exponentials = [node for node in (exponential, *near) if node.op == "exp"]
    after = dataflow.reach(exponentials, lambda x: x.users, lambda x: x.op in _GATES and is_near(x))
    return any(node.op == SUM for node in after)


def _is_as_large(exponential: Node, node: Node) -> bool:
    return node.op in _ENTRY_BY_ENTRY and node.size == exponential.size


def _paths_to_products(exponential: Node, is_forward: bool) -> Iterator[list[Node]]:
    """The paths from `exponential` through whole arrays to a matmul, the shortest first."""
    pending = deque([[exponential]])
    seen = {exponential}
    while pending and len(seen) < _FARTHEST:
        path = pending.popleft()
        for node in path[-1].users if is_forward else path[-1].operands:
            if node in seen or not node.is_float:
                continue
            seen.add(node)
            if node.op == _DOT and (is_forward or node.size == exponential.size):
                yield [*path, node]
            elif _is_as_large(exponential, node):
                pending.append([*path, node])


@dataclass(frozen=True)
class _Fused:
    """One attention that can be fused, which is also the edit that does so.

    Attributes:
        attention: What it computes.
        layout: Its arrays.
        extras: The further arrays that its formulas read.
        factor: What multiplies the queries first, as a formula of them, or `X`.
        end: The node that it replaces: the second product, or a division that follows it.
        spared: The nodes that it may make needless.
    """

    attention: Attention
    layout: Layout
    extras: list[Source]
    factor: Term
    end: Source
    spared: set[Node]

    @property
    def form(self) -> str:
        frame = self.layout.frame
        return _form(self.attention, (length(frame.rows), length(frame.columns)))

    @property
    def sources(self) -> list[Source]:
        return [self.layout.q, self.layout.k, self.layout.v, *self.extras]

    def add_to(self, edits: Edits) -> None:
        edits.at[self.end.node.place.address] = self
        edits.kept.update(source.node for source in self.sources)
        edits.replaced.add(self.end.node)
        edits.spared.update(self.spared)

    def __call__(self, step: Step) -> list[Operand]:
        arrays = [step.value(source.node) for source in self.sources]
        sharding = self.end.node.aval.sharding
        axes = sharding.mesh.explicit_axes
        if not axes:
            return [self._compute(*arrays)]
        # The compiler then finds the shardings of the reshapes between.
        return [jax.sharding.auto_axes(self._compute, axes=axes, out_sharding=sharding)(*arrays)]

    def _compute(self, q: jax.Array, k: jax.Array, v: jax.Array, *others: jax.Array) -> jax.Array:
        layout, frame = self.layout, self.layout.frame
        leading = [*frame.shared, frame.group]
        q = arranged(q, layout.q.view, [*leading, frame.rows, layout.depth], True)
        k = arranged(k, layout.k.view, [*frame.shared, frame.columns, layout.depth], True)
        v = arranged(v, layout.v.view, [*frame.shared, frame.columns, layout.value_depth], True)
        pairs = zip(others, self.extras, strict=True)
        extras = tuple(arranged(x, source.view, frame.axes) for x, source in pairs)

        dtype = jnp.promote_types(q.dtype, k.dtype)
        v = v.astype(jnp.promote_types(v.dtype, layout.weights.node.dtype))
        arrays = Arrays(q.astype(dtype), k.astype(dtype), v, extras)
        if self.factor != X:
            wide = arrays.q.astype(jnp.promote_types(dtype, FLOAT32))
            arrays = arrays._replace(q=arrays.whole().evaluate(self.factor, wide).astype(dtype))
        result = attend(self.attention, arrays._replace(extras=extras[: self.attention.extras]))

        view = tuple(Axis(row) for row in (*leading, frame.rows, layout.value_depth))
        return arranged(result, view, [axis.factors for axis in self.end.view])


def _form(attention: Attention, lengths: tuple[int, int]) -> str:
    plan = plan_for(attention, lengths)
    if isinstance(plan, str):
        return f"a block at a time, since cuDNN lacks {plan}"
    return "cuDNN's attention where that applies, or else a block at a time"


def _fused(around: Surroundings, path: list[Node], mixer: Node) -> _Fused:
    scorer = path[-1]
    operands = [*scorer.operands, *mixer.operands]
    if not all(isinstance(size, int) for x in operands for size in x.shape):
        raise NotFusedError("its shapes are symbolic")
    if not all(x.is_float and x.dtype.itemsize > 1 and x.size for x in operands):
        raise NotFusedError("its operands are empty, or are no floats of 16 bits or more")
    if scorer.size < FEWEST_SCORES:
        raise NotFusedError("it is small")
    if internal.observing.value or "jet" in internal.enclosing_transforms():
        raise NotFusedError("a report or a jet must see its operations")
    if mixer in around.sealed or scorer in around.sealed:
        raise NotFusedError("it lies in a function with its own derivative")
    if mixer.place.loops != scorer.place.loops:
        raise NotFusedError("a loop lies between its products")
    if any(internal.compat.is_partial_sum(x.aval) for x in (scorer, mixer, *operands)):
        raise NotFusedError("its arrays are partial sums")
    cuts: set[Cut] = set()
    while True:
        try:
            return _with_layout(around, find_layout(around, path, mixer, cuts))
        except NeedsCutError as error:
            if not isinstance(error.factor.axis, int):
                raise NotFusedError("it reshapes its result before it divides it") from None
            cuts.add(error.cut)


def _with_layout(around: Surroundings, layout: Layout) -> _Fused:
    frame, scorer, mixer = layout.frame, layout.scores.node, layout.result.node
    if not is_large_attention(length(frame.rows), length(frame.columns)):
        raise NotFusedError("it is small")
    division = _division_after(around, layout.result)
    last = division[-1].node if division else mixer

    def readers(node: Node) -> list[Node]:
        return [x for x in node.users if node.order < x.order < last.order and x is not mixer]

    after_scores = dataflow.reach([scorer], readers)
    reader = Reader(around, frame, layout.scores, after_scores)
    weights = reader.term(*layout.weights)
    softmax = find_softmax(weights)
    end, between = layout.result, []
    if softmax is None and division:
        end, between = division[-1], [source.node for source in division[:-1]]
        divisor = end.node.operands[1]
        total = reader.term(divisor, broadcast_view(end.view, divisor.shape))
        if total.op == SUM:
            softmax = find_softmax(Term("div", FLOAT32, (weights, total)))
    if softmax is None:
        raise NotFusedError("its weights are not provably a softmax over the keys")

    own = {*reader.read.intersection([scorer, *after_scores]), *between}
    _check_readers(around, own, {mixer, end.node}, layout.v.node)
    scores, factor = _with_factor_apart(softmax.scores, layout)
    extras = sources_of(scores, softmax.weights)
    count = len(extras)
    extras += [source for source in sources_of(factor) if source not in extras]
    numbered = {
        Term(ARRAY, x.node.dtype, param=x): Term(ARRAY, x.node.dtype, param=i)
        for i, x in enumerate(extras)
    }
    softmax = Softmax(scores.replacing(numbered), softmax.weights.replacing(numbered), softmax[2])
    attention = Attention(
        *softmax,
        precisions=(_precision(scorer), _precision(mixer)),
        is_precise=any(kinds.asks_for_precision(x.eqn.params) for x in (scorer, mixer)),
        dtype=end.node.dtype,
        extras=count,
    )
    spared = reader.read | own
    spared |= dataflow.reach(spared, lambda x: [y for y in x.users if y not in around.needed])
    spared -= around.handed_over
    fused = _Fused(attention, layout, extras, factor.replacing(numbered), end, spared)
    for node, _ in fused.sources:
        if node.is_float and node in around.ambiguous:
            raise NotFusedError("an operand passes through a function with its own derivative")
        if not around.is_visible(node, end.node):
            raise NotFusedError("a checkpoint holds only a part of it")
    return fused


def _division_after(around: Surroundings, result: Source) -> list[Source]:
    """The steps from the second product to a division of it, which may be the softmax's own."""
    steps = [result]
    while True:
        node, view = steps[-1]
        users = [x for x in node.users if x in around.needed]
        if len(users) != 1 or users[0].operands[0] is not node or not users[0].is_float:
            return []
        user = users[0]
        if user in around.sealed or node in around.handed_over:
            return []
        if user.op == "transpose":
            view = tuple(view[axis] for axis in user.eqn.params["permutation"])
        elif user.op not in ("div", CAST) or user.shape != node.shape or user.dtype.itemsize < 2:
            return []
        steps.append(Source(user, view))
        if user.op == "div":
            return steps


def _check_readers(around: Surroundings, own: set[Node], ends: set[Node], values: Node) -> None:
    """Raise if the matrix of scores must be computed anyway."""
    readers = {x for node in own for x in node.users if x in around.needed} - own - ends
    if any(x.phase == "backward" for x in readers):
        raise NotFusedError("its backward pass is in the function too; put jax.grad outside")
    if readers or values in own or not own.isdisjoint(around.results):
        raise NotFusedError("the program also reads its scores or its weights")


def _with_factor_apart(scores: Term, layout: Layout) -> tuple[Term, Term]:
    """The formula without the factors that can multiply the queries, and a formula of those.

    cuDNN's scale is a number, and a learned temperature is none.
    """
    if layout.q.node.dtype == np.float16:  # where the queries might overflow
        return scores, X
    uses = [part for part in scores.parts() if X in part.args]
    if len(uses) != 1 or uses[0].op not in ("mul", "div"):
        return scores, X
    (scaled,) = uses
    first, second = scaled.args
    other = second if first == X else first
    varies_with = {factor for x in sources_of(other) for factor in factors_of(x.view)}
    has_band = any(part.op == BAND for part in other.parts())
    is_by_row = varies_with.isdisjoint(layout.frame.columns) and not has_band
    is_linear = not other.has_variable and (scaled.op == "mul" or first == X)
    if is_linear and is_by_row and other.number is None:
        return scores.replacing({scaled: X}), scaled
    return scores, X


def _precision(product: Node) -> lax.PrecisionLike:
    """The precision of a product, which no setting at the time of lowering is to change."""
    return product.eqn.params["precision"] or lax.Precision.DEFAULT

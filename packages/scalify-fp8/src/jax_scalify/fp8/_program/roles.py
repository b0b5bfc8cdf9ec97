"""What each product of a program is, and what its operands are.

A product is a layer, attention, a head, a router, or something that only looks like a layer. An
operand is a weight, an activation or a gradient. `autocast`, delayed scaling and `compress` all ask
here.

A layer multiplies data by a weight, and whatever reads it bears an error of a few percent. Shapes
cannot tell that: attention looks like an ensemble, and a one-hot pick like a layer. So the operands
are judged by where they come from, which `lineage` finds, and the result by what it feeds. Each is
one pass over the graph.
"""

import enum
import functools
import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_scalify import internal
from jax_scalify.fp8._formats.names import is_fp8
from jax_scalify.fp8._program.lineage import Lineages, entries, is_index, is_integer
from jax_scalify.internal import blocks, dataflow, kinds
from jax_scalify.ops.internal import (
    PRIMITIVES,
    Convolution,
    Dot,
    Node,
    Program,
    Ragged,
    attention_products,
    product_of,
    uncrossed,
    views,
)

Kind: TypeAlias = Literal["weight", "activation", "gradient"]
Kinds: TypeAlias = tuple[Kind, Kind]
"""What the left and the right operand of a product are."""
DENSE: Kinds = "activation", "weight"

# A softmax over this many classes is over a vocabulary; bytes are the smallest in common use.
_SOFTMAX_VOCABULARY = 256
# With no softmax or embedding in sight, a last layer must be this wide, and wider than a 4x MLP.
_BARE_VOCABULARY = 4096
_MLP_RATIO = 4
_MOST_EXPERTS = 1024
USUAL_NAMES = "weight", "kernel", "w"

_RANKINGS = frozenset({"top_k", "approx_top_k", "sort"})
_SEARCHES = frozenset({"lt_to", "le_to"})  # the comparisons of `searchsorted`
# A logarithm or a sine of these functions is as well conditioned as they are themselves.
_SQUASHING = frozenset({"exp", "exp2", "logistic", "tanh", "erf", "erfc"})
# What may lie between a softmax's exponential and its sum, or the matmul that applies it (dropout
# included).
_LIGHT = kinds.VIEWS | {
    "broadcast_in_dim",
    "convert_element_type",
    "div",
    "mul",
    "reduce_precision",
    "select_n",
}


class Role(enum.Enum):
    """What a product is for. The values are the reasons that `explain` gives."""

    LAYER = "a layer"
    ATTENTION = "attention"
    VOCABULARY = "a vocabulary-sized projection"
    ROUTER = "the router of a mixture of experts"
    SHORTCUT = "the shortcut of a residual block"
    PICK = "a one-hot pick"
    NO_WEIGHT = "a product without a weight"
    LOGARITHM = "a sum that feeds a logarithm"
    SINE = "a sum that feeds a sine"
    INDEX = "a sum that feeds an index"
    FP8 = "already in FP8"
    NOT_FLOAT = "an integer or complex matmul"
    NO_CONTRACTION = "a product with no contraction"
    PRECISE = "a product that asks for more precision"


class Weight(NamedTuple):
    """Which operand of a product is its weight.

    Attributes:
        side: 0 for the left operand, and 1 for the right.
        is_known: Whether dataflow proves that. In a first layer both operands are inputs, and their
          names decide.
        is_narrow: Whether the program itself decodes it from 8 bits or fewer.
    """

    side: int
    is_known: bool = True
    is_narrow: bool = False


class _Feeds(enum.Flag):
    """What a value reaches directly: through no product, no reduction and no skip connection."""

    NOTHING = 0
    LOGARITHM = enum.auto()
    SINE = enum.auto()
    INDEX = enum.auto()
    """An integer that the program returns, or that picks entries."""
    ADDRESS = enum.auto()
    """An index that picks entries.

    That one may also be a count of comparisons, as a bucket's number is.
    """
    ROUTE = enum.auto()
    """An index that chooses what later products read, or weighs what others give."""
    THRESHOLD = enum.auto()
    """A comparison, which makes an index of the `top_k` whose last value it reads."""
    SOFTMAX = enum.auto()
    WIDE_SOFTMAX = enum.auto()
    """A softmax over as many classes as a vocabulary has."""
    SCORES = enum.auto()
    """A softmax whose result a matmul applies."""


_SENSITIVE = {
    "log": _Feeds.LOGARITHM,
    "log1p": _Feeds.LOGARITHM,
    "sin": _Feeds.SINE,
    "cos": _Feeds.SINE,
    "tan": _Feeds.SINE,
}


class Roles:
    """The roles of a program's products and of their operands.

    Args:
        program: The traced call.
        products: The nodes that stand for products, if those are not the matmuls and convolutions
          themselves.
    """

    def __init__(self, program: Program, products: Collection[Node] | None = None) -> None:
        self._program = program
        self.products = [node for node in program.nodes if node.op in PRIMITIVES]
        if products is None:
            products = [node for node in program.nodes if _multiplies(node)]
        self._multiplying = frozenset(products)
        self._lineages = Lineages(program.nodes, program.inputs, self._multiplying)

    def role(self, product: Node) -> Role:
        """The role of a product.

        In a backward pass, it is that of the forward product that it stems from.
        """
        origin = self.origin(product)
        for node in (product, origin):
            role = role_from_types(node.eqn)
            if role is not None:
                return role
        return self._role_by_use(origin)

    def _role_by_use(self, product: Node) -> Role:
        """The role of a forward product, whatever its dtypes and its precision."""
        if product.phase == "backward":  # its forward pass lies outside the program
            return Role.LAYER
        if any(self._is_indicator(x) for x in product.operands[:2]):
            return Role.PICK
        feeds = self._feeds.get(product, _Feeds.NOTHING)
        weight = self._find_weight(product)
        geometry = product_of(product.eqn)
        if isinstance(geometry, Dot):
            role = self._special_role(product, geometry, weight, feeds)
            if role is not None:
                return role
        if weight is None:
            return Role.NO_WEIGHT
        if _Feeds.LOGARITHM in feeds:
            return Role.LOGARITHM
        if _Feeds.SINE in feeds:
            return Role.SINE
        if _Feeds.INDEX in feeds:
            return Role.INDEX
        if isinstance(geometry, Convolution) and self._is_shortcut(product):
            return Role.SHORTCUT
        return Role.LAYER

    def _is_shortcut(self, convolution: Node) -> bool:
        """Whether a convolution is added to a longer branch that starts from the same input.

        It then carries the whole residual stream, so no other path dilutes its error.
        """
        data, kernel = convolution.operands[:2]
        if not any(x is not convolution and x in self._multiplying for x in _forward_users(data)):
            return False
        own = self._lineages[convolution]
        kernel_inputs = self._lineages[kernel].sources

        def is_own(node: Node) -> bool:
            return node.is_float and self._lineages[node].depth == own.depth

        for node in dataflow.reach([convolution], _forward_users, is_own):
            if node.op == "add":
                terms = (self._lineages[x] for x in node.operands)
                if any(x.depth > own.depth and not x.sources & kernel_inputs for x in terms):
                    return True
        return False

    def _special_role(
        self, product: Node, dot: Dot, weight: Weight | None, feeds: _Feeds
    ) -> Role | None:
        """The role of a matmul that is a head, a router or attention."""
        is_attention = self._is_attention(product, dot, weight)
        if weight is None or dot.batch[0]:
            return Role.ATTENTION if is_attention else None
        if self._is_head(product, weight):
            return Role.VOCABULARY
        narrower_side = min(blocks.count(size) for size in dot.sizes[:2])
        if _Feeds.ROUTE in feeds and narrower_side <= _MOST_EXPERTS:
            return Role.ROUTER
        if is_attention:
            return Role.ATTENTION
        if _Feeds.WIDE_SOFTMAX in feeds and self._width(product, weight) >= _SOFTMAX_VOCABULARY:
            return Role.VOCABULARY
        return None

    def is_pick(self, product: Node) -> bool:
        """Whether a product looks rows up by one-hot vectors, as an embedding does."""
        return self._role_by_use(self.origin(product)) is Role.PICK

    def is_router(self, product: Node, data: Node) -> bool:
        """Whether a product of `data` and a stored weight chooses among experts, or weighs them."""
        role = self._role_by_use(self.origin(product))
        if role is not Role.ATTENTION:
            return role is Role.ROUTER
        # A layer whose softmax weighs the experts' results looks like attention's scores. Unlike
        # those, it has no batch axes, and unlike what applies them, it reads no probabilities.
        geometry = product_of(product.eqn)
        return isinstance(geometry, Dot) and not geometry.batch[0] and views(data)[-1].op != "div"

    def origin(self, product: Node) -> Node:
        """The forward product that a transposed or recomputed one stems from, or else itself."""
        return self._origins.get(product, product)

    def is_activation(self, node: Node) -> bool:
        """Whether the forward pass computes or picks `node` by a lookup or a product."""
        lineage = self._lineages[node]
        return lineage.is_computed or lineage.depth > 0

    def named_weight(self, lhs: Node, rhs: Node) -> Node | None:
        """The input that gives a product of these operands its name in a `History`.

        An input on the left is data, which can meet many weights, unless it multiplies what an
        earlier product gave. Stored histories hold these names, so this rule cannot change.
        """
        right = self._program.input_behind(rhs)
        if right is None and rhs in self._after_products:
            return self._program.input_behind(lhs)
        return right

    @functools.cached_property
    def _after_products(self) -> set[Node]:
        return dataflow.reach(self._multiplying, _users_in_same_pass)

    def _is_indicator(self, node: Node) -> bool:
        """Whether `node` only marks entries, as one-hot vectors and causal masks do."""
        return self._lineages[node].is_indicator and not self._lineages[node].is_data

    def weight(self, product: Node) -> Weight | None:
        """The weight of the forward product that `product` stems from, or None if it has none."""
        origin = self.origin(product)
        if origin.phase == "backward":  # its forward pass lies outside the program
            return None
        geometry = product_of(origin.eqn)
        if isinstance(geometry, Ragged) and geometry.sums_rows:
            return None  # both operands are cut up among the experts, as rows are
        if isinstance(geometry, Dot) and geometry.batch[0] and self.role(product) is Role.ATTENTION:
            return None  # a cache of keys is no weight
        return self._find_weight(origin)

    def operand_kinds(self, product: Node) -> Kinds:
        """What the operands of a product are, in either pass."""
        weight = self.weight(product)
        if product.phase == "backward":
            return self._backward_kinds(product, weight)
        if weight is None:
            return "activation", "activation"
        if weight.side == 0:
            return "weight", "activation"
        return DENSE

    def _backward_kinds(self, product: Node, weight: Weight | None) -> Kinds:
        """JAX puts a gradient on the left, except for the gradient of a kernel or of experts."""
        geometry = product_of(product.eqn)
        if isinstance(geometry, Dot):
            if weight is not None and self._reads_weight_again(product, weight):
                return "gradient", "weight"
            return "gradient", "activation"
        if isinstance(geometry, Convolution):
            is_for_weight = product.operands[1].op != "rev"
        else:
            is_for_weight = geometry.sums_rows
        if is_for_weight:
            return "activation", "gradient"
        return "gradient", "weight"

    def _reads_weight_again(self, product: Node, weight: Weight) -> bool:
        """Whether the right operand of a backward matmul is the weight of the forward one."""
        forward = self.origin(product).operands
        if forward[0].shape != forward[1].shape:
            return product.operands[1].shape == forward[weight.side].shape
        return views(product.operands[1])[-1] is views(forward[weight.side])[-1]

    def _find_weight(self, product: Node) -> Weight | None:
        """The operand of a forward product that is stored, and is applied to the other."""
        operands = product.operands[:2]
        sides = self._sides_to_try(product)
        for side in sides:
            weight, data = operands[side], operands[1 - side]
            if self._is_stored(weight) and self._brings_data(data, weight):
                is_known = len(sides) == 1 or self._is_proven(data, weight)
                return Weight(side, is_known, self._is_decoded(weight))
        return None

    def _sides_to_try(self, product: Node) -> list[int]:
        """The sides on which the weight of a product can stand, the likelier first."""
        geometry = product_of(product.eqn)
        if isinstance(geometry, Dot):
            if not geometry.free(0) and not geometry.free(1):
                return []  # In an inner product, no entry serves more than one result.
            side = self.side(*product.operands[:2])
            return [side, 1 - side]
        if isinstance(geometry, Ragged) and geometry.sums_rows:
            return [1, 0]
        return [1]

    def likelier_side(self, product: Node) -> int:
        """The side of a product's weight, if it has one. Only a matmul's can be on the left."""
        if product.op == Dot.name:
            return self.side(*product.operands)
        return 1

    def side(self, lhs: Node, rhs: Node) -> int:
        """Which operand is more like a weight: the right, unless something speaks for the left."""
        left = self._is_stored(lhs), not self._lineages[lhs].is_computed
        right = self._is_stored(rhs), not self._lineages[rhs].is_computed
        if left != right or not all(left):
            return int(right >= left)
        # Both are inputs, as in a first layer, so their names and their ranks decide.
        left_name = self._program.path(lhs).rpartition("/")[2]
        right_name = self._program.path(rhs).rpartition("/")[2]
        only_left_is_named = bool(left_name) and not right_name
        only_left_is_usual = left_name in USUAL_NAMES and right_name not in USUAL_NAMES
        multiplies_vector = len(rhs.shape) == 1 and len(lhs.shape) > 1
        if only_left_is_named or only_left_is_usual or multiplies_vector:
            return 0
        return 1

    def _is_stored(self, node: Node) -> bool:
        """Whether `node` can be a weight, as `w`, `w / norm(w)`, `w - lr * g` and `w + a @ b` can.

        These cannot: an activation `x @ w`, a residual stream `x + f(x)`, a gradient, a constant.
        """
        own = self._lineages[node]
        if own.is_computed or own.is_gradient:
            return bool(own.followed & ~own.mixed)
        if own.followed or own.sources & self._lineages.floats:
            return True
        return self._program.input_behind(node) is not None

    def _brings_data(self, node: Node, weight: Node) -> bool:
        """Whether `node` is something to apply `weight` to.

        In `x @ x.T` and `(x @ x.T) @ x` there is only `x`.
        """
        own = self._lineages[node]
        if own.is_gradient and not own.is_data:
            return False
        return not own.sources or bool(own.sources & ~self._lineages[weight].sources)

    def _is_proven(self, data: Node, weight: Node) -> bool:
        """Whether the examples cannot lie in `weight`.

        They can if `data` is an input too, or was computed from it.
        """
        own = self._lineages[data]
        is_activation = own.is_looked_up or (own.is_computed and not self._is_stored(data))
        weights_inputs = self._lineages[weight].followed & ~self._stack_of(weight)
        return is_activation and not own.sources & weights_inputs

    def _stack_of(self, weight: Node) -> int:
        """The input of which `weight` is one layer, as a set.

        Earlier layers come from that input too, and prove nothing.
        """
        whole = self._program.input_behind(weight)
        if whole is None or whole.size <= weight.size:
            return 0
        return self._lineages[whole].followed

    def _is_attention(self, product: Node, dot: Dot, weight: Weight | None) -> bool:
        """Whether a matmul gives the scores of a softmax that another applies, or is that other.

        A cache of keys is an input, as a weight is. So between two matmuls, a softmax counts
        whatever their operands.
        """
        feeds = self._feeds.get(product, _Feeds.NOTHING)
        has_proven_weight = weight is not None and weight.is_known
        is_batched = bool(dot.batch[0])
        if product in self._softmaxes.mixers:
            return self._softmaxes.mixers[product] or is_batched or not has_proven_weight
        if _Feeds.SCORES in feeds:
            return True
        if product in self._around_softmaxes:  # such as `exp(log_softmax(scores))`
            return is_batched or not has_proven_weight
        return _Feeds.SOFTMAX in feeds and is_batched and not has_proven_weight

    @functools.cached_property
    def _around_softmaxes(self) -> set[Node]:
        return attention_products(self._program.graph, is_gate=self.is_activation)

    def _is_decoded(self, weight: Node) -> bool:
        """Whether the program computes `weight` from inputs of 8 bits or fewer alone."""
        followed = self._lineages[weight].followed
        stored = self._program.input_behind(weight)
        is_bare_fp8 = stored is not None and is_fp8(stored.dtype)  # which a cast to FP8 gives back
        is_narrow = bool(followed) and not followed & ~self._lineages.narrow
        return is_narrow and not is_bare_fp8 and not self._lineages[weight].is_computed

    def _width(self, product: Node, weight: Weight) -> int:
        return blocks.count(product_of(product.eqn).sizes[weight.side])

    def _is_head(self, product: Node, weight: Weight) -> bool:
        """Whether a product is a last layer with a result for each token of a vocabulary.

        Such a layer has the shape of an embedding table, or is far wider than its input.
        """
        if product in self._hidden or len(product.operands[weight.side].shape) != 2:
            return False
        width = self._width(product, weight)
        depth = blocks.count(product_of(product.eqn).sizes[2])
        is_far_wider = width >= _BARE_VOCABULARY and width > _MLP_RATIO * depth
        return is_far_wider or (width, depth) in self._tables

    @functools.cached_property
    def _tables(self) -> set[tuple[int, ...]]:
        lookups = (node for node in self._program.nodes if node.op == "gather" and node.is_float)
        return {tuple(map(blocks.count, node.operands[0].shape)) for node in lookups}

    @functools.cached_property
    def _hidden(self) -> Collection[Node]:
        """The floats that a later product reads, with no index such as a token in between."""

        def transfer(reader: Node, is_read: bool | None, position: int) -> bool | None:
            is_on_path = reader.phase == "forward" and reader.operands[position].is_float
            if is_on_path and (is_read or reader in self._multiplying):
                return True
            return None

        return dataflow.backward(self._program.nodes, transfer, max)

    @functools.cached_property
    def _steering(self) -> Collection[Node]:
        """The values that a later product depends on, or that weigh an unrelated product."""

        def transfer(reader: Node, steers: bool | None, position: int) -> bool | None:
            is_for_next_pass = reader.op == dataflow.CARRY and position > 0
            if reader.phase != "forward" or is_for_next_pass:
                return None
            if steers or reader in self._multiplying or self._weighs_product(reader, position):
                return True
            return None

        return dataflow.backward(self._program.nodes, transfer, max)

    def _weighs_product(self, reader: Node, position: int) -> bool:
        """Whether an operand multiplies the result of an unrelated product, as a gate does."""
        if reader.op != "mul":
            return False
        own = self._lineages[reader.operands[position]]
        other = self._lineages[reader.operands[1 - position]]
        return other.is_computed and bool(other.sources & ~own.sources)

    @functools.cached_property
    def _softmaxes(self) -> "_Softmaxes":
        """The summed exponentials, which turn a logit's absolute error into a relative one."""
        found = _Softmaxes({}, {})
        for exp in self._program.nodes:
            if exp.op not in ("exp", "exp2") or exp.phase != "forward" or not exp.size:
                continue
            holds_probabilities = functools.partial(self._only_rescales, exp)
            nearby = dataflow.reach([exp], _forward_users, holds_probabilities)
            sums = [node.size for node in nearby if node.op == "reduce_sum"]
            if not sums:
                continue
            feeds = _Feeds.SOFTMAX
            mixers = [node for node in nearby if node.op == Dot.name]
            if mixers:
                feeds |= _Feeds.SCORES
                found.mixers.update(dict.fromkeys(mixers, self._follows_product(exp)))
            if exp.size >= _SOFTMAX_VOCABULARY * max(sums):
                feeds |= _Feeds.WIDE_SOFTMAX
            found.exponentials[exp] = feeds
        return found

    def _follows_product(self, node: Node) -> bool:
        """Whether `node` comes from a product's result entry by entry."""
        behind = dataflow.reach(
            [node], lambda x: x.operands, lambda x: x.is_float and not self._mixes(x)
        )
        return not self._multiplying.isdisjoint(behind)

    def _only_rescales(self, exp: Node, node: Node) -> bool:
        """Whether `node` still holds the probabilities of `exp`.

        A product with other data is a gated activation.
        """
        data = {x for x in node.operands if x.is_float and self._lineages[x].is_data}
        is_gate = node.op == "mul" and len(data) > 1
        return node.op in _LIGHT and entries(node) == entries(exp) and not is_gate

    @functools.cached_property
    def _feeds(self) -> dict[Node, _Feeds]:
        # A result of one byte an entry is quantized data, and a wider integer is an index.
        outputs = self._program.graph.outputs
        indices = {x: _Feeds.INDEX for x in outputs if is_integer(x) and x.dtype.itemsize > 1}

        def transfer(reader: Node, feeds: _Feeds | None, position: int) -> _Feeds | None:
            return self._fed_through(reader, feeds or _Feeds.NOTHING, position) or None

        return dataflow.backward(self._program.nodes, transfer, _Feeds.__or__, indices)

    def _fed_through(self, reader: Node, feeds: _Feeds, position: int) -> _Feeds:
        """What an operand of `reader` feeds, given what `reader` does."""
        operand = reader.operands[position]
        if reader.phase != "forward" or reader.op == "bitcast_convert_type":
            return _Feeds.NOTHING
        if is_index(reader, operand):
            return self._as_index(reader) | _Feeds.ADDRESS
        if reader.op in kinds.COMPARISONS:
            return self._fed_through_comparison(reader, feeds, position)
        if reader.op in _SEARCHES:
            return feeds
        if reader.op in _RANKINGS and _Feeds.THRESHOLD in feeds:
            return self._as_index(reader)
        if reader.op in _SENSITIVE:
            return _SENSITIVE[reader.op]
        if reader.op == "exp" and jnp.issubdtype(reader.dtype, jnp.complexfloating):
            return _Feeds.SINE
        if self._mixes(reader) or (operand.dtype == bool and reader.is_float):
            return _Feeds.NOTHING
        if reader.op in _SQUASHING:
            feeds &= ~(_Feeds.LOGARITHM | _Feeds.SINE)
            feeds |= self._softmaxes.exponentials.get(reader, _Feeds.NOTHING)
        if reader.op in kinds.MOVES:
            return feeds
        return feeds & ~_Feeds.THRESHOLD

    def _fed_through_comparison(self, reader: Node, feeds: _Feeds, position: int) -> _Feeds:
        index = self._as_index(reader)
        routes = _Feeds.ROUTE in index
        if is_integer(reader.operands[position]):
            is_one_hot = self._lineages[reader.operands[1 - position]].is_position
            if is_one_hot or routes:
                return index
            # An index that is only compared with labels, as for an accuracy, picks nothing.
            return _Feeds.NOTHING
        if reader.op == "eq" and routes and all(self.is_activation(x) for x in reader.operands):
            return index  # `scores == scores.max()`
        if _Feeds.ADDRESS in feeds:
            return feeds
        return _Feeds.THRESHOLD

    def _as_index(self, reader: Node) -> _Feeds:
        """What a value feeds if `reader` uses it as an index."""
        if reader in self._steering or reader in self._multiplying:
            return _Feeds.INDEX | _Feeds.ROUTE
        return _Feeds.INDEX

    def _mixes(self, node: Node) -> bool:
        """Whether a sum that `node` reads is only one term among many in its result."""
        is_reduction = (
            node.op.startswith("reduce") and node.op != "reduce_precision" and not is_integer(node)
        )
        return is_reduction or node in self._multiplying or self._lineages.is_skip_connection(node)

    @functools.cached_property
    def _origins(self) -> dict[Node, Node]:
        """The forward product of each transposed or recomputed one.

        JAX gives a derivative's product the sizes, the traceback and the scope of its origin, and
        one of its operands.
        """
        if all(node.phase == "forward" for node in self.products):
            return {}
        known: dict[Hashable, Node] = {}
        origins: dict[Node, Node] = {}
        for phase in ("forward", "recomputed", "backward"):
            for product in (node for node in self.products if node.phase == phase):
                keys = list(_likenesses(product))
                if phase != "forward":
                    origins[product] = next((known[key] for key in keys if key in known), product)
                if phase != "backward":
                    for key in keys:
                        known.setdefault(key, origins.get(product, product))
        return origins


class _Softmaxes(NamedTuple):
    exponentials: dict[Node, _Feeds]
    mixers: dict[Node, bool]
    """The matmuls that apply a softmax, each with whether the logits come from a product."""


def _likenesses(product: Node) -> Iterator[Hashable]:
    """Keys that a product shares with its origin, the most telling first."""
    lhs, rhs = product.operands[:2]
    sizes = tuple(sorted([product.size, lhs.size, rhs.size]))
    calls = id(product.eqn.source_info.traceback), internal.callers_of(product.eqn), None
    scopes = product.place.site.scope, None
    # A backward scan reads what the forward one stacked.
    if rhs.op == "rev":  # as the gradient of a convolution's input reads its kernel
        rhs = rhs.operands[0]
    operands = uncrossed(rhs), uncrossed(lhs), None
    for key in itertools.product(calls, scopes, operands):
        yield product.op, sizes, *key


def role_from_types(eqn: JaxprEqn) -> Role | None:
    """The role of a product that cannot be converted whatever it is for, or None."""
    dtypes = [aval.dtype for aval in internal.compat.avals(eqn.invars[:2])]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return Role.NOT_FLOAT
    if all(is_fp8(dtype) for dtype in dtypes):
        return Role.FP8
    if eqn.primitive.name == Dot.name:
        dot = product_of(eqn)
        m, n, k = dot.sizes
        if not dot.summed[0] or (k == 1 and m * n != 1):
            return Role.NO_CONTRACTION
    if all(dtype.itemsize >= 4 for dtype in dtypes) and kinds.asks_for_precision(eqn.params):
        return Role.PRECISE
    return None


def _multiplies(node: Node) -> bool:
    """Whether `node` is a product, or a primitive that holds one and that the graph keeps shut."""
    if node.eqn is None or node.aval is None or node.op in dataflow.CROSSINGS:
        return False
    return internal.reaches(node.eqn, PRIMITIVES)


def _users_in_same_pass(node: Node) -> list[Node]:
    """The readers of `node`, without the carries that hand it to the next pass of a loop."""
    return [user for user in node.users if user.op != dataflow.CARRY or user.operands[0] is node]


def _forward_users(node: Node) -> list[Node]:
    return [user for user in node.users if user.phase == "forward"]

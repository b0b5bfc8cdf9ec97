"""Recipes: which operations run in a narrow format, and how their operands are scaled."""

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from jax.typing import DTypeLike

from jax_scalify import extend, internal
from jax_scalify.fp8._formats.names import FP8_FORMATS, find_format
from jax_scalify.fp8._operation import Selector, checked_selectors
from jax_scalify.fp8._program.roles import Kind

Spec: TypeAlias = np.dtype | str | extend.Format
"""The format of an operand: an FP8 dtype, the name of another format, or a format."""


Tile: TypeAlias = tuple[int, int]
WIDE = "wide"
DEFAULT = "token"
"""The name of the recipe that is used where none is named."""

_FORMAT_FIELDS = {"weight": "weights", "activation": "activations", "gradient": "gradients"}
_BLOCK_FIELDS = "weight_block", "activation_block", "gradient_block"
_CHOICES = {
    "scaling": ("current", "delayed", "propagated", "static"),
    "granularity": ("token", "tensor", "row", "block"),
}
# What a saved or named recipe means if it leaves a field out, where that is not the field's
# default.
_UNLESS_SAVED: dict[str, Any] = {"granularity": "tensor"}
_LOWEST = {"block_size": 1, "history_length": 1, "margin": 0, "min_size": 0, "multiple_of": 1}


@internal.pickled_in("jax_scalify.fp8")
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What `autocast` converts, and how it and `dot_general` narrow operands.

    A recipe is frozen and hashable, so it can be a static argument of `jit`. Its fields are keyword
    arguments. `Recipe.named` starts from a known recipe.

    Attributes:
        forward: The format of weights and activations: an FP8 dtype, the name of a format, or a
            format.
        backward: The format of gradients. With "wide", the backward pass rounds nothing.
        weights: The format of weights alone, or "wide" to leave them as they are. By default it is
            `forward`.
        activations: The format of activations alone, or "wide". By default it is `forward`.
        gradients: The format of gradients, or "wide". By default it is `backward`.
        weight_block: The entries of a weight that share a scale: so many across the contraction, by
            so many along it. -1 stands for a whole axis. By default the format or `granularity`
            decides.
        activation_block: The entries of an activation that share a scale, as for `weight_block`.
        gradient_block: The entries of a gradient that share a scale, as for `weight_block`.
        stochastic_gradients: Whether gradients are rounded stochastically, and so without bias.
        hadamard: Whether both operands of a weight's gradient get a random Hadamard transform
            before they are rounded.
        scaling: Where a scale comes from. "current" measures each operand, "delayed" reads a
            `History` of earlier steps, "propagated" derives it from what is known of the operand,
            and "static" reads `peaks`.
        granularity: What shares a scale: a "tensor", a "row" along the contraction, or a "block" of
            such a row. "token" gives a scale to each row of the activations and the gradients, and
            one to a weight. It needs current scaling, and becomes "tensor" under the others. A
            format with blocks of its own keeps them.
        block_size: The length of a block.
        history_length: How many steps delayed scaling remembers.
        margin: By how many bits an operand may exceed its history, or its entry in `peaks`, before
            it saturates.
        include: If given, only operations that match are converted. A selector is a path of named
            scopes or of modules, such as "blocks/*/mlp", or a predicate on an `Operation`. Several
            go in a list. "mlp@3" and "@-2:" choose among the layers of a stack.
        exclude: Operations that match are not converted.
        min_size: Operations whose M, N or K is smaller are not converted.
        multiple_of: Operations whose M, N or K is no multiple of this are not converted.
        attention: Whether attention's two products are converted.
        vocabulary: Whether a vocabulary-sized output projection is converted.
        router: Whether the router of a mixture of experts is converted.
        shortcuts: Whether the convolution in the shortcut of a residual block is converted.
        second_derivatives: Whether the backward pass keeps the wide operands, which a second
            derivative needs. That happens by itself, except in a jitted function that was first
            traced for a single derivative.
        peaks: For static scaling, pairs of a product's name and its input's largest magnitude, as
            `calibrate` finds them. For the layers of a stack and for experts, the magnitudes are
            nested tuples.
        unseen: The entries of `peaks` that calibration saw no data for, each as a name and the
            index of a layer or an expert. Their inputs are measured in each call.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a format or a choice is unknown, or the scaling cannot do what the other
            fields ask.

    Examples:
        >>> recipe = jsa.fp8.Recipe(granularity="row", backward="e4m3", exclude="head")
        >>> recipe.backward, recipe.exclude
        (dtype(float8_e4m3fn), ('head',))
    """

    forward: DTypeLike | extend.Format = "e4m3"
    backward: DTypeLike | extend.Format = "e5m2"
    scaling: Literal["current", "delayed", "propagated", "static"] = "current"
    granularity: Literal["token", "tensor", "row", "block"] = "token"
    block_size: int = 128
    history_length: int = 16
    margin: int = 1
    include: Selector | Sequence[Selector] | None = None
    exclude: Selector | Sequence[Selector] = ()
    min_size: int = 0
    multiple_of: int = 1
    attention: bool = False
    vocabulary: bool = False
    router: bool = False
    shortcuts: bool = False
    weights: DTypeLike | extend.Format = "forward"
    activations: DTypeLike | extend.Format = "forward"
    gradients: DTypeLike | extend.Format = "backward"
    weight_block: Tile | None = None
    activation_block: Tile | None = None
    gradient_block: Tile | None = None
    stochastic_gradients: bool = False
    hadamard: bool = False
    second_derivatives: bool = False
    peaks: Sequence[tuple[str, Any]] | Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False
    )
    unseen: Sequence[tuple[str, tuple[int, ...]]] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._normalize_fields()
        self._check_choices_and_numbers()
        if is_wide(format_of(self, "weight")) and is_wide(format_of(self, "activation")):
            raise ValueError(
                "Weights and activations are both 'wide'. Give one a narrow format, or use exclude."
            )
        if self.peaks is not None:
            self._set("peaks", _checked_peaks(self.peaks))
        self._set("unseen", _checked_unseen(self.unseen))
        if self.scaling != "current" and self.granularity == "token":
            self._set("granularity", "tensor")
        if self.scaling == "static":
            self._check_static()
        elif self.scaling != "current":
            self._check_one_scale()

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _normalize_fields(self) -> None:
        """Give formats, tiles and selectors one spelling, so that alike recipes are equal."""
        for field in ("forward", "backward"):
            self._set(field, _checked_format(field, getattr(self, field)))
        for field in _FORMAT_FIELDS.values():
            if not _refers(getattr(self, field)):
                self._set(field, _checked_format(field, getattr(self, field)))
        for field in _BLOCK_FIELDS:
            self._set(field, checked_tile(field, getattr(self, field)))
        for field in ("include", "exclude"):
            if getattr(self, field) is not None:
                self._set(field, checked_selectors(field, getattr(self, field)))

    def _check_choices_and_numbers(self) -> None:
        for field, choices in _CHOICES.items():
            value = getattr(self, field)
            if value not in choices:
                raise ValueError(f"Unknown {field} {value!r}. Use one of: {', '.join(choices)}.")
        for field, lowest in _LOWEST.items():
            value = getattr(self, field)
            if not isinstance(value, numbers.Integral):
                raise TypeError(f"{field} must be an integer, got {value!r}.")
            if value < lowest:
                raise ValueError(f"{field} must be at least {lowest}, got {value}.")

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(_UNLESS_SAVED | fields)

    def _check_static(self) -> None:
        if self.peaks is None:
            raise ValueError(
                "Static scaling needs peaks. Get the recipe from "
                "jsa.fp8.calibrate(forward, params, batches)."
            )
        formats = [format_of(self, "activation")]
        refused = self._beyond_one_scale(formats, ["activation_block", "hadamard"])
        if refused:
            raise ValueError(
                f"Static scaling gives one scale to an FP8 activation, and cannot do {refused}. "
                "Weights may have another format or blocks: set weights= and weight_block= alone."
            )

    def _check_one_scale(self) -> None:
        formats = [format_of(self, "weight"), format_of(self, "activation")]
        if not is_wide(format_of(self, "gradient")):
            formats.append(format_of(self, "gradient"))
        fields = [*_BLOCK_FIELDS, "stochastic_gradients", "hadamard"]
        refused = self._beyond_one_scale(formats, fields)
        if refused:
            raise ValueError(
                f"{self.scaling.capitalize()} scaling gives one scale to an FP8 tensor, and cannot "
                f"do {refused}. Use scaling='current' for rows, blocks and other formats."
            )

    def _beyond_one_scale(self, formats: list[Spec], fields: list[str]) -> str:
        """In words, what these `formats` and `fields` ask for beyond FP8 under one scale."""
        refused = [str(spec) for spec in formats if not isinstance(spec, np.dtype)]
        if self.granularity != "tensor":
            refused.append(f"a scale by {self.granularity}")
        refused += [field for field in fields if getattr(self, field)]
        return " and ".join(dict.fromkeys(refused))

    @classmethod
    def named(cls, name: str, **changes: Any) -> "Recipe":
        """The recipe of a name, with some fields changed.

        Args:
            name: One of `Recipe.names()`.
            **changes: The fields to change, with their new values.

        Returns:
            A new recipe.

        Raises:
            ValueError: If no recipe has that name.

        Examples:
            >>> recipe = jsa.fp8.Recipe.named("deepseek", exclude="head")
            >>> recipe.weight_block, recipe.exclude
            ((128, 128), ('head',))
        """
        return dataclasses.replace(find_recipe(name), **changes)

    @staticmethod
    def names() -> tuple[str, ...]:
        """The names that `named`, `autocast` and `dot_general` know.

        Returns:
            The names, with that of the default recipe first.

        Examples:
            >>> jsa.fp8.Recipe.names()[:3]
            ('token', 'current', 'row')
        """
        return tuple(_RECIPES)

    def to_json(self) -> str:
        """The recipe as text, from which `from_json` makes an equal one.

        Returns:
            A JSON object with the fields that differ from those of the recipe "current".

        Raises:
            TypeError: If the recipe holds a function as a selector, or an object as a format.

        Examples:
            >>> print(jsa.fp8.Recipe.named("row").to_json())
            {
             "granularity": "row"
            }
        """
        # Without the defaults, a file names no field that an older release lacks, unless it needs
        # that field.
        usual = Recipe(**_UNLESS_SAVED)
        changed = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != getattr(usual, field.name):
                changed[field.name] = value
        return json.dumps(changed, default=_for_json, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """Read a recipe that `to_json` wrote, in this release or an earlier one.

        Args:
            text: The JSON.

        Returns:
            The recipe.

        Raises:
            ValueError: If the text is not JSON, or does not describe a recipe.

        Examples:
            >>> recipe = jsa.fp8.Recipe(forward="e5m2", min_size=64)
            >>> jsa.fp8.Recipe.from_json(recipe.to_json()) == recipe
            True
        """
        remedy = "Pass the text that Recipe.to_json returned, such as Path(file).read_bytes()."
        if not isinstance(text, str | bytes):
            raise TypeError(f"from_json takes text, got {text!r}. {remedy}")
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")  # a byte order mark
        try:
            fields = json.loads(text)
        except ValueError as error:
            raise ValueError(f"This is not JSON: {error}. {remedy}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"This JSON holds a {type(fields).__name__}, not a recipe. {remedy}")
        unknown = sorted(fields.keys() - {field.name for field in dataclasses.fields(cls)})
        if unknown:
            raise ValueError(
                f"A Recipe has no field {unknown[0]!r}. If a later release wrote it, upgrade. "
                f"{remedy}"
            )
        return cls(**(_UNLESS_SAVED | fields))


def _for_json(x: object) -> object:
    """What JSON holds in place of a NumPy number or a dtype."""
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, np.dtype):
        return x.name
    raise TypeError(
        f"JSON cannot hold {x!r}. Use paths as selectors and names as formats, or use pickle."
    )


def format_of(recipe: Recipe, kind: Kind) -> Spec:
    """The format that a recipe gives one kind of operand."""
    spec = getattr(recipe, _FORMAT_FIELDS[kind])
    if _refers(spec):
        return getattr(recipe, spec)
    return spec


def selectors_of(field: Selector | Sequence[Selector] | None) -> tuple[Selector, ...]:
    """A recipe's `include` or `exclude`, which the recipe has made a tuple unless it is None."""
    return cast(tuple[Selector, ...], field or ())


def is_wide(spec: Spec) -> bool:
    """Whether a format leaves its operand as it is."""
    return isinstance(spec, str) and spec == WIDE


def _refers(spec: Spec) -> bool:
    """Whether a format is given as the name of another field."""
    return isinstance(spec, str) and spec in ("forward", "backward")


def _checked_format(field: str, spec: DTypeLike | extend.Format | None) -> Spec:
    """An FP8 dtype, the name of another format, or a format."""
    if spec is None:
        raise ValueError(
            f"{field}=None is no format. Write {field}='wide' to leave those operands unrounded, "
            f"or leave {field} out for its default."
        )
    if callable(getattr(spec, "quantize", None)):
        return cast(extend.Format, spec)
    others = [name for name in extend.contributions("scalify_formats") if name not in FP8_FORMATS]
    others.append(WIDE)
    if isinstance(spec, str) and spec in others:
        return spec
    return find_format(cast(DTypeLike, spec), FP8_FORMATS, others)


def checked_tile(field: str, tile: object) -> Tile | None:
    """The user's tile as two integers. `field` names the argument in an error."""
    if tile is None:
        return None
    remedy = (
        "Give the entries across the contraction and along it, such as (1, 128) or (128, 128); -1 "
        "is a whole axis."
    )
    if not isinstance(tile, Sequence) or not _is_two_integers(tile):
        raise TypeError(f"{field} must be two integers, got {tile!r}. {remedy}")
    if any(n < 1 and n != -1 for n in tile):
        raise ValueError(f"{field} cannot be {tile}. {remedy}")
    return int(tile[0]), int(tile[1])


def _is_two_integers(items: Sequence[object]) -> bool:
    return len(items) == 2 and all(isinstance(n, numbers.Integral) for n in items)


def _checked_peaks(
    peaks: Sequence[tuple[str, Any]] | Mapping[str, Any],
) -> tuple[tuple[str, Any], ...]:
    """Pairs of a name and nested tuples, which can be hashed."""

    def nested(x: list | float) -> tuple | float:
        if isinstance(x, list):
            return tuple(nested(item) for item in x)
        return x

    try:
        arrays = {name: np.asarray(values, np.float64) for name, values in dict(peaks).items()}
    except (TypeError, ValueError):
        raise TypeError(
            "peaks must map the names of products to magnitudes. Get them from jsa.fp8.calibrate."
        ) from None
    for name, values in arrays.items():
        if not isinstance(name, str) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(
                f"peaks takes names and finite magnitudes, got {name!r}: {values}. Calibrate again."
            )
    return tuple((name, nested(arrays[name].tolist())) for name in sorted(arrays))


def _checked_unseen(
    unseen: Sequence[tuple[str, Sequence[int]]],
) -> tuple[tuple[str, tuple[int, ...]], ...]:
    try:
        return tuple(sorted((str(name), tuple(map(int, index))) for name, index in unseen))
    except (TypeError, ValueError):
        raise TypeError(
            f"unseen must hold pairs of a name and an index, got {unseen!r}. Get them from "
            "jsa.fp8.calibrate."
        ) from None


# The MX recipes round scales up: the OCP rule clips the largest entry of many blocks, which biases
# training.
_RECIPES: dict[str, dict[str, Any]] = {
    "token": {"granularity": "token"},
    "current": {},
    "row": {"granularity": "row"},
    "block": {"granularity": "block"},
    "delayed": {"scaling": "delayed"},
    "propagated": {"scaling": "propagated"},
    "mxfp8": {"forward": "mxfp8_ceil", "backward": "mxfp8_ceil"},
    "mxfp6": {"forward": "mxfp6_ceil", "backward": "mxfp6_e3m2_ceil"},
    "mxfp4": {"forward": "mxfp4_ceil", "backward": "mxfp4_ceil"},
    "nvfp4": {"forward": "nvfp4", "backward": "nvfp4"},
    "deepseek": {"backward": "e4m3", "granularity": "block", "weight_block": (128, 128)},
    "nvfp4_training": {
        "forward": "nvfp4",
        "backward": "nvfp4",
        "weight_block": (16, 16),
        "stochastic_gradients": True,
        "hadamard": True,
    },
}


def find_recipe(recipe: Recipe | str) -> Recipe:
    """The recipe itself, or the one of that name."""
    if isinstance(recipe, Recipe):
        return recipe
    remedy = f"Pass a jsa.fp8.Recipe, or one of these names: {', '.join(_RECIPES)}."
    if not isinstance(recipe, str):
        raise TypeError(f"{recipe!r} is not a recipe. {remedy}")
    if recipe not in _RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. {remedy}")
    return Recipe(**(_UNLESS_SAVED | _RECIPES[recipe]))

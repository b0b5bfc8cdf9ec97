"""Recipes: how the operands of a matmul are brought to FP8."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from jax_scalify.fp8._formats import FP8_FORMATS, find_format


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How `autocast` and `dot_general` bring operands to FP8.

    Each operand is measured when it is used, and gets one power-of-two scale: per-tensor current scaling.
    A recipe is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        forward: The format of weights and activations, as a dtype or by name.
        backward: The format of gradients.
    """

    forward: DTypeLike = "e4m3"
    backward: DTypeLike = "e5m2"

    def __post_init__(self) -> None:
        for field in ("forward", "backward"):
            object.__setattr__(self, field, find_format(getattr(self, field), FP8_FORMATS))


RECIPES = {"current": Recipe()}


def find_recipe(recipe: Recipe | str) -> Recipe:
    """The recipe itself, or the one of that name."""
    if isinstance(recipe, Recipe):
        return recipe
    remedy = f"Pass a jsa.fp8.Recipe, or one of these names: {', '.join(RECIPES)}."
    if not isinstance(recipe, str):
        raise TypeError(f"{recipe!r} is not a recipe. {remedy}")
    if recipe not in RECIPES:
        raise ValueError(f"Unknown recipe {recipe!r}. {remedy}")
    return RECIPES[recipe]

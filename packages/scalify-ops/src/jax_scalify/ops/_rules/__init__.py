"""Rules for JAX's primitives, by name."""

from . import arithmetic, attention, casts, collectives, contraction, fallbacks, functions, movement, reductions

RULES = {
    name: rule
    for module in (arithmetic, functions, casts, movement, reductions, contraction, attention, collectives, fallbacks)
    for name, rule in module.RULES.items()
}

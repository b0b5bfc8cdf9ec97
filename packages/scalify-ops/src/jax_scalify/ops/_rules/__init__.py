"""Rules for JAX's primitives, by name."""

from . import arithmetic, casts, collectives, contraction, fallbacks, functions, movement, normalisation, reductions

RULES = {
    name: rule
    for module in (arithmetic, functions, casts, movement, reductions, contraction, collectives, fallbacks)
    for name, rule in module.RULES.items()
}
RULES |= {name: normalisation.watching(RULES[name]) for name in normalisation.WATCHED}

"""What this package adds to Scalify, found through its entry point."""

from jax_scalify import hookimpl
from jax_scalify.extend import Rule

from . import _casting, _custom_scale, _rescaling, _rules


@hookimpl
def scalify_rules() -> dict[str, Rule]:
    return _rules.RULES | _rescaling.RULES | _casting.RULES | _custom_scale.RULES

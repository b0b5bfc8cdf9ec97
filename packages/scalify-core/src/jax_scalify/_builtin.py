"""Core's own contribution: the rules that take the interpreter through calls and control flow."""

from . import _calls, _loops, _refs, _scaling_rules, _shards
from ._hooks import hookimpl
from ._op import Rule


@hookimpl
def scalify_rules() -> dict[str, Rule]:
    return _calls.RULES | _loops.RULES | _refs.RULES | _scaling_rules.RULES | _shards.RULES

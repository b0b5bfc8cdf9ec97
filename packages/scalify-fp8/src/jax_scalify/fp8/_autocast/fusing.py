"""Which of the faster forms of `jsa.ops.fuse` go with a recipe's choices."""

from dataclasses import replace

from jax_scalify.fp8._autocast.choice import Chosen
from jax_scalify.fp8._operation import Operation
from jax_scalify.ops.internal import Fusion, attention_fusions, expert_fusions


def fusions_for(chosen: Chosen) -> list[Fusion]:
    """What is fused in a program, and what is not and why."""
    found = []
    for fusion in attention_fusions(chosen.program.graph):
        is_converted = any(chosen.choices[node].operation.converted for node in fusion.products)
        if is_converted and fusion.add_to is not None:
            fusion = Fusion(fusion.products, "the recipe converts its products")
        found.append(fusion)
    return found + expert_fusions(chosen.program.graph)


def operations_with(chosen: Chosen, fusions: list[Fusion]) -> list[Operation]:
    """The program's operations, each with what becomes of the subgraph that it is a part of."""
    operations = {node: choice.operation for node, choice in chosen.choices.items()}
    for fusion in fusions:
        is_fused = fusion.add_to is not None
        for node in fusion.products:
            operations[node] = replace(operations[node], fused=is_fused, fusion=fusion.outcome)
    return list(operations.values())

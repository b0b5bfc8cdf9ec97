"""Finding attention in a graph."""

from jax_scalify.internal import dataflow

from .fusion import Fusion


def attention_fusions(graph: dataflow.Graph) -> list[Fusion]:
    return []

"""Finding experts in a graph."""

from jax_scalify.internal import dataflow

from .fusion import Fusion


def expert_fusions(graph: dataflow.Graph) -> list[Fusion]:
    return []

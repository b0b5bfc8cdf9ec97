"""Analyses of a call's graph: what its products multiply, and which layers they stand for."""

"""Subgraphs that have a faster form with the same meaning, and `fuse`, which applies it."""

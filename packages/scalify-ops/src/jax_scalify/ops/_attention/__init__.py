"""Fused attention: one primitive, and the forms in which it runs.

`definition` says what it computes, in terms of a `formula`. `blocks` and `cudnn` are the two fast
forms, `partition` shares either out among devices, and `primitive` chooses among them.
"""

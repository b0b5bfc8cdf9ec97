"""A ragged dot in which each expert multiplies only its own rows.

`primitive` stands in for JAX's, and chooses a kernel when the program is lowered. `groups` brings
every ragged dot into one of two forms, for the kernels in `loops` (a CPU) and `tiles` (a GPU).
"""

"""The thresholds that change values, by deciding what is rounded or what counts as a mask.

Each errs on the side of more bits. Thresholds that change only speed stand beside their kernels.
"""

__all__ = [
    "COSTLY_READS",
    "DOMINANT",
    "EPSILON",
    "FAINT",
    "FIRM",
    "LARGE_ACTIVATION",
    "MASK",
    "MOST_FACTORS",
    "MOST_TERMS",
    "RATE",
    "SHORT_LOOP",
    "SMALL_ARRAY",
    "STATISTIC",
    "STORED_MASK",
    "TINY_RESULT",
    "WHOLE",
]

# Which values are worth their rounding to bfloat16.

SMALL_ARRAY = 4096
"""A smaller array stays in float32, and a matmul of such arrays keeps 16 bits of each operand."""
TINY_RESULT = 256
"""A product with fewer entries, such as an inner product, writes float32."""
DOMINANT = 16
"""A stored operand this many times as large as the rest of its product is read as it lies."""
LARGE_ACTIVATION = 2**20
"""A training step tracks such a product of narrow weights, though the activations were plain."""
STATISTIC = 1 / 8
"""A result below this share of its operand's size is a statistic, such as a row's mean."""
COSTLY_READS = 1.5
"""A value lies in memory if computing it again would read more than this many times its size."""

# Which values bear that rounding.

SHORT_LOOP = 32
"""The carry of a longer loop stays in float32.

Rounding at every pass adds up, and swallows changes of under 2^-8.
"""
MOST_FACTORS = 8
"""A value that enters more multiplications in a row may be a decay."""
MOST_TERMS = 4
"""A value that enters more additions in a row is a running sum, unless it is a residual stream."""
RATE = 1 / 8
"""A multiplier this small is a learning rate or a solver's step.

Its term may vanish in the rounding of a sum.
"""

# Which argument a result follows.

FIRM = 1 / 2
"""A result that surely holds this much of an argument follows it."""
FAINT = 1 / 16
"""A result that holds less of an argument, as an update of decayed weights, does not follow it."""
WHOLE = 0.995
"""Weight decay leaves this much of a weight, and a momentum leaves less of itself."""

# Which numbers are no magnitudes.

MASK = 0.99e9
"""A constant this large, such as -1e9 or `finfo.min`, stands for infinity, and decides no scale."""
STORED_MASK = 2.0**64
"""So does an entry this large that is written into stored data. Its square is beyond float32."""
EPSILON = 1e-8
"""A constant this small is added to avoid zeros, and FP16 would lose it beside larger entries."""

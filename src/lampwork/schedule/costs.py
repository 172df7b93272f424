"""The numbers that fusion decides by. Each target has its own."""

from typing import NamedTuple


class Costs(NamedTuple):
    most_terms: int
    """How many terms one kernel may have."""
    longest_epilogue: int
    """How many nodes may be fused after a matmul or convolution."""
    most_repeats: int
    """How often a kernel may compute one element, rather than read it from memory."""
    most_costly_repeats: int
    """The same for a costly primitive, such as `exp`."""
    fewest_rows_to_share: int
    """A reduction with fewer results than this keeps too few threads busy."""
    most_work_for_one_thread: int
    """A kernel with no more operations than this need not be shared among threads."""
    most_results: int = 1
    """How many values one kernel may store."""
    spare_evaluations: int = 0
    """Computing a broadcast element again, up to this many times in all, costs less than a kernel to store it."""
    cheap_repeats: int = 1
    """How often a kernel may compute a cheap element for each place that reads it."""
    cache_bytes: int | None = None
    """Products are chained where their weights fit in this, and what passes between them does not."""

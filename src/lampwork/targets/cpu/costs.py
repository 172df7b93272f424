"""When fusion pays on a CPU."""

from lampwork.schedule.costs import Costs

COSTS = Costs(
    most_terms=120,  # the C compiler's time grows faster than a function's length
    longest_epilogue=48,
    most_repeats=3,  # a norm reads its input three times
    most_costly_repeats=2,  # a softmax needs its exponentials twice
    fewest_rows_to_share=8,
    most_work_for_one_thread=1 << 16,
    cache_bytes=512 << 10,
)

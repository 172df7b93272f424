/* Attention on bfloat16, whose two products take pairs where the CPU has instructions for them. */
#include "attention.h"

void lw_attention_bfloat16(lw_thread *thread, const lw_attention_problem *a) {
    lw_operand query = a->query, key = a->key;
    const bool pairs_up =
        a->dim % 2 == 0 && a->dim <= LW_MOST_DIMS && lw_read_as_pairs(&query, 3) && lw_read_as_pairs(&key, 3);
    lw_attention_with(thread, a, pairs_up ? lw_bfloat16_arithmetic() : NULL);
}

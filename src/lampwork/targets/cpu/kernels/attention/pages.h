/* A generator's cache of keys and values, and attention over it. `ir/pages.py` has the layout of a pool. */
#ifndef LW_PAGES_H
#define LW_PAGES_H

#include "kernels.h"

enum { LW_PAGE = 16, LW_LARGEST_PAGED_DIM = 1024 };

/* key[tokens][heads][dim] and value[tokens][heads][value_dim] go to their places in a dense pool. */
typedef struct {
    int64_t tokens, heads, dim, value_dim;
    lw_operand key, value;
    const int64_t *places;
    void *pool;
    lw_type type; /* of the pool */
} lw_store_pages_problem;

/* Sequence n has the queries up to ends[n], and lengths[n] keys in the pages of row n of the table.
 *
 * A query's result depends, bit for bit, only on that query and the keys that it sees. It is the same in a prompt as in
 * decoding, beside any other sequences, and on any number of threads. */
typedef struct {
    int64_t sequences, width, heads, key_heads, dim, value_dim;
    lw_operand query; /* [token][head][dim] */
    lw_operand pool;
    const int64_t *ends, *lengths, *table;
    const float *sinks; /* for each head, the score of one more key whose value is zero; or NULL */
    float scale, softcap;
    bool is_causal;
    int64_t window; /* how many keys a causal query sees, or 0 for all */
    float *output;  /* contiguous [token][head][value_dim] */
} lw_paged_attention_problem;

void lw_store_pages(lw_thread *thread, const lw_store_pages_problem *problem);
void lw_paged_attention(lw_thread *thread, const lw_paged_attention_problem *problem);

#endif

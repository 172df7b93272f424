/* What the two forms of attention share. */
#ifndef LW_ATTENTION_H
#define LW_ATTENTION_H

#include "tile.h"
#include "vector_math.h"

enum { LW_MOST_DIMS = 1024 }; /* that a task holds at once; longer heads are taken in parts */

/* Some queries against some keys of one key head, for some of the values' dimensions. */
typedef struct {
    int64_t batch, key_head;
    lw_range heads, queries, keys, value_dims;
    float *partials; /* where a task that has only some of the keys leaves its results, or NULL */
} lw_attention_task;

/* Vectors run across the queries of one head. */
void lw_attend_many(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);
enum { LW_MANY_QUERIES = 96 }; /* at most */

/* Vectors run across keys and dimensions, and the heads that share the keys read them once. */
void lw_attend_few(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);
enum { LW_FEW_QUERIES = 16 }; /* at most, over all of a task's heads */

/* A query's softmax so far. Weights are relative to the largest score, and `values` is not yet divided by `total`. */
typedef struct {
    float largest, total;
    const float *values;
} lw_attended;

void lw_finish_query(const lw_attention_problem *problem, const lw_attention_task *task, int64_t head, int64_t query,
                     lw_attended attended);

/* What to subtract from scores: the largest, unless that would turn every -inf to NaN. */
LW_INLINE lw_vf lw_score_offset(lw_vf largest) { return lw_select(largest == -LW_INFINITY, (lw_vf){0}, largest); }

/* exp(x) for x <= 0 or NaN. Its error of 1e-7 is relative to the largest weight, which is 1, so it can be cheaper than
 * lw_exp. Weights too small to be normal floats become zero, because an exponent field of zero is the number zero. */
LW_INLINE lw_vf lw_softmax_weight(lw_vf x) {
    const lw_vf log2_e = lw_splat(1.44269502f), rounder = lw_splat(LW_ROUNDER + 127);
    x = lw_at_least(x, lw_splat(-88));
    lw_vf exponent = lw_fma(x, log2_e, rounder), fraction = lw_fma(x, log2_e, rounder - exponent);
    return LW_POLYNOMIAL(fraction, 1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f) *
           (lw_vf)((lw_vu)exponent << 23);
}

#endif

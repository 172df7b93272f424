/* What the two forms of attention share. */
#ifndef LW_ATTENTION_H
#define LW_ATTENTION_H

#include "tile.h"
#include "vector_math.h"

enum { LW_MOST_DIMS = 1024 }; /* that a task holds at once; longer heads are taken in parts */

/* Some queries against some keys of one key head, for some of the values' dimensions. */
typedef struct {
    int64_t batch;
    lw_matrix key, value; /* the whole head */
    lw_range heads, queries, keys, value_dims;
    float *partials; /* where a task that has only some of the keys leaves its results, or NULL */
} lw_attention_task;

enum { LW_ATTENTION_SCRATCH_BYTES = LW_SCRATCH_BYTES / 2 }; /* for either form */

/* Vectors run across the queries of one head. */
void lw_attend_many(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);
enum { LW_MANY_QUERIES = 64 }; /* at most */

/* Vectors run across keys and dimensions, and the heads that share the keys read them once. */
void lw_attend_few(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);
enum { LW_FEW_QUERIES = 16 }; /* at most, over all of a task's heads */

/* The softmax of consecutive queries of one head, one in each lane. Weights are relative to the largest score. */
typedef struct {
    int64_t head;
    lw_range queries;
    lw_vf largest, total;
    lw_block values; /* row-major, and not yet divided by the total */
} lw_attended;

void lw_finish_queries(const lw_attention_problem *problem, const lw_attention_task *task, const lw_attended *attended);

/* What to subtract from scores: the largest, unless that would turn every -inf to NaN. */
LW_INLINE lw_vf lw_score_offset(lw_vf largest) { return lw_select(largest == -LW_INFINITY, (lw_vf){0}, largest); }

#endif

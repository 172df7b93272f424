/* Attention for a few queries, as in decoding, where the time goes to reading the keys and values once.
 *
 * A row of the workspace is one query of one head. Keys and values are read in their own type, where they lie.
 */
#include "attention.h"

enum { KEYS_AT_ONCE = 512 };

typedef struct {
    lw_vf largest[LW_FEW_QUERIES]; /* equal in every lane */
    lw_vf total[LW_FEW_QUERIES];   /* over the lanes */
    float scores[LW_FEW_QUERIES * KEYS_AT_ONCE], mask[KEYS_AT_ONCE];
    float queries[LW_FEW_QUERIES * LW_MOST_DIMS], values[LW_FEW_QUERIES * LW_MOST_DIMS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_ATTENTION_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* Turns one row of scores into weights, and returns the factor by which earlier weights shrink. */
static lw_vf weigh(const lw_attention_problem *a, const lw_attention_task *task, workspace *w, int64_t row,
                   lw_range keys) {
    int64_t head = task->heads.first + row / a->queries, query = row % a->queries, vectors = lw_vectors(keys.count);
    int64_t visible = a->causal ? lw_lesser(query + 1 - keys.first, keys.count) : keys.count;
    lw_vf *scores = (lw_vf *)(w->scores + row * KEYS_AT_ONCE), *mask = (lw_vf *)w->mask;
    if (a->mask.data) {
        lw_matrix added = lw_from(lw_matrix_at(&a->mask, task->batch, head), query, keys.first);
        lw_copy(lw_row_major(w->mask, 0), added, 1, keys.count);
    }

    lw_vf before = w->largest[row], largest = before;
    for (int64_t v = 0; v < vectors; v++) {
        lw_vf score = a->mask.data ? scores[v] + mask[v] : scores[v];
        scores[v] = lw_select(lw_first_lanes(visible - v * LW_LANES), score, lw_splat(-LW_INFINITY));
        largest = lw_at_least(largest, scores[v]);
    }
    w->largest[row] = lw_splat(lw_max_lanes(largest));

    lw_vf offset = lw_score_offset(w->largest[row]), decay = lw_softmax_weight(before - offset);
    w->total[row] *= decay;
    for (int64_t v = 0; v < vectors; v++) w->total[row] += scores[v] = lw_softmax_weight(scores[v] - offset);
    return decay;
}

void lw_attend_few(const lw_attention_problem *a, const lw_attention_task *task, void *scratch) {
    workspace *w = scratch;
    int64_t rows = task->heads.count * a->queries, dims = task->value_dims.count;
    lw_block queries = lw_row_major(w->queries, lw_round_up(a->dim, LW_LANES));
    lw_block values = lw_row_major(w->values, lw_round_up(dims, LW_LANES));
    for (int64_t h = 0; h < task->heads.count; h++)
        lw_copy(lw_block_from(queries, h * a->queries, 0), lw_matrix_at(&a->query, task->batch, task->heads.first + h),
                a->queries, a->dim);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t v = 0; v < lw_vectors(a->dim); v++) *lw_at(queries, r, v) *= a->scale;
        for (int64_t v = 0; v < lw_vectors(dims); v++) *lw_at(values, r, v) = (lw_vf){0};
        w->largest[r] = lw_splat(-LW_INFINITY), w->total[r] = (lw_vf){0};
    }

    lw_matrix key = task->key;
    lw_matrix value = lw_from(task->value, 0, task->value_dims.first);
    for (int64_t first = task->keys.first, end = first + task->keys.count; first < end; first += KEYS_AT_ONCE) {
        int64_t count = lw_lesser(end - first, KEYS_AT_ONCE);
        lw_multiply_few_columns(w->scores, 1, KEYS_AT_ONCE, lw_from(key, first, 0), queries,
                                (lw_step){count, rows, a->dim, false});
        for (int64_t r = 0; r < rows; r++) {
            lw_vf decay = weigh(a, task, w, r, (lw_range){first, count});
            for (int64_t v = 0; v < lw_vectors(dims); v++) *lw_at(values, r, v) *= decay;
        }
        lw_multiply_few_rows(values, lw_row_major(w->scores, KEYS_AT_ONCE), lw_from(value, first, 0),
                             (lw_step){rows, dims, count, true});
    }

    for (int64_t r = 0; r < rows; r++) {
        lw_attended attended = {task->heads.first + r / a->queries, {r % a->queries, 1}, w->largest[r],
                                lw_splat(lw_sum_lanes(w->total[r])), lw_block_from(values, r, 0)};
        lw_finish_queries(a, task, &attended);
    }
}

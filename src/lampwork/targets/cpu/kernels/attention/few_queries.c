/* Attention for a few queries, as in decoding, where the time goes to reading the keys and values once.
 *
 * A row of the workspace is one query of one head. Keys and values are read in their own type, where they lie.
 */
#include "attention.h"

enum {
    KEYS_AT_ONCE = 512,
    KEYS_A_TURN = 32, /* where heads lie side by side and take turns */
};

typedef struct {
    lw_vf largest[LW_FEW_QUERIES]; /* equal in every lane */
    lw_vf total[LW_FEW_QUERIES];   /* over the lanes */
    float scores[LW_FEW_QUERIES * KEYS_AT_ONCE], mask[KEYS_AT_ONCE];
    float queries[LW_FEW_QUERIES * LW_MOST_DIMS], values[LW_FEW_QUERIES * LW_MOST_DIMS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_ATTENTION_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* Turns one row of scores into weights, and returns the factor by which earlier weights shrink. */
static lw_vf weigh(const lw_attention_problem *a, const lw_attention_task *task, workspace *w, int64_t row,
                   lw_range places) {
    const lw_range queries = task->queries.box[LW_LAST];
    const int64_t head = task->heads.first + row / queries.count, query = queries.first + row % queries.count;
    const int64_t first_key = task->keys.box[LW_LAST].first + places.first, vectors = lw_vectors(places.count);
    const lw_range seen = lw_seen_by(a, task, LW_LAST, query);
    const int64_t first = seen.first - first_key, end = lw_lesser(lw_end(seen) - first_key, places.count);
    lw_vf *scores = (lw_vf *)(w->scores + row * KEYS_AT_ONCE), *mask = (lw_vf *)w->mask;
    for (int64_t v = 0; a->softcap && v < vectors; v++) scores[v] = lw_tanh(scores[v] * (1 / a->softcap)) * a->softcap;
    if (a->mask.data) {
        lw_matrix added = lw_matrix_at(&a->mask, task->queries.batch, head);
        added = lw_from(added, task->queries.origin + query, task->keys.origin + first_key);
        lw_copy(lw_row_major(w->mask, 0), added, 1, places.count);
    }

    lw_vf before = w->largest[row], largest = before;
    for (int64_t v = 0; v < vectors; v++) {
        lw_vi is_seen = lw_first_lanes(end - v * LW_LANES) & ~lw_first_lanes(first - v * LW_LANES);
        if (a->mask.data) scores[v] = lw_masked(scores[v], mask[v], a->has_fill, a->fill);
        scores[v] = lw_select(is_seen, scores[v], lw_splat(-LW_INFINITY));
        largest = lw_at_least(largest, scores[v]);
    }
    w->largest[row] = lw_splat(lw_max_lanes(largest));

    lw_vf offset = lw_score_offset(w->largest[row]), decay = lw_softmax_weight(before - offset);
    w->total[row] *= decay;
    for (int64_t v = 0; v < vectors; v++) w->total[row] += scores[v] = lw_softmax_weight(scores[v] - offset);
    return decay;
}

/* One head's share of the rows that come next, in the order of memory, which the heads' own reads are not in. */
LW_INLINE void prefetch_next_turn(lw_matrix next, int64_t rows, int64_t head, int64_t heads) {
    const int64_t bytes = lw_lesser(rows, KEYS_A_TURN) * next.row_stride * lw_bytes(next.type) / heads;
    for (int64_t at = head * bytes; at < (head + 1) * bytes; at += LW_CACHE_LINE)
        __builtin_prefetch((const char *)next.data + at, 0, 2);
}

typedef enum { SCORES, VALUES } product;

/* Sets the scores from the queries, or adds to the values from the weights. */
LW_INLINE void multiply(const lw_attention_problem *a, const lw_attention_task *task, lw_range places, product product,
                        float *scores, lw_block other) {
    const int64_t heads = lw_lesser(task->heads.count, a->heads / a->key_heads), key_heads = task->heads.count / heads;
    const int64_t rows = heads * lw_count(&task->queries), turn = key_heads > 1 ? KEYS_A_TURN : KEYS_AT_ONCE;
    const lw_head head = product == SCORES ? task->key : task->value;
    const bool is_dense = key_heads > 1 && head.operand->strides[2] == key_heads * head.operand->strides[1];
    LW_FOR_STRETCHES(s, &task->keys, places) {
        const lw_matrix all = lw_from(lw_rows_of(head, &s), 0, product == SCORES ? 0 : task->value_dims.first);
        for (int64_t first = 0; first < s.count; first += turn) {
            const int64_t count = lw_lesser(s.count - first, turn);
            lw_matrix some = lw_from(all, first, 0);
            for (int64_t h = 0; h < key_heads; h++) {
                if (is_dense) prefetch_next_turn(lw_from(all, first + turn, 0), s.count - first - turn, h, key_heads);
                float *corner = scores + h * rows * KEYS_AT_ONCE + s.place + first;
                if (product == SCORES)
                    lw_multiply_few_columns(corner, 1, KEYS_AT_ONCE, some, lw_block_from(other, h * rows, 0),
                                            (lw_step){count, rows, a->dim, false});
                else
                    lw_multiply_few_rows(lw_block_from(other, h * rows, 0), lw_row_major(corner, KEYS_AT_ONCE), some,
                                         (lw_step){rows, task->value_dims.count, count, true});
                some.data = lw_advance(some.data, some.type, head.operand->strides[1]);
            }
        }
    }
}

void lw_attend_few(const lw_attention_problem *a, const lw_attention_task *task, void *scratch) {
    workspace *w = scratch;
    const int64_t each = lw_count(&task->queries), rows = task->heads.count * each, dims = task->value_dims.count;
    lw_block queries = lw_row_major(w->queries, lw_round_up(a->dim, LW_LANES));
    lw_block values = lw_row_major(w->values, lw_round_up(dims, LW_LANES));
    const lw_stretch all = lw_stretch_at(&task->queries, (lw_range){0, each}, 0);
    for (int64_t h = 0; h < task->heads.count; h++) {
        lw_head head = {&a->query, task->heads.first + h, &task->queries};
        lw_copy(lw_block_from(queries, h * each, 0), lw_rows_of(head, &all), each, a->dim);
    }
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t v = 0; v < lw_vectors(a->dim); v++) *lw_at(queries, r, v) *= a->scale;
        for (int64_t v = 0; v < lw_vectors(dims); v++) *lw_at(values, r, v) = (lw_vf){0};
        w->largest[r] = lw_splat(-LW_INFINITY), w->total[r] = (lw_vf){0};
    }

    for (int64_t first = 0, end = lw_count(&task->keys); first < end; first += KEYS_AT_ONCE) {
        const lw_range places = {first, lw_lesser(end - first, KEYS_AT_ONCE)};
        multiply(a, task, places, SCORES, w->scores, queries);
        for (int64_t r = 0; r < rows; r++) {
            lw_vf decay = weigh(a, task, w, r, places);
            for (int64_t v = 0; v < lw_vectors(dims); v++) *lw_at(values, r, v) *= decay;
        }
        multiply(a, task, places, VALUES, w->scores, values);
    }

    for (int64_t r = 0; r < rows; r++) {
        lw_attended attended = {task->heads.first + r / each, {r % each, 1}, w->largest[r],
                                lw_splat(lw_sum_lanes(w->total[r])), lw_block_from(values, r, 0)};
        lw_finish_queries(a, task, &attended);
    }
}

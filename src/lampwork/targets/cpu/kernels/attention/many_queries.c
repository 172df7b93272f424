/* Attention with a query in each lane.
 *
 *     scores[key][query]  = key[key][dim] times queries[dim][query]
 *     values[dim][query] += value[dim][key] times weights[key][query]
 *
 * Keys and values are both left factors, so neither is packed. The scores come out in the panels that the second
 * product reads, and the softmax between the two never crosses lanes.
 */
#include "attention.h"

typedef struct {
    lw_vf largest[LW_QUERY_VECTORS], total[LW_QUERY_VECTORS];
    lw_vf latest_total[LW_QUERY_VECTORS], score_step[LW_QUERY_VECTORS]; /* for a rounded head */
    lw_sight sight;
    float scores[(LW_KEYS_AT_ONCE + 1) * LW_MANY_QUERIES];
    float queries[(LW_MOST_DIMS + 1) * LW_MANY_QUERIES], values[(LW_MOST_DIMS + 1) * LW_MANY_QUERIES];
    float rows[LW_KEYS_AT_ONCE * LW_MOST_DIMS]; /* tokens that cannot be read where they lie, and at last the results */
} workspace;
_Static_assert(sizeof(workspace) <= LW_ATTENTION_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

typedef struct {
    const lw_attention_problem *problem;
    const lw_attention_task *task;
    workspace *w;
    lw_block queries, scores, values;
    int64_t columns;
} state;

static void pack_queries(const state *s, lw_range dims) {
    lw_head head = {&s->problem->query, s->task->heads.first, &s->task->queries};
    lw_copy(s->queries, lw_transposed(lw_read_rows(head, (lw_range){0, s->columns}, dims, s->w->rows)), dims.count,
            s->columns);
    const float scale = s->problem->scale;
    for (int64_t v = 0; v < lw_vectors(s->columns); v++)
        for (lw_vf *q = lw_at(s->queries, 0, v), *end = q + dims.count; q < end; q++) *q *= scale;
}

static void score(const state *s, const lw_meeting *m) {
    int64_t dim = s->problem->dim, d = 0;
    if (LW_CAN_ROUND && s->task->rounded)
        return lw_score_rounded(s->task->rounded, m, dim, s->queries, s->w->score_step, s->scores);
    lw_lookahead ahead;
    lw_region values = lw_region_of(s->task->value, m->keys, s->task->value_dims);
    lw_plan_lookahead(&ahead, &values, 1, m->keys.count, m->columns, dim);
    do {
        lw_range dims = {d, lw_lesser(dim - d, LW_MOST_DIMS)};
        if (dim > LW_MOST_DIMS) pack_queries(s, dims);
        lw_multiply(lw_block_from(s->scores, 0, m->vectors.first), lw_read_rows(s->task->key, m->keys, dims, s->w->rows),
                    lw_block_from(s->queries, 0, m->vectors.first),
                    (lw_step){m->keys.count, m->columns, dims.count, .accumulate = d > 0}, &ahead);
    } while ((d += LW_MOST_DIMS) < dim);
}

static void add_values(const state *s, const lw_meeting *m, bool first) {
    const lw_attention_task *task = s->task;
    if (LW_CAN_ROUND && task->rounded)
        return lw_add_rounded_values(task->rounded, m, task->value_dims.count, s->scores, s->w->latest_total, s->values,
                                     first, s->w->rows);
    lw_lookahead ahead;
    lw_region next_keys = lw_region_of(task->key, lw_next_keys(&task->keys, m), (lw_range){0, s->problem->dim});
    lw_plan_lookahead(&ahead, &next_keys, 1, task->value_dims.count, m->columns, m->keys.count);
    lw_matrix value = lw_read_rows(task->value, m->keys, task->value_dims, s->w->rows);
    lw_multiply(lw_block_from(s->values, 0, m->vectors.first), lw_transposed(value),
                lw_block_from(s->scores, 0, m->vectors.first),
                (lw_step){task->value_dims.count, m->columns, m->keys.count, .accumulate = !first}, &ahead);
}

/* ---- The same two products in pairs of bfloat16. The queries cannot take the scale, so the scores do ---- */

static lw_matrix read_pairs(const state *s, lw_head head, lw_range places) {
    lw_operand pairs = *head.operand;
    lw_read_as_pairs(&pairs, 3);
    head.operand = &pairs;
    return lw_read_rows(head, places, (lw_range){0, s->problem->dim / 2}, s->w->rows);
}

static void pack_query_pairs(const state *s) {
    const lw_head head = {&s->problem->query, s->task->heads.first, &s->task->queries};
    lw_copy(s->queries, lw_transposed(read_pairs(s, head, (lw_range){0, s->columns})), s->problem->dim / 2, s->columns);
}

static void score_in_pairs(const state *s, const lw_meeting *m) {
    s->task->pairs->multiply(lw_block_from(s->scores, 0, m->vectors.first), read_pairs(s, s->task->key, m->keys),
                             lw_block_from(s->queries, 0, m->vectors.first),
                             (lw_step){m->keys.count, m->columns, s->problem->dim / 2, false}, NULL);
    const float scale = s->problem->scale;
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++)
        for (lw_vf *score = lw_at(s->scores, 0, v), *end = score + m->keys.count; score < end; score++) *score *= scale;
}

/* Makes each two rows of a block one row of pairs, in place. */
LW_INLINE void pair_rows(lw_block block, int64_t rows, lw_range vectors, const bool rounds) {
    for (int64_t k = 0; k < rows; k += 2) {
        for (int64_t v = vectors.first; v < lw_end(vectors); v++) {
            const lw_vf first = *lw_at(block, k, v), second = k + 1 < rows ? *lw_at(block, k + 1, v) : (lw_vf){0};
            *lw_at(block, k / 2, v) =
                rounds ? lw_as_pair(lw_round_bf16(first), lw_round_bf16(second)) : lw_as_pair(first, second);
        }
    }
}

static void add_values_in_pairs(const state *s, const lw_meeting *m, bool first) {
    const lw_range dims = s->task->value_dims;
    const lw_matrix value = lw_read_rows(s->task->value, m->keys, dims, s->w->rows); /* always a copy, being widened */
    pair_rows(lw_row_major(s->w->rows, value.row_stride), m->keys.count, (lw_range){0, lw_vectors(dims.count)}, false);
    pair_rows(s->scores, m->keys.count, m->vectors, true);
    s->task->pairs->multiply(lw_block_from(s->values, 0, m->vectors.first), lw_transposed(value),
                             lw_block_from(s->scores, 0, m->vectors.first),
                             (lw_step){dims.count, m->columns, lw_parts(m->keys.count, 2), .accumulate = !first}, NULL);
}

/* ---- A task ---- */

/* Turns one panel of scores into weights, and rescales what came before if there is a new largest score. */
static void weigh(const state *s, int64_t keys, int64_t v, bool first) {
    lw_vf *scores = lw_at(s->scores, 0, v), before = s->w->largest[v], largest[4] = {before, before, before, before};
    int64_t k = 0;
    for (; k + 4 <= keys; k += 4)
        LW_UNROLL for (int i = 0; i < 4; i++) largest[i] = lw_at_least(largest[i], scores[k + i]);
    for (; k < keys; k++) largest[0] = lw_at_least(largest[0], scores[k]);
    s->w->largest[v] = lw_at_least(lw_at_least(largest[0], largest[1]), lw_at_least(largest[2], largest[3]));

    lw_vf offset = lw_score_offset(s->w->largest[v]), total = {0};
    for (k = 0; k + 4 <= keys; k += 4) {
        LW_UNROLL for (int i = 0; i < 4; i++) scores[k + i] = lw_softmax_weight(scores[k + i] - offset);
        total += (scores[k] + scores[k + 1]) + (scores[k + 2] + scores[k + 3]);
    }
    for (; k < keys; k++) total += scores[k] = lw_softmax_weight(scores[k] - offset);

    lw_vf decay = lw_softmax_weight(before - offset);
    s->w->total[v] = lw_fma(s->w->total[v], decay, total), s->w->latest_total[v] = total;
    if (first || !lw_any(decay != 1.0f)) return;
    lw_vf *values = lw_at(s->values, 0, v);
    for (int64_t d = 0, dims = s->task->value_dims.count; d < dims; d++) values[d] *= decay;
}

/* The first block of keys sets the values of the queries that see it. This clears the others'. */
static void clear_values(const state *s, lw_range spared) {
    for (int64_t v = 0; v < lw_vectors(s->columns); v++)
        if (v < spared.first || v >= lw_end(spared))
            __builtin_memset(lw_at(s->values, 0, v), 0, s->task->value_dims.count * sizeof(lw_vf));
}

static void finish(const state *s) {
    const int64_t dims = s->task->value_dims.count;
    lw_block rows = lw_row_major(s->w->rows, lw_round_up(dims, LW_LANES));
    for (int64_t v = 0; v < lw_vectors(s->columns); v++) {
        lw_range places = {v * LW_LANES, lw_lesser(s->columns - v * LW_LANES, LW_LANES)};
        lw_copy(rows, lw_transposed(lw_floats((float *)lw_at(s->values, 0, v), LW_LANES)), LW_LANES, dims);
        lw_attended attended = {s->task->heads.first, places, s->w->largest[v], s->w->total[v], rows};
        lw_finish_queries(s->problem, s->task, &attended);
    }
}

void lw_attend_many(const lw_attention_problem *a, const lw_attention_task *task, void *scratch) {
    workspace *w = scratch;
    const state s = {
        a, task, w,
        .queries = lw_panels(w->queries, lw_lesser(a->dim, LW_MOST_DIMS)),
        .scores = lw_panels(w->scores, LW_KEYS_AT_ONCE),
        .values = lw_panels(w->values, task->value_dims.count),
        .columns = lw_count(&task->queries),
    };
    lw_look(&w->sight, a, task);
    if (task->pairs) pack_query_pairs(&s);
    else if (a->dim <= LW_MOST_DIMS) pack_queries(&s, (lw_range){0, a->dim});
    for (int64_t v = 0; LW_CAN_ROUND && task->rounded && v < lw_vectors(s.columns); v++)
        w->score_step[v] = lw_round_queries(task->rounded, lw_at(s.queries, 0, v), a->dim);
    for (int64_t v = 0; v < LW_QUERY_VECTORS; v++) w->largest[v] = lw_splat(-LW_INFINITY), w->total[v] = (lw_vf){0};

    const int64_t blocks = lw_key_blocks(&task->keys);
    if (blocks == 0) clear_values(&s, (lw_range){0});
    for (int64_t block = 0; block < blocks; block++) {
        const lw_meeting m = lw_meet(&w->sight, &task->keys, block);
        if (block == 0) clear_values(&s, m.vectors);
        (task->pairs ? score_in_pairs : score)(&s, &m);
        lw_adjust_scores(&w->sight, &task->keys, &m, s.scores, (lw_block){0});
        for (int64_t v = m.vectors.first; v < lw_end(m.vectors); v++) weigh(&s, m.keys.count, v, block == 0);
        (task->pairs ? add_values_in_pairs : add_values)(&s, &m, block == 0);
    }
    finish(&s);
}

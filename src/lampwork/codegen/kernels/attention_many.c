/* Attention with a query in each lane.
 *
 *     scores[key][query]  = key[key][dim] times queries[dim][query]
 *     values[dim][query] += value[dim][key] times weights[key][query]
 *
 * Keys and values are both left factors, so neither is packed. The scores come out in the panels that the second
 * product reads, and the softmax between the two never crosses lanes.
 */
#include "attention.h"

enum {
    KEYS_AT_ONCE = 96, /* whole strips, and the scores stay in L1 */
    MOST_VECTORS = LW_MANY_QUERIES / LW_LANES,
};

typedef struct {
    lw_vf largest[MOST_VECTORS], total[MOST_VECTORS];
    float scores[(KEYS_AT_ONCE + 1) * LW_MANY_QUERIES], mask[(KEYS_AT_ONCE + 1) * LW_MANY_QUERIES];
    float queries[(LW_MOST_DIMS + 1) * LW_MANY_QUERIES], values[(LW_MOST_DIMS + 1) * LW_MANY_QUERIES];
    float rows[KEYS_AT_ONCE * LW_MOST_DIMS]; /* widened keys or values, and at last the results */
} workspace;
_Static_assert(sizeof(workspace) <= LW_ATTENTION_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

typedef struct {
    const lw_attention_problem *problem;
    workspace *w;
    lw_matrix query, key, value, mask;
    lw_block queries, scores, values;
    int64_t first_query, columns, value_dims, end_key;
} state;

static void pack_queries(const state *s, lw_range dims) {
    lw_copy(s->queries, lw_transposed(lw_from(s->query, 0, dims.first)), dims.count, s->columns);
    const float scale = s->problem->scale;
    for (int64_t v = 0; v < lw_vectors(s->columns); v++)
        for (lw_vf *q = lw_at(s->queries, 0, v), *end = q + dims.count; q < end; q++) *q *= scale;
}

static lw_matrix as_float32(workspace *w, lw_matrix m, int64_t rows, int64_t columns) {
    if (m.type == LW_FLOAT32) return m;
    int64_t stride = lw_round_up(columns, LW_LANES);
    lw_copy(lw_row_major(w->rows, stride), m, rows, columns);
    return lw_floats(w->rows, stride);
}

/* Here and below, the vectors before `skipped` hold queries that see none of the keys. */
static void score(const state *s, lw_range keys, int64_t skipped) {
    int64_t dim = s->problem->dim, columns = s->columns - skipped * LW_LANES, d = 0;
    lw_lookahead ahead;
    lw_region values = {lw_from(s->value, keys.first, 0), keys.count, s->value_dims};
    lw_plan_lookahead(&ahead, &values, 1, keys.count, columns, dim);
    do {
        int64_t dims = lw_lesser(dim - d, LW_MOST_DIMS);
        if (dim > LW_MOST_DIMS) pack_queries(s, (lw_range){d, dims});
        lw_matrix key = as_float32(s->w, lw_from(s->key, keys.first, d), keys.count, dims);
        lw_multiply(lw_block_from(s->scores, 0, skipped), key, lw_block_from(s->queries, 0, skipped),
                    (lw_step){keys.count, columns, dims, .accumulate = d > 0}, &ahead);
    } while ((d += LW_MOST_DIMS) < dim);
}

static void add_mask(const state *s, lw_range keys, int64_t skipped) {
    lw_matrix mask = lw_from(s->mask, 0, keys.first);
    bool same_for_all = mask.row_stride == 0;
    lw_block added = same_for_all ? lw_row_major(s->w->mask, 0) : lw_panels(s->w->mask, KEYS_AT_ONCE);
    if (same_for_all) lw_copy(added, mask, 1, keys.count);
    else lw_copy(added, lw_transposed(mask), keys.count, s->columns);
    for (int64_t v = skipped; v < lw_vectors(s->columns); v++) {
        lw_vf *scores = lw_at(s->scores, 0, v), *panel = lw_at(added, 0, v);
        for (int64_t k = 0; k < keys.count; k++) scores[k] += same_for_all ? lw_splat(added.data[k]) : panel[k];
    }
}

static void hide_later_keys(const state *s, lw_range keys, int64_t skipped) {
    for (int64_t v = skipped; v < lw_vectors(s->columns); v++) {
        int64_t diagonal = s->first_query + v * LW_LANES - keys.first;
        lw_vf *scores = lw_at(s->scores, 0, v);
        for (int64_t k = lw_greater(diagonal + 1, 0); k < keys.count; k++)
            scores[k] = lw_select(lw_first_lanes(k - diagonal), lw_splat(-LW_INFINITY), scores[k]);
    }
}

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
    s->w->total[v] = lw_fma(s->w->total[v], decay, total);
    if (first || !lw_any(decay != 1.0f)) return;
    lw_vf *values = lw_at(s->values, 0, v);
    for (int64_t d = 0, dims = s->value_dims; d < dims; d++) values[d] *= decay;
}

static void add_values(const state *s, lw_range keys, int64_t skipped, bool first) {
    int64_t columns = s->columns - skipped * LW_LANES, next = keys.first + keys.count;
    lw_lookahead ahead;
    lw_region next_keys = {lw_from(s->key, next, 0), lw_lesser(s->end_key - next, KEYS_AT_ONCE), s->problem->dim};
    lw_plan_lookahead(&ahead, &next_keys, 1, s->value_dims, columns, keys.count);
    lw_matrix value = as_float32(s->w, lw_from(s->value, keys.first, 0), keys.count, s->value_dims);
    lw_multiply(lw_block_from(s->values, 0, skipped), lw_transposed(value), lw_block_from(s->scores, 0, skipped),
                (lw_step){s->value_dims, columns, keys.count, .accumulate = !first}, &ahead);
}

static void finish(const state *s, const lw_attention_task *task) {
    lw_block rows = lw_row_major(s->w->rows, lw_round_up(s->value_dims, LW_LANES));
    for (int64_t v = 0; v < lw_vectors(s->columns); v++) {
        lw_range queries = {s->first_query + v * LW_LANES, lw_lesser(s->columns - v * LW_LANES, LW_LANES)};
        lw_copy(rows, lw_transposed(lw_floats((float *)lw_at(s->values, 0, v), LW_LANES)), LW_LANES, s->value_dims);
        lw_attended attended = {task->heads.first, queries, s->w->largest[v], s->w->total[v], rows};
        lw_finish_queries(s->problem, task, &attended);
    }
}

void lw_attend_many(const lw_attention_problem *a, const lw_attention_task *task, void *scratch) {
    workspace *w = scratch;
    const state s = {
        a, w,
        .query = lw_from(lw_matrix_at(&a->query, task->batch, task->heads.first), task->queries.first, 0),
        .key = task->key,
        .value = lw_from(task->value, 0, task->value_dims.first),
        .mask = lw_from(lw_matrix_at(&a->mask, task->batch, task->heads.first), task->queries.first, 0),
        .queries = lw_panels(w->queries, lw_lesser(a->dim, LW_MOST_DIMS)),
        .scores = lw_panels(w->scores, KEYS_AT_ONCE),
        .values = lw_panels(w->values, task->value_dims.count),
        .first_query = task->queries.first,
        .columns = task->queries.count,
        .value_dims = task->value_dims.count,
        .end_key = task->keys.first + task->keys.count,
    };
    if (a->dim <= LW_MOST_DIMS) pack_queries(&s, (lw_range){0, a->dim});
    for (int64_t v = 0; v < MOST_VECTORS; v++) w->largest[v] = lw_splat(-LW_INFINITY), w->total[v] = (lw_vf){0};

    for (int64_t key = task->keys.first; key < s.end_key; key += KEYS_AT_ONCE) {
        lw_range keys = {key, lw_lesser(s.end_key - key, KEYS_AT_ONCE)};
        int64_t skipped = a->causal ? lw_greater(key - s.first_query, 0) / LW_LANES : 0;
        bool first = key == task->keys.first;
        score(&s, keys, skipped);
        if (a->mask.data) add_mask(&s, keys, skipped);
        if (a->causal) hide_later_keys(&s, keys, skipped);
        for (int64_t v = skipped; v < lw_vectors(s.columns); v++) weigh(&s, keys.count, v, first);
        add_values(&s, keys, skipped, first);
    }
    finish(&s, task);
}

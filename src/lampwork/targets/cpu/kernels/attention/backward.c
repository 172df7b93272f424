/* The gradients of attention. A box of queries, one in each lane, walks its keys as it did in the forward pass:
 *
 *     weights[key][query]     = exp(key[key][dim] times queries[dim][query] - log_sum_exp[query])
 *     to_scores[key][query]   = weights * (value[key][dim] times grads[dim][query] - mean[query])
 *     grad_value[key][dim]   += weights[key][query] times grads[query][dim]
 *     grad_key[key][dim]     += to_scores[key][query] times queries[query][dim]
 *     grad_query[dim][query] += key[dim][key] times to_scores[key][query]
 *
 * A task owns its keys' gradients, so sums have one order and need no atomics. If there are too few heads for the
 * threads, tasks own stripes of one head's keys, and their parts of the queries' gradients are added up afterwards.
 */
#include "attention.h"

enum {
    MOST_DIMS = LW_MOST_DIMS_BACKWARD,
    TASKS_PER_THREAD = 4,
    LEAST_STRIPES_PER_SHARE = 2,
    FLOATS_CLEARED_AT_ONCE = 1 << 16,
    SCORES = (LW_KEYS_AT_ONCE + 1) * LW_MANY_QUERIES,
    PACKED = (MOST_DIMS + LW_LANES) * (LW_MANY_QUERIES + 1),
};

/* Beyond this, a log-sum-exp has lost bits that the weights need. With a mask of -3e38 it has lost them all. */
#define LARGEST_EXACT_SUM 16.0f
#define LARGEST_EXPONENT 64.0f

typedef struct {
    lw_vf offset[LW_QUERY_VECTORS], inverse[LW_QUERY_VECTORS], mean[LW_QUERY_VECTORS], own_grad[LW_QUERY_VECTORS];
    lw_sight sight;
    float weights[SCORES], to_scores[SCORES], to_scores_in_panels[SCORES], slopes[SCORES];
    float queries[2][PACKED], grads[2][PACKED], grad_query[PACKED];
    float keys[LW_KEYS_AT_ONCE * MOST_DIMS], rows[LW_KEYS_AT_ONCE * MOST_DIMS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* Some tokens as both kinds of right factor. */
typedef struct {
    lw_block by_dim, by_query; /* [dim][query] and [query][dim] */
} packed;

typedef struct {
    const lw_attention_backward_problem *problem;
    const lw_attention_problem *forward;
    const lw_attention_task *task;
    workspace *w;
    packed queries, grads;
    lw_block weights, to_scores, to_scores_in_panels, slopes;
    bool is_first; /* to write to its keys' gradients, which have not been cleared */
} state;

static int64_t query_number(const lw_attention_problem *a, const lw_attention_task *task, int64_t token) {
    return (task->queries.batch * a->queries + token) * a->heads + task->heads.first;
}

/* ---- A box of queries ---- */

static packed pack(const state *s, const lw_operand *operand, int64_t dim, float factor, float memory[2][PACKED]) {
    const int64_t columns = lw_count(&s->task->queries);
    lw_head head = {operand, s->task->heads.first, &s->task->queries};
    lw_matrix rows = lw_read_rows(head, (lw_range){0, columns}, (lw_range){0, dim}, s->w->rows);
    packed p = {lw_panels(memory[0], dim), lw_panels(memory[1], LW_MANY_QUERIES)};
    lw_copy(p.by_dim, lw_transposed(rows), dim, columns);
    lw_copy(p.by_query, rows, columns, dim);
    if (factor == 1) return p;
    for (int64_t v = 0; v < lw_vectors(columns); v++)
        for (int64_t d = 0; d < dim; d++) *lw_at(p.by_dim, d, v) *= factor;
    for (int64_t v = 0; v < lw_vectors(dim); v++)
        for (int64_t q = 0; q < columns; q++) *lw_at(p.by_query, q, v) *= factor;
    return p;
}

/* Reads what the forward pass left of each query. Returns whether that is exact enough. */
static bool recall(const state *s) {
    const lw_attention_problem *a = s->forward;
    const lw_tokens *queries = &s->task->queries;
    workspace *w = s->w;
    for (int64_t v = 0; v < LW_QUERY_VECTORS; v++)
        w->offset[v] = w->mean[v] = w->own_grad[v] = (lw_vf){0}, w->inverse[v] = lw_splat(1);
    bool is_exact = true;
    LW_FOR_STRETCHES(some, queries, ((lw_range){0, lw_count(queries)})) {
        for (int64_t i = 0, place = some.place; i < some.count; i++, place++) {
            const int64_t number = query_number(a, s->task, some.token + i * queries->steps[LW_LAST]);
            if (a->log_sum_exp[number] == -LW_INFINITY) continue;
            lw_vf products = {0};
            for (int64_t d = 0; d < a->value_dim; d += LW_LANES) {
                const void *output = lw_advance(a->output, a->query.type, number * a->value_dim + d);
                lw_vf some_of_it = lw_load(output, a->query.type, lw_lesser(a->value_dim - d, LW_LANES));
                products = lw_fma(some_of_it, *lw_at(s->grads.by_query, place, d / LW_LANES), products);
            }
            const float own_grad = s->problem->grad_log_sum_exp ? s->problem->grad_log_sum_exp[number] : 0;
            ((float *)w->offset)[place] = a->log_sum_exp[number];
            ((float *)w->own_grad)[place] = own_grad;
            ((float *)w->mean)[place] = lw_sum_lanes(products) - own_grad;
            is_exact &= __builtin_fabsf(a->log_sum_exp[number]) <= LARGEST_EXACT_SUM;
        }
    }
    return is_exact;
}

/* Keys, values or their gradients, for some of a task's keys. */
static lw_region region_of(const state *s, const lw_operand *operand, const lw_tokens *keys, lw_range places, int64_t dim) {
    return lw_region_of((lw_head){operand, s->task->key.head, keys}, places, (lw_range){0, dim});
}

static lw_operand as_operand(const lw_attention_problem *a, const float *grad, int64_t dim) {
    return (lw_operand){grad, LW_FLOAT32, {a->keys * a->key_heads * dim, dim, a->key_heads * dim, 1}};
}

/* Leaves the scores in `weights`, and the weights' gradients in `to_scores`. Returns the keys. */
static lw_matrix multiply(const state *s, const lw_tokens *keys, const lw_meeting *m) {
    const lw_attention_problem *a = s->forward;
    const int64_t v = m->vectors.first, head = s->task->key.head;
    const lw_operand grad_key = as_operand(a, s->problem->grad_key, a->dim);
    const lw_operand grad_value = as_operand(a, s->problem->grad_value, a->value_dim);
    const lw_region later[] = {region_of(s, &a->value, keys, m->keys, a->value_dim),
                               region_of(s, &grad_value, keys, m->keys, a->value_dim),
                               region_of(s, &grad_key, keys, m->keys, a->dim)};
    lw_lookahead ahead;

    lw_matrix key = lw_read_rows((lw_head){&a->key, head, keys}, m->keys, (lw_range){0, a->dim}, s->w->keys);
    lw_plan_lookahead(&ahead, later, 1, m->keys.count, m->columns, a->dim);
    lw_multiply(lw_block_from(s->weights, 0, v), key, lw_block_from(s->queries.by_dim, 0, v),
                (lw_step){m->keys.count, m->columns, a->dim, false}, &ahead);
    lw_adjust_scores(&s->w->sight, keys, m, s->weights, s->slopes);

    lw_matrix value = lw_read_rows((lw_head){&a->value, head, keys}, m->keys, (lw_range){0, a->value_dim}, s->w->rows);
    lw_plan_lookahead(&ahead, later + 1, 2, m->keys.count, m->columns, a->value_dim);
    lw_multiply(lw_block_from(s->to_scores, 0, v), value, lw_block_from(s->grads.by_dim, 0, v),
                (lw_step){m->keys.count, m->columns, a->value_dim, false}, &ahead);
    return key;
}

LW_INLINE lw_vf weight_of(lw_vf score, lw_vf offset) {
    return lw_softmax_weight(lw_at_most(score - offset, lw_splat(LARGEST_EXPONENT)));
}

/* Sums the weights again, so that whatever the log-sum-exp is out by divides away. */
static void renormalise(const state *s) {
    lw_vf totals[LW_QUERY_VECTORS] = {0}, means[LW_QUERY_VECTORS] = {0};
    for (int64_t block = 0; block < lw_key_blocks(&s->task->keys); block++) {
        const lw_meeting m = lw_meet(&s->w->sight, &s->task->keys, block);
        multiply(s, &s->task->keys, &m);
        for (int64_t v = m.vectors.first; v < lw_end(m.vectors); v++) {
            lw_vf total = {0}, mean = {0};
            for (int64_t k = 0; k < m.keys.count; k++) {
                lw_vf weight = weight_of(*lw_at(s->weights, k, v), s->w->offset[v]);
                total += weight, mean = lw_fma(weight, *lw_at(s->to_scores, k, v), mean);
            }
            totals[v] += total, means[v] += mean;
        }
    }
    for (int64_t v = 0; v < LW_QUERY_VECTORS; v++) {
        s->w->inverse[v] = lw_select(totals[v] == 0.0f, (lw_vf){0}, 1.0f / totals[v]);
        s->w->mean[v] = means[v] * s->w->inverse[v] - s->w->own_grad[v];
    }
}

/* ---- A block of keys ---- */

static void weigh(const state *s, const lw_meeting *m) {
    const lw_block weights = s->weights, to_scores = s->to_scores;
    for (int64_t v = m->vectors.first, keys = m->keys.count; v < lw_end(m->vectors); v++) {
        const lw_vf offset = s->w->offset[v], inverse = s->w->inverse[v], mean = s->w->mean[v];
        lw_vf *panel = lw_at(s->to_scores_in_panels, 0, v);
        for (int64_t k = 0; k < keys; k++) {
            lw_vf weight = *lw_at(weights, k, v) = weight_of(*lw_at(weights, k, v), offset) * inverse;
            panel[k] = *lw_at(to_scores, k, v) = weight * (*lw_at(to_scores, k, v) - mean);
        }
    }
}

static void write_grad_scores(const state *s, const lw_tokens *keys, const lw_meeting *m) {
    const lw_attention_problem *a = s->forward;
    const lw_tokens *queries = &s->task->queries;
    const int64_t head = queries->batch * a->heads + s->task->heads.first;
    const int64_t first_row = head * a->queries + queries->origin + queries->box[LW_LAST].first;
    float *corner = s->problem->grad_scores + first_row * a->keys + keys->origin + keys->box[LW_LAST].first;
    for (int64_t q = m->vectors.first * LW_LANES, end = q + m->columns; q < end; q++)
        for (int64_t k = 0; k < m->keys.count; k++)
            corner[q * a->keys + m->keys.first + k] = s->to_scores.data[k * s->to_scores.row_stride + q];
}

static void undo_cap(const state *s, const lw_meeting *m) {
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++)
        for (int64_t k = 0; k < m->keys.count; k++)
            *lw_at(s->to_scores_in_panels, k, v) = *lw_at(s->to_scores, k, v) *= *lw_at(s->slopes, k, v);
}

/* grad[key][dim] += left[key][query] times right[query][dim]. */
static void add_to_keys(const state *s, const lw_tokens *keys, const lw_meeting *m, float *grad, int64_t dim,
                        lw_block left, lw_block right) {
    const lw_attention_problem *a = s->forward;
    const int64_t first_query = m->vectors.first * LW_LANES, stride = a->key_heads * dim * keys->steps[LW_LAST];
    const lw_matrix factor = lw_floats(left.data + first_query, left.row_stride);
    const lw_block spare = lw_row_major(s->w->rows, lw_round_up(dim, LW_LANES));
    right = lw_block_from(right, first_query, 0);
    LW_FOR_STRETCHES(some, keys, m->keys) {
        float *to = grad + ((keys->batch * a->keys + some.token) * a->key_heads + s->task->key.head) * dim;
        const bool in_place = some.count == m->keys.count && dim % LW_LANES == 0 && (uintptr_t)to % sizeof(lw_vf) == 0;
        if (some.place == 0)
            lw_multiply(in_place ? lw_row_major(to, stride) : spare, factor, right,
                        (lw_step){m->keys.count, dim, m->columns, in_place && !s->is_first}, NULL);
        for (int64_t k = 0; !in_place && k < some.count; k++, to += stride) {
            const lw_vf *from = lw_at(spare, some.place + k, 0);
            for (int64_t d = 0, n; (n = lw_lesser(dim - d, LW_LANES)) > 0; d += LW_LANES)
                lw_store_f32(to + d, s->is_first ? *from++ : lw_load_f32(to + d, n) + *from++, n);
        }
    }
}

static void walk_keys(const state *s, const lw_tokens *keys, lw_block grad_query) {
    const lw_attention_problem *a = s->forward;
    for (int64_t block = 0; block < lw_key_blocks(keys); block++) {
        const lw_meeting m = lw_meet(&s->w->sight, keys, block);
        lw_matrix key = multiply(s, keys, &m);
        weigh(s, &m);
        if (s->problem->grad_scores) write_grad_scores(s, keys, &m);
        if (a->softcap) undo_cap(s, &m);
        add_to_keys(s, keys, &m, s->problem->grad_value, a->value_dim, s->weights, s->grads.by_query);
        add_to_keys(s, keys, &m, s->problem->grad_key, a->dim, s->to_scores, s->queries.by_query);
        if (m.vectors.count > 1 && key.row_stride > lw_round_up(a->dim, LW_LANES)) { /* or they crowd a few cache sets */
            lw_block compact = lw_row_major(s->w->keys, lw_round_up(a->dim, LW_LANES));
            lw_copy(compact, key, m.keys.count, a->dim);
            key = lw_floats(compact.data, compact.row_stride);
        }
        const lw_region next = region_of(s, &a->key, keys, lw_next_keys(keys, &m), a->dim);
        lw_lookahead ahead;
        lw_plan_lookahead(&ahead, &next, 1, a->dim, m.columns, m.keys.count);
        lw_multiply(lw_block_from(grad_query, 0, m.vectors.first), lw_transposed(key),
                    lw_block_from(s->to_scores_in_panels, 0, m.vectors.first),
                    (lw_step){a->dim, m.columns, m.keys.count, true}, &ahead);
    }
}

/* ---- Sharing the work ---- */

static bool each_query_sees_every_key(const lw_attention_problem *a) {
    return a->heads * a->queries > 0 && !(a->before || a->after || a->query_offsets || a->key_lengths || lw_has_grid(a));
}

typedef struct {
    lw_tiling tiling;
    int64_t owners, boxes; /* key heads over the batch, and the boxes of all the query heads of one */
    int axis;              /* that stripes cut */
    int64_t stripe, shares;
    int64_t boxes_at_once, part_floats;
} plan;

static plan make_plan(const lw_attention_problem *a, int threads) {
    plan p = {lw_tile_queries(a), a->batch * a->key_heads, .axis = LW_LAST, LW_KEYS_AT_ONCE, .shares = 1};
    p.boxes_at_once = p.boxes = p.tiling.boxes * (a->heads / a->key_heads);
    p.part_floats = (a->dim + 1) * lw_lesser(lw_round_up(a->queries, LW_LANES), LW_MANY_QUERIES);
    int64_t length = a->keys;
    if (lw_has_grid(a)) {
        for (p.axis = 0; p.axis < LW_LAST && a->grid[p.axis].size == 1;) p.axis++;
        length = a->grid[p.axis].size;
        if (p.axis < LW_LAST) p.stripe = 2 * (a->grid[p.axis].window + p.tiling.sides[p.axis]);
    } else if (a->before && a->after) {
        p.stripe *= lw_parts(lw_lesser(a->before, length) + lw_lesser(a->after, length) + 1, p.stripe);
    }
    const int64_t room = LW_SHARED_BYTES / sizeof(float) / p.part_floats / p.owners;
    const int64_t most = lw_lesser(length / p.stripe / LEAST_STRIPES_PER_SHARE, room);
    while (p.shares < most && p.owners * p.shares % threads && p.owners * p.shares < TASKS_PER_THREAD * threads)
        p.shares++;
    if (each_query_sees_every_key(a)) {
        /* A few queries do little but read. So that they read in order, all the heads take one share before the next. */
        if (p.boxes == 1 && lw_heads_are_side_by_side(a)) p.shares = lw_greater(p.shares, most);
        p.stripe = lw_round_up(lw_parts(lw_greater(length, 1), p.shares), LW_TILE_ROWS);
    }
    if (p.shares > 1) p.boxes_at_once = room / p.shares;
    return p;
}

static bool find(const lw_attention_problem *a, const plan *p, int64_t owner, int64_t box, lw_attention_task *task) {
    const int64_t key_head = owner % a->key_heads;
    task->heads = (lw_range){key_head * (a->heads / a->key_heads) + box / p->tiling.boxes, 1};
    return lw_find_box(a, &p->tiling, owner / a->key_heads, key_head, box % p->tiling.boxes, task);
}

/* One box of queries against the keys of one share. `memory` gets that part of their gradient. */
static void differentiate(const lw_attention_backward_problem *b, const plan *p, const lw_attention_task *task,
                          int64_t box, int64_t share, workspace *w, float *memory) {
    const lw_attention_problem *a = &b->forward;
    const lw_block grad_query = lw_panels(memory, a->dim);
    __builtin_memset(memory, 0, lw_vectors(lw_count(&task->queries)) * grad_query.vector_stride * sizeof(float));

    /* Each sequence starts its stripes with another share, so that short ones are spread too. */
    const lw_range all = task->keys.box[p->axis];
    const int64_t width = p->shares > 1 ? p->stripe : lw_end(all) + 1;
    int64_t stripe = all.first / width;
    while ((stripe + task->sequence) % p->shares != share) stripe++;
    if (lw_count(&task->keys) == 0 || stripe * width >= lw_end(all)) return;

    state s = {
        b, a, task, w,
        .weights = lw_row_major(w->weights, LW_MANY_QUERIES),
        .to_scores = lw_row_major(w->to_scores, LW_MANY_QUERIES),
        .to_scores_in_panels = lw_panels(w->to_scores_in_panels, LW_KEYS_AT_ONCE),
        .slopes = lw_panels(w->slopes, LW_KEYS_AT_ONCE),
        .is_first = box == 0 && each_query_sees_every_key(a),
    };
    s.queries = pack(&s, &a->query, a->dim, a->scale, w->queries);
    s.grads = pack(&s, &b->grad_output, a->value_dim, 1, w->grads);
    lw_look(&w->sight, a, task);
    if (!recall(&s)) renormalise(&s);
    for (lw_tokens keys = task->keys; stripe * width < lw_end(all); stripe += p->shares) {
        const int64_t first = lw_greater(stripe * width, all.first);
        keys.box[p->axis] = (lw_range){first, lw_lesser((stripe + 1) * width, lw_end(all)) - first};
        walk_keys(&s, &keys, grad_query);
    }
}

/* Adds up the parts of a box's gradient, which lie one after another, and writes it. */
static void write_grad_query(const lw_attention_backward_problem *b, const plan *p, const lw_attention_task *task,
                             float *parts, workspace *w) {
    const lw_attention_problem *a = &b->forward;
    const int64_t columns = lw_count(&task->queries), step = task->queries.steps[LW_LAST] * a->heads * a->dim;
    const lw_block rows = lw_row_major(w->rows, lw_round_up(a->dim, LW_LANES));
    for (int64_t v = 0; v < lw_vectors(columns); v++) {
        lw_vf *sums = lw_at(lw_panels(parts, a->dim), 0, v);
        for (int64_t share = 1; share < p->shares; share++)
            for (int64_t d = 0; d < a->dim; d++) sums[d] += sums[share * p->part_floats / LW_LANES + d];
        lw_copy(lw_block_from(rows, v * LW_LANES, 0), lw_transposed(lw_floats((float *)sums, LW_LANES)), LW_LANES, a->dim);
    }
    LW_FOR_STRETCHES(some, &task->queries, ((lw_range){0, columns})) {
        float *to = b->grad_query + query_number(a, task, some.token) * a->dim;
        for (int64_t i = 0; i < some.count; i++, to += step) {
            const lw_vf *from = lw_at(rows, some.place + i, 0);
            for (int64_t d = 0, n; (n = lw_lesser(a->dim - d, LW_LANES)) > 0; d += LW_LANES)
                lw_store_f32(to + d, *from++ * a->scale, n);
        }
    }
}

static void clear(lw_thread *thread, float *memory, int64_t floats) {
    LW_FOR_TASKS(task, thread, memory ? lw_parts(floats, FLOATS_CLEARED_AT_ONCE) : 0) {
        const int64_t first = task * FLOATS_CLEARED_AT_ONCE;
        __builtin_memset(memory + first, 0, lw_lesser(floats - first, FLOATS_CLEARED_AT_ONCE) * sizeof(float));
    }
}

void lw_attention_backward(lw_thread *thread, const lw_attention_backward_problem *b) {
    const lw_attention_problem *a = &b->forward;
    const int64_t uncovered = each_query_sees_every_key(a) ? 0 : a->batch * a->keys * a->key_heads;
    clear(thread, b->grad_key, uncovered * a->dim);
    clear(thread, b->grad_value, uncovered * a->value_dim);
    clear(thread, b->grad_scores, a->batch * a->heads * a->queries * a->keys);
    if (a->batch * a->heads * a->queries == 0) return;

    const plan p = make_plan(a, thread->count);
    workspace *w = thread->scratch;
    lw_attention_task task;
    for (int64_t first = 0; first < p.boxes; first += p.boxes_at_once) {
        const int64_t boxes = lw_lesser(p.boxes - first, p.boxes_at_once);
        lw_barrier(thread);
        LW_FOR_TASKS(number, thread, p.owners * p.shares) {
            const int64_t owner = number % p.owners, share = number / p.owners;
            for (int64_t box = 0; box < boxes; box++) {
                if (!find(a, &p, owner, first + box, &task)) continue;
                const int64_t part = ((owner * boxes + box) * p.shares + share) * p.part_floats;
                float *memory = p.shares > 1 ? (float *)thread->shared + part : w->grad_query;
                differentiate(b, &p, &task, first + box, share, w, memory);
                if (p.shares == 1) write_grad_query(b, &p, &task, w->grad_query, w);
            }
        }
        if (p.shares == 1) return;
        lw_barrier(thread);
        LW_FOR_TASKS(number, thread, p.owners * boxes)
            if (find(a, &p, number / boxes, first + number % boxes, &task))
                write_grad_query(b, &p, &task, (float *)thread->shared + number * p.shares * p.part_floats, w);
    }
}

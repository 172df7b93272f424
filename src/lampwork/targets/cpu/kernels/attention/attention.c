/* Attention: chooses a form, shares the work among the team, and writes the results. */
#include "attention.h"

enum {
    MOST_FEW_QUERIES = LW_LANES * 3 / 8, /* of one head, for the form that does not put them in a vector */
    LEAST_KEYS_PER_SHARE = 256,
    TASKS_PER_THREAD = 4,
    LEAST_USES_OF_A_COPY = 12,
    LEAST_QUERIES_TO_ROUND = 96, /* that read one head's keys */
    COPIED_FLOATS = (LW_SCRATCH_BYTES - LW_ATTENTION_SCRATCH_BYTES) / sizeof(float),
    PARTIAL_HEADER = 2, /* the largest score and the total weight come before the values */
};

/* Writes one lane of `attended`. A query's number counts through the batch, the tokens and the heads. */
static void write_output(const lw_attention_problem *a, int64_t number, lw_range dims, const lw_attended *attended,
                         int64_t lane) {
    const lw_type type = a->query.type;
    void *output = (void *)lw_advance(a->output, type, number * a->value_dim + dims.first);
    const lw_vf *values = lw_at(attended->values, lane, 0);
    const float total = attended->total[lane], inverse = 1 / total;
    const lw_vi sees = lw_splat_mask(total != 0);
    for (int64_t d = 0; d < dims.count; d += LW_LANES) {
        int64_t n = lw_lesser(dims.count - d, LW_LANES);
        lw_vf v = (lw_vf)(sees & (lw_vi)(*values++ * inverse));
        if (type == LW_FLOAT32) lw_store_f32((float *)output + d, v, n);
        else lw_write_16((uint16_t *)output + d, type == LW_FLOAT16 ? lw_narrow_f16(v) : lw_narrow_bf16(v), n);
    }
    if (a->log_sum_exp && dims.first == 0) a->log_sum_exp[number] = attended->largest[lane] + __builtin_logf(total);
}

static void write_partial(const lw_attention_problem *a, float *partial, const lw_attended *attended, int64_t lane) {
    partial[0] = attended->largest[lane], partial[1] = attended->total[lane];
    __builtin_memcpy(partial + PARTIAL_HEADER, lw_at(attended->values, lane, 0), a->value_dim * sizeof(float));
}

void lw_finish_queries(const lw_attention_problem *a, const lw_attention_task *task, const lw_attended *attended) {
    const lw_tokens *queries = &task->queries;
    LW_FOR_STRETCHES(s, queries, attended->places) {
        int64_t number = (queries->batch * a->queries + s.token) * a->heads + attended->head;
        for (int64_t lane = s.place; lane < s.place + s.count; lane++, number += queries->steps[LW_LAST] * a->heads) {
            if (!task->partials) write_output(a, number, task->value_dims, attended, lane);
            else write_partial(a, task->partials + number * (PARTIAL_HEADER + a->value_dim), attended, lane);
        }
    }
}

/* Combines what each share of the keys gave for one query. */
static void merge_partials(const lw_attention_problem *a, int64_t query, const float *partials, int64_t stride,
                           int64_t shares, lw_vf *values) {
    partials += query * (PARTIAL_HEADER + a->value_dim);
    lw_attended merged = {.largest = lw_splat(-LW_INFINITY), .values = lw_row_major((float *)values, 0)};
    for (int64_t s = 0; s < shares; s++) merged.largest = lw_at_least(merged.largest, lw_splat(partials[s * stride]));
    for (int64_t v = 0; v < lw_vectors(a->value_dim); v++) values[v] = (lw_vf){0};
    for (int64_t s = 0; s < shares; s++, partials += stride) {
        lw_vf weight = lw_softmax_weight(partials[0] - lw_score_offset(merged.largest));
        merged.total += weight * partials[1];
        for (int64_t d = 0; d < a->value_dim; d += LW_LANES) {
            int64_t n = lw_lesser(a->value_dim - d, LW_LANES);
            values[d / LW_LANES] += weight * lw_load_f32(partials + PARTIAL_HEADER + d, n);
        }
    }
    write_output(a, query, (lw_range){0, a->value_dim}, &merged, 0);
}

typedef struct {
    lw_tiling tiling;
    bool copies_heads, rounds_heads;
    int64_t heads_at_once, value_blocks, key_shares;
    int64_t partial_floats; /* for each share of the keys */
} plan;

static int64_t count_tasks(const lw_attention_problem *a, const plan *p) {
    return a->batch * lw_parts(a->heads, p->heads_at_once) * p->tiling.boxes * p->value_blocks * p->key_shares;
}

static bool has_float_rows(const lw_operand *operand) { return operand->type == LW_FLOAT32 && operand->strides[3] == 1; }
static bool is_compact(const lw_operand *operand, int64_t dim) { return has_float_rows(operand) && operand->strides[2] == dim; }

static bool are_few(const lw_attention_problem *a, int64_t queries) {
    bool rows_are_contiguous = a->key.strides[3] == 1 && a->value.strides[3] == 1;
    return queries <= MOST_FEW_QUERIES && a->dim <= LW_MOST_DIMS && rows_are_contiguous && !lw_has_grid(a);
}

/* How many heads a task takes for a few queries: part of a group that shares its keys, or whole groups. */
static int64_t heads_for_few(const lw_attention_problem *a, int64_t queries) {
    const int64_t group = a->heads / a->key_heads, most = LW_FEW_QUERIES / queries;
    if (most >= group && lw_heads_are_side_by_side(a))
        return group * lw_parts(a->key_heads, lw_parts(a->key_heads, most / group));
    int64_t heads = lw_lesser(most, group);
    while (group % heads) heads--;
    return heads;
}

/* In a packed batch that is mostly decoding, most tasks leave their work to another. */
static int64_t count_busy_tasks(const lw_attention_problem *a, const plan *p) {
    if (!a->query_offsets || !are_few(a, a->queries / (a->sequences + 1))) return count_tasks(a, p);
    return lw_greater(a->sequences, 1) * lw_parts(a->heads, heads_for_few(a, 1)) * p->key_shares;
}

static plan make_plan(const lw_attention_problem *a, int threads) {
    const int64_t group = a->heads / a->key_heads;
    const bool few = are_few(a, a->queries), in_rows = !lw_has_grid(a) && !a->query_offsets;
    plan p = {
        .tiling = lw_tile_queries(a),
        .heads_at_once = few ? heads_for_few(a, a->queries) : 1,
        .value_blocks = lw_greater(lw_parts(a->value_dim, LW_MOST_DIMS), 1),
        .key_shares = 1,
        .partial_floats = a->batch * a->heads * a->queries * (PARTIAL_HEADER + a->value_dim),
    };

    /* Tasks that are few must divide evenly among the threads. Split the keys if they are many, or else the queries. */
    int64_t keys = a->before ? lw_lesser(a->before, a->keys) : a->keys;
    int64_t most_shares = lw_lesser(keys / LEAST_KEYS_PER_SHARE, LW_SHARED_BYTES / sizeof(float) / p.partial_floats);
    if (p.value_blocks > 1 || lw_has_grid(a)) most_shares = 1;
    for (int64_t tasks; (tasks = count_busy_tasks(a, &p)) < TASKS_PER_THREAD * threads && threads > 1;) {
        if (in_rows && tasks % threads == 0) break; /* packed tasks are of any size */
        if (p.key_shares < most_shares) p.key_shares++;
        else if (p.heads_at_once > group) p.heads_at_once -= group;
        else if (in_rows && p.tiling.boxes < lw_vectors(a->queries)) p.tiling.boxes++;
        else break;
    }

    int64_t head_floats = a->keys * (lw_round_up(a->dim, LW_LANES) + lw_round_up(a->value_dim, LW_LANES));
    bool compact = is_compact(&a->key, a->dim) && is_compact(&a->value, a->value_dim);
    p.copies_heads = in_rows && !a->key_lengths && !few && !compact && p.key_shares == 1 &&
                     group * p.tiling.boxes >= LEAST_USES_OF_A_COPY && head_floats <= COPIED_FLOATS;

    /* Values are paired from the first key on, so each box must start there. */
    const bool starts_at_first_key = in_rows && !a->key_lengths && !a->before && p.key_shares == 1;
    p.rounds_heads = a->may_round && starts_at_first_key && !few && group * a->queries >= LEAST_QUERIES_TO_ROUND &&
                     lw_greater(a->dim, a->value_dim) <= LW_MOST_DIMS && has_float_rows(&a->key) && has_float_rows(&a->value);
    return p;
}

/* Returns whether it has anything to do. */
static bool describe_task(const lw_attention_problem *a, const plan *p, int64_t number, float *shared,
                          lw_attention_task *task) {
    const int64_t group = a->heads / a->key_heads, share = lw_take_digit(&number, p->key_shares);
    task->partials = p->key_shares > 1 ? shared + share * p->partial_floats : NULL;
    task->value_dims = lw_share(a->value_dim, LW_LANES, lw_take_digit(&number, p->value_blocks), p->value_blocks);
    const int64_t box = lw_take_digit(&number, p->tiling.boxes);
    const int64_t head = lw_take_digit(&number, lw_parts(a->heads, p->heads_at_once)) * p->heads_at_once;
    if (!lw_find_box(a, &p->tiling, number, head / group, box, task)) return false;

    /* A short sequence among long ones has a task for each head, and a few of those do the work of all. */
    const int64_t queries = task->queries.sizes[LW_LAST];
    const int64_t heads = are_few(a, queries) && !are_few(a, a->queries) ? heads_for_few(a, queries) : p->heads_at_once;
    if (head % heads) return false;
    task->heads = (lw_range){head, lw_lesser(heads, a->heads - head)};
    lw_range *keys = task->keys.box + LW_LAST, some = lw_share(keys->count, LW_LANES, share, p->key_shares);
    *keys = (lw_range){keys->first + some.first, some.count};
    return true;
}

/* Where heads lie side by side, one head's keys fall into only a few of the caches' sets. A compact copy does not. */
static lw_operand compact_copy(lw_head head, int64_t keys, int64_t dim, float *memory) {
    const int64_t stride = lw_round_up(dim, LW_LANES);
    lw_copy(lw_row_major(memory, stride), lw_matrix_at(head.operand, head.tokens->batch, head.head), keys, dim);
    return (lw_operand){memory, LW_FLOAT32, {0, 0, stride, 1}};
}

/* What a thread has made of the head that it is at. */
typedef struct {
    int64_t head;
    bool is_rounded;
    lw_rounded_head rounded;
    lw_operand key, value;
} head_copy;

static void use_copy(const lw_attention_problem *a, const plan *p, head_copy *copy, float *memory, lw_attention_task *task) {
    const int64_t head = task->keys.batch * a->key_heads + task->key.head;
    if (head != copy->head) {
        copy->head = head;
        copy->is_rounded = LW_CAN_ROUND && p->rounds_heads && lw_round_head(a, task, memory, COPIED_FLOATS, &copy->rounded);
        if (p->copies_heads && !copy->is_rounded) {
            copy->key = compact_copy(task->key, a->keys, a->dim, memory);
            copy->value = compact_copy(task->value, a->keys, a->value_dim, memory + a->keys * copy->key.strides[2]);
        }
    }
    task->rounded = copy->is_rounded ? &copy->rounded : NULL;
    if (p->copies_heads && !copy->is_rounded) task->key.operand = &copy->key, task->value.operand = &copy->value;
}

void lw_attention_with(lw_thread *thread, const lw_attention_problem *a, const lw_arithmetic *pairs) {
    int64_t queries = a->batch * a->heads * a->queries;
    if (queries == 0) return;
    const plan p = make_plan(a, thread->count);
    if (p.key_shares > 1) lw_barrier(thread);
    head_copy copy = {.head = -1};
    LW_FOR_TASKS(number, thread, count_tasks(a, &p)) {
        lw_attention_task task = {.pairs = pairs};
        if (!describe_task(a, &p, number, thread->shared, &task)) continue;
        if (!pairs) use_copy(a, &p, &copy, (float *)((char *)thread->scratch + LW_ATTENTION_SCRATCH_BYTES), &task);
        (are_few(a, task.queries.sizes[LW_LAST]) ? lw_attend_few : lw_attend_many)(a, &task, thread->scratch);
    }
    if (p.key_shares == 1) return;

    lw_barrier(thread);
    int64_t parts = lw_lesser(lw_parts(queries, LW_FEW_QUERIES), thread->count);
    LW_FOR_TASKS(part, thread, parts) {
        lw_range some = lw_share(queries, 1, part, parts);
        for (int64_t query = some.first; query < some.first + some.count; query++)
            merge_partials(a, query, thread->shared, p.partial_floats, p.key_shares, thread->scratch);
    }
}

void lw_attention(lw_thread *thread, const lw_attention_problem *a) { lw_attention_with(thread, a, NULL); }

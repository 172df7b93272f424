/* Attention: chooses a form, shares the work among the team, and writes the results. */
#include "attention.h"

enum {
    MOST_FEW_QUERIES = LW_LANES * 3 / 8, /* of one head, for the form that does not put them in a vector */
    LEAST_KEYS_PER_SHARE = 256,
    TASKS_PER_THREAD = 4,
    LEAST_USES_OF_A_COPY = 12,
    COPIED_FLOATS = (LW_SCRATCH_BYTES - LW_ATTENTION_SCRATCH_BYTES) / sizeof(float),
    PARTIAL_HEADER = 2, /* the largest score and the total weight come before the values */
};

/* Writes the results of `attended`, whose first query has the given number. */
static void write_output(const lw_attention_problem *a, int64_t number, lw_range dims, const lw_attended *attended) {
    const lw_type type = a->query.type;
    const lw_vf inverses = 1 / attended->total;
    for (int64_t i = 0; i < attended->queries.count; i++, number += a->heads) {
        void *output = (void *)lw_advance(a->output, type, number * a->value_dim + dims.first);
        const lw_vf *values = lw_at(attended->values, i, 0);
        const lw_vi sees = lw_splat_mask(attended->total[i] != 0);
        for (int64_t d = 0; d < dims.count; d += LW_LANES) {
            int64_t n = lw_lesser(dims.count - d, LW_LANES);
            lw_vf v = (lw_vf)(sees & (lw_vi)(*values++ * inverses[i]));
            if (type == LW_FLOAT32) lw_store_f32((float *)output + d, v, n);
            else lw_write_16((uint16_t *)output + d, type == LW_FLOAT16 ? lw_narrow_f16(v) : lw_narrow_bf16(v), n);
        }
        /* As in torch, a query that sees nothing gets 0, so that a backward pass finds weights of 0 rather than NaN. */
        if (a->log_sum_exp && dims.first == 0)
            a->log_sum_exp[number] = sees[0] ? attended->largest[i] + __builtin_logf(attended->total[i]) : 0;
    }
}

void lw_finish_queries(const lw_attention_problem *a, const lw_attention_task *task, const lw_attended *attended) {
    int64_t number = (task->batch * a->queries + attended->queries.first) * a->heads + attended->head;
    if (!task->partials) return write_output(a, number, task->value_dims, attended);
    for (int64_t i = 0; i < attended->queries.count; i++, number += a->heads) {
        float *partial = task->partials + number * (PARTIAL_HEADER + a->value_dim);
        partial[0] = attended->largest[i], partial[1] = attended->total[i];
        __builtin_memcpy(partial + PARTIAL_HEADER, lw_at(attended->values, i, 0), a->value_dim * sizeof(float));
    }
}

/* Combines what each share of the keys gave for one query. */
static void merge_partials(const lw_attention_problem *a, int64_t query, const float *partials, int64_t stride,
                           int64_t shares, lw_vf *values) {
    partials += query * (PARTIAL_HEADER + a->value_dim);
    lw_attended merged = {.queries = {0, 1}, lw_splat(-LW_INFINITY), .values = lw_row_major((float *)values, 0)};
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
    write_output(a, query, (lw_range){0, a->value_dim}, &merged);
}

typedef struct {
    bool few, copies_heads;
    int64_t head_blocks, query_blocks, value_blocks, key_shares; /* the heads are those of one key head */
    int64_t partial_floats;                                      /* for each share of the keys */
} plan;

static int64_t count_tasks(const lw_attention_problem *a, const plan *p) {
    return a->batch * a->key_heads * p->head_blocks * p->query_blocks * p->value_blocks * p->key_shares;
}

static bool is_compact(const lw_operand *operand, int64_t dim) {
    return operand->type == LW_FLOAT32 && operand->strides[2] == dim && operand->strides[3] == 1;
}

static plan make_plan(const lw_attention_problem *a, int threads) {
    int64_t group = a->heads / a->key_heads;
    bool rows_are_contiguous = a->key.strides[3] == 1 && a->value.strides[3] == 1;
    plan p = {
        .few = a->queries <= MOST_FEW_QUERIES && a->dim <= LW_MOST_DIMS && rows_are_contiguous,
        .head_blocks = group,
        .query_blocks = lw_parts(a->queries, LW_MANY_QUERIES),
        .value_blocks = lw_greater(lw_parts(a->value_dim, LW_MOST_DIMS), 1),
        .key_shares = 1,
        .partial_floats = a->batch * a->heads * a->queries * (PARTIAL_HEADER + a->value_dim),
    };
    if (p.few) p.head_blocks = lw_parts(group, LW_FEW_QUERIES / a->queries);

    /* Tasks that are few must divide evenly among the threads. Split the keys if they are many, or else the queries. */
    int64_t most_shares = lw_lesser(a->keys / LEAST_KEYS_PER_SHARE, LW_SHARED_BYTES / sizeof(float) / p.partial_floats);
    if (p.value_blocks > 1 || a->causal) most_shares = 1;
    for (int64_t tasks; (tasks = count_tasks(a, &p)) % threads && tasks < TASKS_PER_THREAD * threads;) {
        if (p.key_shares < most_shares) p.key_shares++;
        else if (p.query_blocks < lw_vectors(a->queries)) p.query_blocks++;
        else break;
    }

    int64_t head_floats = a->keys * (lw_round_up(a->dim, LW_LANES) + lw_round_up(a->value_dim, LW_LANES));
    bool compact = is_compact(&a->key, a->dim) && is_compact(&a->value, a->value_dim);
    p.copies_heads = !p.few && p.key_shares == 1 && p.head_blocks * p.query_blocks >= LEAST_USES_OF_A_COPY &&
                     head_floats <= COPIED_FLOATS && !compact;
    return p;
}

static lw_attention_task describe_task(const lw_attention_problem *a, const plan *p, int64_t number, float *shared) {
    int64_t group = a->heads / a->key_heads, share = lw_take_digit(&number, p->key_shares);
    lw_attention_task task = {.partials = p->key_shares > 1 ? shared + share * p->partial_floats : NULL};
    task.keys = lw_share(a->keys, LW_LANES, share, p->key_shares);
    task.value_dims = lw_share(a->value_dim, LW_LANES, lw_take_digit(&number, p->value_blocks), p->value_blocks);
    int64_t query_block = lw_take_digit(&number, p->query_blocks);
    /* Causal blocks grow in cost, so alternate them from the two ends: any run of tasks then costs about the same. */
    if (a->causal) query_block = query_block % 2 ? query_block / 2 : p->query_blocks - 1 - query_block / 2;
    task.queries = lw_share(a->queries, LW_LANES, query_block, p->query_blocks);
    task.heads = lw_share(group, 1, lw_take_digit(&number, p->head_blocks), p->head_blocks);
    int64_t key_head = lw_take_digit(&number, a->key_heads);
    task.heads.first += key_head * group;
    task.batch = number;
    task.key = lw_matrix_at(&a->key, task.batch, key_head), task.value = lw_matrix_at(&a->value, task.batch, key_head);
    if (a->causal) task.keys.count = lw_lesser(a->keys, task.queries.first + task.queries.count);
    return task;
}

/* Where heads lie side by side, one head's keys fall into only a few of the caches' sets. A compact copy does not. */
static void use_copy(const lw_attention_problem *a, lw_attention_task *task, float *memory, bool copied) {
    lw_block key = lw_row_major(memory, lw_round_up(a->dim, LW_LANES));
    lw_block value = lw_row_major(memory + a->keys * key.row_stride, lw_round_up(a->value_dim, LW_LANES));
    if (!copied) lw_copy(key, task->key, a->keys, a->dim), lw_copy(value, task->value, a->keys, a->value_dim);
    task->key = lw_floats(key.data, key.row_stride), task->value = lw_floats(value.data, value.row_stride);
}

void lw_attention(lw_thread *thread, const lw_attention_problem *a) {
    int64_t queries = a->batch * a->heads * a->queries;
    if (queries == 0) return;
    const plan p = make_plan(a, thread->count);
    if (p.key_shares > 1) lw_barrier(thread);
    int64_t copied_head = -1;
    LW_FOR_TASKS(number, thread, count_tasks(a, &p)) {
        lw_attention_task task = describe_task(a, &p, number, thread->shared);
        if (p.copies_heads) {
            int64_t head = number / (p.head_blocks * p.query_blocks * p.value_blocks);
            use_copy(a, &task, (float *)((char *)thread->scratch + LW_ATTENTION_SCRATCH_BYTES), head == copied_head);
            copied_head = head;
        }
        (p.few ? lw_attend_few : lw_attend_many)(a, &task, thread->scratch);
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

/* Attention over pages, with one order of arithmetic for every batch.
 *
 * A row is one query of one head. The keys are cut at fixed places into blocks. Each block gives a row a softmax of its
 * own, and those are merged from the first to the last. Every sum is one chain of multiply-adds, in which a key that
 * the row does not see adds zero. So it makes no difference which rows share a tile, or which thread takes a block.
 */
#include "pages.h"
#include "tile.h"
#include "vector_math.h"

enum {
    BLOCK_PAGES = 8,
    BLOCK = BLOCK_PAGES * LW_PAGE,
    PAGE_VECTORS = LW_PAGE / LW_LANES,
    STRIP = 6,                               /* rows whose sums are in registers together, */
    VECTORS = LW_TILE_VECTORS > 2 ? 4 : 2,   /* and the vectors of each */
    TILE = 8 * STRIP,                        /* rows of a task, which read a block from cache in turn */
    SPARE = VECTORS * LW_LANES,              /* after a row, since the sums are stored in whole groups of vectors */
    TASKS_PER_THREAD = 4,
};

/* The softmax of one row over some keys. Its values follow it, and are not yet divided by the total. */
typedef struct {
    _Alignas(LW_CACHE_LINE) float largest;
    float total;
    bool has_keys;
} softmax;

typedef lw_paged_attention_problem problem;

LW_INLINE int64_t softmax_bytes(const problem *p) {
    return sizeof(softmax) + sizeof(float) * lw_round_up(p->value_dim, SPARE);
}
LW_INLINE softmax *softmax_at(const problem *p, void *first, int64_t n) {
    return (softmax *)((char *)first + n * softmax_bytes(p));
}
LW_INLINE lw_vf *values_of(const softmax *s) { return (lw_vf *)(s + 1); }

typedef struct {
    float queries[TILE * LW_LARGEST_PAGED_DIM], scores[STRIP * BLOCK];
    softmax latest[STRIP * (1 + LW_LARGEST_PAGED_DIM / 16)], merged[TILE * (1 + LW_LARGEST_PAGED_DIM / 16)];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* Some rows of one sequence that share a head of keys. Rows count through the heads of that group, then the queries. */
typedef struct {
    int64_t sequence, key_head, first_query, queries;
    lw_range rows;
} tile;

static lw_range seen_by(const problem *p, const tile *t, int64_t row) {
    const int64_t length = p->lengths[t->sequence];
    if (!p->is_causal) return (lw_range){0, length};
    const int64_t end = length - t->queries + (t->rows.first + row) / (p->heads / p->key_heads) + 1;
    const int64_t count = p->window ? lw_lesser(p->window, end) : end;
    return (lw_range){end - count, count};
}

/* The part of a block that any of some consecutive rows see, counted from the block's start. */
static lw_range seen_in(const problem *p, const tile *t, lw_range rows, int64_t block) {
    const lw_range last = seen_by(p, t, rows.first + rows.count - 1);
    const int64_t first = lw_greater((rows.count > 1 ? seen_by(p, t, rows.first) : last).first - block * BLOCK, 0);
    return (lw_range){first, lw_lesser(last.first + last.count - block * BLOCK, BLOCK) - first};
}

/* ---- The two products ---- */

/* What both multiply by: `count` segments, each of which has a pointer for each vector of the sums. */
typedef struct {
    const char *vectors[BLOCK_PAGES][VECTORS];
    const char *ahead[BLOCK_PAGES][VECTORS]; /* what to prefetch in step with each */
    int64_t count, depth, last_depth, stride;
} segments;

/* sums[r][c] = the sum over k of left[r][k] * right[k][c]. */
LW_INLINE void multiply_rows(lw_type type, const int rows, float *sums, int64_t sums_stride, const float *left,
                             int64_t left_stride, const segments *right) {
    lw_vf held[STRIP][VECTORS];
    LW_UNROLL for (int r = 0; r < rows; r++) LW_UNROLL for (int c = 0; c < VECTORS; c++) held[r][c] = lw_fresh_zero();
    const int64_t step = right->stride * lw_bytes(type);
    for (int64_t s = 0; s < right->count; s++) {
        const char *const *from = right->vectors[s], *const *ahead = right->ahead[s];
        const int64_t end = step * (s + 1 < right->count ? right->depth : right->last_depth);
        for (int64_t at = 0; at < end; at += step, left++) {
            lw_vf loaded[VECTORS];
            LW_UNROLL for (int c = 0; c < VECTORS; c++) {
                loaded[c] = lw_load(from[c] + at, type, LW_LANES);
                if (rows < STRIP) __builtin_prefetch(ahead[c] + at, 0, 2);
            }
            LW_UNROLL for (int r = 0; r < rows; r++) {
                const lw_vf factor = lw_splat(left[r * left_stride]);
                LW_UNROLL for (int c = 0; c < VECTORS; c++) held[r][c] = lw_accumulate(held[r][c], factor, loaded[c]);
            }
        }
    }
    LW_UNROLL for (int r = 0; r < rows; r++)
        LW_UNROLL for (int c = 0; c < VECTORS; c++) ((lw_vf *)(sums + r * sums_stride))[c] = held[r][c];
}

static void multiply(lw_type type, int64_t rows, float *sums, int64_t sums_stride, const float *left,
                     int64_t left_stride, const segments *right) {
    switch (rows) {
#define ROWS(n) case n: return LW_WITH_FACTOR_TYPE(type, multiply_rows, n, sums, sums_stride, left, left_stride, right)
        ROWS(1); ROWS(2); ROWS(3); ROWS(4); ROWS(5); ROWS(STRIP);
    }
}

/* ---- Some rows and one block ---- */

typedef struct {
    const char *records[BLOCK_PAGES], *next_records[BLOCK_PAGES];
    lw_range pages;
    int64_t keys_at, scales_at; /* in a record, in bytes */
} block_pages;

static block_pages find_pages(const problem *p, const tile *t, int64_t block, lw_range keys) {
    const int64_t first = keys.first / LW_PAGE, end = lw_parts(keys.first + keys.count, LW_PAGE);
    const int64_t bytes = lw_bytes(p->pool.type), *table = p->table + t->sequence * p->width;
    block_pages b = {
        .pages = {first, end - first}, LW_PAGE * p->value_dim * bytes, LW_PAGE * (p->value_dim + p->dim) * bytes};
    const char *head = (const char *)p->pool.data + t->key_head * p->pool.strides[1] * bytes;
    for (int64_t page = first, n = block * BLOCK_PAGES + first; page < end; page++, n++) {
        b.records[page] = head + table[n] * p->pool.strides[0] * bytes;
        b.next_records[page] = head + table[lw_lesser(n + BLOCK_PAGES, p->width - 1)] * p->pool.strides[0] * bytes;
    }
    return b;
}

/* It prefetches the first half of the next block's records. A vector past the last page repeats the last, and is never
 * read. */
static void score(const problem *p, const block_pages *b, int64_t rows, const float *queries, float *scores) {
    const int64_t end = (b->pages.first + b->pages.count) * PAGE_VECTORS, bytes = lw_bytes(p->pool.type);
    segments keys = {.count = 1, .last_depth = p->dim, .stride = LW_PAGE};
    for (int64_t first = b->pages.first * PAGE_VECTORS / VECTORS * VECTORS; first < end; first += VECTORS) {
        for (int c = 0; c < VECTORS; c++) {
            const int64_t v = lw_lesser(lw_greater(first + c, b->pages.first * PAGE_VECTORS), end - 1);
            const int64_t lanes_at = v % PAGE_VECTORS * LW_LANES * bytes;
            keys.vectors[0][c] = b->records[v / PAGE_VECTORS] + b->keys_at + lanes_at;
            keys.ahead[0][c] = b->next_records[v / PAGE_VECTORS] + lanes_at;
        }
        multiply(p->pool.type, rows, scores + first * LW_LANES, BLOCK, queries, lw_round_up(p->dim, LW_LANES), &keys);
    }
}

/* It prefetches their second half. A vector that runs past a token's values reads what follows them in the record. */
static void add_values(const problem *p, const block_pages *b, int64_t rows, int64_t end, const float *weights,
                       softmax *to) {
    const int64_t vectors = lw_vectors(p->value_dim), bytes = lw_bytes(p->pool.type);
    segments values = {.count = b->pages.count, LW_PAGE, (end - 1) % LW_PAGE + 1, p->value_dim};
    for (int64_t first = 0; first < vectors; first += VECTORS) {
        for (int64_t s = 0, page = b->pages.first; s < values.count; s++, page++) {
            for (int c = 0; c < VECTORS; c++) {
                const int64_t lanes_at = lw_lesser(first + c, vectors - 1) * LW_LANES * bytes;
                values.vectors[s][c] = b->records[page] + lanes_at;
                values.ahead[s][c] = b->next_records[page] + b->keys_at + lanes_at;
            }
        }
        multiply(p->pool.type, rows, (float *)(values_of(to) + first), softmax_bytes(p) / sizeof(float),
                 weights + b->pages.first * LW_PAGE, BLOCK, &values);
    }
}

LW_INLINE lw_vf scales_of(const block_pages *b, int64_t v, bool are_of_keys) {
    const float *scales = (const float *)(b->records[v / PAGE_VECTORS] + b->scales_at);
    return lw_load_f32(scales + are_of_keys * LW_PAGE + v % PAGE_VECTORS * LW_LANES, LW_LANES);
}

/* Turns one row's scores into weights. */
static void weigh(const problem *p, const block_pages *b, lw_range seen, lw_vf *scores, softmax *to) {
    const int64_t first = b->pages.first * PAGE_VECTORS, end = first + b->pages.count * PAGE_VECTORS;
    const bool has_scales = p->pool.type == LW_INT8, sees_all = seen.count == b->pages.count * LW_PAGE;
    lw_vf largest = lw_splat(-LW_INFINITY), total = {0};
#define SEES(v)                                                                                                        \
    (lw_first_lanes(seen.first + seen.count - (v) * LW_LANES) & ~lw_first_lanes(seen.first - (v) * LW_LANES))
    for (int64_t v = first; v < end; v++) {
        lw_vf score = has_scales ? scores[v] * scales_of(b, v, true) : scores[v];
        if (p->softcap) score = lw_tanh(score * (1 / p->softcap)) * p->softcap;
        if (!sees_all) score = lw_select(SEES(v), score, lw_splat(-LW_INFINITY));
        largest = lw_at_least(largest, scores[v] = score);
    }
    to->largest = lw_max_lanes(largest), to->has_keys = seen.count > 0;
    const float offset = to->largest == -LW_INFINITY ? 0 : to->largest;
    for (int64_t v = first; v < end; v++) {
        const lw_vf weight = lw_softmax_weight(scores[v] - offset);
        total += weight;
        scores[v] = has_scales ? lw_select(SEES(v), weight * scales_of(b, v, false), (lw_vf){0}) : weight;
    }
    to->total = lw_sum_lanes(total);
}

static void attend(const problem *p, const tile *t, lw_range rows, int64_t block, workspace *w, softmax *to) {
    const lw_range keys = seen_in(p, t, rows, block);
    if (keys.count <= 0) {
        for (int64_t r = 0; r < rows.count; r++) softmax_at(p, to, r)->has_keys = false;
        return;
    }
    const block_pages b = find_pages(p, t, block, keys);
    score(p, &b, rows.count, w->queries + rows.first * lw_round_up(p->dim, LW_LANES), w->scores);
    for (int64_t r = 0; r < rows.count; r++) {
        const bool is_whole =
            keys.count == BLOCK && !p->window && seen_in(p, t, (lw_range){rows.first, 1}, block).count == BLOCK;
        weigh(p, &b, is_whole ? keys : seen_in(p, t, (lw_range){rows.first + r, 1}, block),
              (lw_vf *)(w->scores + r * BLOCK), softmax_at(p, to, r));
    }
    add_values(p, &b, rows.count, keys.first + keys.count, w->scores, to);
}

/* ---- A tile ---- */

static void merge(const problem *p, softmax *into, const softmax *next) {
    if (!next->has_keys) return;
    if (!into->has_keys) return (void)__builtin_memcpy(into, next, softmax_bytes(p));
    const float largest = next->largest > into->largest ? next->largest : into->largest;
    const lw_vf weights =
        lw_softmax_weight((lw_vf){into->largest, next->largest} - (largest == -LW_INFINITY ? 0 : largest));
    const lw_vf old = lw_splat(weights[0]), new = lw_splat(weights[1]);
    into->largest = largest, into->total = into->total * old[0] + next->total * new[0];
    for (int64_t v = 0; v < lw_vectors(p->value_dim); v++)
        values_of(into)[v] = lw_fma(values_of(into)[v], old, values_of(next)[v] * new);
}

/* Returns the row's head, and gives its token. */
static int64_t locate(const problem *p, const tile *t, int64_t row, int64_t *token) {
    const int64_t group = p->heads / p->key_heads;
    *token = t->first_query + (t->rows.first + row) / group;
    return t->key_head * group + (t->rows.first + row) % group;
}

static void read_queries(const problem *p, const tile *t, workspace *w) {
    const lw_operand *q = &p->query;
    for (int64_t r = 0, token; r < t->rows.count; r++) {
        const int64_t head = locate(p, t, r, &token);
        const void *data = lw_advance(q->data, q->type, token * q->strides[0] + head * q->strides[1]);
        lw_vf *row = (lw_vf *)w->queries + r * lw_vectors(p->dim);
        lw_copy(lw_row_major((float *)row, 0), (lw_matrix){data, q->type, 0, q->strides[2]}, 1, p->dim);
        for (int64_t v = 0; v < lw_vectors(p->dim); v++) row[v] *= p->scale;
    }
}

static void write_row(const problem *p, const tile *t, int64_t row, const softmax *s) {
    int64_t token;
    const int64_t head = locate(p, t, row, &token);
    const float inverse = 1 / (s->total + (p->sinks ? lw_exp(lw_splat(p->sinks[head] - s->largest))[0] : 0));
    float *output = p->output + (token * p->heads + head) * p->value_dim;
    for (int64_t d = 0; d < p->value_dim; d += LW_LANES)
        lw_store_f32(output + d, values_of(s)[d / LW_LANES] * inverse, lw_lesser(p->value_dim - d, LW_LANES));
}

static lw_range blocks_of(const problem *p, const tile *t) {
    const lw_range last = seen_by(p, t, t->rows.count - 1);
    const int64_t first = seen_by(p, t, 0).first / BLOCK;
    return (lw_range){first, lw_parts(last.first + last.count, BLOCK) - first};
}

static void attend_to_all_blocks(const problem *p, const tile *t, workspace *w) {
    read_queries(p, t, w);
    for (int64_t r = 0; r < t->rows.count; r++) softmax_at(p, w->merged, r)->has_keys = false;
    const lw_range blocks = blocks_of(p, t);
    for (int64_t block = blocks.first; block < blocks.first + blocks.count; block++) {
        for (int64_t first = 0; first < t->rows.count; first += STRIP) {
            const lw_range rows = {first, lw_lesser(t->rows.count - first, STRIP)};
            attend(p, t, rows, block, w, w->latest);
            for (int64_t r = 0; r < rows.count; r++)
                merge(p, softmax_at(p, w->merged, first + r), softmax_at(p, w->latest, r));
        }
    }
    for (int64_t r = 0; r < t->rows.count; r++) write_row(p, t, r, softmax_at(p, w->merged, r));
}

/* ---- The tasks ---- */

static int64_t queries_of(const problem *p, int64_t sequence) {
    return p->ends[sequence] - (sequence ? p->ends[sequence - 1] : 0);
}

/* For one head of keys. */
static int64_t tiles_of(const problem *p, int64_t sequence) {
    return lw_parts(queries_of(p, sequence) * (p->heads / p->key_heads), TILE);
}

static tile find_tile(const problem *p, int64_t number) {
    int64_t sequence = 0;
    for (; number >= tiles_of(p, sequence) * p->key_heads; sequence++) number -= tiles_of(p, sequence) * p->key_heads;
    const int64_t tiles = tiles_of(p, sequence), queries = queries_of(p, sequence), place = number % tiles;
    /* Causal tiles grow in cost, so alternate them from the two ends: any run of them then costs about the same. */
    const lw_range rows =
        lw_share(queries * (p->heads / p->key_heads), STRIP, place % 2 ? place / 2 : tiles - 1 - place / 2, tiles);
    return (tile){sequence, number / tiles, p->ends[sequence] - queries, queries, rows};
}

/* With few tiles, as in decoding, each block is a task. Its results wait in the shared memory. */
static void attend_block_by_block(lw_thread *thread, const problem *p, int64_t tiles, int64_t blocks, int64_t rows) {
    workspace *w = thread->scratch;
    int64_t held = -1;
    tile t;
    lw_barrier(thread);
    LW_FOR_TASKS(task, thread, tiles * blocks) {
        if (task / blocks != held) t = find_tile(p, held = task / blocks), read_queries(p, &t, w);
        for (int64_t first = 0; first < t.rows.count; first += STRIP)
            attend(p, &t, (lw_range){first, lw_lesser(t.rows.count - first, STRIP)},
                   blocks_of(p, &t).first + task % blocks, w, softmax_at(p, thread->shared, task * rows + first));
    }
    lw_barrier(thread);
    LW_FOR_TASKS(number, thread, tiles) {
        t = find_tile(p, number);
        for (int64_t r = 0; r < t.rows.count; r++) {
            w->merged->has_keys = false;
            for (int64_t block = 0; block < blocks; block++)
                merge(p, w->merged, softmax_at(p, thread->shared, (number * blocks + block) * rows + r));
            write_row(p, &t, r, w->merged);
        }
    }
}

void lw_paged_attention(lw_thread *thread, const problem *p) {
    int64_t tiles = 0, blocks = 0, rows = 0;
    for (int64_t n = 0; n < p->sequences; n++) tiles += tiles_of(p, n) * p->key_heads;
    for (int64_t number = 0; number < tiles && tiles < TASKS_PER_THREAD * thread->count && tiles % thread->count;
         number++) {
        const tile t = find_tile(p, number);
        blocks = lw_greater(blocks, blocks_of(p, &t).count), rows = lw_greater(rows, t.rows.count);
    }
    if (blocks > 1 && tiles * blocks * rows * softmax_bytes(p) <= LW_SHARED_BYTES)
        return attend_block_by_block(thread, p, tiles, blocks, rows);
    LW_FOR_TASKS(number, thread, tiles) {
        const tile t = find_tile(p, number);
        attend_to_all_blocks(p, &t, thread->scratch);
    }
}

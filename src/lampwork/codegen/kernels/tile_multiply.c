/* The register tile, in which nearly all of a model's arithmetic happens. */
#include "tile.h"

typedef struct {
    lw_block sums, right;
    lw_matrix left;
    lw_step step;
    const char *ahead;
    int64_t ahead_step;
} tile;

enum { UNROLLED = 4 }; /* steps of depth, for each of which there is one prefetch */

/* Which of the left factor's strides is known to be 1. Its elements are then at constant distances from a few
 * pointers, and the loop is little but arithmetic. */
typedef enum { ANY_STRIDES, ALONG_DEPTH, ALONG_ROWS } layout;

typedef struct {
    lw_vf sums[LW_TILE_ROWS][LW_WIDE_VECTORS];
    const float *left[LW_TILE_ROWS];
    const lw_vf *right[LW_WIDE_VECTORS];
    int64_t depth_stride;
} registers;

/* Adds to a pointer unseen by the optimiser, which would otherwise derive more pointers than there are registers. */
#define ADVANCE(pointer, step) __asm__("" : "=r"(pointer) : "0"((pointer) + (step)))
#define EACH(i, count) LW_UNROLL for (int i = 0; i < (count); i++)

LW_INLINE void multiply_singly(const int rows, const int vectors, const layout layout, const int depth, registers *s) {
    EACH(k, depth) {
        lw_vf across[LW_WIDE_VECTORS];
        EACH(v, vectors) across[v] = s->right[v][k];
        EACH(r, rows) {
            lw_vf down = lw_splat(layout == ALONG_ROWS ? s->left[0][r] : s->left[r][k * s->depth_stride]);
            EACH(v, vectors) s->sums[r][v] = lw_accumulate(s->sums[r][v], down, across[v]);
        }
        if (layout == ALONG_ROWS) ADVANCE(s->left[0], s->depth_stride);
    }
    if (layout != ALONG_ROWS) EACH(r, rows) ADVANCE(s->left[r], depth * s->depth_stride);
    EACH(v, vectors) ADVANCE(s->right[v], depth);
}

/* A tile one vector wide would need a load for each multiplication, and have too few sums to hide their latency. So it
 * broadcasts two steps of depth at once, and keeps the sums of even and odd steps in neighbouring lanes. */
LW_INLINE void multiply_in_pairs(const int rows, const int depth, registers *s) {
    EACH(k, depth / 2) {
        lw_vf even = s->right[0][2 * k], odd = s->right[0][2 * k + 1];
        lw_vf across[2] = {LW_SHUFFLE(even, odd, LW_ZIP_LOW), LW_SHUFFLE(even, odd, LW_ZIP_HIGH)};
        EACH(r, rows) {
            lw_vf down = lw_splat_pair(s->left[r] + 2 * k);
            EACH(v, 2) s->sums[r][v] = lw_accumulate(s->sums[r][v], down, across[v]);
        }
    }
    EACH(r, rows) ADVANCE(s->left[r], depth);
    ADVANCE(s->right[0], depth);
}

LW_INLINE void multiply_tile(const int rows, const int vectors, const layout layout, const tile *t) {
    registers s;
    s.depth_stride = layout == ALONG_DEPTH ? 1 : t->left.column_stride;
    EACH(v, vectors) s.right[v] = lw_at(t->right, 0, v);
    EACH(r, rows) {
        s.left[r] = r ? s.left[r - 1] + t->left.row_stride : t->left.data;
        EACH(v, LW_WIDE_VECTORS) s.sums[r][v] = (lw_vf){0};
    }

    const bool paired = vectors == 1 && layout == ALONG_DEPTH;
    int64_t depth = t->step.depth;
    const char *ahead = t->ahead;
    for (const int64_t step = t->ahead_step; layout != ANY_STRIDES && depth >= UNROLLED; depth -= UNROLLED) {
        __builtin_prefetch(ahead, 0, 2);
        ADVANCE(ahead, step);
        if (paired) multiply_in_pairs(rows, UNROLLED, &s);
        else multiply_singly(rows, vectors, layout, UNROLLED, &s);
    }
    if (paired) EACH(r, rows) {
        lw_vf low = s.sums[r][0], high = s.sums[r][1];
        s.sums[r][0] = LW_SHUFFLE(low, high, LW_UNZIP_EVEN) + LW_SHUFFLE(low, high, LW_UNZIP_ODD);
    }
    for (; depth > 0; depth--) multiply_singly(rows, vectors, layout, 1, &s);

    const int64_t row_stride = t->sums.row_stride, vector_stride = t->sums.vector_stride;
    float *row = t->sums.data;
    if (t->step.accumulate) EACH(r, rows) {
        EACH(v, vectors) s.sums[r][v] += *(lw_vf *)(row + v * vector_stride);
        ADVANCE(row, row_stride);
    }
    row = t->sums.data;
    EACH(r, rows) {
        EACH(v, vectors) *(lw_vf *)(row + v * vector_stride) = s.sums[r][v];
        ADVANCE(row, row_stride);
    }
}

#if LW_TILE_VECTORS == 3
#define EACH_WIDTH(f, ...) f(1, __VA_ARGS__) f(2, __VA_ARGS__) f(3, __VA_ARGS__)
#else
#define EACH_WIDTH(f, ...) f(1, __VA_ARGS__) f(2, __VA_ARGS__)
#endif
#define EACH_FULL_TILE(f, layout) EACH_WIDTH(f, LW_TILE_ROWS, layout) f(LW_WIDE_VECTORS, LW_WIDE_ROWS, layout)
#define EACH_TILE(f)                                             \
    EACH_FULL_TILE(f, ALONG_DEPTH) EACH_FULL_TILE(f, ALONG_ROWS) \
    EACH_WIDTH(f, 4, ANY_STRIDES) EACH_WIDTH(f, 2, ANY_STRIDES) EACH_WIDTH(f, 1, ANY_STRIDES)

#define DEFINE(vectors, rows, layout) \
    static void tile_##rows##x##vectors##_##layout(const tile *t) { multiply_tile(rows, vectors, layout, t); }
EACH_TILE(DEFINE)

#define ENTRY(vectors, rows, layout) [layout][rows][vectors] = tile_##rows##x##vectors##_##layout,
static void (*const TILES[][LW_TILE_ROWS + 1][LW_WIDE_VECTORS + 1])(const tile *) = {EACH_TILE(ENTRY)};

/* A tile prefetches in a straight line, which costs it two registers and no branch. So the turns are taken here. */
static void hand_out(lw_lookahead *ahead, tile *t) {
    if (ahead->steps_left <= 0 && ahead->walks_left > 0) {
        ahead->next = ahead->walk_start += ahead->walk_stride;
        ahead->steps_left = ahead->steps_per_walk, ahead->walks_left--;
    }
    bool finished = ahead->steps_left <= 0;
    t->ahead = finished ? t->left.data : ahead->next;
    t->ahead_step = finished ? 0 : ahead->step;
    ahead->next += t->step.depth / UNROLLED * t->ahead_step;
    ahead->steps_left -= t->step.depth / UNROLLED;
}

lw_lookahead lw_plan_lookahead(lw_matrix m, int64_t m_rows, int64_t m_columns, int64_t rows, int64_t columns,
                               int64_t depth) {
    bool by_rows = m.column_stride == 1;
    int64_t runs = by_rows ? m_rows : m_columns, bytes = (by_rows ? m_columns : m_rows) * lw_bytes(m.type);
    int64_t stride = (by_rows ? m.row_stride : m.column_stride) * lw_bytes(m.type), steps_per_tile = depth / UNROLLED;
    int64_t strip = lw_strip_rows(columns), width = strip == LW_WIDE_ROWS ? LW_WIDE_VECTORS : LW_TILE_VECTORS;
    int64_t tiles = lw_parts(rows, strip) * lw_parts(lw_vectors(columns), width);
    if (!m.data || runs <= 0 || bytes <= 0 || !tiles || !steps_per_tile || (!by_rows && m.row_stride != 1))
        return (lw_lookahead){0};
    if (stride == bytes) bytes *= runs, runs = 1;

    int64_t lines = lw_parts(bytes, LW_CACHE_LINE);
    if (lines < runs && 2 * lines < steps_per_tile) /* short runs would waste most of a tile, so walk across them */
        return (lw_lookahead){m.data, m.data, stride, runs, runs, LW_CACHE_LINE, lines - 1};
    int64_t steps = lw_greater(tiles / runs, 1) * steps_per_tile;
    int64_t step = lw_lesser(lw_parts(bytes, steps), 2 * LW_CACHE_LINE); /* hardware fetches lines in pairs */
    return (lw_lookahead){m.data, m.data, step, steps, steps, stride, runs - 1};
}

void lw_multiply(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead) {
    tile t = {sums, right, left, step, NULL, 0};
    layout layout = left.column_stride == 1 ? ALONG_DEPTH : left.row_stride == 1 ? ALONG_ROWS : ANY_STRIDES;
    const int64_t end = lw_vectors(step.columns), strip = lw_strip_rows(step.columns);
    for (int64_t r = 0, rows; r < step.rows; r += rows) {
        int64_t remaining = step.rows - r;
        if (remaining < strip) layout = ANY_STRIDES;
        rows = layout != ANY_STRIDES ? strip : remaining >= 4 ? 4 : remaining >= 2 ? 2 : 1;
        t.left.data = (const float *)left.data + r * left.row_stride;
        for (int64_t v = 0, vectors; v < end; v += vectors) {
            vectors = lw_lesser(end - v, LW_WIDE_VECTORS);
            if (!TILES[layout][rows][vectors]) /* narrow tiles are slower, so the last two share evenly */
                vectors = end - v == LW_WIDE_VECTORS ? (LW_WIDE_VECTORS + 1) / 2 : LW_TILE_VECTORS;
            t.sums.data = (float *)lw_at(sums, r, v);
            t.right.data = (float *)lw_at(right, 0, v);
            hand_out(ahead, &t);
            TILES[layout][rows][vectors](&t);
        }
    }
}

/* The register tile, in which nearly all of a model's arithmetic happens.
 *
 * The file that includes this defines `add_product(sum, a, b)`, and `add_splat_product` for an `a` of equal lanes. If
 * it defines LW_SUMS_ARE_INTEGERS, a tile's sums become floats as they leave it.
 */
#include "tile.h"

#if LW_SUMS_ARE_INTEGERS
typedef lw_vi sum_vector;
#else
typedef lw_vf sum_vector;
#endif

typedef struct {
    lw_block sums, right;
    lw_matrix left;
    lw_step step;
    const char *ahead;
    int64_t ahead_step, ahead_second_line;
} tile;

enum {
    UNROLLED = LW_DEPTH_PER_PREFETCH,
    EDGE_ROWS = 4, /* of the tallest tile for rows that are left over, or for odd strides */
    INTO_L2 = 2,
    LINE_FLOATS = LW_CACHE_LINE / sizeof(float),
    ROW_LEAD = 8 * LINE_FLOATS, /* a tile with nothing else to fetch brings its own rows the last way into L1 */
};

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

LW_INLINE void multiply_singly(const int rows, const int vectors, const layout layout, const int depth, registers *s) {
    LW_EACH(k, depth) {
        lw_vf across[LW_WIDE_VECTORS];
        LW_EACH(v, vectors) across[v] = s->right[v][k];
        LW_EACH(r, rows) {
            lw_vf down = lw_splat(layout == ALONG_ROWS ? s->left[0][r] : s->left[r][k * s->depth_stride]);
            LW_EACH(v, vectors) s->sums[r][v] = add_splat_product(s->sums[r][v], down, across[v]);
        }
        if (layout == ALONG_ROWS) ADVANCE(s->left[0], s->depth_stride);
    }
    if (layout != ALONG_ROWS) LW_EACH(r, rows) ADVANCE(s->left[r], depth * s->depth_stride);
    LW_EACH(v, vectors) ADVANCE(s->right[v], depth);
}

/* A tile one vector wide would need a load for each multiplication, and have too few sums to hide their latency. So it
 * broadcasts two steps of depth at once, and keeps the sums of even and odd steps in neighbouring lanes. */
LW_INLINE void multiply_in_pairs(registers *s) {
    LW_EACH(k, UNROLLED / 2) {
        lw_vf even = s->right[0][2 * k], odd = s->right[0][2 * k + 1];
        lw_vf low = LW_SHUFFLE(even, odd, LW_ZIP_LOW), high = LW_SHUFFLE(even, odd, LW_ZIP_HIGH);
        LW_EACH(r, LW_TILE_ROWS) {
            lw_vf down = lw_splat_pair(s->left[r] + 2 * k);
            s->sums[r][0] = add_product(s->sums[r][0], down, low);
            s->sums[r][1] = add_product(s->sums[r][1], down, high);
        }
    }
    LW_EACH(r, LW_TILE_ROWS) ADVANCE(s->left[r], UNROLLED);
    ADVANCE(s->right[0], UNROLLED);
}

typedef enum { PREFETCH, ADD, STORE } visit;

LW_INLINE void visit_sums(const visit visit, const int rows, const int vectors, const tile *t, registers *s) {
    __asm__ volatile("" ::: "memory"); /* or one visit's addresses would be kept for the next, in precious registers */
    const int64_t row_stride = t->sums.row_stride, vector_stride = t->sums.vector_stride;
    float *row = t->sums.data;
    LW_EACH(r, rows) {
        LW_EACH(v, vectors) {
            lw_vf *sum = (lw_vf *)(row + v * vector_stride);
            if (visit == PREFETCH) __builtin_prefetch(sum);
            if (visit == ADD) s->sums[r][v] += *sum;
            if (visit == STORE) *sum = s->sums[r][v];
        }
        ADVANCE(row, row_stride);
    }
}

LW_INLINE void multiply_tile(const int rows, const int vectors, const layout layout, const tile *t) {
    const bool paired = vectors == 1 && layout == ALONG_DEPTH;
    registers s;
    if (t->step.accumulate) visit_sums(PREFETCH, rows, vectors, t, &s);
    s.depth_stride = layout == ALONG_DEPTH ? 1 : t->left.column_stride;
    LW_EACH(v, vectors) s.right[v] = lw_at(t->right, 0, v);
    LW_EACH(r, rows) {
        s.left[r] = r ? s.left[r - 1] + t->left.row_stride : t->left.data;
        LW_EACH(v, vectors + paired) s.sums[r][v] = lw_fresh_zero();
    }

    int64_t depth = t->step.depth, next_line = t->ahead_step ? 0 : depth;
    const char *ahead = t->ahead;
    const int64_t step = t->ahead_step, second_line = t->ahead_second_line;
    for (; rows >= EDGE_ROWS && depth >= UNROLLED; depth -= UNROLLED) {
        __builtin_prefetch(ahead, 0, INTO_L2);
        if (vectors >= LW_TILE_VECTORS) /* a narrower tile has no load to spare */
            __builtin_prefetch(ahead + second_line, 0, INTO_L2);
        ADVANCE(ahead, step);
        if (layout == ALONG_DEPTH && __builtin_expect(depth == next_line, 0)) {
            LW_EACH(r, rows) __builtin_prefetch(s.left[r] + ROW_LEAD);
            next_line -= LINE_FLOATS;
        }
        if (paired) multiply_in_pairs(&s);
        else multiply_singly(rows, vectors, layout, UNROLLED, &s);
    }
    LW_EACH(r, paired * rows) {
        lw_vf low = s.sums[r][0], high = s.sums[r][1];
        s.sums[r][0] = (lw_vf)((sum_vector)LW_SHUFFLE(low, high, LW_UNZIP_EVEN) + (sum_vector)LW_SHUFFLE(low, high, LW_UNZIP_ODD));
    }
    for (; depth > 0; depth--) multiply_singly(rows, vectors, layout, 1, &s);
    LW_EACH(r, rows) LW_EACH(v, vectors) s.sums[r][v] = __builtin_convertvector((sum_vector)s.sums[r][v], lw_vf);

    if (t->step.accumulate) visit_sums(ADD, rows, vectors, t, &s);
    visit_sums(STORE, rows, vectors, t, &s);
}

#if LW_TILE_VECTORS == 3
#define EACH_WIDTH(f, ...) f(1, __VA_ARGS__) f(2, __VA_ARGS__) f(3, __VA_ARGS__)
#else
#define EACH_WIDTH(f, ...) f(1, __VA_ARGS__) f(2, __VA_ARGS__)
#endif
#define EACH_FULL_TILE(f, layout) EACH_WIDTH(f, LW_TILE_ROWS, layout) f(LW_WIDE_VECTORS, LW_WIDE_ROWS, layout)
#define EACH_EDGE_TILE(f, rows) EACH_WIDTH(f, rows, ANY_STRIDES) f(LW_WIDE_VECTORS, rows, ANY_STRIDES)
#define EACH_TILE(f)                                             \
    EACH_FULL_TILE(f, ALONG_DEPTH) EACH_FULL_TILE(f, ALONG_ROWS) \
    EACH_EDGE_TILE(f, EDGE_ROWS) EACH_EDGE_TILE(f, 2) EACH_EDGE_TILE(f, 1)

#define NAME(vectors, rows, layout) tile_##rows##_by_##vectors##_##layout
#define DEFINE(vectors, rows, layout) \
    static void NAME(vectors, rows, layout)(const tile *t) { multiply_tile(rows, vectors, layout, t); }
EACH_TILE(DEFINE)

#define ENTRY(vectors, rows, layout) [layout][rows][vectors] = NAME(vectors, rows, layout),
static void (*const TILES[][LW_TILE_ROWS + 1][LW_WIDE_VECTORS + 1])(const tile *) = {EACH_TILE(ENTRY)};

/* Gives a tile the next stretch of the current walk. With nothing left to fetch, it fetches its own operand. */
static void hand_out(lw_lookahead *ahead, tile *t) {
    if (!ahead || ahead->current == ahead->count) {
        t->ahead = t->left.data, t->ahead_step = t->ahead_second_line = 0;
        return;
    }
    lw_walks *w = ahead->regions + ahead->current;
    t->ahead = w->start + ahead->steps_taken * w->step, t->ahead_step = w->step, t->ahead_second_line = w->second_line;
    if ((ahead->steps_taken += t->step.depth / UNROLLED) < w->steps) return;
    ahead->steps_taken = 0, w->start += w->stride;
    if (--w->count == 0) ahead->current++;
}

LW_INLINE void multiply_in_tiles(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead) {
    tile t = {sums, right, left, step, NULL, 0, 0};
    layout layout = left.column_stride == 1 ? ALONG_DEPTH : left.row_stride == 1 ? ALONG_ROWS : ANY_STRIDES;
    const int64_t end = lw_vectors(step.columns);
    const int64_t strip = lw_strip_rows(step.columns), width = lw_strip_vectors(step.columns);
    /* Small tiles are slow, so in each direction the last two share evenly where one of them would be small. */
    for (int64_t r = 0, rows; r < step.rows; r += rows) {
        int64_t remaining = step.rows - r;
        if (remaining < strip || (remaining == 2 * EDGE_ROWS && remaining % strip)) layout = ANY_STRIDES;
        rows = layout != ANY_STRIDES ? strip : remaining >= EDGE_ROWS ? EDGE_ROWS : lw_lesser(remaining, 2);
        t.left.data = (const float *)left.data + r * left.row_stride;
        for (int64_t v = 0, vectors; v < end; v += vectors) {
            vectors = end - v == width + 1 ? lw_parts(width + 1, 2) : lw_lesser(end - v, width);
            t.sums.data = (float *)lw_at(sums, r, v);
            t.right.data = (float *)lw_at(right, 0, v);
            hand_out(ahead, &t);
            TILES[layout][rows][vectors](&t);
        }
    }
}

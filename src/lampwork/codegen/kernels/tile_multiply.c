/* The register tile, in which nearly all of a model's arithmetic happens. */
#include "tile.h"

typedef struct {
    lw_block sums, right;
    lw_matrix left;
    lw_step step;
} tile;

/* Hides a value's history from the optimiser, which would otherwise keep a pointer for each row and run out. */
#define OPAQUE(x) __asm__("" : "+r"(x))

enum { HALF_ROWS = LW_TILE_ROWS / 2 };

LW_INLINE void multiply_tile(const int rows, const int vectors, const tile *t) {
    lw_vf sums[LW_TILE_ROWS][LW_TILE_VECTORS];
    LW_UNROLL for (int r = 0; r < rows; r++)
        LW_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (lw_vf){0};

    const int64_t row_bytes = t->left.row_stride * sizeof(float), depth_bytes = t->left.column_stride * sizeof(float);
    const int64_t panel_stride = t->right.vector_stride;
    const char *upper = t->left.data, *lower = upper + HALF_ROWS * row_bytes;
    const float *right = t->right.data;
    for (int64_t remaining = t->step.depth; remaining > 0; remaining -= LW_DEPTH_PER_LOOK) {
        lw_look_ahead(t->step.ahead);
        const float *end = right + lw_lesser(remaining, LW_DEPTH_PER_LOOK) * LW_LANES;
        do {
            lw_vf across[LW_TILE_VECTORS];
            LW_UNROLL for (int v = 0; v < vectors; v++) across[v] = *(const lw_vf *)(right + v * panel_stride);
            LW_UNROLL for (int r = 0; r < rows; r++) {
                lw_vf down = lw_splat(*(const float *)((r < HALF_ROWS ? upper : lower) + r % HALF_ROWS * row_bytes));
                LW_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = lw_fma(down, across[v], sums[r][v]);
            }
            upper += depth_bytes, lower += depth_bytes, right += LW_LANES;
            OPAQUE(upper);
            OPAQUE(lower);
            OPAQUE(right);
        } while (right != end);
    }

    const lw_block to = t->sums;
    if (t->step.accumulate) {
        LW_UNROLL for (int r = 0; r < rows; r++)
            LW_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += *lw_at(to, r, v);
    }
    LW_UNROLL for (int r = 0; r < rows; r++)
        LW_UNROLL for (int v = 0; v < vectors; v++) *lw_at(to, r, v) = sums[r][v];
}

#if LW_TILE_VECTORS == 3
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2) f(rows, 3)
#else
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2)
#endif
#define EACH_SHAPE(f) EACH_WIDTH(f, LW_TILE_ROWS) EACH_WIDTH(f, 4) EACH_WIDTH(f, 2) EACH_WIDTH(f, 1)

#define DEFINE(rows, vectors) \
    static void multiply_##rows##x##vectors(const tile *t) { multiply_tile(rows, vectors, t); }
EACH_SHAPE(DEFINE)

#define ENTRY(rows, vectors) [rows][vectors] = multiply_##rows##x##vectors,
static void (*const TILES[LW_TILE_ROWS + 1][LW_TILE_VECTORS + 1])(const tile *) = {EACH_SHAPE(ENTRY)};

void lw_multiply(lw_block sums, lw_matrix left, lw_block right, lw_step step) {
    tile t = {sums, right, left, step};
    for (int64_t r = 0, rows; r < step.rows; r += rows) {
        for (rows = lw_lesser(step.rows - r, LW_TILE_ROWS); !TILES[rows][1];) rows--;
        t.left.data = (const float *)left.data + r * left.row_stride;
        for (int64_t v = 0, vectors, remaining = lw_vectors(step.columns); remaining; v += vectors, remaining -= vectors) {
            /* A tile one vector wide waits on its loads, so the last two share evenly. */
            vectors = remaining == LW_TILE_VECTORS + 1 ? (remaining + 1) / 2 : lw_lesser(remaining, LW_TILE_VECTORS);
            t.sums.data = (float *)lw_at(sums, r, v);
            t.right.data = (float *)lw_at(right, 0, v);
            TILES[rows][vectors](&t);
        }
    }
}

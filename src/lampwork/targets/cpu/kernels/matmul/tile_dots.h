/* A product with a few columns, as dot products. The file that includes this defines `add_product(sum, a, b)`. */
#include "tile.h"

enum { DOT_ROWS = 4, DOT_COLUMNS = LW_TILE_ROWS * LW_TILE_VECTORS >= 16 ? 4 : 2, DOT_LEAD_BYTES = 1024 };

typedef struct {
    lw_matrix left;
    lw_block columns;
    lw_step step;
} dots;

/* Lane i of the result is the sum of the lanes of v[i]. */
LW_INLINE lw_vf sum_four(lw_vf v[4]) {
    lw_vf a = LW_SHUFFLE(v[0], v[2], LW_ZIP_LOW) + LW_SHUFFLE(v[0], v[2], LW_ZIP_HIGH);
    lw_vf b = LW_SHUFFLE(v[1], v[3], LW_ZIP_LOW) + LW_SHUFFLE(v[1], v[3], LW_ZIP_HIGH);
    lw_vf sum = LW_SHUFFLE(a, b, LW_ZIP_LOW) + LW_SHUFFLE(a, b, LW_ZIP_HIGH);
    if (LW_LANES > 8) sum += LW_SHUFFLE(sum, sum, LW_ACROSS_8);
    if (LW_LANES > 4) sum += LW_SHUFFLE(sum, sum, LW_ACROSS_4);
    return sum;
}

LW_INLINE void dot_tile(lw_type type, const int columns, const dots *d, lw_vf totals[DOT_COLUMNS]) {
    const int64_t whole = d->step.depth / LW_LANES, rest = d->step.depth % LW_LANES;
    const void *rows[DOT_ROWS];
    lw_vf sums[DOT_COLUMNS][DOT_ROWS], down[DOT_ROWS] = {0};
    LW_UNROLL for (int r = 0; r < DOT_ROWS; r++) { /* a missing row repeats the last */
        rows[r] = lw_advance(d->left.data, type, lw_lesser(r, d->step.rows - 1) * d->left.row_stride);
        if (rest) down[r] = lw_load_any(lw_advance(rows[r], type, whole * LW_LANES), type, 1, rest);
    }
    const lw_block across = d->columns;
    LW_UNROLL for (int c = 0; c < columns; c++) {
        lw_vf last = rest ? lw_at(across, c, 0)[whole] : (lw_vf){0};
        LW_UNROLL for (int r = 0; r < DOT_ROWS; r++) sums[c][r] = add_product((lw_vf){0}, down[r], last);
    }

    for (int64_t k = 0; k < whole; k++) {
        LW_UNROLL for (int r = 0; r < DOT_ROWS; r++) {
            const char *next = lw_advance(rows[r], type, k * LW_LANES);
            __builtin_prefetch(next + DOT_LEAD_BYTES);
            down[r] = lw_load(next, type, LW_LANES);
        }
        LW_UNROLL for (int c = 0; c < columns; c++) {
            lw_vf column = lw_at(across, c, 0)[k];
            LW_UNROLL for (int r = 0; r < DOT_ROWS; r++) sums[c][r] = add_product(sums[c][r], down[r], column);
        }
    }
    LW_UNROLL for (int c = 0; c < columns; c++) totals[c] = sum_four(sums[c]);
}

/* Returns how many columns it took. */
LW_INLINE int widest_dot_tile(lw_type type, const dots *d, lw_vf totals[DOT_COLUMNS]) {
    if (d->step.columns >= DOT_COLUMNS) return dot_tile(type, DOT_COLUMNS, d, totals), DOT_COLUMNS;
    if (DOT_COLUMNS > 3 && d->step.columns == 3) return dot_tile(type, 3, d, totals), 3;
    if (DOT_COLUMNS > 2 && d->step.columns == 2) return dot_tile(type, 2, d, totals), 2;
    return dot_tile(type, 1, d, totals), 1;
}

/* A tile's rows are as far apart as they can be. Each is then the next piece of a long stream, which is what the
 * hardware prefetches best. */
LW_INLINE void multiply_by_dots(float *sums, int64_t row_stride, int64_t column_stride, lw_matrix left, lw_block columns,
                                lw_step step) {
    const int64_t spacing = lw_parts(step.rows, DOT_ROWS);
    dots d = {.step = step};
    for (int64_t row = 0; row < spacing; row++) {
        d.left = lw_from(left, row, 0);
        d.left.row_stride *= spacing;
        for (d.step.rows = DOT_ROWS; row + (d.step.rows - 1) * spacing >= step.rows;) d.step.rows--;
        for (int64_t column = 0, taken; column < step.columns; column += taken) {
            d.columns = lw_block_from(columns, column, 0);
            d.step.columns = step.columns - column;
            lw_vf totals[DOT_COLUMNS];
            taken = LW_WITH_FACTOR_TYPE(left.type, widest_dot_tile, &d, totals);
            for (int64_t c = 0; c < taken; c++) {
                float *sum = sums + row * row_stride + (column + c) * column_stride;
                for (int64_t r = 0; r < d.step.rows; r++, sum += spacing * row_stride)
                    *sum = step.accumulate ? *sum + totals[c][r] : totals[c][r];
            }
        }
    }
}

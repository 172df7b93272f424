/* Products with one thin side. They use each element of the large factor only a few times, so they read it where it
 * lies, in its own type, and are bound by memory. */
#define add_product lw_accumulate
#include "tile_dots.h"

void lw_multiply_few_columns(float *sums, int64_t row_stride, int64_t column_stride, lw_matrix left, lw_block columns,
                             lw_step step) {
    multiply_by_dots(sums, row_stride, column_stride, left, columns, step);
}

enum { TERMS = 4 };

/* Adds to each row of the sums TERMS rows of `right`, which are `spacing` apart as those of a tile of dot products are. */
LW_INLINE void add_rows(lw_type type, lw_block sums, lw_block left, lw_matrix right, lw_step step) {
    const int64_t spacing = step.depth / TERMS, vectors = step.columns / LW_LANES;
    for (int64_t first = 0; first < spacing; first++) {
        const void *from[TERMS];
        LW_UNROLL for (int k = 0; k < TERMS; k++)
            from[k] = lw_advance(right.data, type, (first + k * spacing) * right.row_stride);
        for (int64_t r = 0; r < step.rows; r++) {
            /* Memory would idle from the second row on, so each fetches one of the next terms. */
            const void *next = lw_advance(right.data, type, (first + 1 + r % TERMS * spacing) * right.row_stride);
            lw_vf factors[TERMS], *row = lw_at(sums, r, 0);
            LW_UNROLL for (int k = 0; k < TERMS; k++)
                factors[k] = lw_splat(left.data[r * left.row_stride + first + k * spacing]);
            for (int64_t v = 0; v < vectors; v++) {
                __builtin_prefetch(lw_advance(next, type, v * LW_LANES), 0, 2);
                lw_vf sum = row[v];
                LW_UNROLL for (int k = 0; k < TERMS; k++)
                    sum = lw_fma(factors[k], lw_load(lw_advance(from[k], type, v * LW_LANES), type, LW_LANES), sum);
                row[v] = sum;
            }
        }
    }
}

void lw_multiply_few_rows(lw_block sums, lw_block left, lw_matrix right, lw_step step) {
    for (int64_t r = 0; r < step.rows && !step.accumulate; r++)
        for (int64_t v = 0; v < lw_vectors(step.columns); v++) *lw_at(sums, r, v) = (lw_vf){0};
    LW_WITH_FACTOR_TYPE(right.type, add_rows, sums, left, right, step);

    /* What that leaves: the last rows of `right`, and the end of every row. */
    int64_t grouped = step.depth / TERMS * TERMS, whole = step.columns / LW_LANES;
    for (int64_t k = step.columns % LW_LANES ? 0 : grouped; k < step.depth; k++) {
        for (int64_t v = k < grouped ? whole : 0; v < lw_vectors(step.columns); v++) {
            int64_t n = lw_lesser(step.columns - v * LW_LANES, LW_LANES);
            lw_vf across = lw_load_any(lw_from(right, k, v * LW_LANES).data, right.type, 1, n);
            for (int64_t r = 0; r < step.rows; r++)
                *lw_at(sums, r, v) = lw_fma(lw_splat(left.data[r * left.row_stride + k]), across, *lw_at(sums, r, v));
        }
    }
}

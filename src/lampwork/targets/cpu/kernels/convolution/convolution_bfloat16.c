/* Convolution of a bfloat16 image and weight, with neighbouring steps of the depth multiplied as pairs. */
#include "convolution.h"

enum { STAGED_DEPTH = 64 };

/* The product in pairs keeps the one in floats, and passes everything but its factors on to that. */
static const lw_product *in_floats(const lw_product *p) { return p->problem; }

static lw_matrix weight_pairs(const lw_product *p, int64_t group) {
    const lw_matrix weights = in_floats(p)->left(in_floats(p), group);
    return lw_floats(weights.data, weights.row_stride / 2);
}

static void copy_patch_pairs(const lw_product *p, int64_t group, lw_range depth, lw_range columns, lw_block to) {
    lw_vf staged[(STAGED_DEPTH + 1) * (LW_MOST_PACKED_COLUMNS / LW_LANES)];
    const lw_block floats = lw_panels((float *)staged, STAGED_DEPTH);
    for (int64_t done = 0; done < depth.count; done += STAGED_DEPTH / 2) {
        const int64_t pairs = lw_lesser(depth.count - done, STAGED_DEPTH / 2);
        in_floats(p)->copy_right(in_floats(p), group, (lw_range){2 * (depth.first + done), 2 * pairs}, columns, floats);
        for (int64_t v = 0; v < lw_vectors(columns.count); v++)
            for (int64_t k = 0; k < pairs; k++)
                *lw_at(to, done + k, v) = lw_as_pair(*lw_at(floats, 2 * k, v), *lw_at(floats, 2 * k + 1, v));
    }
}

static lw_region source(const lw_product *p, int64_t group, lw_range depth, lw_range columns) {
    return in_floats(p)->source(in_floats(p), group, (lw_range){2 * depth.first, 2 * depth.count}, columns);
}

static lw_region target(const lw_product *p, const lw_tile *tile, int which) {
    return in_floats(p)->target(in_floats(p), tile, which);
}
static void deliver(const lw_product *p, const lw_tile *tile, float *spare) {
    in_floats(p)->deliver(in_floats(p), tile, spare);
}

static void run_in_pairs(lw_thread *thread, const lw_product *p) {
    const lw_matrix weights = p->left(p, 0);
    const bool pairs_up = weights.data && weights.column_stride == 1 && (uintptr_t)weights.data % sizeof(float) == 0;
    if (!pairs_up || weights.row_stride % 2 || p->depth % 2) return lw_run_product(thread, p);
    lw_run_product(thread,
                   &(lw_product){p->batches, p->rows, p->columns, p->depth / 2, p, weight_pairs, NULL, lw_no_matrix,
                                 copy_patch_pairs, source, target, deliver, .arithmetic = lw_bfloat16_arithmetic()});
}

void lw_convolution_bfloat16(lw_thread *thread, const lw_convolution_problem *problem) {
    const lw_arithmetic *arithmetic = lw_bfloat16_arithmetic();
    if (!arithmetic) return lw_convolution(thread, problem);
    lw_convolution_with(thread, problem,
                        &(lw_products){lw_matmul_bfloat16, run_in_pairs, arithmetic->outruns_winograd});
}

/* Matrix multiplication: chooses which operand is packed, and which is read where it lies. */
#include "tile_plan.h"

enum {
    FEW_ROWS = 10,
    FEW_ROWS_SUMS = 4096, /* they stay in L1 */
    FEW_ROWS_DEPTH = 1024,
    LEAST_FEW_ROWS_COLUMNS = 128, /* of a task: shorter runs are not prefetched */
};

static lw_matrix operand_matrix(const lw_matmul_problem *m, const lw_operand *operand, int64_t batch) {
    lw_matrix matrix = lw_matrix_at(operand, batch / m->inner, batch % m->inner);
    if (m->depth == 0) matrix = lw_floats((const float *)m, 0); /* an empty tensor may have no address */
    return matrix;
}

/* ---- As written: vectors run along the result's columns ---- */

static lw_matrix left_of(const lw_product *p, int64_t batch) {
    const lw_matmul_problem *m = p->problem;
    return operand_matrix(m, &m->left, batch);
}

static lw_matrix right_of(const lw_product *p, int64_t batch) {
    const lw_matmul_problem *m = p->problem;
    return operand_matrix(m, &m->right, batch);
}

static lw_region source(const lw_product *p, int64_t batch, lw_range depth, lw_range columns) {
    return (lw_region){lw_from(p->right(p, batch), depth.first, columns.first), depth.count, columns.count};
}

static lw_region target(const lw_product *p, const lw_tile *tile, int which) {
    const lw_matmul_problem *m = p->problem;
    return lw_touched(&m->epilogue, which, tile);
}

static void deliver(const lw_product *p, const lw_tile *tile, float *spare) {
    const lw_matmul_problem *m = p->problem;
    (void)spare;
    m->epilogue.apply(m->epilogue.context, tile);
}

/* ---- Turned: the result's transpose is the product of the transposes in reverse. Vectors run along its rows ---- */

static lw_matrix turned_left_of(const lw_product *p, int64_t batch) { return lw_transposed(right_of(p, batch)); }
static lw_matrix turned_right_of(const lw_product *p, int64_t batch) { return lw_transposed(left_of(p, batch)); }

static lw_region turned_target(const lw_product *p, const lw_tile *turned, int which) {
    const lw_tile tile = lw_turn(*turned);
    return target(p, &tile, which);
}

static void deliver_turned(const lw_product *p, const lw_tile *turned, float *spare) {
    const lw_matmul_problem *m = p->problem;
    lw_deliver_turned(&m->epilogue, *turned, spare);
}

/* ---- A few rows times a factor that is contiguous along its rows, which is then not worth packing ---- */

static void multiply_few_rows(lw_thread *thread, const lw_product *p) {
    int64_t blocks = lw_parts(p->columns, FEW_ROWS_SUMS / p->rows / LW_LANES * LW_LANES);
    while (p->batches * blocks % thread->count && (blocks + 1) * LEAST_FEW_ROWS_COLUMNS <= p->columns) blocks++;
    float *scratch = thread->scratch;
    LW_FOR_TASKS(task, thread, p->batches * blocks) {
        int64_t batch = task / blocks, k = 0;
        lw_range columns = lw_share(p->columns, LW_LANES, task % blocks, blocks);
        lw_block sums = lw_row_major(scratch, lw_round_up(columns.count, LW_LANES));
        lw_block left = lw_row_major(scratch + FEW_ROWS_SUMS, FEW_ROWS_DEPTH);
        do {
            lw_step step = {p->rows, columns.count, lw_lesser(p->depth - k, FEW_ROWS_DEPTH), .accumulate = k > 0};
            lw_copy(left, lw_from(p->left(p, batch), 0, k), p->rows, step.depth);
            lw_multiply_few_rows(sums, left, lw_from(p->right(p, batch), k, columns.first), step);
        } while ((k += FEW_ROWS_DEPTH) < p->depth);
        p->deliver(p, &(lw_tile){sums.data, sums.row_stride, batch, 0, p->rows, columns.first, columns.count}, NULL);
    }
}

/* ---- A frozen weight, which is packed once. A vector of its columns is a panel of the whole depth ---- */

void lw_pack_panels(lw_thread *thread, const lw_pack_problem *p) {
    const int64_t depth = p->shape[2], columns = p->shape[3];
    LW_FOR_TASKS(v, thread, lw_vectors(columns))
        lw_copy(lw_block_from(lw_panels(p->packed, depth), 0, v), lw_from(lw_matrix_at(&p->weight, 0, 0), 0, v * LW_LANES),
                depth, lw_lesser(columns - v * LW_LANES, LW_LANES));
}

static lw_region panels_of(const lw_product *p, int64_t batch, lw_range depth, lw_range columns) {
    (void)batch;
    const lw_block panels = lw_block_from(p->panels, depth.first, columns.first / LW_LANES);
    return (lw_region){lw_floats(panels.data, panels.vector_stride), lw_vectors(columns.count), depth.count * LW_LANES};
}

void lw_matmul_panels(lw_thread *thread, const lw_matmul_problem *m) {
    if (m->outer * m->inner * m->rows == 0) return;
    lw_run_product(thread, &(lw_product){m->outer * m->inner, m->rows, m->columns, m->depth, m, .left = left_of,
                                         .right = lw_no_matrix, .source = panels_of, .target = target, .deliver = deliver,
                                         .rows_are_tokens = true, .panels = lw_panels((float *)m->right.data, m->depth)});
}

/* ---- The choice ---- */

void lw_matmul_with(lw_thread *thread, const lw_matmul_problem *m, const lw_arithmetic *arithmetic) {
    int64_t batches = m->outer * m->inner;
    if (batches == 0 || m->rows == 0 || m->columns == 0) return;
    const lw_product plain = {batches, m->rows, m->columns, m->depth, m, .left = left_of, .right = right_of,
                              .source = source, .target = target, .deliver = deliver, .arithmetic = arithmetic,
                              .rows_are_tokens = true};
    if (!arithmetic && m->rows <= FEW_ROWS && m->right.strides[3] == 1 && m->columns >= LW_LANES)
        return multiply_few_rows(thread, &plain);

    const lw_product turned = {batches, m->columns, m->rows, m->depth, m, .left = turned_left_of,
                               .right = turned_right_of, .source = source, .target = turned_target,
                               .deliver = deliver_turned, .arithmetic = arithmetic};
    lw_run_product(thread, lw_overhead(&turned, true) < lw_overhead(&plain, false) ? &turned : &plain);
}

void lw_matmul(lw_thread *thread, const lw_matmul_problem *m) { lw_matmul_with(thread, m, NULL); }

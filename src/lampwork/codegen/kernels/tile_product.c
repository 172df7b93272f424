/* Blocks a product for the caches and shares it among a team.
 *
 * A thread packs a block of the right factor into its own L2, and then passes strips of the left factor over it while
 * it prefetches the next strip. A task is some rows of one block of columns. A thread's tasks are consecutive, so it
 * mostly finds its block packed already, and no thread waits for another.
 */
#include "tile.h"

enum {
    PACKED_FLOATS = LW_L2_BYTES * 5 / 8 / sizeof(float),
    SUM_FLOATS = LW_L2_BYTES / 4 / sizeof(float),
    MAX_DEPTH = 8192,
    MAX_COLUMNS = LW_MOST_PACKED_COLUMNS - LW_LANES,
    MIN_COLUMNS = 48, /* with fewer, the left factor could not arrive from memory as fast as it is used */
    MAX_STRAGGLERS = LW_LANES / 2,
    MIN_STRAGGLER_DEPTH = 4 * LW_LANES,
    ROW_QUANTUM = LW_TILE_ROWS % 4 ? 4 * LW_TILE_ROWS : 2 * LW_TILE_ROWS, /* whole strips and whole vectors */
    TASKS_PER_THREAD = 8,
    MIN_TASK_WORK = 4096 * LW_LANES, /* multiplications: about a microsecond */
};

typedef struct {
    float packed[PACKED_FLOATS + (MAX_DEPTH + MAX_COLUMNS) * LW_LANES];
    float stragglers[MAX_STRAGGLERS * (MAX_DEPTH + LW_LANES)];
    float strip[LW_TILE_ROWS * (MAX_DEPTH + LW_LANES)];
    float sums[SUM_FLOATS + LW_LANES];
    float spare[LW_SPARE_FLOATS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

typedef struct {
    int64_t row_blocks, column_blocks, depth_blocks;
    int64_t stragglers; /* the last columns, if they are too few to be worth a vector */
} plan;

static plan make_plan(const lw_product *p, int threads) {
    plan plan = {.depth_blocks = 1, .stragglers = p->columns % LW_LANES};
    lw_matrix left = p->left(p, 0);
    if (plan.stragglers > MAX_STRAGGLERS || p->depth < MIN_STRAGGLER_DEPTH || (left.data && left.column_stride != 1))
        plan.stragglers = 0;

    int64_t vectors = lw_greater(lw_vectors(p->columns - plan.stragglers), 1);
    int64_t width = lw_lesser(PACKED_FLOATS / lw_greater(p->depth, 1), MAX_COLUMNS) / LW_LANES;
    bool resident = p->depth <= MAX_DEPTH && width >= lw_lesser(vectors, MIN_COLUMNS / LW_LANES);
    if (!resident) width = MAX_COLUMNS / LW_LANES;
    plan.column_blocks = lw_parts(vectors, width);
    /* Threads that share a block each pack it, so give them their own where blocks stay wide enough. */
    for (int64_t blocks = plan.column_blocks; blocks * MIN_COLUMNS <= vectors * LW_LANES; blocks++) {
        if (p->batches * blocks % threads) continue;
        plan.column_blocks = blocks;
        break;
    }
    width = lw_parts(vectors, plan.column_blocks) * LW_LANES;

    int64_t blocks = p->batches * plan.column_blocks, quanta = lw_parts(p->rows, ROW_QUANTUM);
    if (resident) {
        int64_t worthwhile = lw_lesser(p->rows * width * p->depth / MIN_TASK_WORK, p->rows / p->rows_per_delivery);
        plan.row_blocks = threads == 1 ? 1 : lw_lesser(lw_parts(TASKS_PER_THREAD * threads, blocks), worthwhile);
    } else { /* every task packs, so they are as tall as their sums allow */
        plan.depth_blocks = lw_parts(p->depth, lw_lesser(PACKED_FLOATS * 3 / 4 / width, MAX_DEPTH) / LW_LANES * LW_LANES);
        plan.row_blocks = lw_parts(quanta, SUM_FLOATS / (width + LW_LANES) / ROW_QUANTUM);
        while (blocks * plan.row_blocks % threads && blocks * plan.row_blocks < TASKS_PER_THREAD * threads)
            plan.row_blocks++;
    }
    plan.row_blocks = lw_greater(lw_lesser(plan.row_blocks, quanta), 1);
    return plan;
}

/* The part of the right factor that a thread has packed. */
typedef struct {
    int64_t batch;
    lw_range depth, columns;
    int64_t stragglers;
    lw_block panels, straggler_rows;
} packing;

static void pack(const lw_product *p, workspace *w, packing *b) {
    int64_t depth = b->depth.count, paneled = b->columns.count - b->stragglers;
    b->panels = lw_panels(w->packed, depth);
    b->straggler_rows = lw_row_major(w->stragglers, lw_round_up(depth, LW_LANES) + LW_LANES);

    lw_matrix right = p->right(p, b->batch), rest;
    if (right.data) {
        right = lw_from(right, b->depth.first, b->columns.first);
        lw_copy(b->panels, right, depth, paneled);
        rest = lw_from(right, 0, paneled);
    } else {
        p->copy_right(p, b->batch, b->depth, b->columns, b->panels);
        rest = lw_floats(lw_block_from(b->panels, 0, paneled / LW_LANES).data, LW_LANES);
    }
    lw_copy(b->straggler_rows, lw_transposed(rest), b->stragglers, depth);
}

static void multiply_strip(const lw_product *p, workspace *w, const packing *b, lw_matrix left, lw_range rows,
                           lw_block sums) {
    int64_t depth = b->depth.count, paneled = b->columns.count - b->stragglers;
    int64_t next = rows.first + rows.count < p->rows ? rows.first + rows.count : 0;
    int64_t looks = paneled ? lw_multiply_looks(rows.count, paneled, depth)
                            : lw_few_columns_looks(rows.count, b->stragglers, depth);
    lw_lookahead ahead = {0};
    lw_block copied = lw_row_major(w->strip, lw_round_up(depth, LW_LANES) + LW_LANES);
    lw_matrix strip = lw_floats(copied.data, copied.row_stride);
    if (left.data) {
        ahead = lw_plan_lookahead(lw_from(left, next, b->depth.first), lw_lesser(p->rows - next, LW_TILE_ROWS), depth, looks);
        left = lw_from(left, rows.first, b->depth.first);
        if (left.type == LW_FLOAT32 || !paneled) strip = left;
        else lw_copy(copied, left, rows.count, depth);
    } else {
        p->copy_left(p, b->batch, rows, b->depth, copied);
    }

    lw_step step = {rows.count, paneled, depth, .accumulate = b->depth.first > 0, .ahead = &ahead};
    if (paneled) lw_multiply(sums, strip, b->panels, step);
    step.columns = b->stragglers;
    if (b->stragglers) lw_multiply_few_columns(sums.data + paneled, sums.row_stride, 1, strip, b->straggler_rows, step);
}

static void run_task(const lw_product *p, const plan *plan, workspace *w, packing *b, bool packed, lw_range rows) {
    lw_matrix left = p->left(p, b->batch);
    int64_t stride = lw_round_up(b->columns.count, LW_LANES), end = rows.first + rows.count;
    int64_t group = lw_round_up(p->rows_per_delivery, LW_TILE_ROWS);
    for (int64_t d = 0; d < plan->depth_blocks; d++) {
        b->depth = lw_share(p->depth, LW_LANES, d, plan->depth_blocks);
        if (!packed) pack(p, w, b);
        for (int64_t first = rows.first, count; first < end; first += count) {
            count = end - first < group + group / 2 ? end - first : group;
            float *sums = w->sums + (plan->depth_blocks > 1 ? first - rows.first : 0) * stride;
            for (int64_t r = 0; r < count; r += LW_TILE_ROWS)
                multiply_strip(p, w, b, left, (lw_range){first + r, lw_lesser(count - r, LW_TILE_ROWS)},
                               lw_row_major(sums + r * stride, stride));
            if (d == plan->depth_blocks - 1)
                p->deliver(p, &(lw_tile){sums, stride, b->batch, first, count, b->columns.first, b->columns.count}, w->spare);
        }
    }
}

void lw_run_product(lw_thread *thread, const lw_product *p) {
    if (p->batches == 0 || p->rows == 0 || p->columns == 0) return;
    const plan plan = make_plan(p, thread->count);
    packing b;
    int64_t packed_block = -1;
    LW_FOR_TASKS(task, thread, p->batches * plan.column_blocks * plan.row_blocks) {
        int64_t block = task / plan.row_blocks, column_block = block % plan.column_blocks;
        b.batch = block / plan.column_blocks;
        b.stragglers = column_block == plan.column_blocks - 1 ? plan.stragglers : 0;
        b.columns = lw_share(p->columns - plan.stragglers, LW_LANES, column_block, plan.column_blocks);
        b.columns.count += b.stragglers;
        lw_range rows = lw_share(p->rows, ROW_QUANTUM, task % plan.row_blocks, plan.row_blocks);
        run_task(p, &plan, thread->scratch, &b, block == packed_block, rows);
        if (plan.depth_blocks == 1) packed_block = block;
    }
}

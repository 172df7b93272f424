/* Runs a product by its plan: blocked for the caches, and shared among a team.
 *
 * A thread packs a block of the right factor into its own L2, and then passes strips of the left factor over it. A task
 * is some rows of one block of columns. A thread's tasks are consecutive, so it mostly finds its block packed already,
 * and no thread waits for another. A block that is too deep for L2 is cut. Its sums then stay with one tall task; or,
 * where such tasks would be too few to balance, they are in the team's memory, and all take each cut together.
 */
#include "tile_plan.h"

enum {
    SMALL_LEFT_FLOATS = LW_L2_BYTES / sizeof(float) / 8, /* a left factor this small stays in L2, and is not prefetched */
    STRIP_FLOATS = 80 << 10,
};

/* The part of the right factor that a thread has packed. */
typedef struct {
    int64_t batch;
    lw_range depth, columns;
    int64_t paneled, leftovers;
    lw_block panels, leftover_rows;
    lw_matrix source;
    const lw_arithmetic *arithmetic;
} packing;

static const lw_arithmetic OF_FLOAT32 = {lw_multiply, lw_multiply_few_columns, false};

typedef struct {
    float packed[PACKED_FLOATS + (MOST_DEPTH + MOST_COLUMNS) * LW_LANES];
    float sums[SUM_FLOATS + LW_LANES];
    float spare[LW_SPARE_FLOATS];
    float leftovers[MOST_LEFTOVERS * (MOST_DEPTH + LW_LANES)];
    float strip[STRIP_FLOATS];
    packing packing;
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* ---- A task ---- */

static void pack(const lw_product *p, workspace *w, packing *b) {
    int64_t depth = b->depth.count;
    if (p->panels.data) {
        b->panels = lw_block_from(p->panels, b->depth.first, b->columns.first / LW_LANES);
        return;
    }
    b->panels = lw_panels(w->packed, depth);
    b->leftover_rows = lw_row_major(w->leftovers, lw_round_up(depth, LW_LANES) + LW_LANES);

    lw_matrix right = p->right(p, b->batch), rest;
    if (right.data) {
        right = lw_from(right, b->depth.first, b->columns.first);
        lw_copy(b->panels, right, depth, b->paneled);
        rest = lw_from(right, 0, b->paneled);
    } else {
        p->copy_right(p, b->batch, b->depth, b->columns, b->panels);
        rest = lw_floats((float *)lw_at(b->panels, 0, b->paneled / LW_LANES), LW_LANES);
    }
    if (b->leftovers) lw_copy(b->leftover_rows, lw_transposed(rest), b->leftovers, depth);
}

static void multiply(const packing *b, lw_matrix left, int64_t rows, lw_block sums, lw_lookahead *ahead) {
    lw_step step = {rows, b->paneled, b->depth.count, .accumulate = b->depth.first > 0};
    if (b->paneled) b->arithmetic->multiply(sums, left, b->panels, step, ahead);
    step.columns = b->leftovers;
    if (b->leftovers)
        b->arithmetic->multiply_few_columns(sums.data + b->paneled, sums.row_stride, 1, left, b->leftover_rows, step);
}

/* The hardware prefetches long streams better than instructions can. So a strip takes rows that are far apart, and the
 * next strip takes the row after each. */
static void multiply_row_streams(const packing *b, lw_matrix left, int64_t rows, lw_block sums) {
    int64_t spacing = rows / LW_TILE_ROWS, rest = spacing * LW_TILE_ROWS;
    for (int64_t r = 0; r < spacing; r++) {
        lw_matrix spaced = lw_from(left, r, 0);
        spaced.row_stride *= spacing;
        multiply(b, spaced, LW_TILE_ROWS, lw_row_major((float *)lw_at(sums, r, 0), spacing * sums.row_stride), NULL);
    }
    if (rest < rows) multiply(b, lw_from(left, rest, 0), rows - rest, lw_block_from(sums, rest, 0), NULL);
}

/* While a group is multiplied it fetches the left factor's next rows, what its delivery will touch, and its share of
 * the next block to pack. */
static void plan_prefetches(const lw_product *p, feed feed, const packing *b, lw_matrix left, const lw_tile *group,
                            lw_lookahead *ahead) {
    lw_region regions[LW_MOST_REGIONS];
    int count = 0;
    int64_t depth = b->depth.count, end = b->depth.first + depth;
    if (left.data && p->rows * p->depth > SMALL_LEFT_FLOATS) {
        int64_t lead = feed == COPIED_GROUPS ? group->rows : lw_strip_rows(b->paneled);
        int64_t rows = lw_lesser(group->rows, p->rows - group->row - lead);
        regions[count++] = (lw_region){lw_from(left, lead, 0), rows, depth};
    }
    for (int which = 0; which < LW_TOUCHED && end == p->depth; which++) regions[count++] = p->target(p, group, which);

    lw_range next_depth = {end, lw_lesser(depth, p->depth - end)}, next_columns = b->columns;
    if (end == p->depth) {
        next_depth = (lw_range){0, depth};
        next_columns.first += next_columns.count;
        next_columns.count = lw_lesser(next_columns.count, p->columns - next_columns.first);
    }
    if (next_columns.count > 0 && depth * b->paneled <= PACKED_FLOATS / 2) {
        lw_range share = {next_depth.first + next_depth.count * group->row / p->rows,
                          lw_parts(next_depth.count * group->rows, p->rows)};
        regions[count++] = p->source(p, b->batch, share, next_columns);
    }
    lw_plan_lookahead(ahead, regions, count, group->rows, b->paneled, depth);
}

static void multiply_group(const lw_product *p, feed feed, workspace *w, const packing *b, lw_matrix left,
                           const lw_tile *group) {
    lw_range rows = {group->row, group->rows};
    lw_block sums = lw_row_major((float *)group->data, group->stride);
    int64_t depth = b->depth.count, strip = lw_strip_rows(b->paneled);
    if (left.data) left = lw_from(left, rows.first, b->depth.first);
    if (left.data && !b->paneled) return multiply(b, left, rows.count, sums, NULL);
    if (feed == ROW_STREAMS) return multiply_row_streams(b, left, rows.count, sums);

    lw_lookahead ahead;
    plan_prefetches(p, feed, b, left, group, &ahead);
    if (feed == STRIPS && !b->leftovers) return multiply(b, left, rows.count, sums, &ahead);
    if (feed == COPIED_GROUPS) {
        int64_t stride = lw_round_up(rows.count, LW_LANES);
        lw_copy(lw_row_major(w->strip, stride), lw_transposed(left), depth, rows.count);
        return multiply(b, lw_transposed(lw_floats(w->strip, stride)), rows.count, sums, &ahead);
    }

    lw_block copied = lw_row_major(w->strip, lw_round_up(depth, LW_LANES) + LW_LANES);
    for (int64_t r = 0; r < rows.count; r += strip) {
        int64_t count = lw_lesser(rows.count - r, strip);
        if (!left.data) p->copy_left(p, b->batch, (lw_range){rows.first + r, count}, b->depth, copied);
        else if (feed == COPIED_STRIPS) lw_copy(copied, lw_from(left, r, 0), count, depth);
        multiply(b, feed == STRIPS ? lw_from(left, r, 0) : lw_floats(copied.data, copied.row_stride), count,
                 lw_block_from(sums, r, 0), &ahead);
    }
}

/* `sums` has the first of the rows, if they outlast one cut of the depth. */
static void multiply_rows(const lw_product *p, const plan *plan, workspace *w, lw_range rows, float *sums) {
    const packing *b = &w->packing;
    const lw_matrix left = p->left(p, b->batch);
    const int64_t stride = lw_round_up(b->columns.count, LW_LANES), end = rows.first + rows.count;
    for (int64_t first = rows.first, count; first < end; first += count) {
        count = end - first < plan->group_rows * 3 / 2 ? end - first : plan->group_rows;
        float *data = sums + (plan->depth_blocks > 1 ? first - rows.first : 0) * stride;
        lw_tile tile = {data, stride, b->batch, first, count, b->columns.first, b->columns.count};
        multiply_group(p, plan->feed, w, b, left, &tile);
        if (b->depth.first + b->depth.count == p->depth) p->deliver(p, &tile, w->spare);
    }
}

static packing describe_block(const lw_product *p, const plan *plan, int64_t block, int64_t cut) {
    const int64_t column_block = block % plan->column_blocks;
    packing b = {block / plan->column_blocks, .depth = lw_share(p->depth, LW_LANES, cut, plan->depth_blocks)};
    b.columns = lw_share(p->columns - plan->leftovers, plan->column_quantum, column_block, plan->column_blocks);
    b.paneled = b.columns.count;
    b.leftovers = column_block == plan->column_blocks - 1 ? plan->leftovers : 0;
    b.columns.count += b.leftovers;
    b.source = p->right(p, b.batch);
    b.arithmetic = p->arithmetic ? p->arithmetic : &OF_FLOAT32;
    return b;
}

static bool is_same_block(const packing *a, const packing *b) {
    const lw_matrix x = a->source, y = b->source;
    return a->arithmetic == b->arithmetic &&
           x.data == y.data && x.type == y.type && x.row_stride == y.row_stride && x.column_stride == y.column_stride &&
           a->batch == b->batch && a->depth.first == b->depth.first && a->depth.count == b->depth.count &&
           a->columns.first == b->columns.first && a->columns.count == b->columns.count && a->paneled == b->paneled;
}

/* A matrix that the loop just before packed still holds, since a product does not write to its factors. So the
 * projections of one input pack it once. */
static void have_packed(lw_thread *thread, const lw_product *p, packing b) {
    workspace *w = thread->scratch;
    const bool follows = thread->packed_in && thread->packed_in + 1 == thread->loop && b.source.data;
    if (!(thread->packed_in == thread->loop || follows) || !is_same_block(&w->packing, &b)) {
        w->packing = b;
        pack(p, w, &w->packing);
    }
    thread->packed_in = thread->loop;
}

static void run_cuts(lw_thread *thread, const lw_product *p, const plan *plan, lw_range cuts) {
    workspace *w = thread->scratch;
    const int64_t blocks = p->batches * plan->column_blocks, band = plan->row_blocks / plan->bands;
    LW_FOR_TASKS(task, thread, blocks * plan->row_blocks) {
        int64_t digits = task;
        const int64_t within = lw_take_digit(&digits, band), block = lw_take_digit(&digits, blocks);
        const lw_range rows = lw_share(p->rows, plan->row_quantum, digits * band + within, plan->row_blocks);
        for (int64_t cut = cuts.first; cut < cuts.first + cuts.count; cut++) {
            have_packed(thread, p, describe_block(p, plan, block, cut));
            const int64_t stride = lw_round_up(w->packing.columns.count, LW_LANES);
            const int64_t offset = block * plan->shared_floats + rows.first * stride;
            multiply_rows(p, plan, w, rows, plan->shared_floats ? (float *)thread->shared + offset : w->sums);
        }
    }
}

void lw_run_product(lw_thread *thread, const lw_product *p) {
    const plan plan = lw_plan_product(p, thread->count, thread->shared != NULL);
    if (!plan.shared_floats) return run_cuts(thread, p, &plan, (lw_range){0, plan.depth_blocks});
    for (int64_t cut = 0; cut < plan.depth_blocks; cut++) {
        lw_barrier(thread);
        run_cuts(thread, p, &plan, (lw_range){cut, 1});
    }
}

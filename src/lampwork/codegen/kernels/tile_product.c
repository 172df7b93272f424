/* Blocks a product for the caches and shares it among a team.
 *
 * A thread packs a block of the right factor into its own L2, and then passes strips of the left factor over it. A task
 * is some rows of one block of columns. A thread's tasks are consecutive, so it mostly finds its block packed already,
 * and no thread waits for another. A block that is too deep for L2 is cut. Its sums then stay with one tall task; or,
 * where such tasks would be too few to balance, they are in the team's memory, and all take each cut together.
 */
#include "tile.h"

enum {
    PACKED_FLOATS = LW_L2_BYTES / sizeof(float) * 5 / 8,
    SUM_FLOATS = LW_L2_BYTES / sizeof(float) / 4,
    SMALL_LEFT_FLOATS = LW_L2_BYTES / sizeof(float) / 8, /* it stays in L2, and needs no prefetching */
    STRIP_FLOATS = 80 << 10,
    MOST_DEPTH = 4096,
    MOST_GROUP_DEPTH = 1024, /* where a whole group of the left factor is copied */
    FEW_ROWS = 128,
    ROWS_TO_REPAY_PACKING = 192,
    SHALLOW_DEPTH = 128,
    MOST_COLUMNS = LW_MOST_PACKED_COLUMNS - LW_LANES,
    LEAST_COLUMNS = 48, /* with fewer, the left factor cannot arrive from memory as fast as it is used */
    /* A block of the whole depth is still quicker than cuts at half of that, since the left factor is read in order. */
    LEAST_VECTORS = LEAST_COLUMNS / 2 / LW_LANES > LW_WIDE_VECTORS ? LEAST_COLUMNS / 2 / LW_LANES : LW_WIDE_VECTORS,
    MOST_STRAGGLERS = LW_LANES / 2,
    LEAST_STRAGGLER_DEPTH = 4 * LW_LANES,
    GROUP_ROWS = 48, /* that are delivered together. They make whole strips of either tile, and whole vectors */
    STREAMED_BYTES = 512 << 10,
    MOST_JOINED_GROUPS = 6, /* a vector of their columns, turned, must fit in `spare` */
    TASKS_PER_THREAD = 32,
    TALL_TASKS_PER_THREAD = 8,
    LEAST_WORK_OF_A_CUT = 32 * 4096 * LW_LANES, /* for each thread, to be worth a barrier */
    LEAST_TASK_WORK = 4096 * LW_LANES, /* multiplications: about a microsecond */
};

/* The part of the right factor that a thread has packed. */
typedef struct {
    int64_t batch;
    lw_range depth, columns;
    int64_t paneled, stragglers;
    lw_block panels, straggler_rows;
    lw_matrix source;
    const lw_arithmetic *arithmetic;
} packing;

static const lw_arithmetic OF_FLOAT32 = {lw_multiply, lw_multiply_few_columns};

typedef struct {
    float packed[PACKED_FLOATS + (MOST_DEPTH + MOST_COLUMNS) * LW_LANES];
    float sums[SUM_FLOATS + LW_LANES];
    float spare[LW_SPARE_FLOATS];
    float stragglers[MOST_STRAGGLERS * (MOST_DEPTH + LW_LANES)];
    float strip[STRIP_FLOATS];
    packing packing;
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* ---- The plan ---- */

/* How the left factor reaches the tile. */
typedef enum {
    ROW_STREAMS,   /* in place, with one tile to a strip: as fast as memory can bring it */
    STRIPS,        /* in place, while the next strip is prefetched */
    COPIED_STRIPS, /* widened or gathered first */
    COPIED_GROUPS, /* contiguous across rows, where each step of depth would be a page of its own */
} feed;

typedef struct {
    feed feed;
    int64_t row_blocks, column_blocks, depth_blocks, row_quantum, column_quantum;
    int64_t stragglers;    /* the last columns, if they are too few to be worth a vector */
    int64_t group_rows;
    int64_t bands;         /* of row blocks. The tasks of one go through every block before those of the next */
    int64_t shared_floats; /* of each block's sums, if they are the team's */
} plan;

static feed choose_feed(lw_matrix left, int64_t vectors) {
    if (left.data && left.column_stride == 1 && left.type == LW_FLOAT32)
        return vectors <= LW_TILE_VECTORS ? ROW_STREAMS : STRIPS;
    if (left.data && left.column_stride != 1 && left.row_stride == 1) return COPIED_GROUPS;
    return COPIED_STRIPS;
}

/* Whether each thread takes its own rows through every block, which it then has to pack for itself. */
static bool keeps_rows(const lw_product *p, int threads) {
    return p->rows_are_tokens && p->batches == 1 && p->rows >= ROWS_TO_REPAY_PACKING * threads;
}

/* Returns the vectors in the widest block. */
static int64_t plan_columns(plan *plan, const lw_product *p, int64_t vectors, int64_t most, int threads) {
    int64_t blocks = lw_parts(vectors, most);
    /* Threads that share a block each pack it, so give them their own where blocks stay wide enough. */
    for (int64_t more = blocks; !keeps_rows(p, threads) && more * LEAST_COLUMNS <= vectors * LW_LANES; more++) {
        if (p->batches * more % threads) continue;
        blocks = more;
        break;
    }
    int64_t quantum = vectors % (blocks * LW_WIDE_VECTORS) ? LW_TILE_VECTORS : LW_WIDE_VECTORS;
    if (lw_parts(lw_parts(vectors, quantum), blocks) * quantum > most || vectors < blocks * quantum) quantum = 1;
    plan->column_blocks = blocks, plan->column_quantum = quantum * LW_LANES;
    return lw_lesser(lw_parts(lw_parts(vectors, quantum), blocks) * quantum, vectors);
}

static plan make_plan(const lw_product *p, int threads) {
    plan plan = {.stragglers = p->columns % LW_LANES};
    lw_matrix left = p->left(p, 0);
    if (plan.stragglers > MOST_STRAGGLERS || p->depth < LEAST_STRAGGLER_DEPTH || (left.data && left.column_stride != 1))
        plan.stragglers = 0;
    if (p->panels.data) plan.stragglers = 0;
    const int64_t room = p->panels.data ? PACKED_FLOATS / 2 : PACKED_FLOATS; /* for this block and the next */

    /* A block has the whole depth if that leaves it wide enough. One that must repay a copy has to be wider. */
    int64_t vectors = lw_greater(lw_vectors(p->columns - plan.stragglers), 1);
    int64_t fitting = lw_lesser(room / lw_greater(p->depth, 1), MOST_COLUMNS) / LW_LANES;
    int64_t enough = choose_feed(left, vectors) >= COPIED_STRIPS ? MOST_COLUMNS / 2 / LW_LANES : LEAST_VECTORS;
    bool deep = fitting < lw_lesser(vectors, enough);
    while (fitting < vectors && fitting % lw_strip_vectors(fitting * LW_LANES)) fitting--;
    int64_t width = plan_columns(&plan, p, vectors, deep ? MOST_COLUMNS / LW_LANES : fitting, threads) * LW_LANES;
    plan.feed = choose_feed(left, width / LW_LANES);

    int64_t depth = MOST_DEPTH;
    if (p->depth * width > room) depth = lw_lesser(depth, room * 3 / 4 / width / LW_LANES * LW_LANES);
    /* Only a shallow block of a factor that is contiguous across the depth can be prefetched whole. */
    bool right_dominates = p->rows <= FEW_ROWS && p->depth * p->columns > PACKED_FLOATS;
    if (right_dominates && p->right(p, 0).column_stride == 1) depth = SHALLOW_DEPTH;
    if (plan.feed == COPIED_GROUPS && p->depth > MOST_GROUP_DEPTH) depth = SHALLOW_DEPTH;
    plan.depth_blocks = lw_greater(lw_parts(p->depth, depth), 1);

    /* Dot products only stream the left factor, and a taller group makes longer streams. */
    const int64_t row_bytes = lw_greater(p->depth * lw_bytes(left.type), 1);
    const int64_t groups = left.data && p->columns == plan.stragglers ? STREAMED_BYTES / row_bytes / GROUP_ROWS : 1;
    plan.group_rows = lw_greater(lw_lesser(groups, MOST_JOINED_GROUPS), 1) * GROUP_ROWS;

    int64_t blocks = p->batches * plan.column_blocks;
    plan.row_quantum = p->rows >= 2 * threads * GROUP_ROWS ? GROUP_ROWS : lw_strip_rows(width) * 2;
    int64_t quanta = lw_parts(p->rows, plan.row_quantum);
    const int64_t cut = p->depth / plan.depth_blocks, sums = p->rows * (width + LW_LANES) + LW_LANES;
    if (plan.depth_blocks > 1) { /* every task packs, so they are as tall as their sums allow */
        plan.row_blocks = lw_parts(quanta, SUM_FLOATS / (width + LW_LANES) / plan.row_quantum);
        bool is_fine = plan.row_blocks == 1 && (threads == 1 || blocks >= TALL_TASKS_PER_THREAD * threads);
        if (!is_fine && blocks * sums * sizeof(float) <= LW_SHARED_BYTES && blocks >= threads &&
            p->batches * p->rows * p->columns * cut >= LEAST_WORK_OF_A_CUT * threads)
            plan.shared_floats = sums;
        while (blocks * plan.row_blocks % threads && blocks * plan.row_blocks < TALL_TASKS_PER_THREAD * threads)
            plan.row_blocks++;
    }
    if (plan.depth_blocks == 1 || plan.shared_floats) {
        int64_t worthwhile = lw_parts(p->rows, plan.group_rows);
        if (plan.group_rows > GROUP_ROWS && p->rows > GROUP_ROWS) worthwhile = lw_round_up(worthwhile, threads);
        worthwhile = lw_lesser(worthwhile, p->rows * width * cut / LEAST_TASK_WORK);
        plan.row_blocks = threads == 1 ? 1 : lw_lesser(lw_parts(TASKS_PER_THREAD * threads, blocks), worthwhile);
    }
    plan.row_blocks = lw_greater(lw_lesser(plan.row_blocks, quanta), 1);
    plan.bands = keeps_rows(p, threads) && lw_round_up(plan.row_blocks, threads) <= quanta ? threads : 1;
    plan.row_blocks = lw_round_up(plan.row_blocks, plan.bands);
    return plan;
}

/* ---- A task ---- */

static void pack(const lw_product *p, workspace *w, packing *b) {
    int64_t depth = b->depth.count;
    if (p->panels.data) {
        b->panels = lw_block_from(p->panels, b->depth.first, b->columns.first / LW_LANES);
        return;
    }
    b->panels = lw_panels(w->packed, depth);
    b->straggler_rows = lw_row_major(w->stragglers, lw_round_up(depth, LW_LANES) + LW_LANES);

    lw_matrix right = p->right(p, b->batch), rest;
    if (right.data) {
        right = lw_from(right, b->depth.first, b->columns.first);
        lw_copy(b->panels, right, depth, b->paneled);
        rest = lw_from(right, 0, b->paneled);
    } else {
        p->copy_right(p, b->batch, b->depth, b->columns, b->panels);
        rest = lw_floats((float *)lw_at(b->panels, 0, b->paneled / LW_LANES), LW_LANES);
    }
    if (b->stragglers) lw_copy(b->straggler_rows, lw_transposed(rest), b->stragglers, depth);
}

static void multiply(const packing *b, lw_matrix left, int64_t rows, lw_block sums, lw_lookahead *ahead) {
    lw_step step = {rows, b->paneled, b->depth.count, .accumulate = b->depth.first > 0};
    if (b->paneled) b->arithmetic->multiply(sums, left, b->panels, step, ahead);
    step.columns = b->stragglers;
    if (b->stragglers)
        b->arithmetic->multiply_few_columns(sums.data + b->paneled, sums.row_stride, 1, left, b->straggler_rows, step);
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
    if (feed == STRIPS && !b->stragglers) return multiply(b, left, rows.count, sums, &ahead);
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
    b.columns = lw_share(p->columns - plan->stragglers, plan->column_quantum, column_block, plan->column_blocks);
    b.paneled = b.columns.count;
    b.stragglers = column_block == plan->column_blocks - 1 ? plan->stragglers : 0;
    b.columns.count += b.stragglers;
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
    const plan plan = make_plan(p, thread->count);
    if (!plan.shared_floats) return run_cuts(thread, p, &plan, (lw_range){0, plan.depth_blocks});
    for (int64_t cut = 0; cut < plan.depth_blocks; cut++) {
        lw_barrier(thread);
        run_cuts(thread, p, &plan, (lw_range){cut, 1});
    }
}

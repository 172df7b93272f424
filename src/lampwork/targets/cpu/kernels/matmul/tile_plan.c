/* The tiling choices of a product, in the order in which they are made: columns, then depth, then rows. */
#include "tile_plan.h"

enum {
    GROUP_ROWS = 48,             /* whole strips of either register tile, and whole vectors */
    MOST_JOINED_GROUPS = 6,      /* a transposed vector of their columns must fit in LW_SPARE_FLOATS */
    STREAMED_BYTES = 512 << 10,  /* a group of dot products reads about this much */
    MOST_GROUP_DEPTH = 512,      /* where a whole group of the left factor is copied */
    SHALLOW_DEPTH = 128,
    FEW_ROWS = 128,
    ROWS_TO_REPAY_PACKING = 192,
    LEAST_LEFTOVER_DEPTH = 4 * LW_LANES,
    LEAST_COLUMNS = 48, /* with fewer, the left factor cannot arrive from memory as fast as it is used */
    /* A block of the whole depth is still quicker than cuts at half of that, since the left factor is read in order. */
    LEAST_VECTORS = LEAST_COLUMNS / 2 / LW_LANES > LW_WIDE_VECTORS ? LEAST_COLUMNS / 2 / LW_LANES : LW_WIDE_VECTORS,
    TASKS_PER_THREAD = 32,
    TALL_TASKS_PER_THREAD = 8,
    LEAST_WORK_OF_A_CUT = 32 * 4096 * LW_LANES, /* for each thread, to be worth a barrier */
    LEAST_TASK_WORK = 4096 * LW_LANES,          /* multiplications: about a microsecond */
};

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

/* Blocks that are packed already share the cache with the next one, which is being prefetched. */
static int64_t room_for_a_block(const lw_product *p) { return p->panels.data ? PACKED_FLOATS / 2 : PACKED_FLOATS; }

/* ---- Columns ---- */

/* Leftover columns are dot products, which need a left factor that is contiguous along the depth. */
static int64_t choose_leftovers(const lw_product *p, lw_matrix left) {
    const bool can_be_dots =
        !p->panels.data && p->depth >= LEAST_LEFTOVER_DEPTH && (!left.data || left.column_stride == 1);
    return can_be_dots && p->columns % LW_LANES <= MOST_LEFTOVERS ? p->columns % LW_LANES : 0;
}

/* A block has the whole depth if that leaves it wide enough. One that must repay a copy of the left has to be wider. */
static int64_t most_vectors_in_a_block(const lw_product *p, lw_matrix left, int64_t vectors) {
    const int64_t enough = choose_feed(left, vectors) >= COPIED_STRIPS ? MOST_COLUMNS / 2 / LW_LANES : LEAST_VECTORS;
    if (choose_feed(left, vectors) == COPIED_GROUPS && lw_parts(p->depth, MOST_GROUP_DEPTH) == 2)
        return MOST_COLUMNS / LW_LANES;
    int64_t fitting = lw_lesser(room_for_a_block(p) / lw_greater(p->depth, 1), MOST_COLUMNS) / LW_LANES;
    if (fitting < lw_lesser(vectors, enough)) return MOST_COLUMNS / LW_LANES;
    while (fitting < vectors && fitting % lw_strip_vectors(fitting * LW_LANES)) fitting--;
    return fitting;
}

/* Threads that share a block each pack it, so each gets its own where the blocks stay wide enough. */
static int64_t choose_column_blocks(const lw_product *p, int64_t vectors, int64_t most, int threads) {
    const int64_t fewest = lw_parts(vectors, most);
    if (p->columns % LW_LANES && p->rows >= FEW_ROWS * threads) return fewest; /* uneven blocks would not balance */
    for (int64_t blocks = fewest; !keeps_rows(p, threads) && blocks * LEAST_COLUMNS <= vectors * LW_LANES; blocks++)
        if (p->batches * blocks % threads == 0) return blocks;
    return fewest;
}

static int64_t widest_block(int64_t vectors, int64_t blocks, int64_t quantum) {
    return lw_parts(lw_parts(vectors, quantum), blocks) * quantum;
}

/* Blocks are whole register tiles, unless that would make one too wide or leave one empty. */
static int64_t choose_vector_quantum(int64_t vectors, int64_t blocks, int64_t most) {
    const int64_t tile = vectors % (blocks * LW_WIDE_VECTORS) ? LW_TILE_VECTORS : LW_WIDE_VECTORS;
    return widest_block(vectors, blocks, tile) > most || vectors < blocks * tile ? 1 : tile;
}

/* ---- Depth ---- */

static int64_t deepest_cut(const lw_product *p, feed feed, int64_t width) {
    /* Only a shallow block of a factor that is contiguous across the depth can be prefetched whole. */
    const bool right_dominates = p->rows <= FEW_ROWS && p->depth * p->columns > PACKED_FLOATS;
    if (right_dominates && p->right(p, 0).column_stride == 1) return SHALLOW_DEPTH;
    if (feed == COPIED_GROUPS) return p->depth > 2 * MOST_GROUP_DEPTH ? SHALLOW_DEPTH : MOST_GROUP_DEPTH;
    if (p->depth * width <= room_for_a_block(p)) return MOST_DEPTH;
    return lw_lesser(MOST_DEPTH, room_for_a_block(p) * 3 / 4 / width / LW_LANES * LW_LANES);
}

/* ---- Rows ---- */

/* Dot products only stream the left factor, and a taller group makes longer streams. */
static int64_t choose_group_rows(const lw_product *p, lw_matrix left, int64_t leftovers) {
    if (!left.data || p->columns != leftovers) return GROUP_ROWS;
    const int64_t groups = STREAMED_BYTES / lw_greater(p->depth * lw_bytes(left.type), 1) / GROUP_ROWS;
    return lw_greater(lw_lesser(groups, MOST_JOINED_GROUPS), 1) * GROUP_ROWS;
}

/* Where the depth is cut, every task packs each cut, so tasks are as tall as their sums allow. */
static int64_t tallest_row_blocks(const lw_product *p, const plan *plan, int64_t width) {
    return lw_parts(lw_parts(p->rows, plan->row_quantum), SUM_FLOATS / (width + LW_LANES) / plan->row_quantum);
}

/* The team holds the sums, and takes each cut together, where tall tasks would pack twice or be too few to balance. */
static int64_t choose_shared_floats(const lw_product *p, const plan *plan, int64_t width, int threads) {
    const int64_t blocks = p->batches * plan->column_blocks, sums = p->rows * (width + LW_LANES) + LW_LANES;
    if (plan->depth_blocks == 1 || blocks < threads || blocks * sums * sizeof(float) > LW_SHARED_BYTES) return 0;
    if (tallest_row_blocks(p, plan, width) == 1 && (threads == 1 || blocks >= TALL_TASKS_PER_THREAD * threads))
        return 0;
    const int64_t work_of_a_cut = p->batches * p->rows * p->columns * (p->depth / plan->depth_blocks);
    return work_of_a_cut >= LEAST_WORK_OF_A_CUT * threads ? sums : 0;
}

static int64_t choose_row_blocks(const lw_product *p, const plan *plan, int64_t width, int threads) {
    const int64_t blocks = p->batches * plan->column_blocks;
    if (plan->depth_blocks > 1 && !plan->shared_floats) {
        int64_t count = tallest_row_blocks(p, plan, width);
        while (blocks * count % threads && blocks * count < TALL_TASKS_PER_THREAD * threads) count++;
        return count;
    }
    if (threads == 1) return 1;
    const int64_t groups = lw_parts(p->rows, plan->group_rows);
    const int64_t by_groups =
        plan->group_rows > GROUP_ROWS && p->rows > GROUP_ROWS ? lw_round_up(groups, threads) : groups;
    const int64_t by_work = p->rows * width * (p->depth / plan->depth_blocks) / LEAST_TASK_WORK;
    if (groups > 1 && blocks * by_groups < threads)
        return lw_lesser(threads / blocks, by_work); /* or some would idle */
    return lw_lesser(lw_parts(TASKS_PER_THREAD * threads, blocks), lw_lesser(by_groups, by_work));
}

plan lw_plan_product(const lw_product *p, int threads, bool has_shared_memory) {
    const lw_matrix left = p->left(p, 0);
    plan plan = {.leftovers = choose_leftovers(p, left)};

    const int64_t vectors = lw_greater(lw_vectors(p->columns - plan.leftovers), 1);
    const int64_t most = most_vectors_in_a_block(p, left, vectors);
    plan.column_blocks = choose_column_blocks(p, vectors, most, threads);
    const int64_t quantum = choose_vector_quantum(vectors, plan.column_blocks, most);
    const int64_t width = lw_lesser(widest_block(vectors, plan.column_blocks, quantum), vectors) * LW_LANES;
    plan.column_quantum = quantum * LW_LANES;
    plan.feed = choose_feed(left, width / LW_LANES);

    plan.depth_blocks = lw_greater(lw_parts(p->depth, deepest_cut(p, plan.feed, width)), 1);

    plan.group_rows = choose_group_rows(p, left, plan.leftovers);
    plan.row_quantum = p->rows >= 2 * threads * GROUP_ROWS ? GROUP_ROWS : lw_strip_rows(width) * 2;
    plan.shared_floats = has_shared_memory ? choose_shared_floats(p, &plan, width, threads) : 0;
    const int64_t quanta = lw_parts(p->rows, plan.row_quantum);
    const int64_t row_blocks = lw_greater(lw_lesser(choose_row_blocks(p, &plan, width, threads), quanta), 1);
    plan.bands = keeps_rows(p, threads) && lw_round_up(row_blocks, threads) <= quanta ? threads : 1;
    plan.row_blocks = lw_round_up(row_blocks, plan.bands);
    return plan;
}

double lw_overhead(const lw_product *p, bool is_transposed) {
    const double copying = 0.5, transposing = 0.6, gathering = 2, regrouping = 1, turning = 0.4; /* for each element */
    lw_matrix left = p->left(p, 0), right = p->right(p, 0);
    double rows = p->rows, columns = p->columns, depth = p->depth;
    double idle_lanes = lw_round_up(p->columns, LW_LANES) - p->columns;
    if (left.column_stride == 1 && idle_lanes >= LW_LANES / 2) idle_lanes = 1; /* dot products take the rest */
    double packing = right.column_stride == 1 ? copying : right.row_stride == 1 ? transposing : gathering;
    double cycles = columns * depth * packing + rows * depth * idle_lanes / (2 * LW_LANES);
    if (left.column_stride != 1) cycles += rows * depth * regrouping;
    return is_transposed ? cycles + rows * columns * turning : cycles;
}

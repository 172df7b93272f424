/* How a product is cut into blocks and tasks. tile_plan.c makes every such choice, and none of them affects a result's
 * meaning. The limits here size the buffers of tile_product.c, which follows the plan. */
#ifndef LW_TILE_PLAN_H
#define LW_TILE_PLAN_H

#include "tile.h"

enum {
    PACKED_FLOATS = LW_L2_BYTES / sizeof(float) * 5 / 8, /* a packed block of the right factor */
    SUM_FLOATS = LW_L2_BYTES / sizeof(float) / 4,        /* the sums that a task keeps from one cut to the next */
    MOST_DEPTH = 4096,
    MOST_COLUMNS = LW_MOST_PACKED_COLUMNS - LW_LANES,
    MOST_LEFTOVERS = LW_LANES / 2,
};

/* How the left factor reaches the register tile. */
typedef enum {
    ROW_STREAMS,   /* in place, with one tile to a strip: as fast as memory can bring it */
    STRIPS,        /* in place, while the next strip is prefetched */
    COPIED_STRIPS, /* widened or gathered first */
    COPIED_GROUPS, /* contiguous across rows, where each step of depth would be a page of its own */
} feed;

typedef struct {
    feed feed;
    int64_t row_blocks, column_blocks, depth_blocks;
    int64_t row_quantum, column_quantum; /* each block starts at a multiple of these */
    int64_t leftovers;                   /* the last columns, if they are too few to be worth a vector */
    int64_t group_rows;                  /* how many rows reach the epilogue together */
    int64_t bands;                       /* runs of row blocks. A band's tasks visit every block before the next band's */
    int64_t shared_floats;               /* the size of each block's sums if the team holds them, or else 0 */
} plan;

plan lw_plan_product(const lw_product *product, int threads, bool has_shared_memory);

/* Roughly the cycles that a product takes beyond its multiplications. Of a product and its transpose, the cheaper is run. */
double lw_overhead(const lw_product *product, bool is_transposed);

#endif

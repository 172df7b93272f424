/* Plans what the register tile prefetches. A tile can only fetch in a straight line, which costs it no branch. */
#include "tile.h"

enum { MOST_STEP = 2 * LW_CACHE_LINE }; /* bytes */

/* A region as runs of contiguous bytes, or none. */
typedef struct {
    int64_t count, bytes, stride;
} runs;

static runs runs_of(const lw_region *r) {
    lw_matrix m = r->matrix;
    if (!m.data || r->rows <= 0 || r->columns <= 0 || (m.column_stride != 1 && m.row_stride != 1)) return (runs){0};
    int64_t size = lw_bytes(m.type);
    runs found = {r->rows, r->columns * size, m.row_stride * size};
    if (m.column_stride != 1) found = (runs){r->columns, r->rows * size, m.column_stride * size};
    if (found.count > 1 && found.stride == 0) return (runs){1, found.bytes, 0};
    if (found.count > 1 && found.stride == found.bytes) return (runs){1, found.count * found.bytes, 0};
    return found;
}

/* A tile takes `steps` steps, in which it should fetch about `share` bytes. */
static lw_walks walks_over(const char *start, runs r, int64_t steps, int64_t share) {
    if (2 * r.bytes < share && 2 * r.bytes < r.count * MOST_STEP) /* across short runs */
        return (lw_walks){start, r.stride, LW_CACHE_LINE, r.count, MOST_STEP, lw_parts(r.bytes, MOST_STEP)};
    if (r.count > 1 && r.bytes < share && r.bytes <= steps * LW_CACHE_LINE) /* along two runs side by side */
        return (lw_walks){start, lw_parts(r.bytes, steps), r.stride, steps, 2 * r.stride, lw_parts(r.count, 2)};
    int64_t step = lw_lesser(lw_parts(r.bytes, lw_greater(r.bytes / share, 1) * steps), MOST_STEP);
    return (lw_walks){start, step, step / 2, lw_parts(r.bytes, step), r.stride, r.count};
}

void lw_plan_lookahead(lw_lookahead *ahead, const lw_region *regions, int count, int64_t rows, int64_t columns,
                       int64_t depth) {
    ahead->count = ahead->current = ahead->steps_taken = 0;
    int64_t tiles = lw_parts(rows, lw_strip_rows(columns)) * lw_parts(lw_vectors(columns), lw_strip_vectors(columns));
    int64_t steps = depth / LW_DEPTH_PER_PREFETCH, bytes = 0;
    if (tiles == 0 || steps == 0) return;
    runs all[LW_MOST_REGIONS];
    for (int i = 0; i < count; i++) all[i] = runs_of(regions + i), bytes += all[i].count * all[i].bytes;

    /* A fetch holds a buffer that the tile's own loads need, so the pace is no faster than it must be. */
    int64_t share = steps * lw_lesser(lw_parts(bytes, tiles * steps), MOST_STEP);
    for (int i = 0; i < count; i++)
        if (all[i].count) ahead->regions[ahead->count++] = walks_over(regions[i].matrix.data, all[i], steps, share);
}

/* Plans what the register tile prefetches. A tile can only fetch in a straight line, which costs it no branch. */
#include "tile.h"

enum { BYTES_PER_STEP = 2 * LW_CACHE_LINE };

/* A region as runs of contiguous bytes, or none. */
typedef struct {
    int64_t count, bytes, stride;
} runs;

static runs runs_of(const lw_region *r) {
    lw_matrix m = r->matrix;
    if (!m.data || r->rows <= 0 || r->columns <= 0) return (runs){0};
    int64_t size = lw_bytes(m.type);
    runs found = m.column_stride == 1 ? (runs){r->rows, r->columns * size, m.row_stride * size}
                 : m.row_stride == 1  ? (runs){r->columns, r->rows * size, m.column_stride * size}
                                      : (runs){0};
    if (found.stride == found.bytes) found.bytes *= found.count;
    if (found.count && (found.stride == 0 || found.stride * found.count == found.bytes)) found.count = 1;
    return found;
}

void lw_plan_lookahead(lw_lookahead *ahead, const lw_region *regions, int count, int64_t rows, int64_t columns,
                       int64_t depth) {
    ahead->count = ahead->current = ahead->steps_taken = 0;
    bool wide = lw_strip_rows(columns) == LW_WIDE_ROWS;
    int64_t tiles = wide ? lw_parts(rows, LW_WIDE_ROWS) * (lw_vectors(columns) / LW_WIDE_VECTORS)
                         : lw_parts(rows, LW_TILE_ROWS) * lw_parts(lw_vectors(columns), LW_TILE_VECTORS);
    int64_t steps_per_tile = depth / LW_DEPTH_PER_PREFETCH, bytes = 0;
    runs all[LW_MOST_REGIONS];
    for (int i = 0; i < count; i++) all[i] = runs_of(regions + i), bytes += all[i].count * all[i].bytes;
    if (tiles * steps_per_tile == 0) return;

    /* A fetch holds a buffer that the tile's own loads need, so the pace is no faster than it must be. */
    int64_t pace = lw_lesser(lw_parts(bytes, tiles * steps_per_tile), BYTES_PER_STEP);
    for (int i = 0; i < count; i++) {
        runs r = all[i];
        const char *start = regions[i].matrix.data;
        if (r.count == 0) continue;
        lw_walks *w = ahead->regions + ahead->count++;
        if (r.bytes < steps_per_tile * LW_CACHE_LINE / 4 && r.bytes < r.count * BYTES_PER_STEP) {
            /* Short runs would each waste most of a tile, so the walks go across them. */
            *w = (lw_walks){start, r.stride, LW_CACHE_LINE, r.count, BYTES_PER_STEP, lw_parts(r.bytes, BYTES_PER_STEP)};
        } else if (r.count > 1 && r.bytes <= steps_per_tile * LW_CACHE_LINE && r.bytes < pace * steps_per_tile) {
            /* A tile takes two runs side by side. */
            *w = (lw_walks){start, lw_parts(r.bytes, steps_per_tile), r.stride, 1, 2 * r.stride, lw_parts(r.count, 2)};
        } else {
            int64_t steps = lw_greater(r.bytes / (pace * steps_per_tile), 1) * steps_per_tile;
            int64_t step = lw_lesser(lw_parts(r.bytes, steps), BYTES_PER_STEP);
            *w = (lw_walks){start, step, step / 2, lw_parts(r.bytes, step), r.stride, r.count};
        }
    }
}

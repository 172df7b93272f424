/* The product of rounded activations and a quantized weight, as a matmul or a convolution.
 *
 * A task is some rows by some columns of one group. Its rows stay in L2, and a strip of weights passes over all of them
 * while the next strip is fetched. A convolution first gathers each row from the pixels under its window.
 */
#include "byte_tiles.h"

enum {
    MOST_ROWS = 132,
    LEAST_ROWS = 8,
    MOST_DEPTH = 1 << 16,
    LEFT_BYTES = LW_L2_BYTES / 2,
    RESIDENT_BYTES = LW_L2_BYTES / 4, /* a weight this small stays in L2, so short tasks can each read all of it */
    SUM_FLOATS = 4 << 10,             /* they stay in L1 for the epilogue */
    UNPACKED_BYTES = 512 << 10,
    FEWEST_ROWS_TO_UNPACK = 9,
    TASKS_PER_THREAD = 6,
    LEAST_TASK_WORK = 1 << 16,
    MOST_STREAMED_ROWS = 2,
    LEAST_STREAMED_WEIGHTS = 1 << 19, /* of a task, so that its streams are long */
    LEAD_BYTES = 1024, /* how far a lone tile prefetches */
};

typedef struct {
    float sums[MOST_ROWS * (LW_LONGEST_BLOCK + LW_STRIP) + LW_LANES];
    uint8_t gathered[LEAST_ROWS * (MOST_DEPTH + MOST_DEPTH / 4) + LEFT_BYTES];
    char unpacked[UNPACKED_BYTES];
    uint8_t zero_points[MOST_DEPTH];
    bool is_spoiled[MOST_ROWS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* The left factor of a task. With 16 bits, each row of the result has two. */
typedef struct {
    const uint8_t *bytes;
    int64_t stride, group;
    lw_range rows;
    bool any_is_spoiled;
} left_rows;

typedef lw_quantized_product_problem problem;

static int64_t volume(const int64_t size[3]) { return size[0] * size[1] * size[2]; }

/* ---- The left factor ---- */

/* It has room for a second word after each block's scale. */
static int64_t gathered_stride(const lw_layout *l) { return lw_row_bytes(l->block + 4, lw_block_count(l)); }

static bool reads_own_pixels(const problem *p) {
    for (int axis = 0; axis < 3; axis++)
        if (p->window[axis] != 1 || p->stride[axis] != 1 || p->padding[axis] || p->in_size[axis] != p->out_size[axis])
            return false;
    return true;
}

/* For runs of bytes that are too short for memcpy to be worth a call. */
LW_INLINE void copy_bytes(uint8_t *to, const uint8_t *from, int64_t count) {
    const int64_t vector = sizeof(lw_vi);
    if (count < vector) return (void)__builtin_memcpy(to, from, count);
    for (int64_t at = 0; at < count - vector; at += vector) {
        lw_vi bytes = lw_read_lanes(from + at);
        __asm__("" : "+r"(at)); /* or the compiler would make a memcpy of the loop */
        lw_write_lanes(to + at, bytes);
    }
    lw_write_lanes(to + count - vector, lw_read_lanes(from + count - vector));
}

/* Copies one pixel to the place of one tap. A pixel of -1 is padding. */
LW_INLINE void gather_tap(const problem *p, const workspace *w, const left_rows *left, uint8_t *row, int64_t tap,
                          int64_t pixel, int64_t tap_blocks) {
    const lw_layout *l = &p->layout;
    const int64_t source = pixel * l->groups + left->group, pitch = tap_blocks * l->block,
                  planes = lw_planes(l->rounding);
    const uint8_t *rounded = p->rounded;
    if (!lw_is_rotated(l))
        return copy_bytes(row + tap * l->channels, pixel < 0 ? w->zero_points : rounded + source * l->channels,
                          l->channels);
    for (int64_t plane = 0; plane < planes; plane++, row += left->stride) {
        float *scales = (float *)(row + l->taps * pitch) + tap * tap_blocks;
        const uint8_t *from =
            pixel < 0 ? NULL : rounded + (source * planes + plane) * lw_row_bytes(l->block, tap_blocks);
        if (from) copy_bytes(row + tap * pitch, from, pitch); /* under a scale of zero, any bytes will do */
        for (int64_t b = 0; b < tap_blocks; b++) scales[b] = from ? ((const float *)(from + pitch))[b] : 0;
    }
}

/* Returns a range of pixels that has all of those that were read. */
static lw_range gather(const problem *p, workspace *w, const left_rows *left) {
    const lw_layout *l = &p->layout;
    const bool taps_are_neighbours = !lw_is_rotated(l) && l->groups == 1 && p->dilation[2] == 1;
    int64_t first = INT64_MAX, end = 0;
    const int64_t tap_blocks = lw_parts(l->channels, l->block), *in = p->in_size;
    for (int64_t c = 0; c < l->channels && !lw_is_rotated(l); c++)
        w->zero_points[c] = (uint8_t)p->scaling[(l->groups + left->group) * l->channels + c] ^ LW_FIXED_FLIP;

    int64_t image = left->rows.first, at[3];
    for (int axis = 2; axis >= 0; axis--) at[axis] = lw_take_digit(&image, p->out_size[axis]);
    for (int64_t r = 0; r < left->rows.count; r++) {
        uint8_t *row = w->gathered + r * lw_planes(l->rounding) * left->stride;
        int64_t tap = 0, corner[3];
        for (int axis = 0; axis < 3; axis++) corner[axis] = at[axis] * p->stride[axis] - p->padding[axis];
        for (int64_t k = 0, z = corner[0]; k < p->window[0]; k++, z += p->dilation[0])
            for (int64_t j = 0, y = corner[1]; j < p->window[1]; j++, y += p->dilation[1]) {
                const uint64_t width = z >= 0 && z < in[0] && y >= 0 && y < in[1] ? in[2] : 0;
                const int64_t line = ((image * in[0] + z) * in[1] + y) * in[2];
                const int64_t reach = corner[2] + (p->window[2] - 1) * p->dilation[2] + 1;
                if (width) first = lw_lesser(first, line + lw_greater(corner[2], 0));
                if (width) end = lw_greater(end, line + lw_lesser(reach, width));
                if (taps_are_neighbours && corner[2] >= 0 && reach <= (int64_t)width) {
                    const uint8_t *from = (const uint8_t *)p->rounded + (line + corner[2]) * l->channels;
                    copy_bytes(row + tap * l->channels, from, p->window[2] * l->channels);
                    tap += p->window[2];
                    continue;
                }
                for (int64_t i = 0, x = corner[2]; i < p->window[2]; i++, x += p->dilation[2])
                    gather_tap(p, w, left, row, tap++, (uint64_t)x < width ? line + x : -1, tap_blocks);
            }
        int axis = 2;
        for (; axis >= 0 && ++at[axis] == p->out_size[axis]; axis--) at[axis] = 0;
        image += axis < 0;
    }
    return (lw_range){lw_lesser(first, end), lw_greater(end - first, 0)};
}

static bool has_non_finite(const uint8_t *bytes, int64_t count) {
    return __builtin_memchr(bytes, LW_FIXED_FLIP, count);
}

/* Fixed rounding has no scale to carry a NaN, so the rows that have one are found here. Where windows overlap, it is
 * quicker to see that their pixels have none. */
static void find_spoiled_rows(const problem *p, workspace *w, left_rows *left, lw_range pixels) {
    const int64_t depth = p->layout.taps * p->layout.channels, width = p->layout.groups * p->layout.channels;
    if (pixels.count * width <= left->rows.count * depth &&
        !has_non_finite((const uint8_t *)p->rounded + pixels.first * width, pixels.count * width))
        return;
    for (int64_t r = 0; r < left->rows.count; r++)
        left->any_is_spoiled |= w->is_spoiled[r] = has_non_finite(left->bytes + r * left->stride, depth);
}

static void trade_signs(const lw_layout *l, workspace *w, left_rows *left) {
    const int64_t blocks = lw_block_count(l), depth = blocks * l->block;
    for (int64_t r = 0; r < left->rows.count * lw_planes(l->rounding); r++) {
        const uint8_t *from = left->bytes + r * left->stride;
        uint8_t *to = w->gathered + r * gathered_stride(l);
        for (int64_t b = 0; b < blocks; b++) {
            lw_vi sums = {0};
            for (int64_t k = b * l->block; k < (b + 1) * l->block; k += sizeof(lw_vi)) {
                const int64_t lanes = lw_lesser(((b + 1) * l->block - k) / 4, LW_LANES);
                const lw_vi bytes = ((lw_vi)lw_read_32(from + k, lanes) ^ (int32_t)0x80808080) & lw_first_lanes(lanes);
                lw_write_32(to + k, (lw_vf)bytes, lanes);
                sums = lw_add_halves(sums, lw_pair_products((lw_vi){0} + 0x01010101, bytes));
            }
            ((float *)(to + depth))[b] = ((const float *)(from + depth))[b];
            ((int32_t *)(to + depth))[blocks + b] =
                -128 * (int32_t)lw_sum_lanes(__builtin_convertvector(lw_add_up_halves(sums), lw_vf));
        }
    }
    left->bytes = w->gathered, left->stride = gathered_stride(l);
}

static left_rows find_left_rows(const problem *p, workspace *w, int64_t group, lw_range rows) {
    const lw_layout *l = &p->layout;
    const int64_t row_bytes = lw_row_bytes(l->block, lw_block_count(l)), planes = lw_planes(l->rounding);
    const int64_t own_bytes = lw_is_rotated(l) ? row_bytes : l->channels;
    left_rows left = {w->gathered, gathered_stride(l), group, rows, false};
    lw_range pixels = rows;
    if (reads_own_pixels(p) && (planes == 1 || l->groups == 1)) {
        left.bytes = (const uint8_t *)p->rounded + (rows.first * l->groups + group) * planes * own_bytes;
        left.stride = l->groups * own_bytes;
    } else {
        pixels = gather(p, w, &left);
    }
    if (!lw_is_rotated(l)) find_spoiled_rows(p, w, &left, pixels);
    if (lw_trades_signs(lw_best_byte_method(), l->run)) trade_signs(l, w, &left);
    return left;
}

/* ---- A task ---- */

static void deliver(const problem *p, workspace *w, const left_rows *left, const lw_tile *tile) {
    const int64_t planes = lw_planes(p->layout.rounding);
    for (int64_t r = 0; r < tile->rows && (planes > 1 || left->any_is_spoiled); r++) {
        const lw_block sums = lw_row_major(w->sums + r * tile->stride, tile->stride / planes);
        for (int64_t v = 0; v < lw_vectors(tile->columns); v++) {
            if (planes > 1) *lw_at(sums, 0, v) += *lw_at(sums, 1, v);
            else if (w->is_spoiled[r]) *lw_at(sums, 0, v) = lw_splat(__builtin_nanf(""));
        }
    }
    p->epilogue.apply(p->epilogue.context, tile);
}

/* Int4 is unpacked once for all of a strip's tiles, rather than by each. */
static lw_strip unpacked_if_it_pays(lw_byte_method method, lw_strip s, workspace *w, int64_t rows, int64_t panels) {
    const int64_t bytes = LW_LINE + s.blocks * (lw_block_bytes(8, s.block) + s.block / LW_CHUNK * LW_LINE);
    if (s.bits != 4 || rows < FEWEST_ROWS_TO_UNPACK || panels * bytes > UNPACKED_BYTES) return s;
    for (int64_t panel = 0; panel < panels; panel++)
        lw_unpack_panel(method, w->unpacked + panel * bytes, s.right + panel * s.next_panel, s.block, s.blocks);
    s.right = w->unpacked, s.bits = 8, s.next_panel = s.next_panel ? bytes : 0;
    return s;
}

static void move_on(lw_strip *s, int64_t strips, int64_t panel_bytes) {
    s->right += strips * LW_STRIP_PANELS * panel_bytes, s->ahead += strips * LW_STRIP_PANELS * panel_bytes;
    s->sums += strips * LW_STRIP;
}

static void multiply_columns(lw_byte_method method, workspace *w, lw_strip s, int64_t rows, int64_t columns,
                             int64_t panel_bytes) {
    for (int streams = rows == 1 ? 4 : 2; streams > 1 && rows <= MOST_STREAMED_ROWS; streams /= 2) {
        const int64_t each = columns / LW_STRIP / streams;
        s.next_stream = each * LW_STRIP_PANELS * panel_bytes, s.next_stream_sums = each * LW_STRIP;
        for (int64_t n = 0; n < each; n++, move_on(&s, 1, panel_bytes)) lw_multiply_streams(method, s, rows, streams);
        move_on(&s, each * (streams - 1), panel_bytes);
        columns -= each * streams * LW_STRIP;
    }
    for (; columns > 0; columns -= LW_STRIP, move_on(&s, 1, panel_bytes)) {
        if (columns <= LW_PANEL) s.next_panel = 0;
        lw_multiply_strip(method, unpacked_if_it_pays(method, s, w, rows, s.next_panel ? 2 : 1), rows);
    }
}

/* Takes as many of a tile's first columns as make wide strips, and says how many that was. */
static int64_t multiply_wide_columns(const problem *p, workspace *w, lw_strip *s, int64_t rows, lw_tile tile) {
    const int64_t panel_bytes = s->next_panel, all = tile.columns;
    for (; tile.columns > LW_WIDE_STRIP - LW_PANEL; tile.columns -= LW_WIDE_STRIP, tile.column += LW_WIDE_STRIP) {
        lw_strip strip = unpacked_if_it_pays(LW_BY_DOTS, *s, w, rows, LW_WIDE_PANELS);
        if (strip.bits != 8) break;
        lw_matrix touched[LW_TOUCHED] = {0};
        for (int i = 0; i < LW_TOUCHED && rows == tile.rows; i++) touched[i] = lw_touched(&p->epilogue, i, &tile).matrix;
        strip.ahead = s->right + LW_WIDE_PANELS * panel_bytes;
        lw_multiply_wide_strip(strip, rows, LW_WIDE_PANELS * panel_bytes, touched);
        move_on(s, LW_WIDE_STRIP / LW_STRIP, panel_bytes);
    }
    return all - tile.columns;
}

/* Tiles start at multiples of this. */
static int64_t column_quantum(const problem *p, int64_t rows) {
    const int64_t strip = lw_has_wide_strips(lw_best_byte_method(), rows) ? LW_WIDE_STRIP : LW_STRIP;
    return p->whole_columns > LW_STRIP ? p->whole_columns : strip;
}

static void multiply(const problem *p, workspace *w, const left_rows *left, lw_range columns) {
    const lw_layout *l = &p->layout;
    const lw_byte_method method = lw_best_byte_method();
    const int64_t rows = left->rows.count * lw_planes(l->rounding), tiles = lw_parts(rows, lw_byte_tile_rows(method, rows));
    const int64_t panel_bytes = lw_panel_bytes(l), quantum = column_quantum(p, rows);
    const int64_t widest = lw_greater(SUM_FLOATS / rows / quantum, 1) * quantum, end = columns.first + columns.count;
    for (int64_t first = columns.first; first < end; first += widest) {
        const int64_t count = lw_lesser(end - first, widest), stride = lw_round_up(count, LW_STRIP);
        const char *right = (const char *)p->packed + lw_column_offset(l, left->group, first);
        lw_strip strip = {
            left->bytes,
            lw_is_rotated(l),
            left->stride,
            right,
            LW_STRIP_PANELS > 1 ? panel_bytes : 0,
            w->sums,
            stride,
            l->block,
            lw_block_count(l),
            l->bits,
            l->run,
            .ahead = right + (tiles == 1 ? LEAD_BYTES : LW_STRIP_PANELS * panel_bytes),
            .ahead_step = lw_parts(LW_LINE, tiles),
        };
        const lw_tile tile = {w->sums, lw_planes(l->rounding) * stride, 0, left->rows.first, left->rows.count,
                              left->group * l->columns + first, count};
        const int64_t taken = lw_has_wide_strips(method, rows) ? multiply_wide_columns(p, w, &strip, rows, tile) : 0;
        multiply_columns(method, w, strip, rows, count - taken, panel_bytes);
        deliver(p, w, left, &tile);
    }
}

/* ---- The tasks ---- */

void lw_quantized_product(lw_thread *thread, const problem *p) {
    const lw_layout *l = &p->layout;
    const int64_t rows = p->batch * volume(p->out_size), planes = lw_planes(l->rounding);
    if (rows <= 0) return;
    const int64_t depth = lw_block_count(l) * l->block, quantum = column_quantum(p, rows * planes);
    const int64_t tile_rows = lw_parts(lw_byte_tile_rows(lw_best_byte_method(), rows * planes), planes);

    int64_t tallest = lw_lesser(LEFT_BYTES / gathered_stride(l), MOST_ROWS);
    if (depth * l->columns <= RESIDENT_BYTES) tallest = lw_lesser(tallest, lw_greater(SUM_FLOATS / l->columns, 32));
    tallest = lw_greater(tallest, LEAST_ROWS) / planes;
    const int64_t row_quantum = tile_rows <= tallest ? tile_rows : 1;
    const int64_t row_blocks = lw_parts(rows, tallest / row_quantum * row_quantum), blocks = l->groups * row_blocks;

    const int64_t least_work = rows <= MOST_STREAMED_ROWS ? rows * LEAST_STREAMED_WEIGHTS : LEAST_TASK_WORK;
    const int64_t worthwhile = lw_greater(depth * l->columns * l->groups * rows / least_work / thread->count, 1);
    const int64_t tasks = thread->count == 1 ? 1 : lw_lesser(worthwhile, TASKS_PER_THREAD) * thread->count;
    const int64_t shares = lw_lesser(lw_parts(tasks, blocks), lw_parts(l->columns, quantum));

    left_rows left = {0};
    int64_t found = -1;
    LW_FOR_TASKS(task, thread, blocks * shares) {
        const int64_t block = task / shares;
        if (block != found)
            left = find_left_rows(p, thread->scratch, block % l->groups,
                                  lw_share(rows, row_quantum, block / l->groups, row_blocks));
        found = block;
        multiply(p, thread->scratch, &left, lw_share(l->columns, quantum, task % shares, shares));
    }
}

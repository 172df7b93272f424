/* Depthwise convolution, with a channel in each lane. Small planes then fill vectors as well as large ones do, and any
 * stride or dilation is only an offset. */
#include "convolution.h"

enum {
    PIXELS_AT_ONCE = 8,
    TAPS_AT_ONCE = 3,
    MOST_TAPS = 1024,
    USUAL_PIXELS = (24 << 10) / sizeof(lw_vf), /* that a task reads, so that they stay in L1 */
    MOST_PIXELS = 4096,
    MOST_WIDTH = 256,
    ROWS_PER_OVERLAP = 4, /* at least, for each row that the next task reads again */
};

typedef struct {
    lw_vf taps[MOST_TAPS];
    lw_vf sums[MOST_PIXELS + PIXELS_AT_ONCE], spare[MOST_PIXELS + LW_LANES + 1];
    lw_vf pixels[2 * MOST_PIXELS]; /* the last outputs of a row are computed from whatever follows it */
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

static lw_range inputs_of(const lw_convolution_problem *c, int axis, lw_range outputs) {
    return (lw_range){outputs.first * c->stride[axis] - c->padding[axis],
                      (outputs.count - 1) * c->stride[axis] + (c->window[axis] - 1) * c->dilation[axis] + 1};
}

static int64_t reach(const lw_convolution_problem *c, int axis, int64_t outputs) {
    return inputs_of(c, axis, (lw_range){0, outputs}).count;
}

/* Neighbouring taps of neighbouring outputs read the same pixels, so each is loaded once. */
LW_INLINE void slide(lw_vf group[PIXELS_AT_ONCE], const lw_vf *taps, const lw_vf *pixels) {
    LW_UNROLL for (int q = 0; q < PIXELS_AT_ONCE + TAPS_AT_ONCE - 1; q++)
        LW_UNROLL for (int i = 0; i < TAPS_AT_ONCE; i++)
            if (q >= i && q - i < PIXELS_AT_ONCE) group[q - i] = lw_accumulate(group[q - i], taps[i], pixels[q]);
}

/* Writes whole groups of pixels, so it spills into the next row. */
LW_INLINE void convolve_row(const int64_t step, const lw_convolution_problem *c, const lw_vf *pixels, int64_t pitch,
                            const lw_vf *taps, lw_vf *sums, int64_t width, bool accumulate) {
    const int64_t window_y = c->window[LW_Y], window_x = c->window[LW_X];
    const int64_t down = c->dilation[LW_Y] * pitch, across = c->dilation[LW_X];
    for (int64_t x = 0; x < width; x += PIXELS_AT_ONCE) {
        lw_vf group[PIXELS_AT_ONCE];
        LW_UNROLL for (int p = 0; p < PIXELS_AT_ONCE; p++) group[p] = lw_fresh_zero();
        const lw_vf *tap = taps;
        for (int64_t j = 0; j < window_y; j++) {
            const lw_vf *from = pixels + x * step + j * down;
            int64_t i = 0;
            for (; step == 1 && across == 1 && i + TAPS_AT_ONCE <= window_x; i += TAPS_AT_ONCE) {
                slide(group, tap, from);
                tap += TAPS_AT_ONCE, from += TAPS_AT_ONCE;
            }
            for (; i < window_x; i++, tap++, from += across)
                LW_UNROLL for (int p = 0; p < PIXELS_AT_ONCE; p++) group[p] = lw_fma(*tap, from[p * step], group[p]);
        }
        LW_UNROLL for (int p = 0; p < PIXELS_AT_ONCE; p++)
            if (!accumulate) sums[x + p] = group[p];
            else if (x + p < width) sums[x + p] += group[p];
    }
}

/* Where an input channel has several filters, gives each lane the channel that its filter reads. */
static void repeat_channels(lw_vf *pixels, int64_t count, int64_t first_output, int64_t multiplier) {
    int source[LW_LANES];
    for (int lane = 0; lane < LW_LANES; lane++) source[lane] = (first_output % multiplier + lane) / multiplier;
    for (int64_t p = 0; p < count; p++) {
        lw_vf read = pixels[p];
        for (int lane = 0; lane < LW_LANES; lane++) pixels[p][lane] = read[source[lane]];
    }
}

static void convolve_patch(const lw_convolution_problem *c, workspace *w, lw_patch out) {
    int64_t multiplier = c->out_channels / c->groups, first = out.channels.first / multiplier;
    lw_patch in = {
        .image = out.image,
        .channels = {first, lw_parts(out.channels.first + out.channels.count, multiplier) - first},
        .rows = inputs_of(c, LW_Y, out.rows),
        .columns = inputs_of(c, LW_X, out.columns),
    };
    int64_t pitch = in.columns.count, width = out.columns.count;
    for (int64_t k = 0; k < c->window[LW_Z]; k++) {
        in.z = out.z * c->stride[LW_Z] - c->padding[LW_Z] + k * c->dilation[LW_Z];
        lw_read_pixels(c, in, w->pixels, w->spare);
        if (multiplier > 1) repeat_channels(w->pixels, in.rows.count * pitch, out.channels.first, multiplier);
        const lw_vf *taps = w->taps + k * c->window[LW_Y] * c->window[LW_X];
        for (int64_t y = 0; y < out.rows.count; y++) {
            const lw_vf *row = w->pixels + y * c->stride[LW_Y] * pitch;
            if (c->stride[LW_X] == 1) convolve_row(1, c, row, pitch, taps, w->sums + y * width, width, k > 0);
            else convolve_row(c->stride[LW_X], c, row, pitch, taps, w->sums + y * width, width, k > 0);
        }
    }
    lw_deliver_pixels(c, out, w->sums, w->spare);
}

bool lw_try_depthwise(lw_thread *thread, const lw_convolution_problem *c) {
    if (c->in_channels != c->groups || c->groups == 1 || lw_volume(c->window) > MOST_TAPS) return false;
    int64_t width = lw_lesser(c->out_size[LW_X], MOST_WIDTH);
    while (width > PIXELS_AT_ONCE && reach(c, LW_X, width) * reach(c, LW_Y, 1) > MOST_PIXELS / ROWS_PER_OVERLAP)
        width /= 2;
    int64_t pitch = reach(c, LW_X, width), overlap = reach(c, LW_Y, 1) - c->stride[LW_Y];
    if (reach(c, LW_X, lw_greater(width, PIXELS_AT_ONCE)) * reach(c, LW_Y, 1) > MOST_PIXELS) return false;
    int64_t rows = lw_greater(USUAL_PIXELS / pitch, lw_greater(reach(c, LW_Y, 1), ROWS_PER_OVERLAP * overlap));
    int64_t height = (lw_lesser(rows, MOST_PIXELS / pitch) - overlap) / c->stride[LW_Y];

    int64_t column_blocks = lw_parts(c->out_size[LW_X], width), row_blocks = lw_parts(c->out_size[LW_Y], height);
    int64_t vectors = lw_vectors(c->out_channels), filters_read = -1;
    workspace *w = thread->scratch;
    LW_FOR_TASKS(task, thread, c->batch * vectors * c->out_size[LW_Z] * row_blocks * column_blocks) {
        int64_t digits = task;
        lw_patch out;
        out.columns = lw_share(c->out_size[LW_X], 1, lw_take_digit(&digits, column_blocks), column_blocks);
        out.rows = lw_share(c->out_size[LW_Y], 1, lw_take_digit(&digits, row_blocks), row_blocks);
        out.z = lw_take_digit(&digits, c->out_size[LW_Z]);
        out.channels = lw_share(c->out_channels, LW_LANES, lw_take_digit(&digits, vectors), vectors);
        out.image = digits;
        if (filters_read != out.channels.first) lw_read_filters(c, out.channels, (lw_range){0, 1}, w->taps);
        filters_read = out.channels.first;
        convolve_patch(c, w, out);
    }
    return true;
}

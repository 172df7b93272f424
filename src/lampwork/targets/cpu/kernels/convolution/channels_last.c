/* Convolutions whose input and result both have each pixel's channels together, so that nothing is transposed. */
#include "convolution.h"

/* ---- Pointwise: the pixels are the rows of a matmul ---- */

static bool try_pointwise(lw_thread *thread, const lw_convolution_problem *c, const lw_products *products) {
    const int64_t *from = c->input.strides, *weight = c->weight.strides, positions = lw_volume(c->out_size);
    const bool images_run_on = c->batch == 1 || positions == 1 || from[0] == positions * from[4];
    if (c->groups != 1 || !lw_reads_own_pixels(c) || !images_run_on) return false;
    products->matmul(thread, &(lw_matmul_problem){
        1, 1, c->batch * positions, c->out_channels, c->in_channels,
        {c->input.data, c->input.type, {0, 0, from[positions == 1 ? 0 : 4], 1}},
        {c->weight.data, c->weight.type, {0, 0, weight[1], weight[0]}}, c->epilogue,
    });
    return true;
}

/* ---- Depthwise: a few neighbouring outputs at a time, through their channels, which reads memory in order ---- */

enum {
    WIDE = 8,   /* outputs at a time */
    NARROW = 4, /* for the end of a row */
    MOST_CHANNELS = 512,
    TAP_FLOATS = 4 << 10, /* they stay in L1, as do the sums */
    SUM_FLOATS = 4 << 10,
    MOST_TAPS = 256,
    MOST_SOURCES = 1024,
    TASKS_PER_THREAD = 4,
    LEAST_TASK_WORK = 4096 * LW_LANES,
};

typedef struct {
    lw_vf taps[TAP_FLOATS / LW_LANES + 2 * MOST_TAPS]; /* [vector of channels][tap] */
    float sums[SUM_FLOATS + (WIDE + 1) * MOST_CHANNELS];
    float zeros[MOST_CHANNELS];
    const float *sources[MOST_SOURCES]; /* [row of the window][input pixel]. Padding points at the zeros */
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* A last vector that would be short overlaps the one before it. */
LW_INLINE int64_t start_of(int64_t vector, int64_t channels) { return lw_lesser(vector * LW_LANES, channels - LW_LANES); }

/* `line` counts rows of outputs through the planes and the batch. Returns whether it is clear of the padding above
 * and below. */
static bool find_sources(const lw_convolution_problem *c, workspace *w, int64_t first_channel, int64_t line, int64_t x,
                         int64_t outputs) {
    const int64_t *strides = c->input.strides, count = lw_reach(c, LW_X, outputs), left = x * c->stride[LW_X] - c->padding[LW_X];
    const int64_t top = lw_take_digit(&line, c->out_size[LW_Y]) * c->stride[LW_Y] - c->padding[LW_Y];
    const int64_t front = lw_take_digit(&line, c->out_size[LW_Z]) * c->stride[LW_Z] - c->padding[LW_Z];
    const float *image = (const float *)c->input.data + line * strides[0] + first_channel, **source = w->sources;
    bool is_clear = true;
    for (int64_t k = 0, z = front; k < c->window[LW_Z]; k++, z += c->dilation[LW_Z]) {
        for (int64_t j = 0, y = top; j < c->window[LW_Y]; j++, y += c->dilation[LW_Y]) {
            const bool is_inside = z >= 0 && z < c->in_size[LW_Z] && y >= 0 && y < c->in_size[LW_Y];
            const uint64_t width = is_inside ? c->in_size[LW_X] : 0;
            const int64_t row = z * strides[2] + y * strides[3], step = strides[4];
            for (int64_t q = left; q < left + count; q++)
                *source++ = (uint64_t)q < width ? image + row + q * step : w->zeros;
            is_clear &= is_inside;
        }
    }
    return is_clear;
}

/* With a constant geometry, each pixel is loaded once for all the outputs that read it. */
LW_INLINE void slide(const int outputs, const int window, const int step, const int gap, lw_vf *group, const lw_vf *taps,
                     const float *const *sources, int64_t channel) {
    LW_UNROLL for (int q = 0; q <= (outputs - 1) * step + (window - 1) * gap; q++) {
        const lw_vf pixel = lw_load_f32(sources[q] + channel, LW_LANES);
        LW_UNROLL for (int i = 0; i < window; i++) {
            const int start = q - i * gap;
            if (start >= 0 && start % step == 0 && start / step < outputs)
                group[start / step] = lw_accumulate(group[start / step], taps[i], pixel);
        }
    }
}

/* A `window` of 0 stands for any geometry. */
LW_INLINE void convolve_group(const int outputs, const int window, const int step, const int gap,
                              const lw_convolution_problem *c, const workspace *w, int64_t channels, int64_t shift, float *sums) {
    const int64_t any_window = c->window[LW_X], any_step = c->stride[LW_X], any_gap = c->dilation[LW_X];
    const int64_t rows = c->window[LW_Z] * c->window[LW_Y], pitch = lw_reach(c, LW_X, outputs);
    const int64_t stride = lw_round_up(channels, LW_LANES);
    const lw_vf *taps = w->taps;
    for (int64_t v = 0; v < lw_vectors(channels); v++) {
        const int64_t channel = start_of(v, channels);
        lw_vf group[WIDE];
        LW_UNROLL for (int p = 0; p < outputs; p++) group[p] = lw_fresh_zero();
        for (const float *const *row = w->sources; row < w->sources + rows * pitch; row += pitch, taps += any_window) {
            if (window) slide(outputs, window, step, gap, group, taps, row, shift + channel);
            for (int64_t i = 0; !window && i < any_window; i++)
                LW_UNROLL for (int p = 0; p < outputs; p++) {
                    const lw_vf pixel = lw_load_f32(row[p * any_step + i * any_gap] + shift + channel, LW_LANES);
                    group[p] = lw_accumulate(group[p], taps[i], pixel);
                }
        }
        LW_UNROLL for (int p = 0; p < outputs; p++) lw_store_f32(sums + p * stride + channel, group[p], LW_LANES);
    }
}

LW_INLINE void convolve_any_group(const int outputs, const lw_convolution_problem *c, const workspace *w,
                                  int64_t channels, int64_t shift, float *sums) {
#define USUAL(width, step, gap)                                                          \
    if (c->window[LW_X] == width && c->stride[LW_X] == step && c->dilation[LW_X] == gap) \
        return convolve_group(outputs, width, step, gap, c, w, channels, shift, sums)
    USUAL(3, 1, 1);
    USUAL(3, 2, 1);
    USUAL(3, 1, 2);
    USUAL(3, 1, 4);
    USUAL(5, 1, 1);
    USUAL(5, 2, 1);
    USUAL(7, 1, 1);
#undef USUAL
    convolve_group(outputs, 0, 0, 0, c, w, channels, shift, sums);
}

static void convolve_lines(const lw_convolution_problem *c, workspace *w, lw_range channels, lw_range lines) {
    const int64_t width = c->out_size[LW_X], end = lines.first + lines.count;
    lw_tile tile = {w->sums, lw_round_up(channels.count, LW_LANES), .row = lines.first * width,
                    .column = channels.first, .columns = channels.count};
    for (int64_t line = lines.first; line < end; line++) {
        int64_t found = -1; /* where sources with no padding were found. They serve further along the line too */
        for (int64_t x = 0; x < width; x += WIDE) {
            const int64_t count = lw_lesser(width - x, WIDE);
            float *sums = w->sums + tile.rows * tile.stride;
            const int64_t left = x * c->stride[LW_X] - c->padding[LW_X];
            const bool is_inside = count > NARROW && left >= 0 && left + lw_reach(c, LW_X, WIDE) <= c->in_size[LW_X];
            if (found < 0 || !is_inside)
                found = find_sources(c, w, channels.first, line, x, count > NARROW ? WIDE : NARROW) && is_inside ? x : -1;
            const int64_t shift = found < 0 ? 0 : (x - found) * c->stride[LW_X] * c->input.strides[4];
            if (count > NARROW) convolve_any_group(WIDE, c, w, channels.count, shift, sums);
            else convolve_any_group(NARROW, c, w, channels.count, shift, sums);
            tile.rows += count;
            if ((tile.rows + WIDE) * tile.stride > SUM_FLOATS || tile.row + tile.rows == end * width) {
                c->epilogue.apply(c->epilogue.context, &tile);
                tile.row += tile.rows, tile.rows = 0;
            }
        }
    }
}

/* Blocks are whole vectors, and the last takes what is left over. */
static lw_range block_of(int64_t channels, int64_t block, int64_t blocks) {
    lw_range range = lw_share(channels / LW_LANES * LW_LANES, LW_LANES, block, blocks);
    if (block == blocks - 1) range.count += channels % LW_LANES;
    return range;
}

static bool try_depthwise(lw_thread *thread, const lw_convolution_problem *c) {
    const int64_t channels = c->groups, taps = lw_volume(c->window);
    if (c->in_channels != channels || c->out_channels != channels || channels < LW_LANES) return false;
    if (c->input.type != LW_FLOAT32 || taps > MOST_TAPS || taps / c->window[LW_X] * lw_reach(c, LW_X, WIDE) > MOST_SOURCES)
        return false;

    const int64_t widest = lw_lesser(TAP_FLOATS / taps, MOST_CHANNELS - LW_LANES) / LW_LANES;
    const int64_t blocks = lw_parts(channels / LW_LANES, lw_greater(widest, 1));
    const int64_t lines = c->batch * c->out_size[LW_Z] * c->out_size[LW_Y];
    const int64_t worthwhile = lines * c->out_size[LW_X] * channels * taps / LEAST_TASK_WORK;
    const int64_t tasks = thread->count == 1 ? 1 : lw_lesser(TASKS_PER_THREAD * thread->count, worthwhile);
    const int64_t shares = lw_greater(lw_lesser(tasks / blocks, lines), 1);

    workspace *w = thread->scratch;
    int64_t block_read = -1;
    LW_FOR_TASKS(task, thread, blocks * shares) {
        const lw_range block = block_of(channels, task / shares, blocks);
        if (block_read != block.first) {
            __builtin_memset(w->zeros, 0, block.count * sizeof(float));
            for (int64_t v = 0; v < lw_vectors(block.count); v++)
                lw_read_filters(c, (lw_range){block.first + start_of(v, block.count), LW_LANES}, (lw_range){0, 1},
                                w->taps + v * taps);
        }
        block_read = block.first;
        convolve_lines(c, w, block, lw_share(lines, 1, task % shares, shares));
    }
    return true;
}

bool lw_try_channels_last(lw_thread *thread, const lw_convolution_problem *c, const lw_products *products) {
    return c->channels_last && c->input.strides[1] == 1 &&
           (try_pointwise(thread, c, products) || try_depthwise(thread, c));
}

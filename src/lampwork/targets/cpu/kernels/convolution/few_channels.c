/* Convolution of a few channels, as a network's first layer is. It is too shallow to repay packing its patches.
 *
 * Some lines of each channel are copied with their padding, so that a tap is only an offset. Vectors run across the
 * filters, and the pixels are broadcast from there.
 */
#include "convolution.h"

enum {
    MOST_CHANNELS = 4,
    MOST_FILTERS = 128,
    MOST_DEPTH = 256,
    FEWEST_LINES = 8, /* of the result, since tasks are whole lines */
    GROUP_PIXELS = 48, /* they reach the epilogue together */
    USUAL_PIXELS = 8 * GROUP_PIXELS,
    PLANE_FLOATS = 64 << 10,
};

typedef struct {
    float weights[(MOST_DEPTH + 1) * MOST_FILTERS];
    float sums[(GROUP_PIXELS + 1) * MOST_FILTERS];
    float spare[LW_SPARE_FLOATS];
    float planes[PLANE_FLOATS];  /* [line][channel][x] */
    int32_t offsets[MOST_DEPTH]; /* in the planes, of each channel and tap */
    const float *corners[GROUP_PIXELS];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

static int64_t depth_of(const lw_convolution_problem *c) { return c->in_channels * lw_volume(c->window); }
static int64_t pitch_of(const lw_convolution_problem *c) { return lw_reach(c, LW_X, c->out_size[LW_X]); }

static void prepare(const lw_convolution_problem *c, workspace *w) {
    const lw_matrix filters = {c->weight.data, c->weight.type, 1, c->weight.strides[0]};
    lw_copy(lw_panels(w->weights, depth_of(c)), filters, depth_of(c), c->out_channels);
    int32_t *offset = w->offsets;
    for (int64_t channel = 0; channel < c->in_channels; channel++)
        for (int64_t j = 0; j < c->window[LW_Y]; j++)
            for (int64_t i = 0; i < c->window[LW_X]; i++)
                *offset++ = (j * c->dilation[LW_Y] * c->in_channels + channel) * pitch_of(c) + i * c->dilation[LW_X];
}

static void copy_planes(const lw_convolution_problem *c, workspace *w, int64_t image, lw_range lines) {
    const int64_t pitch = pitch_of(c), top = lines.first * c->stride[LW_Y] - c->padding[LW_Y], *strides = c->input.strides;
    const lw_range down = {top, lw_reach(c, LW_Y, lines.count)}, inside = lw_clip(down, c->in_size[LW_Y]);
    const lw_range across = lw_clip((lw_range){-c->padding[LW_X], pitch}, c->in_size[LW_X]);
    __builtin_memset(w->planes, 0, down.count * c->in_channels * pitch * sizeof(float));
    for (int64_t channel = 0; channel < c->in_channels && across.count; channel++)
        for (int64_t y = inside.first; y < inside.first + inside.count; y++)
            __builtin_memcpy(w->planes + ((y - top) * c->in_channels + channel) * pitch + across.first + c->padding[LW_X],
                             (const float *)c->input.data + image * strides[0] + channel * strides[1] + y * strides[3] +
                                 across.first,
                             across.count * sizeof(float));
}

LW_INLINE void multiply_tiles(const int vectors, const workspace *w, int64_t depth, int64_t count, lw_block weights,
                              lw_block sums) {
    const int pixels = vectors == LW_WIDE_VECTORS ? LW_WIDE_ROWS : LW_TILE_ROWS;
    for (int64_t first = 0; first < count; first += pixels) {
        lw_vf totals[LW_TILE_ROWS][LW_WIDE_VECTORS], across[LW_WIDE_VECTORS];
        const float *corners[LW_TILE_ROWS];
        LW_EACH(p, pixels) corners[p] = w->corners[lw_lesser(first + p, count - 1)];
        LW_EACH(p, pixels) LW_EACH(v, vectors) totals[p][v] = lw_fresh_zero();
        for (int64_t k = 0; k < depth; k++) {
            const int64_t offset = w->offsets[k];
            LW_EACH(v, vectors) across[v] = *lw_at(weights, k, v);
            LW_EACH(p, pixels) {
                const lw_vf pixel = lw_splat(corners[p][offset]);
                LW_EACH(v, vectors) totals[p][v] = lw_accumulate_splat(totals[p][v], pixel, across[v]);
            }
        }
        LW_EACH(p, pixels) LW_EACH(v, vectors) *lw_at(sums, first + p, v) = totals[p][v];
    }
}

static void multiply_group(const lw_convolution_problem *c, workspace *w, int64_t count, lw_block sums) {
    const int64_t depth = depth_of(c), end = lw_vectors(c->out_channels), width = lw_strip_vectors(c->out_channels);
    for (int64_t v = 0; v < end; v += width) {
        const lw_block weights = lw_block_from(lw_panels(w->weights, depth), 0, v), part = lw_block_from(sums, 0, v);
        LW_UNROLL for (int vectors = 1; vectors <= LW_WIDE_VECTORS; vectors++)
            if (vectors == lw_lesser(end - v, width)) multiply_tiles(vectors, w, depth, count, weights, part);
    }
}

static void convolve_lines(const lw_convolution_problem *c, workspace *w, int64_t image, lw_range lines) {
    const int64_t width = c->out_size[LW_X], pixels = lines.count * width;
    const int64_t next_line = c->stride[LW_Y] * c->in_channels * pitch_of(c), step = c->stride[LW_X];
    const lw_block sums = lw_row_major(w->sums, lw_round_up(c->out_channels, LW_LANES));
    copy_planes(c, w, image, lines);
    for (int64_t done = 0, line = 0, x = 0; done < pixels; done += GROUP_PIXELS) {
        const int64_t count = lw_lesser(pixels - done, GROUP_PIXELS);
        for (int64_t p = 0; p < count; p++) {
            w->corners[p] = w->planes + line + x * step;
            if (++x == width) x = 0, line += next_line;
        }
        multiply_group(c, w, count, sums);
        lw_tile tile = {sums.data, sums.row_stride, image, lines.first * width + done, count, 0, c->out_channels};
        if (!c->channels_last) {
            lw_deliver_turned(&c->epilogue, tile, w->spare);
            continue;
        }
        tile.batch = 0, tile.row += image * lw_volume(c->out_size);
        c->epilogue.apply(c->epilogue.context, &tile);
    }
}

static bool suits(const lw_convolution_problem *c) {
    if (c->groups != 1 || c->in_channels == 0 || c->in_channels > MOST_CHANNELS || depth_of(c) > MOST_DEPTH) return false;
    return c->out_channels >= LW_LANES && c->out_channels <= MOST_FILTERS && lw_is_flat(c) &&
           (c->out_size[LW_Y] >= FEWEST_LINES || c->channels_last) && c->input.type == LW_FLOAT32 &&
           c->input.strides[4] == 1 && lw_filters_are_contiguous(c);
}

bool lw_try_few_channels(lw_thread *thread, const lw_convolution_problem *c) {
    if (!suits(c)) return false;
    const int64_t height = c->out_size[LW_Y];
    if (c->batch * height < thread->count && c->out_size[LW_X] > USUAL_PIXELS) return false; /* a task is whole lines */
    const int64_t usual = lw_lesser(lw_parts(USUAL_PIXELS, c->out_size[LW_X]), lw_parts(c->batch * height, thread->count));
    const int64_t shares = lw_parts(height, usual);
    if (lw_reach(c, LW_Y, lw_parts(height, shares)) * c->in_channels * pitch_of(c) > PLANE_FLOATS) return false;

    bool is_prepared = false;
    LW_FOR_TASKS(task, thread, c->batch * shares) {
        if (!is_prepared) prepare(c, thread->scratch);
        is_prepared = true;
        convolve_lines(c, thread->scratch, task / shares, lw_share(height, 1, task % shares, shares));
    }
    return true;
}

/* What the forms of convolution share. */
#ifndef LW_CONVOLUTION_H
#define LW_CONVOLUTION_H

#include "tile.h"

enum { LW_Z, LW_Y, LW_X };

LW_INLINE int64_t lw_volume(const int64_t size[3]) { return size[LW_Z] * size[LW_Y] * size[LW_X]; }

/* The part of a range that is not padding. */
LW_INLINE lw_range lw_clip(lw_range r, int64_t size) {
    int64_t first = lw_greater(r.first, 0);
    return (lw_range){first, lw_greater(lw_lesser(r.first + r.count, size) - first, 0)};
}

LW_INLINE bool lw_filters_are_contiguous(const lw_convolution_problem *c) {
    int64_t elements = 1;
    for (int axis = LW_X; axis >= LW_Z; elements *= c->window[axis--])
        if (c->window[axis] > 1 && c->weight.strides[2 + axis] != elements) return false;
    return c->in_channels == c->groups || c->weight.strides[1] == elements;
}

/* How many inputs lie under so many neighbouring outputs. */
LW_INLINE int64_t lw_reach(const lw_convolution_problem *c, int axis, int64_t outputs) {
    return (outputs - 1) * c->stride[axis] + (c->window[axis] - 1) * c->dilation[axis] + 1;
}

/* Whether nothing happens along z. */
LW_INLINE bool lw_is_flat(const lw_convolution_problem *c) {
    return c->in_size[LW_Z] == 1 && c->out_size[LW_Z] == 1 && c->window[LW_Z] == 1 && c->padding[LW_Z] == 0;
}

/* Whether each output reads just the input at its own position, once the axes are merged. */
LW_INLINE bool lw_reads_own_pixels(const lw_convolution_problem *c) {
    const int64_t positions = lw_volume(c->out_size);
    return lw_volume(c->window) == 1 && c->stride[LW_X] == 1 && c->out_size[LW_X] == positions &&
           c->in_size[LW_X] == positions && lw_volume(c->in_size) == positions &&
           !(c->padding[LW_Z] | c->padding[LW_Y] | c->padding[LW_X]);
}

/* Whether a window has longer rows than the output, which is tiny. A weight's gradient is such a convolution. */
LW_INLINE bool lw_has_long_windows(const lw_convolution_problem *c) {
    return c->out_size[LW_X] < lw_lesser(c->window[LW_X], LW_LANES) && 2 * c->stride[LW_X] <= c->window[LW_X] &&
           lw_volume(c->window) >= lw_greater(2 * lw_volume(c->out_size), 32) && c->out_channels > c->groups;
}

/* What multiplies for the forms that are plain products. */
typedef struct {
    __typeof__(lw_matmul) *matmul;
    __typeof__(lw_run_product) *run;
    bool outrun_winograd;
} lw_products;

void lw_convolution_with(lw_thread *thread, const lw_convolution_problem *problem, const lw_products *products);

/* Each form but the last takes the problems that suit it, and says whether it did. */
bool lw_try_channels_last(lw_thread *thread, const lw_convolution_problem *problem, const lw_products *products);
bool lw_try_depthwise(lw_thread *thread, const lw_convolution_problem *problem);
bool lw_try_direct(lw_thread *thread, const lw_convolution_problem *problem);
bool lw_try_few_channels(lw_thread *thread, const lw_convolution_problem *problem);
bool lw_try_winograd(lw_thread *thread, const lw_convolution_problem *problem);
void lw_convolve_patches(lw_thread *thread, const lw_convolution_problem *problem, const lw_products *products);

/* ---- For the forms that keep a channel in each lane, and so a pixel in each vector ---- */

/* Part of one plane of one image, for at most a vector of channels. */
typedef struct {
    int64_t image, z;
    lw_range channels, rows, columns;
} lw_patch;

/* Reads a patch of the input, which may reach into the padding. `spare` has as much room as `pixels`. */
void lw_read_pixels(const lw_convolution_problem *problem, lw_patch patch, lw_vf *pixels, lw_vf *spare);

/* Delivers a patch of the output. `spare` has room for LW_LANES more vectors than `pixels`, and one. */
void lw_deliver_pixels(const lw_convolution_problem *problem, lw_patch patch, const lw_vf *pixels, lw_vf *spare);

/* Reads the filters of at most a vector of output channels, in the order [input channel][z][y][x]. */
void lw_read_filters(const lw_convolution_problem *problem, lw_range outputs, lw_range inputs, lw_vf *taps);

#endif

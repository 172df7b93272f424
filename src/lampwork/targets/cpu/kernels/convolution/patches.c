/* Convolution as a product: weight[out channel][channel and tap] times patches[channel and tap][image and position].
 *
 * The weights are read where they lie, and the patches exist only as the block that a thread has packed. Images are
 * laid end to end, so that small ones still fill vectors. The product's batches are the groups.
 */
#include "convolution.h"

enum { CHANNELS_AT_ONCE = 16 }; /* each is a stream through memory */

enum { TURNED_DEPTH = 2 * LW_LANES };

typedef struct {
    const lw_convolution_problem *problem;
    int64_t channels, taps, positions;
    int64_t channel_step, tap_step; /* in the depth, which follows the order of the weights in memory */
    int64_t weight_stride;          /* along the depth, if `flat_weights` */
    bool flat_weights;
    int64_t lowest, highest; /* the offsets of the input's first and last elements in memory */
} patches;

/* ---- Weights ---- */

/* Whether the four axes of a filter, outermost first, are one axis of some stride. */
static bool flatten(const lw_convolution_problem *c, const int axes[4], int64_t *stride) {
    int64_t elements = 1;
    *stride = 1;
    for (int i = 3; i >= 0; i--) {
        int64_t size = axes[i] == 1 ? c->in_channels / c->groups : c->window[axes[i] - 2];
        if (size == 1) continue;
        if (elements == 1) *stride = c->weight.strides[axes[i]];
        if (c->weight.strides[axes[i]] != elements * *stride) return false;
        elements *= size;
    }
    return true;
}

static lw_matrix weights_of(const lw_product *p, int64_t group) {
    const patches *s = p->problem;
    const lw_operand *weight = &s->problem->weight;
    if (!s->flat_weights) return (lw_matrix){0};
    return lw_from((lw_matrix){weight->data, weight->type, weight->strides[0], s->weight_stride}, group * p->rows, 0);
}

static void gather_weights(const lw_product *p, int64_t group, lw_range rows, lw_range depth, lw_block to) {
    const patches *s = p->problem;
    const lw_operand *weight = &s->problem->weight;
    for (int64_t r = 0; r < rows.count; r++) {
        float *row = (float *)lw_at(to, r, 0);
        for (int64_t k = 0; k < depth.count; k++) {
            int64_t digits = depth.first + k, offset = (group * p->rows + rows.first + r) * weight->strides[0];
            for (int axis = LW_X; axis >= LW_Z; axis--)
                offset += lw_take_digit(&digits, s->problem->window[axis]) * weight->strides[2 + axis];
            offset += digits * weight->strides[1];
            row[k] = lw_load_any(lw_advance(weight->data, weight->type, offset), weight->type, 1, 1)[0];
        }
    }
}

/* ---- Patches ---- */

/* Columns of a block that are neighbouring outputs of one row. */
typedef struct {
    lw_range columns;
    int64_t image_offset;
    int64_t corner[3]; /* of the first column's window */
} segment;

/* One tap of one segment, through some channels. Column i of the block reads `offset + i * step` if it is live. */
typedef struct {
    int64_t offset, step, channel_stride, channels;
    lw_range columns, live;
    lw_block to; /* its rows are the channels */
} run;

/* Stores the live lanes of one vector of a run. The lanes before the run belong to an earlier one. */
LW_INLINE void put(lw_vf *to, lw_vf v, lw_vi live, bool merges) {
    *to = (lw_vf)(merges ? ((lw_vi)v & live) | (lw_vi)*to : (lw_vi)v & live);
}

LW_INLINE lw_vi live_lanes(const run *r, int64_t column) {
    return lw_first_lanes(r->live.first + r->live.count - column) & ~lw_first_lanes(r->live.first - column);
}

LW_INLINE lw_vf every_other(lw_type type, const void *from) {
    const lw_vf second = lw_load(lw_advance(from, type, LW_LANES), type, LW_LANES);
    return LW_SHUFFLE(lw_load(from, type, LW_LANES), second, LW_EVEN_LANE);
}

/* Reads whole vectors, and discards what the live lanes do not need. */
LW_INLINE void copy_whole(lw_type type, const int step, const void *input, const run *r, int64_t column) {
    const lw_vi live = live_lanes(r, column);
    const bool merges = column < r->columns.first;
    const int64_t from_stride = r->channel_stride, to_stride = r->to.row_stride / LW_LANES;
    const void *from = lw_advance(input, type, r->offset + column * step);
    lw_vf *to = lw_at(r->to, 0, column / LW_LANES);
    for (int64_t i = r->channels; i > 0; i--, from = lw_advance(from, type, from_stride), to += to_stride) {
        lw_vf v = step == 1 ? lw_load(from, type, LW_LANES) : every_other(type, from);
        if (step == 4) v = LW_SHUFFLE(v, every_other(type, lw_advance(from, type, 2 * LW_LANES)), LW_EVEN_LANE);
        put(to, v, live, merges);
    }
}

/* Reads the live lanes alone: for other steps, and for the two ends of the input. */
static void copy_carefully(const lw_operand *input, const run *r, int64_t column) {
    lw_vf staged[1 + CHANNELS_AT_ONCE] = {0};
    int64_t first = lw_greater(r->live.first, column);
    int64_t count = lw_lesser(r->live.first + r->live.count, column + LW_LANES) - first;
    lw_matrix from = {lw_advance(input->data, input->type, r->offset), input->type, r->channel_stride, r->step};
    if (count > 0) lw_copy(lw_row_major((float *)(staged + 1), LW_LANES), lw_from(from, 0, first), r->channels, count);
    for (int64_t i = 0, shift = count > 0 ? first - column : 0; i < r->channels; i++)
        put(lw_at(r->to, i, column / LW_LANES), lw_load_f32((float *)(staged + 1 + i) - shift, LW_LANES),
            live_lanes(r, column), column < r->columns.first);
}

LW_INLINE void copy_run(const patches *s, const run *r) {
    const lw_operand *input = &s->problem->input;
    int64_t column = r->columns.first / LW_LANES * LW_LANES, end = r->columns.first + r->columns.count;
    if (r->live.count <= 0) {
        for (int64_t v = lw_vectors(r->columns.first); v < lw_vectors(end); v++)
            for (int64_t i = 0; i < r->channels; i++) *lw_at(r->to, i, v) = (lw_vf){0};
        return;
    }
    int64_t last = r->offset + (r->channels - 1) * r->channel_stride;
    bool inside = lw_lesser(r->offset, last) + r->step * column >= s->lowest &&
                  lw_greater(r->offset, last) + r->step * lw_vectors(end) * LW_LANES - 1 <= s->highest;
    for (; column < end; column += LW_LANES) {
        if (inside && r->step == 1) LW_WITH_TYPE(input->type, copy_whole, 1, input->data, r, column);
        else if (inside && r->step == 2) LW_WITH_TYPE(input->type, copy_whole, 2, input->data, r, column);
        else if (inside && r->step == 4) LW_WITH_TYPE(input->type, copy_whole, 4, input->data, r, column);
        else copy_carefully(input, r, column);
    }
}

/* The columns of a segment whose input, starting from x, is not padding. */
LW_INLINE lw_range live_columns(const lw_convolution_problem *c, const segment *g, int64_t x) {
    int64_t stride = c->stride[LW_X], first = 0, end = g->columns.count;
    while (first < end && x + first * stride < 0) first++;
    while (first < end && x + (end - 1) * stride >= c->in_size[LW_X]) end--;
    return (lw_range){g->columns.first + first, end - first};
}

/* A block of the depth may start and end part of the way through a channel's taps, or a tap's channels. */
typedef struct {
    lw_range depth;
    int64_t first_channel, first_tap, end_channel, end_tap;
} depth_block;

LW_INLINE lw_range channels_of_tap(const patches *s, const depth_block *d, int64_t tap, lw_range within) {
    int64_t first = d->first_channel + (tap < d->first_tap), end = d->end_channel + (tap < d->end_tap);
    if (s->tap_step > 1) first = d->depth.first - tap * s->tap_step, end = first + d->depth.count;
    first = lw_greater(first, within.first);
    return (lw_range){first, lw_lesser(end, within.first + within.count) - first};
}

static void copy_segment(const patches *s, const segment *g, const depth_block *d, lw_range within, lw_block to) {
    const lw_convolution_problem *c = s->problem;
    const int64_t *strides = c->input.strides;
    run r = {.step = c->stride[LW_X] * strides[4], .channel_stride = strides[1], .columns = g->columns,
             .to = {NULL, s->channel_step * LW_LANES, to.vector_stride}};
    for (int64_t i = 0; i < c->window[LW_X]; i++) {
        int64_t x = g->corner[LW_X] + i * c->dilation[LW_X], tap = i;
        lw_range live = live_columns(c, g, x);
        for (int64_t k = 0; k < c->window[LW_Z]; k++) {
            for (int64_t j = 0; j < c->window[LW_Y]; j++, tap += c->window[LW_X]) {
                lw_range channels = channels_of_tap(s, d, tap, within);
                if (channels.count <= 0) continue;
                int64_t z = g->corner[LW_Z] + k * c->dilation[LW_Z], y = g->corner[LW_Y] + j * c->dilation[LW_Y];
                bool inside = z >= 0 && z < c->in_size[LW_Z] && y >= 0 && y < c->in_size[LW_Y];
                r.live = inside ? live : (lw_range){0};
                r.channels = channels.count;
                r.offset = g->image_offset + channels.first * strides[1] + z * strides[2] + y * strides[3] +
                           x * strides[4] - g->columns.first * r.step;
                int64_t row = channels.first * s->channel_step + tap * s->tap_step - d->depth.first;
                r.to.data = (float *)lw_at(to, row, 0);
                copy_run(s, &r);
            }
        }
    }
}

/* Returns how many segments the columns make, which is at most one each. */
static int64_t list_segments(const patches *s, int64_t group, lw_range columns, segment *segments) {
    const lw_convolution_problem *c = s->problem;
    int64_t line = columns.first / c->out_size[LW_X], x = columns.first % c->out_size[LW_X], count = 0;
    int64_t y = line % c->out_size[LW_Y], z = line / c->out_size[LW_Y] % c->out_size[LW_Z];
    int64_t image = columns.first / s->positions;
    for (int64_t column = 0, length; column < columns.count; column += length) {
        length = lw_lesser(columns.count - column, c->out_size[LW_X] - x);
        segments[count++] = (segment){
            {column, length},
            image * c->input.strides[0] + group * s->channels * c->input.strides[1],
            {z * c->stride[LW_Z] - c->padding[LW_Z], y * c->stride[LW_Y] - c->padding[LW_Y],
             x * c->stride[LW_X] - c->padding[LW_X]},
        };
        if ((x += length) == c->out_size[LW_X]) x = 0, y++;
        if (y == c->out_size[LW_Y]) y = 0, z++;
        if (z == c->out_size[LW_Z]) z = 0, image++;
    }
    return count;
}

/* ---- Patches of an input with its channels last: each vector of columns is a transpose of pixels from anywhere ---- */

static void transpose_pixels(const patches *s, const void *const pixels[LW_LANES], lw_range channels, lw_vf *to) {
    const lw_type type = s->problem->input.type;
    for (int64_t done = 0; done < channels.count; done += LW_LANES) {
        const int64_t n = lw_lesser(channels.count - done, LW_LANES);
        lw_vf square[LW_LANES] = {0};
        LW_UNROLL for (int i = 0; i < LW_LANES; i++) {
            if (!pixels[i]) continue;
            const void *from = lw_advance(pixels[i], type, channels.first + done);
            square[i] = type == LW_FLOAT32 ? lw_load_f32(from, n) : lw_load_any(from, type, 1, n);
        }
        lw_transpose(square);
        LW_UNROLL for (int i = 0; i < LW_LANES; i++)
            if (i < n) to[(done + i) * s->channel_step] = square[i];
    }
}

/* Of one tap of one column of a segment. NULL in the padding. */
LW_INLINE const void *pixel_of(const lw_convolution_problem *c, const segment *g, int64_t column, const int64_t tap[3]) {
    int64_t offset = g->image_offset;
    LW_UNROLL for (int axis = LW_Z; axis <= LW_X; axis++) {
        const int64_t along = axis == LW_X ? (column - g->columns.first) * c->stride[LW_X] : 0;
        const int64_t at = g->corner[axis] + along + tap[axis] * c->dilation[axis];
        if (at < 0 || at >= c->in_size[axis]) return NULL;
        offset += at * c->input.strides[2 + axis];
    }
    return lw_advance(c->input.data, c->input.type, offset);
}

static void copy_pixels(const patches *s, const segment *segments, int64_t columns, const depth_block *d, lw_block to) {
    const lw_convolution_problem *c = s->problem;
    for (int64_t tap = 0; tap < s->taps; tap++) {
        const lw_range channels = channels_of_tap(s, d, tap, (lw_range){0, s->channels});
        const int64_t row = channels.first * s->channel_step + tap * s->tap_step - d->depth.first;
        int64_t digits = tap, place[3];
        for (int axis = LW_X; axis >= LW_Z; axis--) place[axis] = lw_take_digit(&digits, c->window[axis]);
        const segment *g = segments;
        for (int64_t first = 0; first < columns && channels.count > 0; first += LW_LANES) {
            const void *pixels[LW_LANES] = {0};
            for (int64_t column = first; column < lw_lesser(first + LW_LANES, columns); column++) {
                g += column == g->columns.first + g->columns.count;
                pixels[column - first] = pixel_of(c, g, column, place);
            }
            transpose_pixels(s, pixels, channels, lw_at(to, row, first / LW_LANES));
        }
    }
}

/* ---- A block of patches ---- */

/* The input from the first of some columns on, if those are its own pixels and in one image. */
static lw_matrix planes_of(const patches *s, int64_t group, lw_range columns) {
    const lw_convolution_problem *c = s->problem;
    const int64_t position = columns.first % s->positions, *strides = c->input.strides;
    if (!lw_reads_own_pixels(c) || position + columns.count > s->positions) return (lw_matrix){0};
    const void *image = lw_advance(c->input.data, c->input.type, columns.first / s->positions * strides[0]);
    return lw_from((lw_matrix){image, c->input.type, strides[1], strides[4]}, group * s->channels, position);
}

static void copy_block(const patches *s, int64_t group, lw_range depth, lw_range columns, lw_block to) {
    if (depth.count == 0) return;
    const lw_matrix planes = planes_of(s, group, columns);
    if (planes.data) return lw_copy(to, lw_from(planes, depth.first, 0), depth.count, columns.count);

    segment segments[LW_MOST_PACKED_COLUMNS];
    int64_t count = list_segments(s, group, columns, segments), end = depth.first + depth.count;
    depth_block d = {depth, depth.first / s->taps, depth.first % s->taps, end / s->taps, end % s->taps};
    if (s->problem->input.strides[1] == 1 && s->channels >= LW_LANES / 2)
        return copy_pixels(s, segments, columns.count, &d, to);
    int64_t first = d.first_channel, last = lw_parts(end, s->taps);
    if (s->tap_step > 1) first = 0, last = s->channels;
    for (; first < last; first += CHANNELS_AT_ONCE)
        for (int64_t i = 0; i < count; i++)
            copy_segment(s, segments + i, &d, (lw_range){first, lw_lesser(last - first, CHANNELS_AT_ONCE)}, to);
}

static void copy_patches(const lw_product *p, int64_t group, lw_range depth, lw_range columns, lw_block to) {
    copy_block(p->problem, group, depth, columns, to);
}

/* Long windows have patches whose columns come in short runs. Those are the transpose of the patches of a convolution
 * in which taps and outputs have changed places, and so have channels and images. Its runs are long. */
static void copy_turned_patches(const lw_product *p, int64_t group, lw_range depth, lw_range columns, lw_block to) {
    const patches *s = p->problem;
    const lw_convolution_problem *c = s->problem;
    lw_convolution_problem turned = *c;
    turned.input.strides[0] = c->input.strides[1], turned.input.strides[1] = c->input.strides[0];
    for (int axis = LW_Z; axis <= LW_X; axis++) {
        turned.window[axis] = c->out_size[axis], turned.out_size[axis] = c->window[axis];
        turned.stride[axis] = c->dilation[axis], turned.dilation[axis] = c->stride[axis];
    }
    const patches other = {&turned, c->batch, s->positions, s->taps, s->positions, 1, .lowest = s->lowest, .highest = s->highest};

    lw_vf room[(LW_MOST_PACKED_COLUMNS + 1) * (TURNED_DEPTH / LW_LANES)];
    const lw_block staged = lw_panels((float *)room, columns.count);
    for (int64_t done = 0; done < depth.count; done += TURNED_DEPTH) {
        const int64_t count = lw_lesser(depth.count - done, TURNED_DEPTH);
        copy_block(&other, 0, columns, (lw_range){group * p->depth + depth.first + done, count}, staged);
        for (int64_t k = 0; k < count; k += LW_LANES)
            lw_copy(lw_block_from(to, done + k, 0), lw_transposed(lw_floats((float *)lw_at(staged, 0, k / LW_LANES), LW_LANES)),
                    lw_lesser(count - k, LW_LANES), columns.count);
    }
}

/* Where an output's window starts, in a contiguous plane. */
static int64_t corner_of(const lw_convolution_problem *c, int64_t position) {
    int64_t y = position / c->out_size[LW_X], x = position % c->out_size[LW_X];
    return (y * c->stride[LW_Y] - c->padding[LW_Y]) * c->in_size[LW_X] + x * c->stride[LW_X];
}

/* The stretch of each channel from the first column's window to the last one's, as far as it is in one image. */
static lw_region source(const lw_product *p, int64_t group, lw_range depth, lw_range columns) {
    const patches *s = p->problem;
    const lw_convolution_problem *c = s->problem;
    const int64_t *strides = c->input.strides;
    if (s->tap_step > 1 || c->in_size[LW_Z] > 1 || lw_has_long_windows(c)) return (lw_region){0};
    int64_t first = columns.first % s->positions, last = lw_lesser(first + columns.count, s->positions) - 1;
    first = corner_of(c, first);
    last = corner_of(c, last) + (c->window[LW_Y] - 1) * c->dilation[LW_Y] * c->in_size[LW_X];
    const void *image = lw_advance(c->input.data, c->input.type, columns.first / s->positions * strides[0]);
    lw_matrix planes = {image, c->input.type, strides[1], strides[4]};
    return (lw_region){lw_from(planes, group * s->channels + depth.first / s->taps, first),
                       lw_parts(depth.count, s->taps), last - first + 1};
}

/* ---- Results ---- */

/* The part of a tile of sums that is in its first image. */
static lw_tile first_image(const lw_product *p, const lw_tile *sums) {
    const patches *s = p->problem;
    int64_t column = sums->column % s->positions;
    return (lw_tile){sums->data, sums->stride, sums->column / s->positions, sums->batch * p->rows + sums->row,
                     sums->rows, column, lw_lesser(sums->columns, s->positions - column)};
}

static lw_region target(const lw_product *p, const lw_tile *sums, int which) {
    const patches *s = p->problem;
    lw_tile tile = first_image(p, sums);
    const int64_t *strides = s->problem->epilogue.touched[which].strides;
    if (strides[0] == s->positions * strides[2]) tile.columns = sums->columns; /* the images are side by side */
    return lw_touched(&s->problem->epilogue, which, &tile);
}

static void deliver_by_image(const lw_product *p, const lw_tile *sums, float *spare) {
    const patches *s = p->problem;
    (void)spare;
    lw_tile tile = first_image(p, sums);
    for (int64_t remaining = sums->columns; remaining > 0; remaining -= tile.columns) {
        tile.columns = lw_lesser(remaining, s->positions - tile.column);
        s->problem->epilogue.apply(s->problem->epilogue.context, &tile);
        tile.data += tile.columns, tile.batch++, tile.column = 0;
    }
}

/* With the channels last, the result is the product's transpose, and its groups lie side by side. */
static lw_tile side_by_side(const lw_product *p, lw_tile sums) {
    sums.row += sums.batch * p->rows, sums.batch = 0;
    return sums;
}

static lw_region turned_target(const lw_product *p, const lw_tile *sums, int which) {
    const patches *s = p->problem;
    const lw_tile tile = lw_turn(side_by_side(p, *sums));
    return lw_touched(&s->problem->epilogue, which, &tile);
}

static void deliver_turned(const lw_product *p, const lw_tile *sums, float *spare) {
    const patches *s = p->problem;
    lw_deliver_turned(&s->problem->epilogue, side_by_side(p, *sums), spare);
}

void lw_convolve_patches(lw_thread *thread, const lw_convolution_problem *c, const lw_products *products) {
    patches s = {c, c->in_channels / c->groups, lw_volume(c->window), lw_volume(c->out_size), .tap_step = 1};
    s.channel_step = s.taps;
    s.flat_weights = flatten(c, (int[]){1, 2, 3, 4}, &s.weight_stride);
    if (!s.flat_weights && flatten(c, (int[]){2, 3, 4, 1}, &s.weight_stride))
        s.flat_weights = true, s.channel_step = 1, s.tap_step = s.channels;

    const int64_t sizes[5] = {c->batch, c->in_channels, c->in_size[LW_Z], c->in_size[LW_Y], c->in_size[LW_X]};
    for (int axis = 0; axis < 5; axis++) {
        int64_t reach = (sizes[axis] - 1) * c->input.strides[axis];
        *(reach < 0 ? &s.lowest : &s.highest) += reach;
    }

    const bool turns = lw_has_long_windows(c) && s.tap_step == 1;
    products->run(thread, &(lw_product){
        c->groups, c->out_channels / c->groups, c->batch * s.positions, s.channels * s.taps, &s,
        weights_of, gather_weights, lw_no_matrix, turns ? copy_turned_patches : copy_patches, source,
        c->channels_last ? turned_target : target, .deliver = c->channels_last ? deliver_turned : deliver_by_image,
    });
}

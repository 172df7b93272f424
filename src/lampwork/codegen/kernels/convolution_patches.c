/* Convolution as a product: weight[out channel][channel and tap] times patches[channel and tap][image and position].
 *
 * The weights are read where they lie, and the patches exist only as the block that a thread has packed. Images are
 * laid end to end, so that small ones still fill vectors. The product's batches are the groups.
 */
#include "convolution.h"

enum { CHANNELS_AT_ONCE = 16 }; /* each is a stream through memory */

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
    const int64_t *window = s->problem->window, *strides = weight->strides;
    for (int64_t k = 0; k < lw_round_up(depth.count, LW_LANES); k++) {
        lw_vf column[lw_vectors(LW_TILE_ROWS)];
        __builtin_memset(column, 0, sizeof column);
        if (k < depth.count) {
            int64_t channel = (depth.first + k) / s->taps, tap = (depth.first + k) % s->taps, line = tap / window[LW_X];
            int64_t offset = channel * strides[1] + line / window[LW_Y] * strides[2] + line % window[LW_Y] * strides[3] +
                             tap % window[LW_X] * strides[4];
            lw_matrix filters = {lw_advance(weight->data, weight->type, offset), weight->type, 0, strides[0]};
            lw_copy(lw_row_major((float *)column, 0), lw_from(filters, 0, group * p->rows + rows.first), 1, rows.count);
        }
        for (int64_t r = 0; r < rows.count; r++) to.data[r * to.row_stride + k] = ((float *)column)[r];
    }
}

/* ---- Patches ---- */

/* Lanes of one vector that hold neighbouring outputs of one row. */
typedef struct {
    int64_t vector, first_lane, lanes;
    int64_t image_offset;
    int64_t corner[3]; /* of the first lane's window */
} segment;

/* One tap of one segment, through some channels. Lane i reads `offset + i * step` if it is live. */
typedef struct {
    int64_t offset, step, channel_stride, channels;
    lw_range live;
    float *to;
    int64_t to_stride;
    bool merges; /* an earlier segment has written the vectors */
} run;

/* Reads whole vectors, and discards what the live lanes do not need. */
LW_INLINE void copy_run_whole(lw_type type, const int step, const void *input, run r) {
    lw_vi live = lw_first_lanes(r.live.first + r.live.count) & ~lw_first_lanes(r.live.first);
    const void *from = lw_advance(input, type, r.offset);
    for (int64_t i = 0; i < r.channels; i++, from = lw_advance(from, type, r.channel_stride), r.to += r.to_stride) {
        lw_vf v = lw_load(from, type, LW_LANES);
        if (step == 2) v = LW_SHUFFLE(v, lw_load(lw_advance(from, type, LW_LANES), type, LW_LANES), LW_EVEN_LANE);
        lw_vi kept = (lw_vi)v & live;
        *(lw_vi *)r.to = r.merges ? kept | *(lw_vi *)r.to : kept;
    }
}

static void copy_run_carefully(const lw_operand *input, run r) {
    lw_vf staged[LW_LANES + 1];
    for (int64_t first = 0; first < r.channels; first += LW_LANES) {
        int64_t channels = lw_lesser(r.channels - first, LW_LANES);
        lw_matrix from = {lw_advance(input->data, input->type, r.offset), input->type, r.channel_stride, r.step};
        staged[0] = (lw_vf){0};
        lw_copy(lw_row_major((float *)(staged + 1), LW_LANES), lw_from(from, first, r.live.first), channels, r.live.count);
        lw_vi live = ~lw_first_lanes(r.live.first);
        for (int64_t i = 0; i < channels; i++, r.to += r.to_stride) {
            lw_vi kept = (lw_vi)lw_load_f32((float *)(staged + 1 + i) - r.live.first, LW_LANES) & live;
            *(lw_vi *)r.to = r.merges ? kept | *(lw_vi *)r.to : kept;
        }
    }
}

LW_INLINE void copy_run(const patches *s, run r) {
    const lw_operand *input = &s->problem->input;
    if (r.live.count <= 0) {
        for (int64_t i = 0; i < r.channels && !r.merges; i++) *(lw_vf *)(r.to + i * r.to_stride) = (lw_vf){0};
        return;
    }
    int64_t last = r.offset + (r.channels - 1) * r.channel_stride;
    bool inside = lw_lesser(r.offset, last) >= s->lowest && lw_greater(r.offset, last) + r.step * LW_LANES - 1 <= s->highest;
    if (inside && r.step == 1) LW_WITH_TYPE(input->type, copy_run_whole, 1, input->data, r);
    else if (inside && r.step == 2) LW_WITH_TYPE(input->type, copy_run_whole, 2, input->data, r);
    else copy_run_carefully(input, r);
}

/* The lanes of a segment whose input, starting from x, is not padding. */
LW_INLINE lw_range live_lanes(const lw_convolution_problem *c, const segment *g, int64_t x) {
    int64_t stride = c->stride[LW_X], first = 0, end = g->lanes;
    while (first < end && x + first * stride < 0) first++;
    while (first < end && x + (end - 1) * stride >= c->in_size[LW_X]) end--;
    return (lw_range){g->first_lane + first, end - first};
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

static void copy_segment(const patches *s, const segment *g, const depth_block *d, lw_range some_channels, lw_block to) {
    const lw_convolution_problem *c = s->problem;
    const int64_t *strides = c->input.strides;
    run r = {.step = c->stride[LW_X] * strides[4], .channel_stride = strides[1],
             .to_stride = s->channel_step * LW_LANES, .merges = g->first_lane > 0};
    for (int64_t i = 0; i < c->window[LW_X]; i++) {
        int64_t x = g->corner[LW_X] + i * c->dilation[LW_X], tap = i;
        lw_range live = live_lanes(c, g, x);
        for (int64_t k = 0; k < c->window[LW_Z]; k++) {
            for (int64_t j = 0; j < c->window[LW_Y]; j++, tap += c->window[LW_X]) {
                lw_range channels = channels_of_tap(s, d, tap, some_channels);
                if (channels.count <= 0) continue;
                int64_t z = g->corner[LW_Z] + k * c->dilation[LW_Z], y = g->corner[LW_Y] + j * c->dilation[LW_Y];
                bool inside = z >= 0 && z < c->in_size[LW_Z] && y >= 0 && y < c->in_size[LW_Y];
                r.live = inside ? live : (lw_range){0};
                r.channels = channels.count;
                r.offset = g->image_offset + channels.first * strides[1] + z * strides[2] + y * strides[3] +
                           x * strides[4] - g->first_lane * r.step;
                r.to = (float *)lw_at(to, channels.first * s->channel_step + tap * s->tap_step - d->depth.first, g->vector);
                copy_run(s, r);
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
    for (int64_t column = 0, lanes; column < columns.count; column += lanes) {
        lanes = lw_lesser(lw_lesser(LW_LANES - column % LW_LANES, columns.count - column), c->out_size[LW_X] - x);
        segments[count++] = (segment){
            column / LW_LANES, column % LW_LANES, lanes,
            image * c->input.strides[0] + group * s->channels * c->input.strides[1],
            {z * c->stride[LW_Z] - c->padding[LW_Z], y * c->stride[LW_Y] - c->padding[LW_Y],
             x * c->stride[LW_X] - c->padding[LW_X]},
        };
        if ((x += lanes) == c->out_size[LW_X]) x = 0, y++;
        if (y == c->out_size[LW_Y]) y = 0, z++;
        if (z == c->out_size[LW_Z]) z = 0, image++;
    }
    return count;
}

static void copy_patches(const lw_product *p, int64_t group, lw_range depth, lw_range columns, lw_block to) {
    const patches *s = p->problem;
    if (depth.count == 0) return;
    segment segments[LW_MOST_PACKED_COLUMNS];
    int64_t count = list_segments(s, group, columns, segments), end = depth.first + depth.count;
    depth_block d = {depth, depth.first / s->taps, depth.first % s->taps, end / s->taps, end % s->taps};
    int64_t first = s->tap_step > 1 ? 0 : d.first_channel, last = s->tap_step > 1 ? s->channels : lw_parts(end, s->taps);
    for (; first < last; first += CHANNELS_AT_ONCE)
        for (int64_t i = 0; i < count; i++)
            copy_segment(s, segments + i, &d, (lw_range){first, lw_lesser(last - first, CHANNELS_AT_ONCE)}, to);
}

static lw_matrix no_matrix(const lw_product *p, int64_t group) {
    (void)p, (void)group;
    return (lw_matrix){0};
}

/* ---- Results ---- */

static void deliver_by_image(const lw_product *p, const lw_tile *sums, float *spare) {
    const patches *s = p->problem;
    (void)spare;
    lw_tile tile = {sums->data, sums->stride, sums->column / s->positions, sums->batch * p->rows + sums->row, sums->rows,
                    .column = sums->column % s->positions};
    for (int64_t remaining = sums->columns; remaining > 0; remaining -= tile.columns) {
        tile.columns = lw_lesser(remaining, s->positions - tile.column);
        s->problem->epilogue.apply(s->problem->epilogue.context, &tile);
        tile.data += tile.columns, tile.batch++, tile.column = 0;
    }
}

void lw_convolve_patches(lw_thread *thread, const lw_convolution_problem *c) {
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

    lw_run_product(thread, &(lw_product){
        c->groups, c->out_channels / c->groups, c->batch * s.positions, s.channels * s.taps, &s,
        weights_of, gather_weights, no_matrix, copy_patches, deliver_by_image,
    });
}

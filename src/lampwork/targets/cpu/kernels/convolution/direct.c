/* Convolution with few filters in a group, which would not repay packing each pixel once for every tap.
 *
 * Part of each channel is copied once, with its padding, into a plane of one pitch. Then a tap is only an offset, and a
 * vector may run on from one row to the next.
 */
#include "convolution.h"

enum {
    FILTERS_AT_ONCE = 4,
    VECTORS_AT_ONCE = LW_TILE_ROWS * LW_TILE_VECTORS / FILTERS_AT_ONCE,
    LAST_VECTORS = 2,
    CHANNELS_AT_ONCE = 8,
    MOST_FILTERS = 16,
    MOST_TAPS = 49,
    USUAL_OUTPUTS = 768, /* of one filter in a task, so that the planes stay in L1 */
    USUAL_ROWS = 6,
    MOST_PLANE = 2 * USUAL_OUTPUTS,
    SLACK = (LAST_VECTORS + 1) * LW_LANES,
    MOST_DEPTH = (CHANNELS_AT_ONCE * MOST_TAPS / LW_LANES + 1) * LW_LANES,
};

typedef struct {
    float weights[MOST_FILTERS][MOST_DEPTH];
    float sums[MOST_FILTERS][MOST_PLANE + SLACK], compact[MOST_FILTERS][USUAL_OUTPUTS + SLACK];
    float planes[CHANNELS_AT_ONCE * MOST_PLANE + SLACK];
    int32_t offsets[MOST_DEPTH]; /* in the planes, of each channel and tap */
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

typedef struct {
    const lw_convolution_problem *problem;
    workspace *w;
    int64_t channels, filters, taps;
    int64_t pitch, plane; /* in floats */
    int64_t image, group;
    lw_range rows, columns;
} task;

/* How far a window reaches past its output. */
static int64_t margin(const lw_convolution_problem *c, int axis) { return (c->window[axis] - 1) * c->dilation[axis]; }

static void list_offsets(const task *t) {
    const lw_convolution_problem *c = t->problem;
    for (int64_t tap = 0; tap < t->taps; tap++) {
        const int64_t y = tap / c->window[LW_X] * c->dilation[LW_Y], x = tap % c->window[LW_X] * c->dilation[LW_X];
        for (int64_t channel = 0; channel < CHANNELS_AT_ONCE; channel++)
            t->w->offsets[channel * t->taps + tap] = (int32_t)(channel * t->plane + y * t->pitch + x);
    }
}

/* ---- Planes ---- */

/* The inputs that some outputs read on one axis, padding included. */
static lw_range reach(const lw_convolution_problem *c, int axis, lw_range outputs) {
    return (lw_range){outputs.first - c->padding[axis], outputs.count + margin(c, axis)};
}

/* Ends with zeros, up to a whole vector. They fall on padding, or on a row that is copied later. */
LW_INLINE void copy_row(float *to, const void *from, lw_type type, int64_t count, int64_t ahead) {
    for (int64_t x = 0; x < count; x += LW_LANES) {
        const void *source = lw_advance(from, type, x);
        const int64_t n = lw_lesser(count - x, LW_LANES);
        __builtin_prefetch(lw_advance(source, type, ahead), 0, 2);
        lw_store_f32(to + x, type == LW_FLOAT32 ? lw_load_f32(source, n) : lw_load_any(source, type, 1, n), LW_LANES);
    }
}

static void copy_planes(const task *t, lw_range channels) {
    const lw_convolution_problem *c = t->problem;
    const int64_t *strides = c->input.strides;
    const lw_range down = reach(c, LW_Y, t->rows), across = reach(c, LW_X, t->columns);
    const lw_range rows = lw_clip(down, c->in_size[LW_Y]), columns = lw_clip(across, c->in_size[LW_X]);
    for (int64_t i = 0; i < channels.count && columns.count > 0; i++) {
        const int64_t start = t->image * strides[0] + (t->group * t->channels + channels.first + i) * strides[1];
        for (int64_t y = rows.first; y < rows.first + rows.count; y++)
            copy_row(t->w->planes + i * t->plane + (y - down.first) * t->pitch + (columns.first - across.first),
                     lw_advance(c->input.data, c->input.type, start + y * strides[3] + columns.first), c->input.type,
                     columns.count, CHANNELS_AT_ONCE * strides[1]);
    }
}

/* ---- Sums. Those in the margin of a row are computed too, and never delivered ---- */

LW_INLINE void multiply_tile(const int vectors, workspace *w, int64_t filter, int64_t place, int64_t depth, bool adds) {
    lw_vf sums[FILTERS_AT_ONCE][VECTORS_AT_ONCE];
    LW_UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++)
        LW_UNROLL for (int v = 0; v < vectors; v++) sums[f][v] = lw_fresh_zero();
    for (int64_t k = 0; k < depth; k++) {
        const float *from = w->planes + place + w->offsets[k];
        lw_vf pixels[VECTORS_AT_ONCE];
        LW_UNROLL for (int v = 0; v < vectors; v++) pixels[v] = lw_load_f32(from + v * LW_LANES, LW_LANES);
        LW_UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++) {
            const lw_vf weight = lw_splat(w->weights[filter + f][k]);
            LW_UNROLL for (int v = 0; v < vectors; v++) sums[f][v] = lw_accumulate_splat(sums[f][v], weight, pixels[v]);
        }
    }
    LW_UNROLL for (int f = 0; f < FILTERS_AT_ONCE; f++) {
        lw_vf *to = (lw_vf *)(w->sums[filter + f] + place);
        LW_UNROLL for (int v = 0; v < vectors; v++) to[v] = adds ? to[v] + sums[f][v] : sums[f][v];
    }
}

static void multiply(const task *t, lw_range channels) {
    const lw_operand *weight = &t->problem->weight;
    const int64_t depth = channels.count * t->taps, places = (t->rows.count - 1) * t->pitch + t->columns.count;
    const lw_matrix all = {weight->data, weight->type, weight->strides[0], 1};
    const lw_matrix filters = lw_from(all, t->group * t->filters, channels.first * t->taps);
    lw_copy(lw_row_major(t->w->weights[0], MOST_DEPTH), filters, t->filters, depth);

    for (int64_t place = 0; place < places;) {
        const bool whole = lw_vectors(places - place) >= VECTORS_AT_ONCE;
        for (int64_t filter = 0; filter < t->filters; filter += FILTERS_AT_ONCE)
            if (whole) multiply_tile(VECTORS_AT_ONCE, t->w, filter, place, depth, channels.first > 0);
            else multiply_tile(LAST_VECTORS, t->w, filter, place, depth, channels.first > 0);
        place += (whole ? VECTORS_AT_ONCE : LAST_VECTORS) * LW_LANES;
    }
}

static void deliver(const task *t) {
    const lw_convolution_problem *c = t->problem;
    const int64_t width = c->out_size[LW_X];
    lw_tile tile = {t->w->sums[0], MOST_PLANE + SLACK, t->image, t->group * t->filters, t->filters,
                    t->rows.first * width + t->columns.first, t->columns.count};
    if (t->columns.count < width) {
        for (int64_t y = 0; y < t->rows.count; y++, tile.data += t->pitch, tile.column += width)
            c->epilogue.apply(c->epilogue.context, &tile);
        return;
    }
    for (int64_t f = 0; f < t->filters; f++) /* lw_copy would need aligned rows */
        for (int64_t y = 0; y < t->rows.count; y++)
            for (int64_t x = 0; x < width; x += LW_LANES)
                lw_store_f32(t->w->compact[f] + y * width + x, lw_load_f32(t->w->sums[f] + y * t->pitch + x, LW_LANES),
                             LW_LANES);
    tile.data = t->w->compact[0], tile.stride = USUAL_OUTPUTS + SLACK, tile.columns *= t->rows.count;
    c->epilogue.apply(c->epilogue.context, &tile);
}

static void run_task(const task *t) {
    const int64_t planes = lw_lesser(t->channels, CHANNELS_AT_ONCE);
    __builtin_memset(t->w->planes, 0, (planes * t->plane + SLACK) * sizeof(float));
    for (int64_t first = 0; first < t->channels; first += CHANNELS_AT_ONCE) {
        const lw_range channels = {first, lw_lesser(t->channels - first, CHANNELS_AT_ONCE)};
        copy_planes(t, channels);
        multiply(t, channels);
    }
    deliver(t);
}

static bool suits(const task *t) {
    const lw_convolution_problem *c = t->problem;
    return lw_is_flat(c) && t->filters <= MOST_FILTERS && t->channels > 0 && t->taps > 1 && t->taps <= MOST_TAPS &&
           c->stride[LW_Y] == 1 && c->stride[LW_X] == 1 && !c->channels_last &&
           c->input.strides[4] == 1 && lw_filters_are_contiguous(c);
}

bool lw_try_direct(lw_thread *thread, const lw_convolution_problem *c) {
    task t = {.problem = c, .w = thread->scratch, .taps = lw_volume(c->window)};
    t.channels = c->in_channels / c->groups, t.filters = c->out_channels / c->groups;
    if (!suits(&t)) return false;
    const int64_t height = c->out_size[LW_Y], width = c->out_size[LW_X];
    const int64_t column_blocks = lw_parts(width, USUAL_OUTPUTS / lw_lesser(height, USUAL_ROWS));
    const int64_t columns = lw_parts(width, column_blocks), strips = c->batch * c->groups * column_blocks;
    const int64_t row_blocks = lw_greater(lw_parts(height, USUAL_OUTPUTS / columns),
                                          lw_lesser(height, lw_parts(thread->count, strips)));
    const int64_t plane_rows = lw_parts(height, row_blocks) + margin(c, LW_Y);
    t.pitch = columns + margin(c, LW_X);
    if (plane_rows > MOST_PLANE / t.pitch) return false;
    t.plane = plane_rows * t.pitch;

    list_offsets(&t);
    const int64_t idle = lw_round_up(t.filters, FILTERS_AT_ONCE) - t.filters; /* denormals there would be slow */
    __builtin_memset(t.w->weights + t.filters, 0, idle * sizeof t.w->weights[0]);
    LW_FOR_TASKS(number, thread, strips * row_blocks) {
        int64_t digits = number;
        t.columns = lw_share(width, 1, lw_take_digit(&digits, column_blocks), column_blocks);
        t.rows = lw_share(height, 1, lw_take_digit(&digits, row_blocks), row_blocks);
        t.group = lw_take_digit(&digits, c->groups);
        t.image = digits;
        run_task(&t);
    }
    return true;
}

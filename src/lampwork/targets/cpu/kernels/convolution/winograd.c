/* Winograd's F(4x4, 3x3): a tile of 4 by 4 outputs from 36 multiplications for each pair of channels, rather than 144.
 *
 * Inputs and filters are evaluated at 6 by 6 points, each point is a product
 *
 *     sums[tile][out channel] += inputs[tile][channel] times filters[channel][out channel]
 *
 * and the outputs are interpolated from the sums. Lanes hold channels throughout, so any number of tiles will do. A
 * task transforms the inputs and filters that it needs, a few channels at a time, and keeps none of them.
 *
 * The transforms mix all of a tile's inputs, so an output's error is about a millionth of the tile's largest value, and
 * not of its own window's products. Wherever the two may be far apart, the output is computed again directly.
 */
#include "convolution.h"

enum {
    SIDE = 4,
    SPAN = 6,
    POINTS = SPAN * SPAN,
    TAPS = 9,
    CHANNELS_AT_ONCE = LW_L2_BYTES >> 14,
    LEAST_CHANNELS = 16,
    FILTER_PITCH = LW_WIDE_VECTORS * (CHANNELS_AT_ONCE + 1) | 1,
    MOST_TILES = 64,
    MOST_VECTORS = 16,
    FEW_TILES = 4, /* their sums for a row of points fit in 32 registers */
    FEW_TILES_CHANNELS = 32,
    FEW_TILES_PITCH = FEW_TILES * CHANNELS_AT_ONCE / LW_LANES | 1,
    SUM_VECTORS = LW_L2_BYTES / 16 * 7 / sizeof(lw_vf) / POINTS, /* for each point */
};

typedef struct {
    lw_vf sums[POINTS * (SUM_VECTORS + MOST_VECTORS)];
    lw_vf inputs[POINTS * (MOST_TILES * CHANNELS_AT_ONCE / LW_LANES + 1)];
    lw_vf filters[POINTS * FILTER_PITCH];
    lw_vf pixels[POINTS * MOST_TILES], spare[POINTS * MOST_TILES];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* ---- The transforms along one axis. The points are 0, A, -A, B, -B and infinity ---- */

/* These lose less precision than the textbook's 1 and 2, and their products are still exact. */
#define A 0.625f
#define B 1.5f

LW_INLINE lw_vf plus(lw_vf x, float factor, lw_vf y) { return lw_fma(lw_splat(factor), y, x); }

LW_INLINE void evaluate_input(const lw_vf *d, int64_t from, lw_vf *v, int64_t to) {
    lw_vf d0 = d[0], d1 = d[from], d2 = d[2 * from], d3 = d[3 * from], d4 = d[4 * from], d5 = d[5 * from];
    lw_vf even_a = plus(d4, -B * B, d2), odd_a = plus(d3, -B * B, d1);
    lw_vf even_b = plus(d4, -A * A, d2), odd_b = plus(d3, -A * A, d1);
    v[0] = plus(plus(d4, -A * A - B * B, d2), A * A * B * B, d0);
    v[to] = plus(even_a, A, odd_a), v[2 * to] = plus(even_a, -A, odd_a);
    v[3 * to] = plus(even_b, B, odd_b), v[4 * to] = plus(even_b, -B, odd_b);
    v[5 * to] = plus(plus(d5, -A * A - B * B, d3), A * A * B * B, d1);
}

LW_INLINE void evaluate_filter(const lw_vf *g, int64_t from, lw_vf *u, int64_t to) {
    lw_vf g0 = g[0], g1 = g[from], g2 = g[2 * from], even_a = plus(g0, A * A, g2), even_b = plus(g0, B * B, g2);
    u[0] = g0;
    u[to] = plus(even_a, A, g1), u[2 * to] = plus(even_a, -A, g1);
    u[3 * to] = plus(even_b, B, g1), u[4 * to] = plus(even_b, -B, g1);
    u[5 * to] = g2;
}

/* Lagrange's denominators are applied here, where there are fewest values. */
LW_INLINE void interpolate(const lw_vf *m, int64_t from, lw_vf *y, int64_t to) {
    const float at_0 = 1 / (A * A * B * B);
    const float at_a = 1 / (2 * A * A * (A * A - B * B)), at_b = 1 / (2 * B * B * (B * B - A * A));
    lw_vf even_a = (m[from] + m[2 * from]) * at_a, odd_a = (m[from] - m[2 * from]) * (A * at_a);
    lw_vf even_b = (m[3 * from] + m[4 * from]) * at_b, odd_b = (m[3 * from] - m[4 * from]) * (B * at_b);
    y[0] = plus(even_a + even_b, at_0, m[0]);
    y[to] = odd_a + odd_b;
    y[2 * to] = plus(even_a * (A * A), B * B, even_b);
    y[3 * to] = plus(plus(m[5 * from], A * A, odd_a), B * B, odd_b);
}

/* ---- Filters that need direct sums ---- */

enum { FEWEST_TERMS = 6, SHORT_BITS = 11 };

typedef struct {
    lw_vf total, squares, largest;
    lw_vi is_long;
} survey;

static void survey_taps(survey *s, const lw_vf *taps, int64_t count) {
    for (int64_t i = 0; i < count; i++) s->largest = lw_at_least(s->largest, lw_abs(taps[i]));
    /* Adding this power of two rounds a tap to the SHORT_BITS bits that start at the largest's first. */
    const lw_vf rounder = (lw_vf)((lw_vi)s->largest & 0x7f800000) * (float)(1 << (24 - SHORT_BITS));
    for (int64_t i = 0; i < count; i++) {
        const lw_vf size = lw_abs(taps[i]);
        s->total += size, s->squares = lw_fma(size, size, s->squares);
        s->is_long |= (size + rounder) - rounder != size;
    }
}

/* Short numbers, such as small integers, may have exact sums. And with few terms, nothing averages a small input out. */
static lw_vi need_direct_sums(survey s, lw_range outputs) {
    return (~s.is_long | (s.total * s.total < FEWEST_TERMS * s.squares)) & lw_first_lanes(outputs.count);
}

/* For a vector of filters, whose first channels are in `taps`. Those mostly settle it. A filter of zeros suits any form. */
static bool suit_winograd(const lw_convolution_problem *c, lw_range outputs, const lw_vf *taps, lw_vf *spare) {
    survey s = {0};
    survey_taps(&s, taps, LEAST_CHANNELS * TAPS);
    for (int64_t k = LEAST_CHANNELS, inputs = c->in_channels / c->groups; k < inputs; k += LEAST_CHANNELS) {
        if (!lw_any(need_direct_sums(s, outputs))) return true;
        const lw_range channels = {k, lw_lesser(inputs - k, LEAST_CHANNELS)};
        lw_read_filters(c, outputs, channels, spare);
        survey_taps(&s, spare, channels.count * TAPS);
    }
    return !lw_any(need_direct_sums(s, outputs) & (s.largest != 0));
}

/* ---- A task ---- */

/* A band is a row of tiles. Bands are numbered through the whole batch. */
typedef struct {
    const lw_convolution_problem *problem;
    workspace *w;
    lw_range bands, tile_columns, outputs;
    int64_t first_input, inputs, tiles;
    int64_t input_pitch, sum_pitch; /* vectors from one point to the next: odd, to spread them over the cache's sets */
    bool *suited;                   /* for each vector of outputs, what `suit_winograd` said */
} task;

/* The task's first `lw_read_filters` of some outputs has left their first channels in `pixels`. */
static void survey_filters(const task *t, lw_range outputs) {
    t->suited[(outputs.first - t->outputs.first) / LW_LANES] = suit_winograd(t->problem, outputs, t->w->pixels, t->w->spare);
}

/* The outputs of the task's bands from `band` on, up to the end of their image and rounded up to whole tiles. */
static lw_patch patch_from(const task *t, int64_t band) {
    int64_t per_image = lw_parts(t->problem->out_size[LW_Y], SIDE), first = band % per_image;
    int64_t bands = lw_lesser(per_image - first, t->bands.first + t->bands.count - band);
    return (lw_patch){band / per_image, .rows = {SIDE * first, SIDE * bands},
                      .columns = {SIDE * t->tile_columns.first, SIDE * t->tile_columns.count}};
}

static lw_patch inputs_of(const lw_convolution_problem *c, lw_patch out, lw_range channels) {
    return (lw_patch){out.image, 0, channels, {out.rows.first - c->padding[LW_Y], out.rows.count + SPAN - SIDE},
                      {out.columns.first - c->padding[LW_X], out.columns.count + SPAN - SIDE}};
}

static lw_range vector_of(lw_range channels, int64_t v) {
    return (lw_range){channels.first + v * LW_LANES, lw_lesser(channels.count - v * LW_LANES, LW_LANES)};
}

static void transform_inputs(const task *t, lw_range channels) {
    const int64_t pitch = t->input_pitch;
    for (int64_t v = 0; v < lw_vectors(channels.count); v++) {
        lw_vf *to = t->w->inputs + v;
        for (int64_t band = t->bands.first; band < t->bands.first + t->bands.count;) {
            lw_patch out = patch_from(t, band), in = inputs_of(t->problem, out, vector_of(channels, v));
            lw_read_pixels(t->problem, in, t->w->pixels, t->w->spare);
            for (int64_t y = 0, width = in.columns.count; y < out.rows.count; y += SIDE, band++) {
                for (int64_t x = 0; x < out.columns.count; x += SIDE, to += CHANNELS_AT_ONCE / LW_LANES) {
                    lw_vf half[POINTS], *corner = t->w->pixels + y * width + x;
                    for (int i = 0; i < SPAN; i++) evaluate_input(corner + i * width, 1, half + i, SPAN);
                    for (int j = 0; j < SPAN; j++) evaluate_input(half + j * SPAN, 1, to + j * pitch, SPAN * pitch);
                }
            }
        }
    }
}

static void transform_filters(const task *t, lw_range outputs, lw_range inputs) {
    lw_block panels = lw_panels((float *)t->w->filters, CHANNELS_AT_ONCE);
    for (int64_t v = 0; v < lw_vectors(outputs.count); v++) {
        lw_read_filters(t->problem, vector_of(outputs, v), inputs, t->w->pixels);
        if (inputs.first == 0) survey_filters(t, vector_of(outputs, v));
        for (int64_t k = 0; k < inputs.count; k++) {
            lw_vf half[SPAN * 3], *to = lw_at(panels, k, v);
            LW_UNROLL for (int j = 0; j < 3; j++) evaluate_filter(t->w->pixels + k * TAPS + j, 3, half + j, 3);
            LW_UNROLL for (int i = 0; i < SPAN; i++)
                evaluate_filter(half + 3 * i, 1, to + i * SPAN * FILTER_PITCH, FILTER_PITCH);
        }
    }
}

/* The filters that are transformed after those of `outputs` and `inputs`. */
static lw_region next_filters(const task *t, lw_range outputs, lw_range inputs) {
    const lw_operand *weight = &t->problem->weight;
    int64_t output = outputs.first + outputs.count, input = inputs.first, end = t->outputs.first + t->outputs.count;
    if (output == end) output = t->outputs.first, input += inputs.count;
    if (!lw_filters_are_contiguous(t->problem)) return (lw_region){0};
    return (lw_region){lw_from((lw_matrix){weight->data, weight->type, weight->strides[0], 1}, output, input * TAPS),
                       lw_lesser(end - output, outputs.count), lw_lesser(t->inputs - input, inputs.count) * TAPS};
}

static void multiply(const task *t, lw_range inputs) {
    int64_t width = lw_strip_vectors(t->outputs.count), end = t->outputs.first + t->outputs.count;
    for (int64_t v = 0; v < lw_vectors(t->outputs.count); v += width) {
        int64_t first = t->outputs.first + v * LW_LANES;
        lw_range outputs = {first, lw_lesser(end - first, width * LW_LANES)};
        transform_filters(t, outputs, inputs);
        lw_lookahead ahead;
        lw_region next = next_filters(t, outputs, inputs);
        lw_plan_lookahead(&ahead, &next, 1, POINTS * t->tiles, outputs.count, inputs.count);
        for (int point = 0; point < POINTS; point++) {
            lw_block sums = {(float *)(t->w->sums + (v * POINTS + point) * t->sum_pitch), LW_LANES,
                             POINTS * t->sum_pitch * LW_LANES};
            lw_multiply(sums, lw_floats((float *)(t->w->inputs + point * t->input_pitch), CHANNELS_AT_ONCE),
                        lw_panels((float *)(t->w->filters + point * FILTER_PITCH), CHANNELS_AT_ONCE),
                        (lw_step){t->tiles, outputs.count, inputs.count, .accumulate = inputs.first > 0}, &ahead);
        }
    }
}

/* ---- With few tiles, a transformed filter is used too little to be worth storing, and stays in registers ---- */

static bool are_few(int64_t tiles) { return tiles <= FEW_TILES && SPAN * FEW_TILES <= LW_TILE_ROWS * LW_TILE_VECTORS; }

/* Adds to one row of points, from the filters in `pixels`. Meanwhile it prefetches that row's share of the next ones. */
LW_INLINE void add_row_of_points(const int row, const task *t, lw_range channels, lw_vf *sums, bool accumulate,
                                 const char *next, int64_t next_stride) {
    enum { PITCH = FEW_TILES_PITCH * LW_LANES, FETCHED = TAPS * LW_LANES * sizeof(float) / SPAN };
    const float *inputs = (const float *)t->w->inputs + row * SPAN * PITCH + channels.first;
    const lw_vf *taps = t->w->pixels;
    lw_vf held[SPAN][FEW_TILES] = {0};
    for (uint64_t k = 0; k < (uint64_t)channels.count; k++, taps += TAPS, inputs++) {
        const char *part = next + k % LW_LANES * next_stride + (row * FEW_TILES_CHANNELS + k) / LW_LANES * FETCHED;
        __builtin_prefetch(part, 0, 2), __builtin_prefetch(part + FETCHED / 2, 0, 2);
        lw_vf half[SPAN * 3], filter[SPAN];
        LW_UNROLL for (int j = 0; j < 3; j++) evaluate_filter(taps + j, 3, half + j, 3);
        evaluate_filter(half + 3 * row, 1, filter, 1);
        LW_UNROLL for (int j = 0; j < SPAN; j++)
            LW_UNROLL for (int i = 0; i < FEW_TILES; i++)
                held[j][i] = plus(held[j][i], inputs[j * PITCH + i * CHANNELS_AT_ONCE], filter[j]);
    }
    lw_vf *to = sums + row * SPAN * (FEW_TILES | 1);
    LW_UNROLL for (int j = 0; j < SPAN; j++, to += FEW_TILES | 1)
        LW_UNROLL for (int i = 0; i < FEW_TILES; i++) to[i] = accumulate ? to[i] + held[j][i] : held[j][i];
}

static void multiply_few_tiles(const task *t, lw_range inputs) {
    for (int64_t v = 0; v < lw_vectors(t->outputs.count); v++) {
        const lw_range outputs = vector_of(t->outputs, v);
        lw_matrix following = next_filters(t, outputs, inputs).matrix;
        if (!following.data) following = lw_floats((const float *)t->w->pixels, 0);
        for (int64_t k = 0; k < inputs.count; k += FEW_TILES_CHANNELS) {
            const lw_range channels = {k, lw_lesser(inputs.count - k, FEW_TILES_CHANNELS)};
            const lw_matrix next = lw_from(following, 0, k * TAPS);
            lw_read_filters(t->problem, outputs, (lw_range){inputs.first + k, channels.count}, t->w->pixels);
            if (inputs.first + k == 0) survey_filters(t, outputs);
            LW_UNROLL for (int row = 0; row < SPAN; row++)
                add_row_of_points(row, t, channels, t->w->sums + v * POINTS * t->sum_pitch, inputs.first + k > 0,
                                  next.data, next.row_stride * lw_bytes(next.type));
        }
    }
}

/* ---- Results ---- */

/* Leaves a patch's outputs in rows that are `pitch` vectors apart. */
static __attribute__((cold)) void convolve_directly(const task *t, lw_patch out, lw_vf *sums, int64_t pitch) {
    lw_vf *pixels = t->w->inputs, *taps = t->w->filters;
    const int64_t width = out.columns.count, count = out.rows.count * width, row = width + SPAN - SIDE;
    for (int64_t p = 0; p < count; p++) sums[p / width * pitch + p % width] = (lw_vf){0};
    for (int64_t v = 0; v < lw_vectors(t->inputs); v++) {
        lw_range channels = vector_of((lw_range){t->first_input, t->inputs}, v);
        lw_read_pixels(t->problem, inputs_of(t->problem, out, channels), pixels, t->w->spare);
        lw_read_filters(t->problem, out.channels, (lw_range){v * LW_LANES, channels.count}, taps);
        for (int64_t p = 0; p < count; p++) {
            const float *window = (const float *)(pixels + p / width * row + p % width);
            lw_vf sum[TAPS] = {0};
            for (int64_t k = 0; k < channels.count; k++)
                LW_UNROLL for (int tap = 0; tap < TAPS; tap++)
                    sum[tap] = plus(sum[tap], window[(tap / 3 * row + tap % 3) * LW_LANES + k], taps[k * TAPS + tap]);
            LW_UNROLL for (int tap = 1; tap < TAPS; tap++) sum[0] += sum[tap];
            sums[p / width * pitch + p % width] += sum[0];
        }
    }
}

/* As shares of a tile's scale. An output below NOISE may be nothing but error, as that of a window of zeros is. A few are
 * below SMALL by chance, but more mean that an outlier or an edge has set the scale. */
#define NOISE 0x1p-17f
#define SMALL 0x1p-9f
enum { SMALL_BY_CHANCE = LW_LANES / 4 + 1 };

/* Computes again what is doubtful in one tile. */
static __attribute__((cold)) void recompute_tile(const task *t, lw_patch tile, lw_vf *pixels, int64_t pitch, lw_vf noise,
                                            bool is_all_doubtful) {
    const lw_vi lanes = lw_first_lanes(tile.channels.count);
    if (is_all_doubtful) return convolve_directly(t, tile, pixels, pitch);
    for (int64_t i = 0; i < tile.rows.count; i++) {
        for (int64_t j = 0; j < tile.columns.count; j++) {
            const lw_patch one = {tile.image, 0, tile.channels, {tile.rows.first + i, 1}, {tile.columns.first + j, 1}};
            lw_vf *pixel = pixels + i * pitch + j;
            if (lw_any((lw_abs(*pixel) < noise) & lanes)) convolve_directly(t, one, pixel, pitch);
        }
    }
}

static void transform_outputs(const task *t, const lw_vf *sums, lw_patch out, lw_vf *pixels) {
    const int64_t pitch = t->sum_pitch, height = out.rows.count, width = out.columns.count;
    const lw_vi lanes = lw_first_lanes(out.channels.count);
    const int allowed = (int)lw_lesser(SMALL_BY_CHANCE, lw_greater(out.channels.count - 1, 1));
    for (int64_t y = 0; y < height; y += SIDE) {
        for (int64_t x = 0; x < width; x += SIDE, sums++) {
            const int64_t rows = lw_lesser(height - y, SIDE), columns = lw_lesser(width - x, SIDE);
            lw_vf half[SIDE * SPAN], tile[SIDE * SIDE], *corner = pixels + y * width + x;
            for (int j = 0; j < SPAN; j++) interpolate(sums + j * pitch, SPAN * pitch, half + j, SPAN);
            LW_UNROLL for (int i = 0; i < SIDE; i++) interpolate(half + i * SPAN, 1, tile + i * SIDE, 1);

            /* The sums at A and -A also hear of an input that meets only taps of zero. */
            lw_vf scale = (lw_abs(sums[(SPAN + 1) * pitch]) + lw_abs(sums[(2 * SPAN + 2) * pitch])) * (1.0f / 16);
            lw_vf total = scale, least = lw_splat(__builtin_inff());
            LW_UNROLL for (int p = 0; p < SIDE * SIDE; p++) scale = lw_at_least(scale, lw_abs(tile[p])), total += tile[p];
            lw_vi small = {0};
            LW_UNROLL for (int i = 0; i < SIDE; i++) {
                LW_UNROLL for (int j = 0; j < SIDE; j++) {
                    if (i >= rows || j >= columns) continue;
                    const lw_vf size = lw_abs(corner[i * width + j] = tile[i * SIDE + j]);
                    least = lw_at_most(least, size), small -= size < scale * SMALL;
                }
            }
            /* An infinity or NaN among the inputs would spoil outputs whose windows miss it. */
            const bool is_all_doubtful = lw_sum_lanes(__builtin_convertvector(small & lanes, lw_vf)) > allowed ||
                                         lw_any((total * 0 != 0) & lanes);
            if (is_all_doubtful || lw_any((least < scale * NOISE) & lanes)) {
                const lw_patch part = {out.image, 0, out.channels, {out.rows.first + y, rows}, {out.columns.first + x, columns}};
                recompute_tile(t, part, corner, width, scale * NOISE, is_all_doubtful);
            }
        }
    }
}

static void deliver(const task *t) {
    const lw_convolution_problem *c = t->problem;
    for (int64_t v = 0; v < lw_vectors(t->outputs.count); v++) {
        for (int64_t band = 0; band < t->bands.count;) {
            const lw_vf *sums = t->w->sums + v * POINTS * t->sum_pitch + band * t->tile_columns.count;
            lw_patch out = patch_from(t, t->bands.first + band);
            band += out.rows.count / SIDE;
            out.channels = vector_of(t->outputs, v);
            out.rows.count = lw_lesser(out.rows.count, c->out_size[LW_Y] - out.rows.first);
            out.columns.count = lw_lesser(out.columns.count, c->out_size[LW_X] - out.columns.first);
            if (t->suited[v]) transform_outputs(t, sums, out, t->w->pixels);
            else convolve_directly(t, out, t->w->pixels, out.columns.count);
            lw_deliver_pixels(c, out, t->w->pixels, t->w->spare);
        }
    }
}

static void run_task(task *t) {
    t->tiles = t->bands.count * t->tile_columns.count;
    const int64_t room = are_few(t->tiles) ? FEW_TILES : t->tiles;
    t->input_pitch = room * CHANNELS_AT_ONCE / LW_LANES | 1;
    t->sum_pitch = room | 1;
    for (int64_t k = 0; k < t->inputs; k += CHANNELS_AT_ONCE) {
        int64_t count = lw_lesser(t->inputs - k, CHANNELS_AT_ONCE);
        transform_inputs(t, (lw_range){t->first_input + k, count});
        (are_few(t->tiles) ? multiply_few_tiles : multiply)(t, (lw_range){k, count});
    }
    deliver(t);
}

/* ---- The plan ---- */

typedef struct {
    int64_t band_blocks, column_blocks, output_blocks;
    double cost;
} plan;

/* Rough costs of each step for one vector, in units of one vector multiplication. */
enum { FILTER_COST = 320, INPUT_COST = 500, OUTPUT_COST = 400, POINTS_COST = POINTS * 6 / 5, PATCH_COST = 8 };
enum { FEW_TILES_COST = 340 }; /* of a filter and all its products */

/* More tiles in a task share each filter's transform, and more output channels share each input's. */
static plan make_plan(const lw_convolution_problem *c, int64_t bands, int64_t tile_columns, int threads) {
    int64_t inputs = c->in_channels / c->groups, all_vectors = lw_vectors(c->out_channels / c->groups);
    plan best = {.cost = __builtin_inf()};
    for (int64_t most = 1; most <= lw_lesser(all_vectors, MOST_VECTORS); most++) {
        plan p = {.output_blocks = lw_parts(all_vectors, most)};
        if (lw_parts(all_vectors, p.output_blocks) < most) continue;
        int64_t most_tiles = lw_lesser(SUM_VECTORS / most, MOST_TILES);
        p.column_blocks = lw_parts(tile_columns, most_tiles);
        int64_t width = lw_parts(tile_columns, p.column_blocks), fewest = lw_parts(bands, most_tiles / width);
        for (p.band_blocks = fewest; p.band_blocks <= bands; p.band_blocks++) {
            int64_t tasks = c->groups * p.band_blocks * p.column_blocks * p.output_blocks;
            if (p.band_blocks > fewest && p.band_blocks < bands && tasks % threads) continue;
            double tiles = (double)bands / p.band_blocks * width, narrowness = most < LW_TILE_VECTORS ? 1.2 : 1;
            double product = FILTER_COST + tiles * POINTS_COST * narrowness;
            if (are_few(lw_parts(bands, p.band_blocks) * width)) product = FEW_TILES_COST;
            p.cost = lw_parts(tasks, threads) * (inputs * most * product +
                                                 tiles * (lw_vectors(inputs) * INPUT_COST + most * OUTPUT_COST));
            if (p.cost < best.cost) best = p;
            if (tasks % threads == 0) break;
        }
    }
    return best;
}

bool lw_try_winograd(lw_thread *thread, const lw_convolution_problem *c) {
    int64_t inputs = c->in_channels / c->groups, outputs = c->out_channels / c->groups;
    if (inputs < LEAST_CHANNELS) return false;
    if (c->window[LW_Z] != 1 || c->out_size[LW_Z] != 1 || c->padding[LW_Z] != 0) return false;
    for (int axis = LW_Y; axis <= LW_X; axis++)
        if (c->window[axis] != 3 || c->stride[axis] != 1 || c->dilation[axis] != 1) return false;

    int64_t bands = c->batch * lw_parts(c->out_size[LW_Y], SIDE), tile_columns = lw_parts(c->out_size[LW_X], SIDE);
    const plan p = make_plan(c, bands, tile_columns, thread->count);
    double vectors = (double)c->batch * lw_volume(c->out_size) / LW_LANES;
    if (p.cost * thread->count >= vectors * c->in_channels * TAPS * (outputs + PATCH_COST)) return false;

    /* One filter stands for the rest here, since the other forms are quicker than `convolve_directly`. */
    workspace *w = thread->scratch;
    lw_read_filters(c, (lw_range){0, 1}, (lw_range){0, LEAST_CHANNELS}, w->pixels);
    if (!suit_winograd(c, (lw_range){0, 1}, w->pixels, w->spare)) return false;

    LW_FOR_TASKS(number, thread, c->groups * p.band_blocks * p.column_blocks * p.output_blocks) {
        int64_t digits = number;
        task t = {.problem = c, .w = thread->scratch, .inputs = inputs, .suited = (bool[MOST_VECTORS]){0}};
        t.outputs = lw_share(outputs, LW_LANES, lw_take_digit(&digits, p.output_blocks), p.output_blocks);
        t.tile_columns = lw_share(tile_columns, 1, lw_take_digit(&digits, p.column_blocks), p.column_blocks);
        t.bands = lw_share(bands, 1, lw_take_digit(&digits, p.band_blocks), p.band_blocks);
        t.first_input = digits * inputs, t.outputs.first += digits * outputs;
        run_task(&t);
    }
    return true;
}

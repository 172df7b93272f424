/* Turns a weight into its quantized bytes.
 *
 * It keeps a column in each lane, and fuses no multiplication with an addition. So every CPU makes the same bytes.
 */
#include "blocks.h"

enum { STEP = 4, LARGEST = 127, RUN_LIMIT = 128, GRIDS = 16 };

typedef struct {
    const lw_quantize_problem *problem;
    lw_vf *values; /* of a span. Each has taken on the errors of earlier steps */
    lw_vi *codes;  /* of a block */
    const float *feedback;
    int64_t span;
} state;

/* ---- Reading ---- */

static int64_t tap_offset(const lw_quantize_problem *p, int64_t tap) {
    int64_t offset = 0;
    for (int axis = 2; axis >= 0; axis--) offset += lw_take_digit(&tap, p->window[axis]) * p->weight.strides[2 + axis];
    return offset;
}

/* What `lw_rotate_block` does along the lanes, for a column in each lane. */
static void rotate(lw_vf *v, int block) {
    const int part = lw_rotation_gain(block), parts = block / part;
    for (int distance = 1; distance < part; distance *= 2)
        for (int first = 0; first < block; first += 2 * distance)
            for (int k = first; k < first + distance; k++) lw_butterfly(v + k, distance);
    for (int k = 0; k < part && parts > 1; k++) lw_reflect(v + k, part, parts);
}

static void read_span(const lw_quantize_problem *p, lw_vf *to, int64_t group, lw_range columns, lw_range depth) {
    const lw_layout *l = &p->layout;
    const lw_operand *w = &p->weight;
    const int64_t pitch = lw_tap_pitch(l), end = depth.first + depth.count;
    __builtin_memset(to, 0, depth.count * sizeof *to);
    for (int64_t tap = depth.first / pitch; tap < l->taps && tap * pitch < end && columns.count > 0; tap++) {
        const int64_t first = lw_greater(depth.first - tap * pitch, 0),
                      count = lw_lesser(end - tap * pitch, l->channels) - first;
        const lw_matrix filters = {lw_advance(w->data, w->type, tap_offset(p, tap)), w->type, w->strides[1],
                                   w->strides[0]};
        lw_vf *run = to + tap * pitch + first - depth.first;
        lw_copy(lw_row_major((float *)run, LW_LANES), lw_from(filters, first, group * l->columns + columns.first),
                count, columns.count);
        for (int64_t c = 0; p->scaling && c < count; c++) run[c] /= p->scaling[group * l->channels + first + c];
    }
    if (!lw_is_rotated(l)) return;
    for (int64_t k = 0; k < depth.count; k++) to[k] *= 1.0f / lw_rotation_gain(l->block);
    for (int64_t k = 0; k < depth.count; k += l->block) rotate(to + k, l->block);
}

/* ---- Rounding ---- */

LW_INLINE lw_vf clamp(lw_vf x, lw_vf least, lw_vf most) { return lw_at_most(lw_at_least(x, least), most); }
LW_INLINE lw_vf rounded(lw_vf x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

/* A block that is all zero, or that has a NaN or an infinity, gets codes of zero. The scale of the latter is NaN. */
LW_INLINE lw_vi is_plain(lw_vf scale) { return scale > 1e-37f; }
LW_INLINE lw_vf in_units(lw_vf x, lw_vf scale, lw_vf inverse) {
    return (lw_vf)((lw_vi)(x * inverse) & is_plain(scale));
}

static void pass_on_error(const state *s, int64_t k, lw_vf error) {
    const float *shares = s->feedback + k * s->problem->span;
    for (int64_t later = k + 1; later < s->span; later++) s->values[later] -= error * shares[later];
}

/* The weights that meet in a half of a lane over a run may add up to 128 of each sign, or 16 bits could not hold their
 * products with bytes of up to 255. This says which half of its run a step is in. */
LW_INLINE int half_of(int64_t k) { return k / 2 % 2; }

static lw_vf least_int8_scale(const lw_vf *values, int64_t block, int run) {
    lw_vf least = {0};
    for (int64_t k = 0; k < block; k++) least = lw_maximum(least, lw_abs(values[k]) * ((float)RUN_LIMIT / LARGEST));
    for (int64_t first = 0; run && first < block; first += run * STEP) {
        lw_vf above[2] = {0}, below[2] = {0};
        for (int64_t k = first; k < first + run * STEP; k++) {
            above[half_of(k)] += lw_at_least(values[k], (lw_vf){0}),
                below[half_of(k)] -= lw_at_most(values[k], (lw_vf){0});
        }
        least = lw_maximum(least, lw_maximum(lw_maximum(above[0], above[1]), lw_maximum(below[0], below[1])));
    }
    return least * (1.0f / RUN_LIMIT);
}

/* Each weight is clamped to what its run has left, so the limit holds whatever errors have been passed to it. */
static lw_vf quantize_int8(const state *s, int64_t start) {
    const lw_layout *l = &s->problem->layout;
    const lw_vf least = least_int8_scale(s->values + start, l->block, l->run);
    const lw_vf scale = lw_round_bf16(least + (least - least)), inverse = 1 / scale;
    lw_vf above[2] = {0}, below[2] = {0};
    for (int64_t step = 0; step < l->block; step += STEP) {
        if (!l->run || step % (LW_LONG_RUN * STEP) == 0)
            above[0] = above[1] = lw_splat(RUN_LIMIT), below[0] = below[1] = -above[0];
        LW_UNROLL for (int i = 0; i < STEP; i++) {
            const lw_vf x = in_units(s->values[start + step + i], scale, inverse);
            const lw_vf code = rounded(clamp(x, below[half_of(i)], lw_at_most(above[half_of(i)], lw_splat(LARGEST))));
            if (l->run)
                above[half_of(i)] -= lw_at_least(code, (lw_vf){0}), below[half_of(i)] -= lw_at_most(code, (lw_vf){0});
            s->codes[step + i] = lw_nearest(code);
            if (s->feedback) pass_on_error(s, start + step + i, (x - code) * scale);
        }
    }
    return scale;
}

LW_INLINE lw_vf multiplier_of(lw_vi grid) { return __builtin_convertvector((grid & 7) | 8, lw_vf); }
LW_INLINE lw_vf zero_of(lw_vi grid) { return __builtin_convertvector(8 - (grid >> 3), lw_vf); }

/* Of the 16 weights that one half of a lane takes from a chunk. */
static lw_vi best_grid(const lw_vf *chunk, int half, lw_vf scale) {
    const lw_vf inverse = 1 / scale;
    lw_vf x[LW_CHUNK / 2], best_error = lw_splat(__builtin_inff());
    LW_UNROLL for (int i = 0; i < LW_CHUNK / 2; i++)
        x[i] = in_units(chunk[i / 2 * STEP + half * 2 + i % 2], scale, inverse);
    lw_vi best = {0};
    for (int number = 0; number < GRIDS; number++) {
        const lw_vi grid = (lw_vi){0} + number;
        const lw_vf multiplier = multiplier_of(grid), reciprocal = 1 / multiplier, zero = zero_of(grid);
        lw_vf error = {0};
        LW_UNROLL for (int i = 0; i < LW_CHUNK / 2; i++) {
            const lw_vf steps = x[i] * reciprocal, miss = steps - rounded(clamp(steps, -zero, 15 - zero));
            error += miss * miss;
        }
        error *= multiplier * multiplier;
        best ^= (best ^ grid) & (error < best_error), best_error = lw_at_most(best_error, error);
    }
    return best;
}

/* Writes the block's multipliers and weights. Its codes are the int8 that those stand for. */
static lw_vf quantize_int4(const state *s, int64_t start, char *block) {
    const lw_layout *l = &s->problem->layout;
    lw_vf largest = {0};
    for (int64_t k = 0; k < l->block; k++) largest = lw_maximum(largest, lw_abs(s->values[start + k]));
    const lw_vf scale = lw_round_bf16(largest * (1.0f / 122) + (largest - largest)), inverse = 1 / scale;

    char *line = block + lw_block_header_bytes(4, l->block);
    lw_vu described = {0}, nibbles = {0};
    for (int64_t chunk = 0; chunk < l->block / LW_CHUNK; chunk++) {
        const lw_vf *values = s->values + start + chunk * LW_CHUNK;
        const lw_vi grids[2] = {best_grid(values, 0, scale), best_grid(values, 1, scale)};
        if (chunk % LW_CHUNKS_IN_LINE == 0) described = (lw_vu){0};
        described |= (lw_vu)(grids[0] | grids[1] << 16) << (chunk % LW_CHUNKS_IN_LINE * 4);
        lw_write_lanes(block + lw_grid_line(chunk), (lw_vi)described);
        for (int k = 0; k < LW_CHUNK; k++) {
            const lw_vf multiplier = multiplier_of(grids[half_of(k)]), zero = zero_of(grids[half_of(k)]);
            const lw_vf x = in_units(values[k], scale, inverse),
                        steps = rounded(clamp(x / multiplier, -zero, 15 - zero));
            s->codes[chunk * LW_CHUNK + k] = lw_nearest(steps * multiplier);
            if (s->feedback) pass_on_error(s, start + chunk * LW_CHUNK + k, (x - steps * multiplier) * scale);
            nibbles |= (lw_vu)lw_nearest(steps + zero) << (k % STEP * 8 + k / STEP % 2 * 4);
            if (k % (2 * STEP) == 2 * STEP - 1)
                lw_write_lanes(line, (lw_vi)nibbles), line += LW_LINE, nibbles = (lw_vu){0};
        }
    }
    return scale;
}

/* Returns the scale. */
static lw_vf quantize_block(const state *s, int64_t start, char *block) {
    const lw_layout *l = &s->problem->layout;
    const lw_vf scale = l->bits == 4 ? quantize_int4(s, start, block) : quantize_int8(s, start);
    lw_vi sum = {0};
    for (int64_t k = 0; k < l->block; k += STEP) {
        lw_vu bytes = {0};
        LW_UNROLL for (int i = 0; i < STEP; i++)
            sum += s->codes[k + i], bytes |= (lw_vu)(s->codes[k + i] & 0xff) << 8 * i;
        if (l->bits == 8) lw_write_lanes(block + LW_LINE * (1 + k / STEP), (lw_vi)bytes);
    }
    lw_write_lanes(block, ((lw_vi)lw_round_bf16(scale) & ~0xffff) | (sum & 0xffff));
    return scale;
}

/* The kernel takes 128 for every zero point. This is what that leaves out of a block's sums. */
static lw_vf zero_point_correction(const state *s, int64_t group, int64_t first) {
    const lw_layout *l = &s->problem->layout;
    const float *zero_points = s->problem->scaling + (l->groups + group) * l->channels;
    lw_vi total = {0};
    for (int64_t k = 0; k < l->block; k++)
        total += s->codes[k] * (128 - (int32_t)zero_points[(first + k) % l->channels]);
    return __builtin_convertvector(total, lw_vf);
}

void lw_quantize(lw_thread *thread, const lw_quantize_problem *p) {
    if (!p->packed) return;
    const lw_layout *l = &p->layout;
    const int64_t depth = lw_block_count(l) * l->block, span = p->feedback ? p->span : l->block;
    const int64_t panels = lw_parts(l->columns, LW_PANEL);
    LW_FOR_TASKS(task, thread, l->groups * panels) {
        if (task == 0) __builtin_memcpy(__builtin_memset(p->packed, 0, LW_LINE), l, sizeof *l);
        const int64_t group = task / panels, panel = task % panels;
        for (int64_t column = panel * LW_PANEL; column < (panel + 1) * LW_PANEL; column += LW_LANES) {
            char *const starts = (char *)p->packed + lw_column_offset(l, group, column), *block = starts + LW_LINE;
            lw_vf correction = {0};
            for (int64_t first = 0; first < depth; first += span) {
                const float *feedback =
                    p->feedback ? p->feedback + (group * lw_round_up(depth, span) + first) * span : NULL;
                const state s = {p, thread->scratch, (lw_vi *)thread->scratch + LW_LONGEST_SPAN, feedback,
                                 lw_lesser(depth - first, span)};
                read_span(p, s.values, group, (lw_range){column, lw_lesser(l->columns - column, LW_LANES)},
                          (lw_range){first, s.span});
                for (int64_t start = 0; start < s.span; start += l->block, block += lw_block_bytes(l->bits, l->block)) {
                    const lw_vf scale = quantize_block(&s, start, block);
                    if (!lw_is_rotated(l)) correction += scale * zero_point_correction(&s, group, first + start);
                }
            }
            lw_store_f32((float *)starts, correction, LW_LANES);
        }
    }
}

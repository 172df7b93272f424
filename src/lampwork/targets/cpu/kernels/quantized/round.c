/* Rounds activations to bytes, while the kernel that computed them still has them in its cache. */
#include "blocks.h"

enum { LARGEST = 127, BATCH = 8, MOST_VECTORS = LW_LONGEST_BLOCK / LW_LANES };

/* The first stages of the transform. */
LW_INLINE lw_vf rotate_lanes(lw_vf v) {
#define STAGE(distance)                                                                \
    lw_fma(v, lw_flip_sign(lw_splat(1), (lw_vf)((lw_lane_numbers() & distance) != 0)), \
           LW_SHUFFLE(v, v, LW_ACROSS_##distance))
    v = STAGE(1);
    v = STAGE(2);
    if (LW_LANES > 4) v = STAGE(4);
    if (LW_LANES > 8) v = STAGE(8);
#undef STAGE
    return v;
}

LW_INLINE void rotate(const int vectors, lw_vf *to, const float *from) {
    lw_vf v[MOST_VECTORS];
    LW_UNROLL for (int i = 0; i < vectors; i++) v[i] = rotate_lanes(lw_load_f32(from + i * LW_LANES, LW_LANES));
    const int part = vectors & -vectors;
    LW_UNROLL for (int stage = 0; stage < 5; stage++)
        LW_UNROLL for (int i = 0; i < vectors; i++)
            if (1 << stage < part && !(i >> stage & 1)) lw_butterfly(v + i, 1 << stage);
    LW_UNROLL for (int i = 0; i < part; i++)
        if (part < vectors) lw_reflect(v + i, part, vectors / part);
    LW_UNROLL for (int i = 0; i < vectors; i++) to[i] = v[i];
}

void lw_rotate_block(lw_vf *to, const float *from, const float *multipliers, int64_t count, int64_t block) {
    if (multipliers || count < block) {
        for (int64_t at = 0; at < block; at += LW_LANES) {
            const int64_t n = lw_lesser(count - at, LW_LANES);
            const lw_vf values = n > 0 ? lw_load_f32(from + at, n) : (lw_vf){0};
            to[at / LW_LANES] = multipliers && n > 0 ? values * lw_load_f32(multipliers + at, n) : values;
        }
        from = (const float *)to;
    }
#define CASE(length) \
    case length: return rotate(length / LW_LANES, to, from)
    switch (block) {
        CASE(32);
        CASE(64);
        CASE(96);
        CASE(128);
        CASE(160);
        CASE(192);
    }
#undef CASE
}

LW_FOLD_LANES(largest_lane, lw_at_least)

/* The scale fits the sum of each pair too. Two of them times bytes of up to 255 then stay within 16 bits.
 * The rotation has spread any NaN or infinity over the whole block, and its scale is then NaN. */
LW_INLINE float scale_of(const lw_vf *values, int64_t block) {
    lw_vf each = lw_abs(values[0]);
    for (const lw_vf *v = values; v < values + block / LW_LANES; v += 2) {
        const lw_vf even = LW_SHUFFLE(v[0], v[1], LW_UNZIP_EVEN), odd = LW_SHUFFLE(v[0], v[1], LW_UNZIP_ODD);
        each = lw_at_least(each, lw_at_least(lw_at_least(lw_abs(even), lw_abs(odd)), lw_abs(even + odd)));
    }
    const float largest = largest_lane(each);
    return largest * (1.0f / LARGEST) + (largest - largest);
}

LW_INLINE void round_block(uint8_t *to, const lw_vf *values, float scale, int64_t block) {
    const lw_vf inverse = lw_splat(scale > 1e-37f ? 1 / scale : 0);
    for (const uint8_t *end = to + block; to < end; to += LW_NARROWED) {
        lw_vi nearest[LW_NARROWED_VECTORS];
        LW_UNROLL for (int i = 0; i < LW_NARROWED_VECTORS; i++)
            nearest[i] = lw_nearest(lw_fma(*values++, inverse, lw_splat(128)));
        lw_store_narrowed(to, nearest, (char)LW_FIXED_FLIP);
    }
}

static void subtract_rounded(lw_vf *values, const uint8_t *bytes, float scale, int64_t block) {
    for (int64_t k = 0; k < block; k++) ((float *)values)[k] -= ((bytes[k] ^ LW_FIXED_FLIP) - 128) * scale;
}

/* Finding a scale is a long chain of steps, so it is done for several blocks before any of them is rounded. */
typedef struct {
    lw_vf values[BATCH][MOST_VECTORS];
    uint8_t *bytes[BATCH];
    float *scales[BATCH];
    int count;
} batch;

static void round_batch(batch *waiting, int64_t block, int64_t planes, int64_t row_bytes) {
    for (int64_t plane = 0; plane < planes; plane++) {
        for (int i = 0; i < waiting->count; i++) {
            if (plane) subtract_rounded(waiting->values[i], waiting->bytes[i], *waiting->scales[i], block);
            if (plane) waiting->bytes[i] += row_bytes, waiting->scales[i] += row_bytes / sizeof(float);
            *waiting->scales[i] = scale_of(waiting->values[i], block);
        }
        for (int i = 0; i < waiting->count; i++)
            round_block(waiting->bytes[i], waiting->values[i], *waiting->scales[i], block);
    }
    waiting->count = 0;
}

static void round_by_blocks(const lw_round_problem *p, const lw_tile *tile) {
    const int64_t block = p->block, blocks = (uint32_t)(p->channels + block - 1) / (uint32_t)block,
                  planes = lw_planes(p->rounding);
    const int64_t row_bytes = lw_row_bytes(block, blocks), first = (uint32_t)tile->column / (uint32_t)block;
    const int64_t end = lw_lesser(tile->column + tile->columns, p->channels);
    batch waiting;
    waiting.count = 0;
    for (int64_t r = 0; r < tile->rows; r++) {
        for (int64_t group = 0; group < p->groups; group++) {
            uint8_t *row = (uint8_t *)p->rounded + ((tile->row + r) * p->groups + group) * planes * row_bytes;
            for (int64_t b = first; b * block < end; b++) {
                const int64_t channel = group * p->channels + b * block;
                lw_rotate_block(waiting.values[waiting.count], tile->data + r * tile->stride + channel - tile->column,
                                p->scaling ? p->scaling + channel : NULL, end - b * block, block);
                waiting.bytes[waiting.count] = row + b * block;
                waiting.scales[waiting.count] = (float *)(row + blocks * block) + b;
                if (++waiting.count == BATCH) round_batch(&waiting, block, planes, row_bytes);
            }
        }
    }
    round_batch(&waiting, block, planes, row_bytes);
}

/* Rounds `n` columns down all the rows, so that their multipliers are loaded once. */
LW_INLINE void round_columns(const int vectors, const int64_t n, const lw_round_problem *p, const lw_tile *tile,
                             int64_t at) {
    const int64_t width = p->groups * p->channels, channel = tile->column + at, stride = tile->stride;
    lw_vf multipliers[LW_NARROWED_VECTORS], zeros[LW_NARROWED_VECTORS];
    LW_UNROLL for (int v = 0; v < vectors; v++) {
        multipliers[v] = lw_load_f32(p->scaling + channel + v * LW_LANES, n / vectors);
        zeros[v] = lw_load_f32(p->scaling + width + channel + v * LW_LANES, n / vectors);
    }
    uint8_t *to = (uint8_t *)p->rounded + tile->row * width + channel;
    const float *from = tile->data + at;
    for (int64_t r = tile->rows; r > 0; r--, from += stride, to += width) {
        lw_vi nearest[LW_NARROWED_VECTORS];
        LW_UNROLL for (int v = 0; v < vectors; v++) {
            const lw_vf x = lw_load_f32(from + v * LW_LANES, LW_LANES), scaled = lw_fma(x, multipliers[v], zeros[v]);
            nearest[v] = lw_nearest(lw_at_most(lw_at_least(scaled, lw_splat(1)), lw_splat(255)) + (x - x));
        }
        if (vectors > 1) lw_store_narrowed(to, nearest, (char)LW_FIXED_FLIP);
        else lw_write_8(to, lw_narrow_bytes(nearest[0]) ^ (char)LW_FIXED_FLIP, n);
    }
}

void lw_round_tile(const lw_round_problem *p, const lw_tile *tile) {
    if (p->rounding != LW_ROUND_FIXED) return round_by_blocks(p, tile);
    int64_t at = 0;
    for (; at + LW_NARROWED <= tile->columns; at += LW_NARROWED)
        round_columns(LW_NARROWED_VECTORS, LW_NARROWED, p, tile, at);
    for (; at + LW_LANES <= tile->columns; at += LW_LANES) round_columns(1, LW_LANES, p, tile, at);
    if (at < tile->columns) round_columns(1, tile->columns - at, p, tile, at);
}

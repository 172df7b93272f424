/* Where the bytes of quantized weights and rounded activations lie, and the rotation that both have been through. */
#ifndef LW_BLOCKS_H
#define LW_BLOCKS_H

#include "quantized.h"
#include "tile.h"
#include "vector_integers.h"

/* ---- Weights. A panel is 16 columns, and each of its lines has four bytes for each column, on every CPU ---- */

enum {
    LW_PANEL = 16,
    LW_LINE = 4 * LW_PANEL,
    LW_LONGEST_BLOCK = 192,
    LW_CHUNK = 32,         /* steps of an int4 block that have two multipliers: one for each half of a lane */
    LW_CHUNKS_IN_LINE = 4, /* each half has a nibble for each */
    LW_LONG_RUN = 2,       /* the `run` of an int8 format that has one */
};

LW_INLINE bool lw_is_rotated(const lw_layout *l) { return l->rounding != LW_ROUND_FIXED; }

/* The steps of the depth from one tap to the next. */
LW_INLINE int64_t lw_tap_pitch(const lw_layout *l) {
    return lw_is_rotated(l) ? lw_round_up(l->channels, l->block) : l->channels;
}

LW_INLINE int64_t lw_block_count(const lw_layout *l) { return lw_parts(l->taps * lw_tap_pitch(l), l->block); }

/* A block is a line of scales, any lines of multipliers, and then the weights. */
LW_INLINE int64_t lw_block_header_bytes(int bits, int64_t block) {
    return LW_LINE * (1 + (bits == 4 ? lw_parts(block, LW_CHUNK * LW_CHUNKS_IN_LINE) : 0));
}

LW_INLINE int64_t lw_block_bytes(int bits, int64_t block) {
    return lw_block_header_bytes(bits, block) + block * LW_PANEL * bits / 8;
}

/* A panel is a line of floats that its sums start from, and then its blocks. */
LW_INLINE int64_t lw_panel_bytes(const lw_layout *l) {
    return LW_LINE + lw_block_count(l) * lw_block_bytes(l->bits, l->block);
}

/* The offset of a column's lane in the first line of its panel. The layout has the first line of all. */
LW_INLINE int64_t lw_column_offset(const lw_layout *l, int64_t group, int64_t column) {
    const int64_t panel = group * lw_parts(l->columns, LW_PANEL) + column / LW_PANEL;
    return LW_LINE + panel * lw_panel_bytes(l) + column % LW_PANEL * 4;
}

/* A scale is a bfloat16 in the high half of its lane. The low half is the sum of the block's weights. */
LW_INLINE lw_vf lw_block_scales(lw_vi lanes) { return (lw_vf)(lanes & ~0xffff); }

/* What a total starts from, which cancels the offset of the left factor. */
LW_INLINE lw_vi lw_block_starts(lw_vi lanes) { return ((lw_vi)((lw_vu)lanes << 16) >> 16) * -LW_LEFT_OFFSET; }

/* An int4 weight is (nibble - zero) * multiplier. The zero is 8 or 7, and the multiplier from 8 to 15. */
typedef struct {
    lw_vi multipliers; /* in each half */
    lw_vi zeros;       /* in each byte */
} lw_grid;

LW_INLINE int64_t lw_grid_line(uint64_t chunk) { return LW_LINE * (1 + chunk / LW_CHUNKS_IN_LINE); }

LW_INLINE lw_grid lw_grid_in(lw_vi line, uint64_t chunk) {
    const lw_vu nibbles = (lw_vu)line >> (chunk % LW_CHUNKS_IN_LINE * 4);
    const lw_vi has_lower_zero = (lw_vi)((lw_halves)(nibbles << 12) >> 15);
    return (lw_grid){(lw_vi)(nibbles & 0x70007) | 0x80008, (lw_vi)((lw_quarters)has_lower_zero + 8)};
}

LW_INLINE lw_grid lw_chunk_grid(const char *block, uint64_t chunk) {
    return lw_grid_in(lw_read_lanes(block + lw_grid_line(chunk)), chunk);
}

/* A line holds two steps of four weights: the first in its low nibbles. */
LW_INLINE lw_vi lw_nibbles(lw_vi line, int which) { return (lw_vi)((lw_vu)line >> 4 * which) & 0x0f0f0f0f; }

LW_INLINE lw_vi lw_centred(lw_vi nibbles, lw_grid grid) {
    return (lw_vi)((lw_quarters)nibbles - (lw_quarters)grid.zeros);
}

/* As int8. No product carries from one byte to the next. */
LW_INLINE lw_vi lw_widened(lw_vi nibbles, lw_grid grid) {
    const lw_halves multipliers = (lw_halves)grid.multipliers;
    return (lw_vi)((lw_quarters)((lw_halves)nibbles * multipliers) -
                   (lw_quarters)((lw_halves)grid.zeros * multipliers));
}

/* ---- Activations. With a scale for each block, a row is its bytes and then its scales, [row][group][plane] ---- */

LW_INLINE int64_t lw_planes(int rounding) { return rounding == LW_ROUND_INT16 ? 2 : 1; }
LW_INLINE int64_t lw_row_bytes(int64_t block, int64_t blocks) {
    return lw_round_up(blocks * (block + 4), LW_CACHE_LINE);
}

/* Fixed rounding gives 1 to 255 for a finite value and 0 for any other, and stores that with these bits flipped. */
enum { LW_FIXED_FLIP = 128 - LW_LEFT_OFFSET };

/* ---- The rotation. It spreads an outlier over its block, and done twice it multiplies by `lw_rotation_gain` ---- */

LW_INLINE int64_t lw_rotation_gain(int64_t block) { return block & -block; }

/* It is a Hadamard transform of each part of that length, and then a reflection that mixes the parts. */
LW_INLINE void lw_butterfly(lw_vf *v, int distance) {
    const lw_vf first = v[0], second = v[distance];
    v[0] = first + second, v[distance] = first - second;
}

LW_INLINE void lw_reflect(lw_vf *v, int distance, int parts) {
    lw_vf sum = v[0] + v[distance] + v[2 * distance];
    if (parts == 5) sum += v[3 * distance] + v[4 * distance];
    sum *= 2.0f / parts;
    LW_UNROLL for (int p = 0; p < 5; p++)
        if (p < parts) v[p * distance] -= sum;
}

/* Rotates a block that runs along the lanes, into `to`. Values from `count` on are zero. `multipliers` may be NULL. */
void lw_rotate_block(lw_vf *to, const float *from, const float *multipliers, int64_t count, int64_t block);

#endif

/* The register tiles of a quantized product, and the choice among the instructions that a CPU may have for them. */
#ifndef LW_BYTE_TILES_H
#define LW_BYTE_TILES_H

#include "blocks.h"

/* Each method gives the same bits. A CPU that has a later one has those before it. */
typedef enum {
    LW_BY_PAIRS,    /* products in 16 bits */
    LW_BY_DOTS,     /* VNNI, or NEON's dot product */
    LW_BY_MATRICES, /* AMX, or NEON's i8mm */
} lw_byte_method;

/* The best that this CPU has, and that has agreed with the first on a sample. */
lw_byte_method lw_best_byte_method(void);

enum { LW_STRIP_PANELS = LW_LANES == LW_PANEL ? 2 : 1, LW_STRIP = LW_STRIP_PANELS * LW_PANEL };

/* sums[rows][LW_STRIP] = some rows of activations times a strip of panels, over the whole depth. */
typedef struct {
    const uint8_t *left;
    bool has_scales; /* whether a scale for each block follows the bytes of each row */
    int64_t left_stride;
    const char *right;
    int64_t next_panel; /* the bytes to a strip's second panel, or 0 if it has none */
    float *sums;
    int64_t sums_stride, block, blocks;
    int bits, run;
    const char *ahead; /* what to prefetch, which moves on by `ahead_step` bytes for each line of weights */
    int64_t ahead_step;
    int64_t next_stream, next_stream_sums; /* from this strip to that of the next stream: in bytes, and in sums */
} lw_strip;

/* Weights with no run can be the unsigned factor only, so by pairs the two factors trade places. The left one is then
 * signed, and after its scales it has what each block's totals start from. */
LW_INLINE bool lw_trades_signs(lw_byte_method method, int run) {
    return LW_LEFT_OFFSET && method == LW_BY_PAIRS && !run;
}

/* The rows of the tallest tile that a method has for this many. */
int64_t lw_byte_tile_rows(lw_byte_method method, int64_t rows);

void lw_multiply_strip(lw_byte_method method, lw_strip strip, int64_t rows);

/* For LW_BY_DOTS with AVX-512: a strip of twice the width, in 8 bits. It prefetches `ahead_bytes` from the strip's
 * `ahead`, and its own rows of whichever `touched` have data. */
enum { LW_WIDE_PANELS = 4, LW_WIDE_STRIP = LW_WIDE_PANELS * LW_PANEL, LW_WIDE_STRIP_ROWS = 6, LW_FEWEST_WIDE_ROWS = 8 };
void lw_multiply_wide_strip(lw_strip strip, int64_t rows, int64_t ahead_bytes, const lw_matrix touched[LW_TOUCHED]);

LW_INLINE bool lw_has_wide_strips(lw_byte_method method, int64_t rows) {
#if LW_AVX512
    return method == LW_BY_DOTS && rows >= LW_FEWEST_WIDE_ROWS;
#else
    return (void)method, (void)rows, false;
#endif
}

/* A core reads memory faster in several streams than in one. This multiplies one row by four strips, or one or two rows
 * by two. */
void lw_multiply_streams(lw_byte_method method, lw_strip strip, int64_t rows, int streams);

/* Rewrites one panel of int4 with a byte for each weight. For LW_BY_PAIRS the multipliers are not applied, since 16
 * bits would not hold the pairs. A line of them follows each chunk. */
void lw_unpack_panel(lw_byte_method method, char *to, const char *from, int64_t block, int64_t blocks);

/* Takes as many of the first rows as suit it, and says how many that was. It moves `ahead` on. */
int64_t lw_multiply_matrices(lw_strip *strip, int64_t rows);

#endif

/* The tiles for instructions that multiply small matrices of bytes: AMX, and NEON's i8mm. */
#include "amx.h"
#include "byte_tiles.h"

/* Adds a block's totals, for one vector of one row, to its sums. */
__attribute__((unused)) LW_INLINE void add_block(const lw_strip *s, int64_t b, int64_t row, int vector, const char *panel, lw_vf scales,
                            lw_vi totals) {
    float *sums = s->sums + row * s->sums_stride + vector * LW_LANES;
    if (s->has_scales) scales *= ((const float *)(s->left + row * s->left_stride + s->blocks * s->block))[b];
    const lw_vf before = lw_load_f32(b ? sums : (const float *)panel, LW_LANES);
    lw_store_f32(sums, lw_fma(__builtin_convertvector(totals, lw_vf), scales, before), LW_LANES);
}

#if LW_MAY_HAVE_AMX

enum { FEWEST_ROWS = 8 }; /* fewer are as quick by dots */

/* A panel's lines are just how AMX wants a right factor. It takes all the rows, to shape its tiles seldom. */
int64_t lw_multiply_matrices(lw_strip *s, int64_t all_rows) {
    const int64_t step = s->block % LW_AMX_BYTES ? LW_AMX_BYTES / 2 : LW_AMX_BYTES;
    if (all_rows < FEWEST_ROWS || s->block % step) return 0;
    for (int64_t first = 0, rows = 0; first < all_rows; first += rows) {
        if (rows != lw_lesser(all_rows - first, 2 * LW_AMX_ROWS))
            lw_amx_begin(rows = lw_lesser(all_rows - first, 2 * LW_AMX_ROWS), step);
        const bool has_lower = rows > LW_AMX_ROWS;
        for (int64_t b = 0; b < s->blocks; b++) {
            const char *block = s->right + LW_LINE + b * lw_block_bytes(8, s->block);
            lw_amx_clear(has_lower);
            for (int64_t k = 0; k < s->block; k += step) {
                const char *lines = block + LW_LINE * (1 + k / 4);
                LW_AMX_STEP(tdpbusd, has_lower, s->left + first * s->left_stride + b * s->block + k, s->left_stride,
                            lines, lines + s->next_panel);
            }
            for (const char *end = s->ahead + (1 + s->block / 4) * s->ahead_step; s->ahead < end; s->ahead += LW_LINE)
                __builtin_prefetch(s->ahead, 0, 2), __builtin_prefetch(s->ahead + s->next_panel, 0, 2);
            lw_amx_square totals;
            lw_amx_take(totals, has_lower);
            for (int v = 0; v < 2; v++) {
                const lw_vi header = lw_read_lanes(block + v * s->next_panel);
                for (int64_t r = 0; r < rows; r++)
                    add_block(s, b, first + r, v, s->right + v * s->next_panel, lw_block_scales(header),
                              totals[r][v] + lw_block_starts(header));
            }
        }
    }
    LW_AMX_RELEASE();
    return all_rows;
}

#elif LW_NEON

enum { ROWS = 4, VECTORS = LW_STRIP / LW_LANES };

typedef int64_t eights __attribute__((vector_size(16)));

/* Each factor is two rows, or two columns, of eight steps. The totals are their two by two products. */
LW_INLINE lw_vi add_square(lw_vi totals, eights rows, lw_vi columns) {
    __asm__ volatile(LW_LATER_NEON "smmla %0.4s, %1.16b, %2.16b" : "+w"(totals) : "w"(rows), "w"(columns));
    return totals;
}

LW_INLINE int64_t eight_bytes(const uint8_t *from) {
    int64_t bytes;
    __builtin_memcpy(&bytes, from, sizeof bytes);
    return bytes;
}

int64_t lw_multiply_matrices(lw_strip *strip, int64_t rows) {
    if (rows < ROWS) return 0;
    lw_strip s = *strip;
    const char *line = s.right + LW_LINE;
    for (int64_t b = 0; b < s.blocks; b++) {
        const char *block = line;
        lw_vi totals[ROWS / 2][VECTORS][2] = {0};
        line += LW_LINE;
        for (const uint8_t *left = s.left + b * s.block, *end = left + s.block; left < end;
             left += 8, line += 2 * LW_LINE) {
            __builtin_prefetch(s.ahead), __builtin_prefetch(s.ahead + s.ahead_step);
            s.ahead += 2 * s.ahead_step;
            eights pairs[ROWS / 2];
            LW_UNROLL for (int r = 0; r < ROWS; r += 2)
                pairs[r / 2] =
                    (eights){eight_bytes(left + r * s.left_stride), eight_bytes(left + (r + 1) * s.left_stride)};
            LW_UNROLL for (int v = 0; v < VECTORS; v++) {
                const lw_vi first = lw_read_lanes(line + v * sizeof(lw_vi)),
                            second = lw_read_lanes(line + LW_LINE + v * sizeof(lw_vi));
                const lw_vi low = LW_SHUFFLE(first, second, LW_ZIP_LOW), high = LW_SHUFFLE(first, second, LW_ZIP_HIGH);
                LW_UNROLL for (int r = 0; r < ROWS / 2; r++)
                    totals[r][v][0] = add_square(totals[r][v][0], pairs[r], low),
                    totals[r][v][1] = add_square(totals[r][v][1], pairs[r], high);
            }
        }
        LW_UNROLL for (int v = 0; v < VECTORS; v++) {
            const lw_vf scales = lw_block_scales(lw_read_lanes(block + v * sizeof(lw_vi)));
            LW_UNROLL for (int r = 0; r < ROWS; r++) {
                const eights low = (eights)totals[r / 2][v][0], high = (eights)totals[r / 2][v][1];
                add_block(&s, b, r, v, s.right + v * sizeof(lw_vi), scales, (lw_vi)(eights){low[r % 2], high[r % 2]});
            }
        }
    }
    strip->ahead = s.ahead;
    return ROWS;
}

#else

int64_t lw_multiply_matrices(lw_strip *strip, int64_t rows) { return (void)strip, (void)rows, 0; }

#endif

/* The register tiles that broadcast four bytes of a row, and multiply them by a line of weights. */
#include "byte_tiles.h"

enum {
    VECTORS = LW_STRIP / LW_LANES,
    PAIR_ROWS = LW_LANES == 16 ? 8 : LW_LANES == 8 || LW_TILE_ROWS == 8 ? 4 : 2,
    DOT_ROWS = LW_LANES == 16 ? 8 : LW_LANES == 8 ? 6 : 4,
    MOST_ROWS = 8,
    STEP = 4, /* of the depth, in one lane */
    CHUNK_LINES = LW_CHUNK / STEP,
};

/* The bound is fixed because clang fails to unroll a loop around one that runs once. */
#define EACH_OF(most, i, count) LW_UNROLL for (int i = 0; i < (most); i++) if (i < (count))
#define EACH(i, count) EACH_OF(MOST_ROWS, i, count)
/* Clang unrolls to the bound before it drops any copy, which in nested loops would take it minutes. */
#define EACH_VECTOR(v, count) EACH_OF(VECTORS > 2 ? VECTORS : 2, v, count)

/* How a tile sums its products. */
typedef enum {
    DOTS,
    PAIRS,     /* each pair goes straight to 32 bits */
    RUNS,      /* a run of steps is summed in 16 bits first */
    INT4_DOTS, /* the weights are widened first */
    INT4_RUNS, /* a run is a chunk, whose multipliers are applied on the way to 32 bits */
    CHUNKS,    /* the same, from an unpacked panel */
} kind;

typedef lw_vi row_totals[VECTORS];

typedef struct {
    const uint8_t *left[MOST_ROWS];
    const char *block, *line, *ahead;
    int64_t k, block_start; /* in the depth */
} position;

LW_INLINE bool is_by_chunks(const kind kind) { return kind == INT4_DOTS || kind == INT4_RUNS || kind == CHUNKS; }
LW_INLINE bool trades_signs(const kind kind) { return LW_LEFT_OFFSET && kind == PAIRS; }

LW_INLINE const char *vector_at(const lw_strip *s, const char *line, int v) {
    return LW_STRIP_PANELS > 1 ? line + v * s->next_panel : line + v * sizeof(lw_vi);
}

LW_INLINE void prefetch(const lw_strip *s, const position *at, const int lines) {
    EACH(line, lines) {
        __builtin_prefetch(at->ahead + line * s->ahead_step);
        if (LW_STRIP_PANELS > 1) __builtin_prefetch(at->ahead + line * s->ahead_step + s->next_panel);
    }
}

LW_INLINE lw_vi left_at(const position *at, int row, int step) {
    return lw_splat_bytes(at->left[row] + at->k + step * STEP);
}

LW_INLINE void multiply_step(const kind kind, const int rows, const lw_strip *s, const position *at, row_totals *totals,
                             const int step) {
    const int32_t flip = trades_signs(kind) ? (int32_t)0x80808080 : 0;
    lw_vi weights[VECTORS];
    EACH_VECTOR(v, VECTORS) weights[v] = lw_read_lanes(vector_at(s, at->line + step * LW_LINE, v)) ^ flip;
    EACH(row, rows) {
        const lw_vi bytes = left_at(at, row, step);
        EACH_VECTOR(v, (kind == DOTS) * VECTORS) totals[row][v] = lw_add_dots(totals[row][v], bytes, weights[v]);
        EACH_VECTOR(v, (kind == PAIRS) * VECTORS) {
            const lw_vi pairs = flip ? lw_pair_products(weights[v], bytes) : lw_pair_products(bytes, weights[v]);
            totals[row][v] = lw_add_lanes(totals[row][v], lw_add_up_halves(pairs));
        }
    }
}

/* One row of a run. On AVX2 it takes every register, so it is one statement, or gcc would add copies and spills. */
LW_INLINE void multiply_run_row(const lw_strip *s, lw_vi totals[VECTORS], const uint8_t *left,
                                const lw_vi weights[VECTORS], const char *next_line) {
    _Static_assert(LW_LONG_RUN == 2, "a run is these two steps");
#if LW_AVX2
    lw_vi first, second, bytes, more;
    __asm__ volatile(
        "vbroadcastss %6, %4\n\tvpmaddubsw %8, %4, %2\n\tvpmaddubsw %9, %4, %3\n\t"
        "vbroadcastss %7, %4\n\tvpmaddubsw %10, %4, %5\n\tvpmaddubsw %11, %4, %4\n\t"
        "vpaddw %5, %2, %2\n\tvpaddw %4, %3, %3\n\tvpmaddwd %12, %2, %2\n\tvpmaddwd %12, %3, %3\n\t"
        "vpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
        : "+x"(totals[0]), "+x"(totals[1]), "=&x"(first), "=&x"(second), "=&x"(bytes), "=&x"(more)
        : "m"(*(const int32_t *)left), "m"(*(const int32_t *)(left + STEP)), "x"(weights[0]), "x"(weights[1]),
          "m"(*(const lw_unaligned_lanes *)next_line), "m"(*(const lw_unaligned_lanes *)vector_at(s, next_line, 1)),
          "x"((lw_vi){0} + 0x10001));
#else
    const lw_vi first = lw_splat_bytes(left), second = lw_splat_bytes(left + STEP);
    EACH_VECTOR(v, VECTORS) {
        const lw_vi more = lw_pair_products(second, lw_read_lanes(vector_at(s, next_line, v)));
        totals[v] = lw_add_lanes(totals[v], lw_add_up_halves(lw_add_halves(lw_pair_products(first, weights[v]), more)));
    }
#endif
}

LW_INLINE void multiply_run(const int rows, const lw_strip *s, const position *at, row_totals *totals, const int step) {
    const char *line = at->line + step * LW_LINE;
    lw_vi weights[VECTORS];
    EACH_VECTOR(v, VECTORS) weights[v] = lw_read_lanes(vector_at(s, line, v));
    EACH(row, rows) multiply_run_row(s, totals[row], at->left[row] + at->k + step * STEP, weights, line + LW_LINE);
}

LW_INLINE void multiply_chunk(const kind kind, const int rows, const lw_strip *s, const position *at,
                              row_totals *totals) {
    lw_vi halves[MOST_ROWS][VECTORS];
    lw_grid grids[VECTORS];
    EACH_VECTOR(v, (kind != CHUNKS) * VECTORS)
        grids[v] = lw_chunk_grid(vector_at(s, at->block, v), (uint64_t)(at->k - at->block_start) / LW_CHUNK);
    EACH(step, LW_CHUNK / STEP) {
        lw_vi weights[VECTORS];
        EACH_VECTOR(v, (kind == CHUNKS) * VECTORS)
        weights[v] = lw_read_lanes(vector_at(s, at->line + step * LW_LINE, v));
        EACH_VECTOR(v, (kind != CHUNKS) * VECTORS) {
            const lw_vi nibbles = lw_nibbles(lw_read_lanes(vector_at(s, at->line + step / 2 * LW_LINE, v)), step % 2);
            weights[v] = kind == INT4_DOTS ? lw_widened(nibbles, grids[v]) : lw_centred(nibbles, grids[v]);
        }
        EACH(row, rows) {
            const lw_vi bytes = left_at(at, row, step);
            EACH_VECTOR(v, VECTORS) {
                if (kind == INT4_DOTS) totals[row][v] = lw_add_dots(totals[row][v], bytes, weights[v]);
                else if (step) halves[row][v] = lw_add_halves(halves[row][v], lw_pair_products(bytes, weights[v]));
                else halves[row][v] = lw_pair_products(bytes, weights[v]);
            }
        }
        __asm__ volatile("" ::: "memory"); /* or a line would be kept for its second step, and something else spilled */
    }
    EACH_VECTOR(v, (kind != INT4_DOTS) * VECTORS) {
        const lw_vi multipliers =
            kind == CHUNKS
                ? lw_read_lanes(vector_at(s, at->line + CHUNK_LINES * LW_LINE, v))
                : lw_chunk_grid(vector_at(s, at->block, v), (uint64_t)(at->k - at->block_start) / LW_CHUNK).multipliers;
        EACH(row, rows) {
            const lw_vi scaled = lw_add_up_scaled_halves(halves[row][v], multipliers);
            if (rows > 2) lw_add_in_memory(&totals[row][v], scaled);
            else totals[row][v] = lw_add_lanes(totals[row][v], scaled);
        }
    }
}

LW_INLINE void start_block(const kind kind, const int rows, const lw_strip *s, const position *at, int64_t b,
                           row_totals *totals) {
    EACH_VECTOR(v, VECTORS) EACH(row, rows) {
        totals[row][v] = trades_signs(kind) ? lw_splat_bytes(at->left[row] + s->blocks * (s->block + 4) + b * 4)
                                            : lw_block_starts(lw_read_lanes(vector_at(s, at->block, v)));
    }
}

/* Four lines of weights, or a chunk. */
LW_INLINE void multiply_lines(const kind kind, const int rows, const lw_strip *s, const position *at,
                              row_totals *totals) {
    prefetch(s, at, 4);
    if (is_by_chunks(kind)) multiply_chunk(kind, rows, s, at, totals);
    EACH_OF(2, run, (kind == RUNS) * 4 / LW_LONG_RUN) multiply_run(rows, s, at, totals, run * LW_LONG_RUN);
    EACH_OF(4, step, (kind == DOTS || kind == PAIRS) * 4) multiply_step(kind, rows, s, at, totals, step);
}

/* The first block adds to the panel's own starting line, and each later one to the sums. */
LW_INLINE void end_block(const kind kind, const int rows, const lw_strip *s, const position *at, int64_t b, float *sums,
                         row_totals *totals) {
    lw_vf scales[VECTORS];
    EACH_VECTOR(v, VECTORS) scales[v] = lw_block_scales(lw_read_lanes(vector_at(s, at->block, v)));
    const bool has_scales = (kind != DOTS && kind != RUNS) || s->has_scales;
    const float *before = b ? sums : (const float *)(at->block - LW_LINE);
    const int64_t before_stride = b ? s->sums_stride : 0,
                  apart = LW_STRIP_PANELS > 1 && !b ? s->next_panel >> 2 : LW_LANES;
    EACH(row, rows) {
        const lw_vf scale =
            has_scales ? (lw_vf)lw_splat_bytes(at->left[row] + s->blocks * s->block + b * 4) : lw_splat(1);
        EACH_VECTOR(v, VECTORS) {
            const lw_vf total = __builtin_convertvector(totals[row][v], lw_vf),
                        both = has_scales ? scales[v] * scale : scales[v];
            lw_store_f32(sums + v * LW_LANES, lw_fma(total, both, lw_load_f32(before + v * apart, LW_LANES)), LW_LANES);
        }
        sums += s->sums_stride, before += before_stride;
        __asm__("" : "+r"(sums), "+r"(before)); /* or each row's addresses would be kept, in precious registers */
    }
}

LW_INLINE position in_stream(position at, int64_t bytes) {
    at.block += bytes, at.line += bytes, at.ahead += bytes;
    return at;
}

LW_INLINE void multiply_tile(const kind kind, const int rows, const int streams, lw_strip *strip) {
    const lw_strip s = *strip;
    const int bits = kind == INT4_DOTS || kind == INT4_RUNS ? 4 : 8, header_lines = is_by_chunks(kind) ? 3 : 1;
    position at = {.line = s.right + LW_LINE, .ahead = s.ahead}, one;
    EACH(row, rows) at.left[row] = s.left + row * s.left_stride;
#define EACH_STREAM(statement) EACH_OF(4, n, streams) one = in_stream(at, n * s.next_stream), statement
    for (int64_t b = 0; b < s.blocks; b++) {
        row_totals totals[MOST_ROWS];
        at.block_start = at.k, at.block = at.line, at.line += lw_block_header_bytes(bits, s.block);
        EACH_STREAM((start_block(kind, rows, &s, &one, b, totals + n * rows), prefetch(&s, &one, header_lines)));
        at.ahead += (bits == 4 ? at.line - at.block : header_lines * LW_LINE) / LW_LINE * s.ahead_step;
        do {
            EACH_STREAM(multiply_lines(kind, rows, &s, &one, totals + n * rows));
            at.line += (kind == CHUNKS ? CHUNK_LINES + 1 : 4) * LW_LINE, at.ahead += 4 * s.ahead_step;
        } while ((at.k += is_by_chunks(kind) ? LW_CHUNK : 4 * STEP) < at.block_start + s.block);
        EACH_STREAM(end_block(kind, rows, &s, &one, b, s.sums + n * s.next_stream_sums, totals + n * rows));
    }
#undef EACH_STREAM
    strip->ahead = at.ahead;
}

typedef void tile(lw_strip *strip);

/* A family has the tallest tile that the registers allow, shorter ones for the last rows, and some with streams. */
typedef struct {
    tile *tallest, *by_rows[5], *in_two_streams[3], *in_four_streams;
} family;

#define TILE(name, kind, rows, streams) \
    static void name(lw_strip *strip) { multiply_tile(kind, rows, streams, strip); }
#define FAMILY(name, kind, tallest)                                         \
    TILE(name##_tallest, kind, tallest, 1)                                  \
    TILE(name##_4, kind, 4, tallest > 4)                                    \
    TILE(name##_2, kind, 2, 1)                                              \
    TILE(name##_1, kind, 1, 1)                                              \
    TILE(name##_2_twice, kind, 2, 2 * (kind != CHUNKS))                     \
    TILE(name##_1_twice, kind, 1, 2 * (kind != CHUNKS))                     \
    TILE(name##_1_four_times, kind, 1, 4 * (kind != CHUNKS))                \
    static const family name = {name##_tallest,                             \
                                {NULL, name##_1, name##_2, NULL, name##_4}, \
                                {NULL, name##_1_twice, name##_2_twice},     \
                                name##_1_four_times};

FAMILY(int8_by_pairs, PAIRS, PAIR_ROWS)
FAMILY(int8_by_runs, RUNS, PAIR_ROWS)
FAMILY(int4_by_pairs, INT4_RUNS, PAIR_ROWS)
FAMILY(unpacked_by_pairs, CHUNKS, PAIR_ROWS)
#if LW_MAY_HAVE_DOTS
FAMILY(int8_by_dots, DOTS, DOT_ROWS)
FAMILY(int4_by_dots, INT4_DOTS, DOT_ROWS)
#endif

static const family *family_of(lw_byte_method method, const lw_strip *s) {
#if LW_MAY_HAVE_DOTS
    if (method != LW_BY_PAIRS) return s->bits == 4 ? &int4_by_dots : &int8_by_dots;
#endif
    (void)method;
    if (s->run == CHUNK_LINES) return s->bits == 4 ? &int4_by_pairs : &unpacked_by_pairs;
    return s->run ? &int8_by_runs : &int8_by_pairs;
}

int64_t lw_byte_tile_rows(lw_byte_method method, int64_t rows) {
    if (lw_has_wide_strips(method, rows)) return LW_WIDE_STRIP_ROWS;
    return method == LW_BY_PAIRS ? PAIR_ROWS : method == LW_BY_MATRICES && LW_LANES == 16 ? 32 : DOT_ROWS;
}

void lw_multiply_strip(lw_byte_method method, lw_strip s, int64_t rows) {
    const family *tiles = family_of(method, &s);
    const int64_t tallest = method == LW_BY_PAIRS ? PAIR_ROWS : DOT_ROWS;
    for (int64_t taken; rows > 0; rows -= taken) {
        taken = method == LW_BY_MATRICES && s.bits == 8 ? lw_multiply_matrices(&s, rows) : 0;
        if (!taken) {
            taken = rows >= tallest ? tallest : rows >= 4 ? 4 : lw_lesser(rows, 2);
            (taken == tallest ? tiles->tallest : tiles->by_rows[taken])(&s);
        }
        s.left += taken * s.left_stride, s.sums += taken * s.sums_stride;
    }
}

void lw_multiply_streams(lw_byte_method method, lw_strip s, int64_t rows, int streams) {
    const family *tiles = family_of(method, &s);
    (streams == 4 ? tiles->in_four_streams : tiles->in_two_streams[rows])(&s);
}

void lw_unpack_panel(lw_byte_method method, char *to, const char *from, int64_t block, int64_t blocks) {
    const int64_t header_bytes = lw_block_header_bytes(4, block);
    for (int64_t lane = 0; lane < LW_LINE; lane += sizeof(lw_vi)) {
        char *line = to + lane;
        lw_write_lanes(line, lw_read_lanes(from + lane));
        for (int64_t b = 0; b < blocks; b++) {
            const char *start = from + lane + LW_LINE + b * lw_block_bytes(4, block), *packed = start + header_bytes;
            lw_write_lanes(line += LW_LINE, lw_read_lanes(start));
            for (int64_t chunk = 0; chunk < block / LW_CHUNK; chunk++, packed += LW_CHUNK / STEP / 2 * LW_LINE) {
                const lw_grid grid = lw_chunk_grid(start, chunk);
                EACH(step, LW_CHUNK / STEP) {
                    const lw_vi nibbles = lw_nibbles(lw_read_lanes(packed + step / 2 * LW_LINE), step % 2);
                    lw_write_lanes(line += LW_LINE,
                                   method == LW_BY_PAIRS ? lw_centred(nibbles, grid) : lw_widened(nibbles, grid));
                }
                if (method == LW_BY_PAIRS) lw_write_lanes(line += LW_LINE, grid.multipliers);
            }
        }
    }
}

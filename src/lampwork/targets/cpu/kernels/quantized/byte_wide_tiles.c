/* The tiles for AVX-512 VNNI and many rows: six rows by four panels, the shape that needs the fewest loads.
 *
 * A block is one piece of assembly, since gcc spills totals that take this many registers. The totals are in zmm0 to
 * zmm23, what each panel gives to all rows in zmm24 to zmm27, and what a row gives to all panels in zmm28.
 */
#include "byte_tiles.h"

#if LW_AVX512

/* Each row's number, its bytes, and the registers of its totals. */
#define EACH_ROW(f)                              \
    f(0, "(%[upper])", 0, 1, 2, 3)               \
    f(1, "(%[upper],%[stride])", 4, 5, 6, 7)     \
    f(2, "(%[upper],%[stride],2)", 8, 9, 10, 11) \
    f(3, "(%[lower])", 12, 13, 14, 15)           \
    f(4, "(%[lower],%[stride])", 16, 17, 18, 19) \
    f(5, "(%[lower],%[stride],2)", 20, 21, 22, 23)
#define IF_ROW(row, lines) ".if " #row " < %c[rows]\n" lines ".endif\n"
#define ZMM(number) "%%zmm" #number
#define CLOBBER(row, bytes, a, b, c, d) "xmm" #a, "xmm" #b, "xmm" #c, "xmm" #d,

/* Each panel's register, and its current line. */
#define EACH_PANEL(f) \
    f(24, "(%[line])") f(25, "(%[line],%[panel])") f(26, "(%[line],%[panel],2)") f(27, "(%[line],%[three_panels])")
#define READ_STARTS(to, line) "vpmaddwd " line ", %[offset], " ZMM(to) "\n"
#define READ_WEIGHTS(to, line) "vmovups 64*\\step" line ", " ZMM(to) "\n"
#define READ_SCALES(to, line) "vpandd " line ", %[high_halves], " ZMM(to) "\n"

#define COPY(total, starts) "vmovaps " ZMM(starts) ", " ZMM(total) "\n"
#define START(row, bytes, a, b, c, d) IF_ROW(row, COPY(a, 24) COPY(b, 25) COPY(c, 26) COPY(d, 27))

#define DOTS(total, weights) "vpdpbusd " ZMM(weights) ", %%zmm28, " ZMM(total) "\n"
#define MULTIPLY(row, bytes, a, b, c, d) \
    IF_ROW(row, "vbroadcastss 4*\\step" bytes ", %%zmm28\n" DOTS(a, 24) DOTS(b, 25) DOTS(c, 26) DOTS(d, 27))

/* By now `upper` walks down the rows' scales, and `lower` down their sums. */
#define ADD(total, scales, offset)                                         \
    "vcvtdq2ps " ZMM(total) ", " ZMM(total) "\n"                           \
    ".if %c[has_scales]\n"                                                 \
    "vmulps %%zmm28, " ZMM(scales) ", %%zmm29\n"                           \
    "vfmadd213ps " #offset "(%[before]), %%zmm29, " ZMM(total) "\n"        \
    ".else\n"                                                              \
    "vfmadd213ps " #offset "(%[before]), " ZMM(scales) ", " ZMM(total) "\n" \
    ".endif\n"                                                             \
    "vmovups " ZMM(total) ", " #offset "(%[lower])\n"
#define END(row, bytes, a, b, c, d)                                                                       \
    IF_ROW(row, ".if %c[has_scales]\nvbroadcastss (%[upper]), %%zmm28\nadd %[stride], %[upper]\n.endif\n" \
                ADD(a, 24, 0) ADD(b, 25, 64) ADD(c, 26, 128) ADD(d, 27, 192)                              \
                "add %[sums_stride], %[lower]\nadd %[before_stride], %[before]\n")

/* For each four lines of weights, a block prefetches four lines on each of two walks. */
typedef struct {
    const char *at;
    int64_t step;
} walk;

LW_INLINE void add_block(const int rows, const bool has_scales, const lw_strip *s, int64_t number, const float *before,
                         int64_t before_stride, walk first, walk second) {
    const char *header = s->right + LW_LINE + number * lw_block_bytes(8, s->block), *line = header;
    const uint8_t *upper = s->left + number * s->block, *lower = upper + 3 * s->left_stride;
    __asm__ volatile(
        EACH_PANEL(READ_STARTS)
        "add $64, %[line]\n"
        EACH_ROW(START)
        "1:\n"
        ".irp step, 0, 1, 2, 3\n"
        EACH_PANEL(READ_WEIGHTS)
        "prefetcht1 64*\\step(%[first])\nprefetcht1 64*\\step(%[second])\n"
        EACH_ROW(MULTIPLY)
        ".endr\n"
        "add $16, %[upper]\nadd $16, %[lower]\nadd $256, %[line]\n"
        "add %[first_step], %[first]\nadd %[second_step], %[second]\n"
        "cmp %[end], %[upper]\njb 1b\n"
        "mov %[header], %[line]\nmov %[scales], %[upper]\nmov %[sums], %[lower]\n"
        EACH_PANEL(READ_SCALES)
        EACH_ROW(END)
        : [upper] "+&r"(upper), [lower] "+&r"(lower), [line] "+&r"(line), [before] "+&r"(before),
          [first] "+&r"(first.at), [second] "+&r"(second.at)
        : [rows] "i"(rows), [has_scales] "i"(has_scales), [stride] "r"(s->left_stride), [panel] "r"(s->next_panel),
          [three_panels] "r"(3 * s->next_panel), [end] "rm"(upper + s->block),
          [first_step] "rm"(first.step), [second_step] "rm"(second.step),
          [offset] "v"((lw_vi){0} + (uint16_t)-LW_LEFT_OFFSET), [high_halves] "v"((lw_vi){0} + ~0xffff),
          [header] "rm"(header), [scales] "rm"(s->left + s->blocks * s->block + number * 4), [sums] "rm"(s->sums),
          [sums_stride] "rm"(s->sums_stride * sizeof(float)), [before_stride] "rm"(before_stride * sizeof(float))
        : EACH_ROW(CLOBBER) "xmm24", "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "cc", "memory");
}

typedef struct {
    lw_vi starts[LW_WIDE_PANELS];
    walk weights[2], touched[LW_TOUCHED];
} extras;

/* The first block adds to the panels' starting lines, and each later one to the sums. Early blocks fetch what the
 * epilogue will touch, one row at each step, if the next strip leaves them a walk. */
LW_INLINE void multiply_tile(const int rows, const bool has_scales, const lw_strip *s, extras *e) {
    const int64_t steps = s->block / 16;
    for (int64_t b = 0; b < s->blocks; b++) {
        walk first = e->weights[0], second = e->weights[1];
        if (!second.step && b < LW_TOUCHED && e->touched[b].at) second = e->touched[b];
        if (s->blocks == 1 && e->touched[1].at) first = e->touched[1];
        add_block(rows, has_scales, s, b, b ? s->sums : (const float *)e->starts, b ? s->sums_stride : 0, first, second);
        for (int i = 0; i < 2; i++) e->weights[i].at += steps * e->weights[i].step;
    }
}

#define TILE(rows)                                                                          \
    static void tile_##rows(const lw_strip *s, extras *e) {                                 \
        s->has_scales ? multiply_tile(rows, true, s, e) : multiply_tile(rows, false, s, e); \
    }
TILE(4) TILE(5) TILE(6)

void lw_multiply_wide_strip(lw_strip s, int64_t rows, int64_t ahead_bytes, const lw_matrix touched[LW_TOUCHED]) {
    extras e;
    for (int panel = 0; panel < LW_WIDE_PANELS; panel++) e.starts[panel] = lw_read_lanes(s.right + panel * s.next_panel);
    for (int i = 0; i < LW_TOUCHED; i++)
        e.touched[i] = (walk){touched[i].data, touched[i].row_stride * lw_bytes(touched[i].type)};
    const int64_t pace = lw_parts(ahead_bytes, lw_parts(rows, LW_WIDE_STRIP_ROWS) * s.blocks * (s.block / 16));
    const int64_t walks = pace > 4 * LW_LINE ? 2 : 1;
    e.weights[0] = (walk){s.ahead, lw_parts(pace, walks)};
    e.weights[1] = walks == 2 ? (walk){s.ahead + ahead_bytes / 2, e.weights[0].step} : (walk){s.right, 0};

    for (int64_t taken; rows > 0; rows -= taken) {
        taken = rows > 15 ? 6 : lw_parts(rows, lw_parts(rows, 6)); /* the last tiles share evenly */
        (taken == 6 ? tile_6 : taken == 5 ? tile_5 : tile_4)(&s, &e);
        s.left += taken * s.left_stride, s.sums += taken * s.sums_stride;
        for (int i = 0; i < LW_TOUCHED; i++) e.touched[i].at += e.touched[i].at ? taken * e.touched[i].step : 0;
    }
}

#endif

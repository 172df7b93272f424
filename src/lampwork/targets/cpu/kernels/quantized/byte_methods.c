/* Finds the best instructions for bytes that this CPU has. All give the same bits, so they share a target. */
#include "amx.h"
#include "byte_tiles.h"

#if LW_AVX2
#include <cpuid.h>
#elif LW_NEON && defined(__linux__)
#include <sys/auxv.h>
#endif

static bool has_dots(void) {
#if LW_AVX512
    return __builtin_cpu_supports("avx512vnni");
#elif LW_AVX2
    enum { AVX_VNNI = 1 << 4 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & AVX_VNNI;
#elif LW_NEON && defined(__linux__)
    enum { DOT_PRODUCT = 1 << 20 };
    return getauxval(AT_HWCAP) & DOT_PRODUCT;
#elif (LW_NEON && defined(__ARM_FEATURE_DOTPROD)) || LW_WIDE_STAND_IN
    return true;
#else
    return false;
#endif
}

static bool has_matrices(void) {
#if LW_MAY_HAVE_AMX
    return lw_has_amx();
#elif LW_NEON && defined(__linux__)
    enum { I8MM = 1 << 13 };
    return getauxval(AT_HWCAP2) & I8MM;
#else
    return false;
#endif
}

enum { ROWS = 53, BLOCK = 64, BLOCKS = 2, ROW_BYTES = BLOCK * BLOCKS, PANEL_LINES = 1 + BLOCKS * (1 + BLOCK / 4) };

static bool agrees_with_pairs(lw_byte_method method) {
    uint8_t left[ROWS][ROW_BYTES];
    int8_t right[LW_STRIP_PANELS][PANEL_LINES][LW_LINE];
    float sums[2][ROWS][LW_STRIP];
    uint32_t random = 1;
    for (size_t n = 0; n < sizeof left; n++) ((uint8_t *)left)[n] = (random = random * 1664525 + 1013904223) >> 24;
    /* Weights of this size keep within a run's limit. */
    for (size_t n = 0; n < sizeof right; n++)
        ((int8_t *)right)[n] = ((random = random * 1664525 + 1013904223) >> 26) - 32;
    /* The lines that hold floats get a modest exponent. */
    for (int panel = 0; panel < LW_STRIP_PANELS; panel++)
        for (int line = 0; line < PANEL_LINES; line += line ? 1 + BLOCK / 4 : 1)
            for (int lane = 0; lane < LW_PANEL; lane++) right[panel][line][4 * lane + 3] = 0x40;
    for (int which = 0; which < 2; which++) {
        const lw_strip strip = {
            left[0], false, ROW_BYTES, (char *)right, sizeof right[0], sums[which][0], LW_STRIP, BLOCK, BLOCKS,
            .bits = 8, .run = LW_LONG_RUN, .ahead = (char *)right,
        };
        lw_multiply_strip(which ? method : LW_BY_PAIRS, strip, ROWS);
    }
    return __builtin_memcmp(sums[0], sums[1], sizeof sums[0]) == 0;
}

lw_byte_method lw_best_byte_method(void) {
    static _Atomic int known = -1;
    int best = atomic_load_explicit(&known, memory_order_relaxed);
    if (best >= 0) return best;
    best = LW_BY_PAIRS;
    if (has_dots() && agrees_with_pairs(LW_BY_DOTS)) best = LW_BY_DOTS;
    if (best == LW_BY_DOTS && has_matrices() && agrees_with_pairs(LW_BY_MATRICES)) best = LW_BY_MATRICES;
    known = best;
    return best;
}

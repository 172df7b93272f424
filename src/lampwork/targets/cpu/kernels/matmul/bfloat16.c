/* Products of two bfloat16 factors, with instructions that multiply pairs of them and add both to a float32.
 *
 * Along the depth, a pair looks to everything but those instructions like one float32. So this is the float32 product,
 * at half the depth. -DLW_BFLOAT16_STAND_IN multiplies pairs in portable code, to test the rest on any CPU.
 */
#include "amx.h"
#include "tile.h"

#if LW_AVX512 || LW_NEON || LW_BFLOAT16_STAND_IN

#if LW_NEON && defined(__linux__)
#include <sys/auxv.h>
#endif

LW_INLINE lw_vf add_product(lw_vf sum, lw_vf a, lw_vf b) {
#if LW_BFLOAT16_STAND_IN
    sum = lw_fma((lw_vf)((lw_vu)a << 16), (lw_vf)((lw_vu)b << 16), sum);
    sum = lw_fma((lw_vf)((lw_vu)a & 0xffff0000), (lw_vf)((lw_vu)b & 0xffff0000), sum);
#elif LW_AVX512
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    __asm__ volatile(LW_LATER_NEON "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b) : "memory");
#endif
    return sum;
}
#define add_splat_product add_product

#include "tile_dots.h"
#include "tile_multiply.h"

static void in_tiles(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead) {
    multiply_in_tiles(sums, left, right, step, ahead);
}

static void by_dots(float *sums, int64_t row_stride, int64_t column_stride, lw_matrix left, lw_block columns,
                    lw_step step) {
    left.type = LW_FLOAT32; /* as it is already, but then no other type is compiled */
    multiply_by_dots(sums, row_stride, column_stride, left, columns, step);
}

static bool has_quick_pairs(void) {
#if LW_BFLOAT16_STAND_IN
    return true;
#elif LW_AVX512 /* on Intel's CPUs the instruction is no faster than two multiplications of float32 */
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#elif defined(__linux__)
    enum { BFLOAT16 = 1 << 14 };
    return getauxval(AT_HWCAP2) & BFLOAT16;
#else
    return false;
#endif
}

#if LW_MAY_HAVE_AMX

enum { AMX_DEPTH = LW_AMX_BYTES / sizeof(float), AMX_SIDE = 2 * LW_AMX_ROWS, FEWEST_AMX_ROWS = 4, TURNED_DEPTH = 128 };

/* At most AMX_SIDE rows, which run along a depth of whole steps. A panel is just how AMX wants a right factor. */
static void multiply_squares(lw_block sums, lw_matrix left, lw_block right, lw_step step) {
    const bool has_lower = step.rows > LW_AMX_ROWS;
    for (int64_t v = 0; v < lw_vectors(step.columns); v += 2) {
        const int64_t vectors = lw_lesser(lw_vectors(step.columns) - v, 2);
        lw_amx_clear(has_lower);
        for (int64_t k = 0; k < step.depth; k += AMX_DEPTH)
            LW_AMX_STEP(tdpbf16ps, has_lower, (const float *)left.data + k, left.row_stride * (int64_t)sizeof(float),
                        lw_at(right, k, v), lw_at(right, k, v + vectors - 1));
        lw_amx_square square;
        lw_amx_take(square, has_lower);
        for (int64_t r = 0; r < step.rows; r++)
            for (int64_t i = 0; i < vectors; i++)
                *lw_at(sums, r, v + i) = (lw_vf)square[r][i] + (step.accumulate ? *lw_at(sums, r, v + i) : (lw_vf){0});
    }
}

static void in_amx(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead) {
    const int64_t whole = step.rows < FEWEST_AMX_ROWS ? 0 : step.depth / AMX_DEPTH * AMX_DEPTH;
    for (int64_t first = 0, rows = 0; whole && first < step.rows; first += rows) {
        if (rows != lw_lesser(step.rows - first, AMX_SIDE))
            lw_amx_begin(rows = lw_lesser(step.rows - first, AMX_SIDE), LW_AMX_BYTES);
        for (int64_t k = 0, depth; k < whole; k += depth) {
            lw_vf turned[AMX_SIDE * TURNED_DEPTH / LW_LANES];
            lw_matrix part = lw_from(left, first, k);
            depth = left.column_stride == 1 ? whole : lw_lesser(whole - k, TURNED_DEPTH);
            if (left.column_stride != 1) {
                lw_copy(lw_row_major((float *)turned, TURNED_DEPTH), part, rows, depth);
                part = lw_floats((float *)turned, TURNED_DEPTH);
            }
            multiply_squares(lw_block_from(sums, first, 0), part, lw_block_from(right, k, 0),
                             (lw_step){rows, step.columns, depth, step.accumulate || k > 0});
        }
    }
    if (whole) LW_AMX_RELEASE();
    if (whole == 0 || whole < step.depth)
        in_tiles(sums, lw_from(left, 0, whole), lw_block_from(right, whole, 0),
                 (lw_step){step.rows, step.columns, step.depth - whole, step.accumulate || whole > 0}, ahead);
}

/* Small integers have exact sums in any order. */
static bool amx_agrees(void) {
    enum { ROWS = AMX_SIDE + 5, DEPTH = 2 * AMX_DEPTH, VECTORS = 3 };
    float left[ROWS * DEPTH];
    lw_vf right[(DEPTH + 1) * VECTORS], sums[2][ROWS * VECTORS];
    for (size_t n = 0; n < sizeof left / 2; n++) ((uint16_t *)left)[n] = lw_to_bf16(n * n % 11 - 5.0f);
    for (size_t n = 0; n < sizeof right / 2; n++) ((uint16_t *)right)[n] = lw_to_bf16(n * n % 13 - 6.0f);
    for (int which = 0; which < 2; which++)
        (which ? in_amx : in_tiles)(lw_row_major((float *)sums[which], VECTORS * LW_LANES), lw_floats(left, DEPTH),
                                    lw_panels((float *)right, DEPTH), (lw_step){ROWS, VECTORS * LW_LANES, DEPTH, false},
                                    NULL);
    for (int n = 0; n < ROWS * VECTORS; n++)
        if (lw_any(sums[0][n] != sums[1][n])) return false;
    return true;
}

#endif

const lw_arithmetic *lw_bfloat16_arithmetic(void) {
    static const lw_arithmetic NONE, OF_PAIRS = {in_tiles, by_dots, false};
    static const lw_arithmetic *_Atomic known;
    if (!known) {
        const lw_arithmetic *best = has_quick_pairs() ? &OF_PAIRS : &NONE;
#if LW_MAY_HAVE_AMX
        static const lw_arithmetic OF_TILES = {in_amx, by_dots, true};
        if (lw_has_amx() && amx_agrees()) best = &OF_TILES;
#endif
        known = best;
    }
    return known == &NONE ? NULL : known;
}

#else

const lw_arithmetic *lw_bfloat16_arithmetic(void) { return NULL; }

#endif

void lw_matmul_bfloat16(lw_thread *thread, const lw_matmul_problem *problem) {
    const lw_arithmetic *arithmetic = lw_bfloat16_arithmetic();
    lw_matmul_problem pairs = *problem;
    pairs.depth /= 2;
    if (arithmetic && problem->depth % 2 == 0 && lw_read_as_pairs(&pairs.left, 3) && lw_read_as_pairs(&pairs.right, 2))
        return lw_matmul_with(thread, &pairs, arithmetic);
    lw_matmul(thread, problem);
}

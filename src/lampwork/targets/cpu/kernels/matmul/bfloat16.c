/* Matmul of two bfloat16 factors, with the instruction that multiplies pairs of them and adds both to a float32.
 *
 * Where both factors run along the depth, a pair looks to everything but that instruction like one float32. So this is
 * the float32 product, at half the depth.
 */
#include "tile.h"

#if LW_AVX512

LW_INLINE lw_vf add_product(lw_vf sum, lw_vf a, lw_vf b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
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

/* It is known to outrun two multiplications of float32 only on AMD's CPUs. */
static bool has_quick_pairs(void) { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16"); }

/* Returns whether the operand could be read so. */
static bool read_as_pairs(lw_operand *operand, int depth_axis) {
    bool is_even = operand->strides[depth_axis] == 1 && (uintptr_t)operand->data % sizeof(float) == 0;
    for (int axis = 0; axis < 4; axis++) {
        if (axis == depth_axis) continue;
        is_even &= operand->strides[axis] % 2 == 0;
        operand->strides[axis] /= 2;
    }
    operand->type = LW_FLOAT32;
    return is_even;
}

void lw_matmul_bfloat16(lw_thread *thread, const lw_matmul_problem *problem) {
    static const lw_arithmetic OF_PAIRS = {in_tiles, by_dots};
    lw_matmul_problem pairs = *problem;
    pairs.depth /= 2;
    if (has_quick_pairs() && problem->depth % 2 == 0 && read_as_pairs(&pairs.left, 3) && read_as_pairs(&pairs.right, 2))
        return lw_matmul_with(thread, &pairs, &OF_PAIRS);
    lw_matmul(thread, problem);
}

#else

void lw_matmul_bfloat16(lw_thread *thread, const lw_matmul_problem *problem) { lw_matmul(thread, problem); }

#endif

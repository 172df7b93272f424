/* Vectors of the target's native width, for the tuned kernels and for generated loops.
 *
 * All that depends on the instruction set is in this file, and the compiler's flags choose it. It uses builtins that
 * gcc and clang share, because immintrin.h takes longer to parse than most programs do.
 *
 * In loads and stores, `n` counts the live lanes. Dead lanes load as zero, and their memory is never touched.
 */
#ifndef LW_VECTOR_H
#define LW_VECTOR_H

#include <stdbool.h>
#include <stdint.h>

/* The register tile is LW_TILE_ROWS by LW_TILE_VECTORS accumulators. LW_L2_BYTES is what most CPUs of the kind have at
 * least. LW_EACH_HALF(f, first) lists f(lane) for half a vector's lanes.
 *
 * Every aarch64 CPU has NEON, so it is -DLW_NEON that tells that target from the portable code. -DLW_WIDE_STAND_IN gives
 * the portable code the sizes of AVX-512, so that those can be tested on any CPU. */
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define LW_AVX512 1
#endif
#if LW_AVX512 || LW_WIDE_STAND_IN
#define LW_LANES 16
#define LW_TILE_ROWS 8
#define LW_TILE_VECTORS 3
#define LW_L2_BYTES (1 << 20)
#define LW_EACH_HALF(f, i) f(i), f(i + 1), f(i + 2), f(i + 3), f(i + 4), f(i + 5), f(i + 6), f(i + 7)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LW_AVX2 1
#define LW_LANES 8
#define LW_TILE_ROWS 6
#define LW_TILE_VECTORS 2
#define LW_L2_BYTES (512 << 10)
#define LW_EACH_HALF(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#elif LW_NEON
#define LW_LANES 4
#define LW_TILE_ROWS 8
#define LW_TILE_VECTORS 3
#define LW_L2_BYTES (512 << 10)
#define LW_EACH_HALF(f, i) f(i), f(i + 1)
#else
#define LW_LANES 4
#define LW_TILE_ROWS 6
#define LW_TILE_VECTORS 2
#define LW_L2_BYTES (512 << 10)
#define LW_EACH_HALF(f, i) f(i), f(i + 1)
#endif

#define LW_EACH_LANE(f) LW_EACH_HALF(f, 0), LW_EACH_HALF(f, LW_LANES / 2)
#define LW_LANE(i) (i)
/* Goes before an instruction that the CPU has been asked for. Clang 14 heeds it only if it names an extension. */
#define LW_LATER_NEON ".arch armv8.6-a+sve\n\t"
#define LW_EVEN_LANE(i) (2 * (i))
#define LW_INLINE static inline __attribute__((always_inline))
#if defined(__clang__) /* given a count, it would unroll a loop before inlining makes the bounds constant */
#define LW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define LW_UNROLL _Pragma("GCC unroll 32")
#endif

typedef float lw_vf __attribute__((vector_size(4 * LW_LANES)));
typedef int32_t lw_vi __attribute__((vector_size(4 * LW_LANES))); /* as a mask, each lane is 0 or -1 */
typedef uint32_t lw_vu __attribute__((vector_size(4 * LW_LANES)));
typedef int16_t lw_vh __attribute__((vector_size(2 * LW_LANES))); /* the bits of 16-bit floats */
typedef char lw_vb __attribute__((vector_size(LW_LANES)));
typedef double lw_vd __attribute__((vector_size(4 * LW_LANES))); /* half as many lanes */
typedef float lw_half_vf __attribute__((vector_size(2 * LW_LANES)));

/* ---- Lanes and masks ---- */

LW_INLINE lw_vf lw_splat(float x) {
#define LW_SAME(i) x
    return (lw_vf){LW_EACH_LANE(LW_SAME)};
#undef LW_SAME
}

LW_INLINE lw_vi lw_splat_mask(bool x) { return (lw_vi){0} - (int32_t)x; }
LW_INLINE lw_vi lw_lane_numbers(void) { return (lw_vi){LW_EACH_LANE(LW_LANE)}; }
LW_INLINE lw_vi lw_first_lanes(int64_t n) { return lw_lane_numbers() < (int32_t)(n < LW_LANES ? n : LW_LANES); }
LW_INLINE unsigned lw_first_bits(int64_t n) { return (1u << n) - 1; }

LW_INLINE lw_vf lw_select(lw_vi mask, lw_vf yes, lw_vf no) {
    return (lw_vf)((mask & (lw_vi)yes) | (~mask & (lw_vi)no));
}

LW_INLINE bool lw_any(lw_vi mask) {
#if LW_AVX512
    return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif LW_AVX2
    return __builtin_ia32_movmskps256((lw_vf)mask) != 0;
#elif LW_NEON
    uint64_t pairs;
    __asm__("umaxp %0.4s, %1.4s, %1.4s" : "=w"(pairs) : "w"(mask));
    return pairs != 0;
#else
    int32_t any = 0;
    LW_UNROLL for (int i = 0; i < LW_LANES; i++) any |= mask[i];
    return any != 0;
#endif
}

/* ---- Arithmetic ---- */

/* a * b + c, rounded once where the target can. */
LW_INLINE lw_vf lw_fma(lw_vf a, lw_vf b, lw_vf c) {
#if LW_AVX512
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#elif LW_AVX2 && __has_builtin(__builtin_ia32_vfmaddps256)
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif LW_AVX2
    return __builtin_elementwise_fma(a, b, c);
#elif defined(__aarch64__)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

/* sum + a * b, in the register that holds the sum. Given the choice, gcc shuffles a tile's sums among registers. */
LW_INLINE lw_vf lw_accumulate(lw_vf sum, lw_vf a, lw_vf b) {
#if LW_AVX512 || LW_AVX2
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return lw_fma(a, b, sum);
#endif
}

/* The same where a's lanes are all equal. NEON multiplies by one lane, which spares it the broadcast. The clobber keeps
 * loads in their place: both compilers would start so many early that the sums spill. */
LW_INLINE lw_vf lw_accumulate_splat(lw_vf sum, lw_vf a, lw_vf b) {
#if LW_NEON
    __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a[0]) : "memory");
    return sum;
#else
    return lw_accumulate(sum, a, b);
#endif
}

/* A zero that costs no arithmetic unit. Given several, gcc would clear one register and copy it. */
LW_INLINE lw_vf lw_fresh_zero(void) {
    lw_vf zero = {0};
#if (LW_AVX512 || LW_AVX2) && !defined(__clang__) /* clang 22 gives it a scalar register if the zero is not used */
    __asm__ volatile("vxorps %x0, %x0, %x0" : "=v"(zero));
#endif
    return zero;
}

LW_INLINE lw_vf lw_abs(lw_vf x) { return (lw_vf)((lw_vi)x & INT32_MAX); }

/* x, negated where the sign bit of `sign` is set. */
LW_INLINE lw_vf lw_flip_sign(lw_vf x, lw_vf sign) { return (lw_vf)((lw_vi)x ^ ((lw_vi)sign & INT32_MIN)); }

/* lw_at_least and lw_at_most clamp x and keep its NaN; a NaN limit is ignored. */
#if LW_AVX512 || LW_AVX2

#if LW_AVX512
#define LW_ROUND_INSTRUCTION "vrndscaleps"
#else
#define LW_ROUND_INSTRUCTION "vroundps"
#endif
#define LW_UNARY_INSTRUCTION(name, instruction)            \
    LW_INLINE lw_vf name(lw_vf x) {                        \
        lw_vf y;                                           \
        __asm__(instruction " %1, %0" : "=v"(y) : "v"(x)); \
        return y;                                          \
    }
#define LW_BINARY_INSTRUCTION(name, instruction)                           \
    LW_INLINE lw_vf name(lw_vf x, lw_vf limit) {                           \
        lw_vf y;                                                           \
        __asm__(instruction " %1, %2, %0" : "=v"(y) : "v"(x), "v"(limit)); \
        return y;                                                          \
    }
LW_UNARY_INSTRUCTION(lw_sqrt, "vsqrtps")
LW_UNARY_INSTRUCTION(lw_round, LW_ROUND_INSTRUCTION " $8,")
LW_UNARY_INSTRUCTION(lw_floor, LW_ROUND_INSTRUCTION " $9,")
LW_UNARY_INSTRUCTION(lw_ceil, LW_ROUND_INSTRUCTION " $10,")
LW_UNARY_INSTRUCTION(lw_trunc, LW_ROUND_INSTRUCTION " $11,")
LW_BINARY_INSTRUCTION(lw_at_least, "vmaxps")
LW_BINARY_INSTRUCTION(lw_at_most, "vminps")

#elif LW_NEON

#define LW_UNARY_INSTRUCTION(name, instruction)                  \
    LW_INLINE lw_vf name(lw_vf x) {                              \
        lw_vf y;                                                 \
        __asm__(instruction " %0.4s, %1.4s" : "=w"(y) : "w"(x)); \
        return y;                                                \
    }
/* fmax and fmin pass on a limit's NaN, and tell -0 from 0. So they serve only for a constant that is neither. */
#define LW_CLAMP(name, instruction, beyond)                                                   \
    LW_INLINE lw_vf name(lw_vf x, lw_vf limit) {                                              \
        const bool is_plain = __builtin_fabsf(limit[0] * limit[1] * limit[2] * limit[3]) > 0; \
        if (__builtin_constant_p(is_plain) && is_plain) {                                     \
            __asm__(instruction " %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(limit));       \
            return x;                                                                         \
        }                                                                                     \
        lw_vi is_beyond = x beyond limit;                                                     \
        __asm__("" : "+w"(is_beyond)); /* or clang would use them for a limit of zero */      \
        return lw_select(is_beyond, limit, x);                                                \
    }
LW_UNARY_INSTRUCTION(lw_sqrt, "fsqrt")
LW_UNARY_INSTRUCTION(lw_round, "frintn")
LW_UNARY_INSTRUCTION(lw_floor, "frintm")
LW_UNARY_INSTRUCTION(lw_ceil, "frintp")
LW_UNARY_INSTRUCTION(lw_trunc, "frintz")
LW_CLAMP(lw_at_least, "fmax", <)
LW_CLAMP(lw_at_most, "fmin", >)

#else

#define LW_LANEWISE(name, f)                                         \
    LW_INLINE lw_vf name(lw_vf x) {                                  \
        LW_UNROLL for (int i = 0; i < LW_LANES; i++) x[i] = f(x[i]); \
        return x;                                                    \
    }
LW_LANEWISE(lw_sqrt, __builtin_sqrtf)
LW_LANEWISE(lw_round, __builtin_rintf)
LW_LANEWISE(lw_floor, __builtin_floorf)
LW_LANEWISE(lw_ceil, __builtin_ceilf)
LW_LANEWISE(lw_trunc, __builtin_truncf)
LW_INLINE lw_vf lw_at_least(lw_vf x, lw_vf limit) { return lw_select(x < limit, limit, x); }
LW_INLINE lw_vf lw_at_most(lw_vf x, lw_vf limit) { return lw_select(x > limit, limit, x); }

#endif

/* NaN in either wins, and of two equal values the first. */
LW_INLINE lw_vf lw_maximum(lw_vf a, lw_vf b) { return lw_select(b != b, b, lw_at_least(a, b)); }
LW_INLINE lw_vf lw_minimum(lw_vf a, lw_vf b) { return lw_select(b != b, b, lw_at_most(a, b)); }
LW_INLINE lw_vf lw_add(lw_vf a, lw_vf b) { return a + b; }

#define LW_ACROSS_8(i) (((i) ^ 8) % LW_LANES)
#define LW_ACROSS_4(i) (((i) ^ 4) % LW_LANES)
#define LW_ACROSS_2(i) ((i) ^ 2)
#define LW_ACROSS_1(i) ((i) ^ 1)
#define LW_SHUFFLE(a, b, lane) __builtin_shufflevector(a, b, LW_EACH_LANE(lane))
#define LW_FOLD_LANES(name, combine)                                     \
    LW_INLINE float name(lw_vf v) {                                      \
        if (LW_LANES > 8) v = combine(v, LW_SHUFFLE(v, v, LW_ACROSS_8)); \
        if (LW_LANES > 4) v = combine(v, LW_SHUFFLE(v, v, LW_ACROSS_4)); \
        v = combine(v, LW_SHUFFLE(v, v, LW_ACROSS_2));                   \
        return combine(v, LW_SHUFFLE(v, v, LW_ACROSS_1))[0];             \
    }
LW_FOLD_LANES(lw_sum_lanes, lw_add)
LW_FOLD_LANES(lw_max_lanes, lw_maximum)
LW_FOLD_LANES(lw_min_lanes, lw_minimum)

/* ---- A float64 for each lane. Two native vectors stay in registers, where one of twice the width would not ---- */

typedef struct {
    lw_vd low, high;
} lw_wide;

LW_INLINE lw_wide lw_widen(lw_vf v) {
    lw_half_vf low = __builtin_shufflevector(v, v, LW_EACH_HALF(LW_LANE, 0));
    lw_half_vf high = __builtin_shufflevector(v, v, LW_EACH_HALF(LW_LANE, LW_LANES / 2));
#if LW_AVX512 || LW_AVX2
    lw_wide wide; /* gcc would convert each half in two halves */
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.low) : "v"(low));
    __asm__("vcvtps2pd %1, %0" : "=v"(wide.high) : "v"(high));
    return wide;
#elif LW_NEON
    lw_wide wide; /* gcc would convert lane by lane */
    __asm__("fcvtl %0.2d, %1.2s" : "=w"(wide.low) : "w"(low));
    __asm__("fcvtl2 %0.2d, %1.4s" : "=w"(wide.high) : "w"(v));
    return (void)high, wide;
#else
    return (lw_wide){__builtin_convertvector(low, lw_vd), __builtin_convertvector(high, lw_vd)};
#endif
}

LW_INLINE lw_vf lw_wide_narrow(lw_wide w) {
#if LW_NEON
    lw_vf v;
    __asm__("fcvtn %0.2s, %1.2d\n\tfcvtn2 %0.4s, %2.2d" : "=&w"(v) : "w"(w.low), "w"(w.high));
    return v;
#else
    return LW_SHUFFLE(__builtin_convertvector(w.low, lw_half_vf), __builtin_convertvector(w.high, lw_half_vf), LW_LANE);
#endif
}

LW_INLINE lw_wide lw_wide_zero(void) { return (lw_wide){{0}, {0}}; }

LW_INLINE lw_wide lw_wide_add(lw_wide sum, lw_vf v) {
    lw_wide w = lw_widen(v);
    return (lw_wide){sum.low + w.low, sum.high + w.high};
}

LW_INLINE lw_wide lw_wide_add_square(lw_wide sum, lw_vf v) {
    lw_wide w = lw_widen(v);
    return (lw_wide){sum.low + w.low * w.low, sum.high + w.high * w.high};
}

LW_INLINE double lw_wide_total(lw_wide w) {
    lw_vd v = w.low + w.high;
    double even = v[0], odd = v[1];
    LW_UNROLL for (int i = 2; i < LW_LANES / 2; i += 2) even += v[i], odd += v[i + 1];
    return even + odd;
}

#include "vector_memory.h"

#endif

/* Elementary functions on vectors, good to about two units in the last place. Each polynomial is a minimax fit whose
 * coefficients were rounded to float32 one at a time, refitting the rest. */
#ifndef LW_VECTOR_MATH_H
#define LW_VECTOR_MATH_H

#include "vector.h"

#define LW_INFINITY __builtin_inff()
#define LW_LN2_HIGH 0x1.62e4p-1f /* short enough that its product with any exponent is exact */
#define LW_LN2_LOW 0x1.7f7d1cp-20f
#define LW_ROUNDER 0x1.8p23f /* adding it rounds to an integer, which is left in the low bits */

/* The coefficients start from the constant term. */
#define LW_POLYNOMIAL(x, ...) lw_horner(x, (const float[]){__VA_ARGS__}, sizeof(float[]){__VA_ARGS__} / sizeof(float))

LW_INLINE lw_vf lw_horner(lw_vf x, const float *coefficients, int count) {
    lw_vf y = lw_splat(coefficients[count - 1]);
    LW_UNROLL for (int i = count - 2; i >= 0; i--) y = lw_fma(y, x, lw_splat(coefficients[i]));
    return y;
}

/* exp(x) for -104 <= x <= 89, or NaN. */
LW_INLINE lw_vf lw_exp_in_range(lw_vf x) {
    lw_vf shifted = lw_fma(x, lw_splat(1.44269502f), lw_splat(LW_ROUNDER));
    lw_vf n = shifted - LW_ROUNDER;
    lw_vf r = lw_fma(n, lw_splat(-LW_LN2_LOW), lw_fma(n, lw_splat(-LW_LN2_HIGH), x));
    lw_vf y = LW_POLYNOMIAL(r, 1, 1, 0.49999994f, 0.166665211f, 0.0416682661f, 0.0083686756f, 0.00138207432f);
#if LW_AVX512
    return __builtin_ia32_scalefps512_mask(y, n, y, 0xffff, 4);
#else
    /* 2^n may not be a normal float, but two factors of it are. */
    lw_vi biased = (lw_vi)shifted + 2 * 127, half = biased >> 1;
    return y * (lw_vf)((lw_vu)half << 23) * (lw_vf)((lw_vu)(biased - half) << 23);
#endif
}

/* exp(x) for x <= 0. Lanes that underflow to zero skip the arithmetic, which some CPUs would do in microcode. */
LW_INLINE lw_vf lw_exp_negative(lw_vf x) {
    lw_vi vanishes = x < -104.0f;
    return (lw_vf)(~vanishes & (lw_vi)lw_exp_in_range((lw_vf)(~vanishes & (lw_vi)x)));
}

/* exp(x) for x <= 0 or NaN, with an error of 1e-7 of exp(0) rather than of itself, which is all that a softmax needs.
 * Results that would be denormal are zero. */
LW_INLINE lw_vf lw_softmax_weight(lw_vf x) {
#if LW_AVX512
    lw_vf power = x * 1.44269502f, fraction;
    __asm__("vreduceps $9, %1, %0" : "=v"(fraction) : "v"(power)); /* power - floor(power) */
    lw_vf y = LW_POLYNOMIAL(fraction, 1, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901702885f, 0.00186713052f);
    uint16_t normal = __builtin_ia32_cmpps512_mask(power, lw_splat(-126), 5 /* not less */, 0xffff, 4);
    return __builtin_ia32_scalefps512_mask(y, power, (lw_vf){0}, normal, 4);
#else
    const lw_vf log2_e = lw_splat(1.44269502f), rounder = lw_splat(LW_ROUNDER + 127);
    x = lw_at_least(x, lw_splat(-88)); /* where the exponent's field is zero, and so is the number that it makes */
    lw_vf exponent = lw_fma(x, log2_e, rounder), fraction = lw_fma(x, log2_e, rounder - exponent);
    return LW_POLYNOMIAL(fraction, 1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f) *
           (lw_vf)((lw_vu)exponent << 23);
#endif
}

LW_INLINE lw_vf lw_exp(lw_vf x) { return lw_exp_in_range(lw_at_most(lw_at_least(x, lw_splat(-104)), lw_splat(89))); }

LW_INLINE lw_vf lw_sigmoid(lw_vf x) {
    lw_vf e = lw_exp_in_range(lw_at_least(-lw_abs(x), lw_splat(-104)));
    return lw_select(x < 0.0f, e, lw_splat(1)) / (1.0f + e);
}

LW_INLINE lw_vf lw_log(lw_vf x) {
    enum { ROOT_HALF_BITS = 0x3f3504f3 };
    lw_vi denormal = x < 0x1p-126f;
    lw_vi bits = (lw_vi)lw_select(denormal, x * 0x1p23f, x) - ROOT_HALF_BITS;
    lw_vf n = __builtin_convertvector((bits >> 23) - (denormal & 23), lw_vf);
    lw_vf f = (lw_vf)((bits & 0x7fffff) + ROOT_HALF_BITS) - 1.0f; /* x = 2^n (1 + f) */
    lw_vf p = LW_POLYNOMIAL(f, -0.5f, 0.333333313f, -0.250008225f, 0.200012505f, -0.166233167f, 0.142012626f,
                            -0.131601483f, 0.12764892f, -0.0763854906f);
    lw_vf y = lw_fma(n, lw_splat(LW_LN2_HIGH), f + lw_fma(f * f, p, n * LW_LN2_LOW));
    y = lw_select(x < LW_INFINITY, y, x);
    y = lw_select(x == 0.0f, lw_splat(-LW_INFINITY), y);
    return lw_select(x < 0.0f, lw_splat(__builtin_nanf("")), y);
}

/* Beyond 1.1, the eighth root of 1 - erf is nearly a polynomial, and three squarings cost less than an exp. */
LW_INLINE lw_vf lw_erf(lw_vf x) {
    lw_vf a = lw_at_most(lw_abs(x), lw_splat(4));
    lw_vf p = LW_POLYNOMIAL(a * a, 0.128379166f, -0.376126111f, 0.112833641f, -0.026843518f, 0.00516773155f,
                            -0.000782474875f, 7.23611447e-05f);
    lw_vf root = LW_POLYNOMIAL(a - 1.0f, 0.793580174f, -0.26177913f, -0.0404494852f, 0.0186553709f, 0.00278852438f,
                               -0.00154778454f, 0.000144685153f);
    root *= root;
    root *= root;
    return lw_flip_sign(lw_select(a < 1.1f, lw_fma(a, p, a), lw_fma(-root, root, lw_splat(1))), x);
}

LW_INLINE lw_vf lw_tanh(lw_vf x) {
    lw_vf a = lw_at_most(lw_abs(x), lw_splat(10)), square = a * a;
    lw_vf p = LW_POLYNOMIAL(square, -0.333332837f, 0.133314863f, -0.0537431724f, 0.0206497088f, -0.00571620278f);
    lw_vf large = 1.0f - 2.0f / (lw_exp_in_range(a + a) + 1.0f);
    return lw_flip_sign(lw_select(a < 0.625f, lw_fma(a * square, p, a), large), x);
}

/* sin(a + quarters * pi / 2) for 0 <= a <= LW_LARGEST_ANGLE. The angle is reduced in float64, by a pi / 2 whose first
 * part is short enough to make an exact product. */
#define LW_LARGEST_ANGLE 0x1p18f
LW_INLINE lw_vf lw_turned_sin(lw_vf a, int quarters) {
    const double high = 0x1.921fb544p0, low = 0x1.0b4611a626331p-34, inverse = 0x1.45f306dc9c883p-1;
    lw_wide angle = lw_widen(a);
    lw_wide n = {angle.low * inverse + 0x1.8p52 - 0x1.8p52, angle.high * inverse + 0x1.8p52 - 0x1.8p52};
    lw_vf r = lw_wide_narrow(
        (lw_wide){angle.low - n.low * high - n.low * low, angle.high - n.high * high - n.high * low});
    lw_vu quadrant = (lw_vu)(lw_wide_narrow(n) + LW_ROUNDER) + quarters;
    lw_vf square = r * r;
    lw_vf sine = lw_fma(r * square, LW_POLYNOMIAL(square, -0.166666552f, 0.00833219104f, -0.000195186192f), r);
    lw_vf cosine = LW_POLYNOMIAL(square, 1, -0.5f, 0.0416666456f, -0.00138873013f, 2.44306611e-05f);
    return lw_flip_sign(lw_select((quadrant & 1) != 0, cosine, sine), (lw_vf)(quadrant << 30));
}

/* Mends the lanes of y whose angle x is too large to reduce. */
static __attribute__((cold, noinline, unused)) lw_vf lw_huge_angles(lw_vf x, lw_vf y, bool cosine) {
    for (int i = 0; i < LW_LANES; i++)
        if (__builtin_fabsf(x[i]) > LW_LARGEST_ANGLE) y[i] = cosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    return y;
}

/* These two are long enough that a call costs little, and inlining them many times costs the compiler much. */
static __attribute__((noinline, unused)) lw_vf lw_sin(lw_vf x) {
    lw_vf y = lw_flip_sign(lw_turned_sin(lw_abs(x), 0), x);
    return lw_any(lw_abs(x) > LW_LARGEST_ANGLE) ? lw_huge_angles(x, y, false) : y;
}

static __attribute__((noinline, unused)) lw_vf lw_cos(lw_vf x) {
    lw_vf y = lw_turned_sin(lw_abs(x), 1);
    return lw_any(lw_abs(x) > LW_LARGEST_ANGLE) ? lw_huge_angles(x, y, true) : y;
}

#endif

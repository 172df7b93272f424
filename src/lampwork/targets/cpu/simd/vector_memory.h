/* The second half of vector.h: 16-bit floats, and the loads and stores of each element type. */
#ifndef LW_VECTOR_MEMORY_H
#define LW_VECTOR_MEMORY_H

#include "vector.h"

/* ---- 16-bit floats. Narrowing rounds to nearest even and keeps NaN ---- */

LW_INLINE lw_vu lw_extend_bits(lw_vh h) {
#if LW_AVX512 || LW_AVX2
    lw_vu bits; /* gcc would extend each half apart */
    __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "v"(h));
    return bits;
#else
    return __builtin_convertvector(h, lw_vu) & 0xffff;
#endif
}

LW_INLINE lw_vf lw_widen_bf16(lw_vh h) {
#if LW_NEON
    lw_vf x;
    __asm__("shll %0.4s, %1.4h, #16" : "=w"(x) : "w"(h));
    return x;
#else
    return (lw_vf)(lw_extend_bits(h) << 16);
#endif
}

LW_INLINE lw_vf lw_round_bf16(lw_vf x) {
    lw_vu bits = (lw_vu)x;
    lw_vu rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return lw_select(x != x, lw_splat(__builtin_nanf("")), (lw_vf)rounded);
}

LW_INLINE lw_vh lw_narrow_bf16(lw_vf x) { return __builtin_convertvector((lw_vi)lw_round_bf16(x) >> 16, lw_vh); }

LW_INLINE lw_vf lw_widen_f16(lw_vh h) {
#if LW_AVX512
    return __builtin_ia32_vcvtph2ps512_mask(h, (lw_vf){0}, 0xffff, 4);
#elif LW_AVX2
    lw_vf x;
    __asm__("vcvtph2ps %1, %0" : "=x"(x) : "x"(h));
    return x;
#elif LW_NEON
    lw_vf x;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(h));
    return x;
#else
    lw_vu bits = lw_extend_bits(h);
    lw_vi shifted = (lw_vi)(bits & 0x7fff) << 13;
    lw_vf finite = (lw_vf)shifted * 0x1p112f; /* moves the exponent's bias, and normalises denormals */
    lw_vf magnitude = lw_select(shifted >= 0x7c00 << 13, (lw_vf)(shifted | 0x7f800000), finite);
    return lw_flip_sign(magnitude, (lw_vf)(bits << 16));
#endif
}

LW_INLINE lw_vh lw_narrow_f16(lw_vf x) {
#if LW_AVX512
    return __builtin_ia32_vcvtps2ph512_mask(x, 0, (lw_vh){0}, 0xffff);
#elif LW_AVX2
    return __builtin_ia32_vcvtps2ph256(x, 0);
#elif LW_NEON
    lw_vh h;
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(x));
    return h;
#else
    /* Adding a power of two 13 places above the magnitude rounds it, and leaves the 11 bits to keep at the bottom. */
    lw_vf magnitude = lw_at_most(lw_abs(x), lw_splat(0x1p16f));
    lw_vi exponent = (lw_vi)lw_at_least(magnitude, lw_splat(0x1p-14f)) & 0x7f800000;
    lw_vi above = exponent + (13 << 23);
    lw_vi bits = ((lw_vi)(magnitude + (lw_vf)above) - above) + ((exponent >> 13) - (113 << 10));
    bits = (lw_vi)lw_select(x != x, (lw_vf)((lw_vi){0} + 0x7e00), (lw_vf)bits);
    return __builtin_convertvector(bits | ((lw_vi)x >> 16 & ~0x7fff), lw_vh);
#endif
}

LW_INLINE lw_vf lw_round_f16(lw_vf x) { return lw_widen_f16(lw_narrow_f16(x)); }
LW_INLINE float lw_from_f16(uint16_t h) { return lw_widen_f16((lw_vh){(int16_t)h})[0]; }
LW_INLINE uint16_t lw_to_f16(float x) { return (uint16_t)lw_narrow_f16(lw_splat(x))[0]; }

typedef union {
    float value;
    uint32_t bits;
} lw_float_bits;

LW_INLINE float lw_from_bf16(uint16_t h) { return (lw_float_bits){.bits = (uint32_t)h << 16}.value; }

LW_INLINE uint16_t lw_to_bf16(float x) {
    uint32_t bits = (lw_float_bits){.value = x}.bits;
    return x != x ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* ---- Lanes as they lie in memory: lw_read_32, lw_write_16, lw_gather_8, lw_scatter_32 and so on ---- */

#if LW_NEON /* it loads and stores single lanes, but only those that the instruction names */
#define LW_EACH_LIVE(i, n) LW_UNROLL for (int i = 0; i < LW_LANES; i++) if (i < (n))
#else
#define LW_EACH_LIVE(i, n) for (int i = 0; i < (n); i++)
#endif

/* Runs a statement for each `lane`. A whole vector is then put together in a register, and not through memory. */
#define LW_LOAD_LANES(n, ...)                                                             \
    if ((n) == LW_LANES) LW_UNROLL for (int lane = 0; lane < LW_LANES; lane++) __VA_ARGS__; \
    else for (int lane = 0; lane < (n); lane++) __VA_ARGS__

#define LW_STRIDED_ACCESS(bits, vector, element)                                                  \
    LW_INLINE vector lw_gather_##bits(const void *p, int64_t stride, int64_t n) {                 \
        vector v = {0};                                                                           \
        if (__builtin_constant_p(n) && n == LW_LANES)                                             \
            LW_UNROLL for (int i = 0; i < LW_LANES; i++) v[i] = ((const element *)p)[i * stride]; \
        else                                                                                      \
            LW_EACH_LIVE(i, n) v[i] = ((const element *)p)[i * stride];                           \
        return v;                                                                                 \
    }                                                                                             \
    LW_INLINE void lw_scatter_##bits(void *p, int64_t stride, vector v, int64_t n) {              \
        LW_EACH_LIVE(i, n) ((element *)p)[i * stride] = v[i];                                     \
    }
LW_STRIDED_ACCESS(32, lw_vf, float)
LW_STRIDED_ACCESS(16, lw_vh, int16_t)
LW_STRIDED_ACCESS(8, lw_vb, char)

#define LW_CONTIGUOUS_ACCESS(bits, vector, read_part, write_part)              \
    typedef vector lw_unaligned_##bits __attribute__((aligned(1), may_alias)); \
    LW_INLINE vector lw_read_##bits(const void *p, int64_t n) {                \
        if (LW_IS_WHOLE(n)) return *(const lw_unaligned_##bits *)p;            \
        return read_part;                                                      \
    }                                                                          \
    LW_INLINE void lw_write_##bits(void *p, vector v, int64_t n) {             \
        if (LW_IS_WHOLE(n)) *(lw_unaligned_##bits *)p = v;                     \
        else write_part;                                                       \
    }

#if LW_AVX512
#define LW_IS_WHOLE(n) (__builtin_constant_p(n) && (n) == LW_LANES) /* a mask costs less than a branch */
LW_CONTIGUOUS_ACCESS(32, lw_vf, __builtin_ia32_loadups512_mask(p, (lw_vf){0}, lw_first_bits(n)),
                     __builtin_ia32_storeups512_mask(p, v, lw_first_bits(n)))
LW_CONTIGUOUS_ACCESS(16, lw_vh, __builtin_ia32_loaddquhi256_mask(p, (lw_vh){0}, lw_first_bits(n)),
                     __builtin_ia32_storedquhi256_mask(p, v, lw_first_bits(n)))
LW_CONTIGUOUS_ACCESS(8, lw_vb, __builtin_ia32_loaddquqi128_mask(p, (lw_vb){0}, lw_first_bits(n)),
                     __builtin_ia32_storedquqi128_mask(p, v, lw_first_bits(n)))
#else
#define LW_IS_WHOLE(n) __builtin_expect((n) == LW_LANES, 1)
#if LW_AVX2
LW_CONTIGUOUS_ACCESS(32, lw_vf, __builtin_ia32_maskloadps256(p, lw_first_lanes(n)),
                     __builtin_ia32_maskstoreps256(p, lw_first_lanes(n), v))
#else
LW_CONTIGUOUS_ACCESS(32, lw_vf, lw_gather_32(p, 1, n), lw_scatter_32(p, 1, v, n))
#endif
LW_CONTIGUOUS_ACCESS(16, lw_vh, lw_gather_16(p, 1, n), lw_scatter_16(p, 1, v, n))
LW_CONTIGUOUS_ACCESS(8, lw_vb, lw_gather_8(p, 1, n), lw_scatter_8(p, 1, v, n))
#endif

/* ---- Each element type ---- */

#if LW_NEON /* gcc would take four bytes one at a time */

LW_INLINE lw_vi lw_widen_bool(lw_vb b) {
    lw_vi wide;
    __asm__("uxtl %0.8h, %1.8b\n\tuxtl %0.4s, %0.4h" : "=w"(wide) : "w"((uint32_t)b));
    return wide != 0;
}

LW_INLINE lw_vb lw_narrow_bool(lw_vi mask) {
    uint64_t bytes;
    __asm__("xtn %0.4h, %1.4s\n\txtn %0.8b, %0.8h" : "=w"(bytes) : "w"(mask & 1));
    return (lw_vb)(uint32_t)bytes;
}

#else

/* To clang a comparison of bytes gives plain chars, which are unsigned on aarch64. */
typedef int8_t lw_byte_mask __attribute__((vector_size(LW_LANES)));

LW_INLINE lw_vi lw_widen_bool(lw_vb b) { return __builtin_convertvector((lw_byte_mask)(b != 0), lw_vi); }
LW_INLINE lw_vb lw_narrow_bool(lw_vi mask) { return __builtin_convertvector(mask, lw_vb) & 1; }

#endif

LW_INLINE lw_vf lw_widen_int8(lw_vb b) {
#if LW_AVX512
    lw_vi wide; /* gcc would extend each byte apart */
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "vm"(b));
#elif LW_AVX2
    lw_vi wide;
    __asm__("vpmovsxbd %1, %0" : "=x"(wide) : "xm"((int64_t)b));
#else
    typedef int8_t signed_bytes __attribute__((vector_size(LW_LANES)));
    const lw_vi wide = __builtin_convertvector((signed_bytes)b, lw_vi);
#endif
    return __builtin_convertvector(wide, lw_vf);
}

/* At stride 2 the second read starts one element early, so that it ends on the last live element. */
#define LW_EVERY_OTHER(i) (2 * (i) + ((i) >= LW_LANES / 2))

#define LW_TYPED_ACCESS(type, element, vector, bits, widen, narrow)                                        \
    LW_INLINE vector lw_load_##type(const element *p, int64_t n) { return widen(lw_read_##bits(p, n)); }   \
    LW_INLINE void lw_store_##type(element *p, vector v, int64_t n) { lw_write_##bits(p, narrow(v), n); }  \
    LW_INLINE vector lw_load_strided_##type(const element *p, int64_t stride, int64_t n) {                 \
        if (!__builtin_constant_p(stride) || stride != 2) return widen(lw_gather_##bits(p, stride, n));    \
        if (2 * n <= LW_LANES) return LW_SHUFFLE(lw_load_##type(p, 2 * n - 1), (vector){0}, LW_EVEN_LANE); \
        vector rest = lw_load_##type(p + LW_LANES - 1, 2 * n - LW_LANES);                                  \
        return LW_SHUFFLE(lw_load_##type(p, LW_LANES), rest, LW_EVERY_OTHER);                              \
    }                                                                                                      \
    LW_INLINE void lw_store_strided_##type(element *p, int64_t stride, vector v, int64_t n) {              \
        lw_scatter_##bits(p, stride, narrow(v), n);                                                        \
    }
LW_TYPED_ACCESS(f32, float, lw_vf, 32, , )
LW_TYPED_ACCESS(f16, uint16_t, lw_vf, 16, lw_widen_f16, lw_narrow_f16)
LW_TYPED_ACCESS(bf16, uint16_t, lw_vf, 16, lw_widen_bf16, lw_narrow_bf16)
LW_TYPED_ACCESS(bool, uint8_t, lw_vi, 8, lw_widen_bool, lw_narrow_bool)

#endif

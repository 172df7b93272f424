/* Products of bytes. A vector is an lw_vi throughout, and each 32-bit lane holds four bytes or two halves of 16 bits.
 */
#ifndef LW_VECTOR_INTEGERS_H
#define LW_VECTOR_INTEGERS_H

#include "vector.h"

#define LW_X86 (LW_AVX512 || LW_AVX2)

/* x86 multiplies an unsigned byte by a signed one, and NEON two signed ones. The left factor is stored with this added.
 */
#if LW_NEON
#define LW_LEFT_OFFSET 0
#else
#define LW_LEFT_OFFSET 128
#endif

typedef int16_t lw_halves __attribute__((vector_size(4 * LW_LANES)));
typedef uint16_t lw_unsigned_halves __attribute__((vector_size(4 * LW_LANES)));
typedef uint8_t lw_quarters __attribute__((vector_size(4 * LW_LANES)));

typedef lw_vi lw_unaligned_lanes __attribute__((aligned(1), may_alias));

LW_INLINE lw_vi lw_read_lanes(const void *p) { return *(const lw_unaligned_lanes *)p; }
LW_INLINE void lw_write_lanes(void *p, lw_vi v) { *(lw_unaligned_lanes *)p = v; }

/* Four bytes, in every lane. */
LW_INLINE lw_vi lw_splat_bytes(const void *p) {
    lw_vi all;
#if LW_X86 /* unlike vpbroadcastd, this takes no arithmetic unit on any CPU */
    __asm__("vbroadcastss %1, %0" : "=v"(all) : "m"(*(const int32_t *)p));
#else
    int32_t bytes;
    __builtin_memcpy(&bytes, p, sizeof bytes);
    all = (lw_vi){0} + bytes;
#endif
    return all;
}

/* The nearest integers. They must fit, except that a NaN gives zero or less. */
LW_INLINE lw_vi lw_nearest(lw_vf x) {
    lw_vi nearest;
#if LW_X86
    __asm__("vcvtps2dq %1, %0" : "=v"(nearest) : "v"(x));
#elif LW_NEON
    __asm__("fcvtns %0.4s, %1.4s" : "=w"(nearest) : "w"(x));
#else /* adding this leaves no bits for a fraction */
    nearest = ((lw_vi)(x + 0x1.8p23f) - (lw_vi)lw_splat(0x1.8p23f)) & (x == x);
#endif
    return nearest;
}

/* Each lane as an unsigned byte. None is above 255, and a negative one gives zero. */
LW_INLINE lw_vb lw_narrow_bytes(lw_vi v) {
#if LW_AVX2
    typedef int64_t half __attribute__((vector_size(16)));
    half bytes;
    __asm__("vextracti128 $1, %1, %0\n\tvpackssdw %0, %x1, %0\n\tvpackuswb %0, %0, %0" : "=&x"(bytes) : "x"(v));
    return (lw_vb)bytes[0];
#elif LW_NEON
    uint64_t bytes;
    __asm__("sqxtun %0.4h, %1.4s\n\txtn %0.8b, %0.8h" : "=w"(bytes) : "w"(v));
    return (lw_vb)(uint32_t)bytes;
#else
    return __builtin_convertvector(v & (v > 0), lw_vb);
#endif
}

enum { LW_NARROWED = 32, LW_NARROWED_VECTORS = LW_NARROWED / LW_LANES };

/* The same for 32 lanes, which takes fewer shuffles. Each byte is stored with the bits of `flip` flipped. */
LW_INLINE void lw_store_narrowed(uint8_t *to, const lw_vi v[LW_NARROWED_VECTORS], const char flip) {
#if LW_AVX2
    lw_vi low, high;
    __asm__("vpackssdw %3, %2, %0\n\tvpackssdw %5, %4, %1\n\tvpackuswb %1, %0, %0"
            : "=&x"(low), "=&x"(high) : "x"(v[0]), "x"(v[1]), "x"(v[2]), "x"(v[3]));
    lw_write_lanes(to, (lw_vi)((lw_quarters)__builtin_shufflevector(low, low, 0, 4, 1, 5, 2, 6, 3, 7) ^ (uint8_t)flip));
#else
    LW_UNROLL for (int i = 0; i < LW_NARROWED_VECTORS; i++)
        lw_write_8(to + i * LW_LANES, lw_narrow_bytes(v[i]) ^ flip, LW_LANES);
#endif
}

/* ---- On any CPU: pairs of products in 16 bits, and then pairs of those in 32 ---- */

/* In each half, the sum of the products of its two bytes. The sum must fit, since x86 would saturate. */
LW_INLINE lw_vi lw_pair_products(lw_vi left, lw_vi right) {
#if LW_X86
    lw_vi pairs;
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(left), "v"(right));
    return pairs;
#elif LW_NEON
    lw_vi low, high;
    __asm__ volatile("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b\n\taddp %0.8h, %0.8h, %1.8h"
                     : "=&w"(low), "=&w"(high) : "w"(left), "w"(right));
    return low;
#else
    const lw_unsigned_halves a = (lw_unsigned_halves)left, b = (lw_unsigned_halves)right;
    return (lw_vi)((lw_halves)(a & 0xff) * ((lw_halves)(b << 8) >> 8) + (lw_halves)(a >> 8) * ((lw_halves)b >> 8));
#endif
}

/* Being volatile keeps these in order. The compilers would otherwise make all the products first, and spill them. */
LW_INLINE lw_vi lw_add_halves(lw_vi sums, lw_vi more) {
#if LW_X86
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more));
    return sums;
#else
    return (lw_vi)((lw_halves)sums + (lw_halves)more);
#endif
}

LW_INLINE lw_vi lw_add_lanes(lw_vi sums, lw_vi more) {
#if LW_X86
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(more));
    return sums;
#else
    return sums + more;
#endif
}

LW_INLINE void lw_add_in_memory(lw_vi *sums, lw_vi more) {
#if LW_AVX2 /* the others have twice the registers */
    __asm__ volatile("vpaddd %0, %1, %1\n\tvmovdqa %1, %0" : "+m"(*sums), "+x"(more));
#else
    *sums = lw_add_lanes(*sums, more);
#endif
}

/* The sum, over a lane's two halves, of half * factor. */
LW_INLINE lw_vi lw_add_up_scaled_halves(lw_vi halves, lw_vi factors) {
#if LW_X86
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(halves) : "v"(factors));
    return halves;
#else
    return ((lw_vi)((lw_vu)halves << 16) >> 16) * ((lw_vi)((lw_vu)factors << 16) >> 16) +
           (halves >> 16) * (factors >> 16);
#endif
}

LW_INLINE lw_vi lw_add_up_halves(lw_vi halves) {
#if LW_NEON
    __asm__("saddlp %0.4s, %0.8h" : "+w"(halves));
    return halves;
#else
    return lw_add_up_scaled_halves(halves, (lw_vi){0} + 0x10001);
#endif
}

/* ---- With AVX-VNNI, AVX-512 VNNI or NEON's dot product. The caller has asked the CPU for it ---- */

#define LW_MAY_HAVE_DOTS (LW_X86 || LW_NEON || LW_WIDE_STAND_IN)

/* totals + the sum of the four products of a lane's bytes. Nothing saturates. */
LW_INLINE lw_vi lw_add_dots(lw_vi totals, lw_vi left, lw_vi right) {
#if LW_AVX512
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(totals) : "v"(left), "v"(right));
#elif LW_AVX2
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(totals) : "x"(left), "x"(right));
#elif LW_NEON
    __asm__ volatile(LW_LATER_NEON "sdot %0.4s, %1.16b, %2.16b" : "+w"(totals) : "w"(left), "w"(right));
#else
    for (int shift = 0; shift < 32; shift += 8)
        totals += (left >> shift & 0xff) * ((lw_vi)((lw_vu)right << (24 - shift)) >> 24);
#endif
    return totals;
}

#endif

/* Vectors whose lanes each hold a pair of int16, the first in the low half. */
#ifndef LW_VECTOR_INTEGERS_H
#define LW_VECTOR_INTEGERS_H

#include "vector.h"

/* VNNI gives the same sums in one instruction for two, so it needs no target of its own. */
#define LW_MAY_HAVE_VNNI LW_AVX512

LW_INLINE bool lw_has_vnni(void) {
#if LW_MAY_HAVE_VNNI
    return __builtin_cpu_supports("avx512vnni") != 0;
#else
    return false;
#endif
}

/* The values must fit. */
LW_INLINE lw_vi lw_nearest(lw_vf x) { return __builtin_convertvector(lw_round(x), lw_vi); }

/* From a pair of int8 in each lane. */
LW_INLINE lw_vi lw_widen_pairs(lw_vh bytes) {
#if LW_AVX512 || LW_AVX2
    lw_vi pairs;
    __asm__("vpmovsxbw %1, %0" : "=v"(pairs) : "vm"(bytes));
    return pairs;
#else
    typedef int8_t narrow __attribute__((vector_size(2 * LW_LANES)));
    typedef int16_t wide __attribute__((vector_size(4 * LW_LANES)));
    return (lw_vi)__builtin_convertvector((narrow)bytes, wide);
#endif
}

/* sum + a.first * b.first + a.second * b.second. */
LW_INLINE lw_vi lw_add_pair_products(const bool has_vnni, lw_vi sum, lw_vi a, lw_vi b) {
    lw_vi products;
    (void)has_vnni;
#if LW_MAY_HAVE_VNNI
    if (has_vnni) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
#if LW_AVX512 || LW_AVX2
    /* As one, or the compilers would make all the products first, and spill them. */
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#else
    products = ((lw_vi)((lw_vu)a << 16) >> 16) * ((lw_vi)((lw_vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
    return sum + products;
#endif
}

#endif

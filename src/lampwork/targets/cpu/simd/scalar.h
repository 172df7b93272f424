/* What generated code needs for sizes and integers. Arithmetic on data never traps. */
#ifndef LW_SCALAR_H
#define LW_SCALAR_H

#include <stdint.h>

static inline int64_t lw_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t lw_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* For a >= 0 and b > 0, where unsigned division is the same and cheaper. */
static inline int64_t lw_divide(int64_t a, int64_t b) { return (int64_t)((uint64_t)a / (uint64_t)b); }

static inline int64_t lw_quotient(int64_t a, int64_t b) { return b == 0 || b == -1 ? a * b : a / b; }

static inline int64_t lw_floor_quotient(int64_t a, int64_t b) {
    int64_t quotient = lw_quotient(a, b);
    return quotient - (b != 0 && quotient * b != a && (a < 0) != (b < 0));
}

static inline int64_t lw_integer_pow(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 ? 1 : base != -1 ? 0 : exponent & 1 ? -1 : 1;
    int64_t power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

static inline int64_t lw_shift_left(int64_t a, int64_t by) { return (uint64_t)by < 64 ? (int64_t)((uint64_t)a << by) : 0; }
static inline int64_t lw_shift_right(int64_t a, int64_t by) { return a >> ((uint64_t)by < 64 ? by : 63); }

#define LW_BITCAST(from, to, value) (((union { from in; to out; }){value}).out)

#endif
